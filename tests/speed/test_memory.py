"""A process that serves many runs keeps none that it has closed."""

import contextlib
import gc
import weakref

import pytest

import waypost
from waypost._runs.access import session_of


@waypost.tool
def refuses() -> None:
    """Fail."""
    raise waypost.ToolFailed("no")


@waypost.tool
def breaks() -> None:
    """Leave its outcome unknown."""
    raise OSError("the line dropped")


@waypost.tool(effect="delegate")
def waits(call: waypost.Call) -> None:
    """Have a child that waits."""
    with call.child() as child:
        child.wait_for("word")


@pytest.mark.parametrize("tool", [refuses, breaks, waits], ids=lambda tool: tool.name)
def test_a_run_whose_tool_raised_is_freed(store, tool):
    def work():
        with contextlib.suppress(waypost.ToolFailed, waypost.RunWaiting), store.run("r") as run:
            session = weakref.ref(session_of(run))
            run.perform("work", tool)
        return session

    session = work()
    gc.collect()
    assert session() is None

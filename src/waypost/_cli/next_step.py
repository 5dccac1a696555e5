"""The last words of a command that leaves a run waiting, paused or failed."""

from __future__ import annotations

import contextlib
import shlex
import sys
from collections.abc import Iterator, Sequence

from waypost._base.directions import Directions, command_line
from waypost._base.errors import RunBusy, RunPaused, RunWaiting, UsageError, WaypostError
from waypost._runs.access import storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView, directions_of
from waypost._runs.session.next_step import store_to_name
from waypost._storage import without_password


def command_in(store: Store, *words: str, options: Sequence[str] = ()) -> str:
    """A command on that store."""
    return command_line(*words, options=options, store=store_to_name(storage_of(store)))


def this_command() -> str:
    """As it was typed, but for a store's password."""
    return shlex.join(["waypost", *map(without_password, sys.argv[1:])])


def waiting_error(view: RunView, directions: Directions | None = None) -> RunWaiting:
    holds = [call for call in view.open_calls if call.is_hold]
    return RunWaiting(view.id, holds, seq=view.seq, _directions=directions or directions_of(view))


@contextlib.contextmanager
def naming_the_next_step(store: Store, id: str) -> Iterator[None]:
    """An error that fails the run gets a note, which `main` prints after it. The other kinds have their own advice."""
    try:
        yield
    except (UsageError, RunBusy, RunPaused, RunWaiting):
        raise
    except WaypostError as error:
        with contextlib.suppress(WaypostError, OSError):  # the store may be what has failed
            view = store.read(id)
            if view.status == "failed":
                error.add_note(directions_of(view).carry_on())
        raise

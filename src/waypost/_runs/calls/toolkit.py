"""The tools that a run is advanced with."""

from __future__ import annotations

from collections.abc import Iterable

from waypost._base.errors import UsageError
from waypost._effects.access import is_bookkeeping
from waypost._effects.toolkit import Offered, Toolkit
from waypost._effects.tools import AnyTool, Tool
from waypost._journal.extensions import TAKEN_NAMES
from waypost._runs.session.session import Session


def toolkit_for(session: Session, tools: Iterable[Offered]) -> Toolkit:
    if isinstance(tools, Tool):
        raise UsageError(f"Tools come in a list. Pass [{tools.name}].")
    listed = list(tools)
    toolkit = session.driver.toolkit
    if toolkit is None or toolkit.given != listed:
        _note_taken_names(session, listed)
        toolkit = Toolkit(listed, _built_in(session))
        session.driver.toolkit = toolkit
        session.draft.set_version("tools", toolkit.version)
    return toolkit


def _note_taken_names(session: Session, listed: list[Offered]) -> None:
    """A user's tool keeps its name. Ours then goes by another, for the rest of the run."""
    theirs = [tool.name for tool in listed if isinstance(tool, Tool) and not is_bookkeeping(tool)]
    known = TAKEN_NAMES.of(session.fold.setup) or []
    if new := [name for name in ("compile_state_handover", "recall") if name in theirs and name not in known]:
        session.draft.extend(TAKEN_NAMES, known + new)


def _built_in(session: Session) -> Iterable[AnyTool]:
    progress = session.fold.progress
    if not (session.driver.hands_over or progress.context or progress.asks):
        return ()
    from waypost._runs.handover.tools import handover_tools

    return handover_tools(session.fold.setup)

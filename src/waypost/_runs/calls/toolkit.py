"""The tools that a run is advanced with."""

from __future__ import annotations

from collections.abc import Iterable

from waypost._base.errors import UsageError
from waypost._effects.toolkit import Offered, Toolkit
from waypost._effects.tools import AnyTool, Tool
from waypost._runs.session.driver import hands_over
from waypost._runs.session.session import Session


def toolkit_for(session: Session, tools: Iterable[Offered]) -> Toolkit:
    if isinstance(tools, Tool):
        raise UsageError(f"Tools come in a list. Pass [{tools.name}].")
    listed = list(tools)
    if session.toolkit is None or session.toolkit.given != listed:
        session.toolkit = Toolkit(listed, _built_in(session))
        session.draft.set_version("tools", session.toolkit.version)
    return session.toolkit


def _built_in(session: Session) -> Iterable[AnyTool]:
    progress = session.fold.progress
    if not (hands_over(session) or progress.context or progress.asks):
        return ()
    from waypost._runs.handover.tools import HANDOVER_TOOLS

    return HANDOVER_TOOLS

"""`run.working`."""

from __future__ import annotations

from waypost._effects.tools import AnyTool
from waypost._runs.handover.working import WorkingNotes


class WorkingState(WorkingNotes):
    """Rules, plan, decisions, artifacts, questions, blocker and next step. Every handover carries them.

    On a run, the methods stage changes for the next checkpoint. On a view it is read-only.
    """

    @property
    def tools(self) -> list[AnyTool]:
        """The tools by which a model keeps this state, asks a person, hands over and recalls. `Agent` has them."""
        from waypost._runs.handover.tools import CONTEXT_TOOLS

        return list(CONTEXT_TOOLS)

"""What every owner of a framework's run must know, whether or not the framework opened it."""

from __future__ import annotations

from typing import Any

from waypost._base.errors import UsageError
from waypost._dialects import ToolCall
from waypost._effects.results import as_data
from waypost._journal.extensions import FRAMEWORK
from waypost._journal.kinds import CallStatus
from waypost._journal.notes import CallOutcome
from waypost._journal.records import Setup
from waypost._runs.session.draft import Draft
from waypost._runs.session.driver import LoopPolicy


class FrameworkLoop(LoopPolicy):
    records_arguments = True  # a framework may change them, or add another agent's reply after theirs

    def __init__(self, setup: Setup) -> None:
        self._framework = FRAMEWORK.of(setup)

    def on_outcome(self, draft: Draft, call: ToolCall, status: CallStatus, value: Any) -> None:
        """The framework may ask for this call again, whoever settled it."""
        draft.note(CallOutcome(call=call.id, status=status, result=as_data(value)))

    def check_may(self, id: str, action: str) -> None:
        """A framework keeps its own account of the run, which work done behind its back would make false."""
        raise UsageError(
            f"Run {id} is driven by {self._framework}, so waypost cannot {action}. Start its program again, "
            f"or give the output of `waypost state {id}` to `waypost run --from`."
        )

"""What the loop that drives a run has said about itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from waypost._dialects import ToolCall
from waypost._effects.results import SHOWN_CHARACTERS
from waypost._effects.toolkit import Toolkit
from waypost._effects.tools import AnyTool
from waypost._journal.extensions import plugged_in
from waypost._journal.kinds import CallStatus
from waypost._journal.records import Setup
from waypost._runs.options import RunOptions
from waypost._runs.session.draft import Draft

if TYPE_CHECKING:
    import asyncio


class Driver:
    """Whoever takes the run from step to step, such as the user's loop, an `Agent` or a worker."""

    def __init__(self, options: RunOptions) -> None:
        self.policy = LoopPolicy()
        self.toolkit: Toolkit | None = None  # that it last advanced with; None if that is to be made anew
        self.has_ended = False  # its last `advance` found nothing more to do
        self.model = ""  # an Agent's `PROVIDER:NAME`, whose window is looked up if none is given
        # The run hands over by itself when its context is full.
        self.hands_over = bool(options.get("context_window") or options.get("handover_turns"))
        self.event_loop: asyncio.AbstractEventLoop | None = None  # where async tools run, if not on the shared one
        self.is_worker = False  # a worker has the run, and will take it up again when it is due
        self.is_retried = False  # and that worker tries it again after a failure
        self.shown_characters = SHOWN_CHARACTERS  # of one result
        self.on_result: Callable[[ToolCall, str, bool], None] | None = None  # hears its text, and whether it failed

    def use_model(self, model: str) -> None:
        self.model = model
        if model:
            self.hands_over = True

    def tool_named(self, name: str) -> AnyTool | None:
        return self.toolkit.by_name.get(name) if self.toolkit else None


class LoopPolicy:
    """What depends on whose loop it is. This one is for a loop that calls `advance`; an extension may bring another."""

    records_arguments = False  # of each call, which otherwise are read from the last reply

    def __init__(self, setup: Setup | None = None) -> None:
        pass

    def on_outcome(self, draft: Draft, call: ToolCall, status: CallStatus, value: Any) -> None:
        """Stage anything more that the loop needs with a call's outcome."""

    def check_may(self, id: str, action: str) -> None:
        """Raises `UsageError` if waypost must not carry the run on, or hand it over, behind that loop's back."""


def loop_policy_for(setup: Setup) -> LoopPolicy:
    kinds: list[type[LoopPolicy]] = plugged_in("loop_policy", setup) or [LoopPolicy]
    return kinds[0](setup)

"""A call on its way to an outcome.

The code that settles it commits, but never calls a user's function: it yields an `Invocation` and is sent the
`Outcome`. So the sync and the async driver share it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from blake3 import blake3

from waypost._base.text import name_some
from waypost._base.values import LEAVES
from waypost._dialects import ToolCall
from waypost._effects.access import new_call, signature_of
from waypost._effects.decide import CallFacts
from waypost._effects.invoke import Invocation, Outcome, raise_halt
from waypost._effects.toolkit import Toolkit
from waypost._effects.tools import AnyTool, BadArguments, Call, TimeLimit, is_async
from waypost._journal.kinds import EffectClass
from waypost._runs.calls.replay import forget_names_inside
from waypost._runs.session.events import tell, watchers
from waypost._runs.session.session import Session

T = TypeVar("T")
Steps = Generator[list[Invocation], list[Outcome], T]

_CUT_OFF = "The reply was cut off before this call was complete, so it was not run. Make it again, smaller if you can."


class CallJob:
    """`call.dialect` is empty if code made the call, and no model waits for the result."""

    __slots__ = ("arguments", "business", "call", "effect", "facts", "key", "signature", "tool", "undoes")

    def __init__(self, session: Session, call: ToolCall, tool: AnyTool | None, problem: str = "") -> None:
        self.call = call
        self.tool = tool
        self.effect: EffectClass = tool.effect if tool else "external"  # a tool that is missing may have done anything
        self.business = ""  # the mark of its business key, if it has one
        self.undoes = ""  # the key of the effect that it takes back
        self.arguments: dict[str, Any] = {}
        pending = session.draft.pending(call.id) if session.fold.progress.pending else None
        if pending and pending.key:
            self.key = pending.key
        elif self.effect == "read" and call.id:
            self.key = _key_of_read(session, call)
        else:
            self.key = os.urandom(16).hex()
        self.signature = signature_of(tool) if tool else None
        if self.signature and not problem:
            try:
                self.arguments = self.signature.bind(call.args) if call.dialect else call.args
            except BadArguments as error:
                problem = str(error)
        self.facts = CallFacts(tool, problem)

    def _context(self, session: Session, tool: AnyTool | None = None) -> tuple[Call, TimeLimit]:
        folder = session.workspace.path if session.workspace else None
        return new_call(session, self.key, folder, session.options.get("deps"), self.call.id, tool)

    def _fresh_arguments(self) -> dict[str, Any]:
        """A function may change its arguments. That must reach neither its next attempt nor the model's reply."""
        if LEAVES.issuperset(map(type, self.arguments.values())):
            return self.arguments
        assert self.signature
        args: dict[str, Any] = _unshared(self.call.args)
        return self.signature.bind(args) if self.call.dialect else args

    def invocation(self, session: Session) -> Invocation:
        """One attempt at the tool."""
        tool = self.tool
        signature = self.signature
        assert tool and signature
        arguments = self._fresh_arguments()
        limit = None
        if watchers:
            tell("call", session, self.call)
        if signature.call_names:
            forget_names_inside(session, self.call.id)
            context, limit = self._context(session, tool)
            arguments = arguments | dict.fromkeys(signature.call_names, context)
        return Invocation(tool.function, arguments, limit, tool.timeout, signature.is_async, tool.effect != "read")

    def ask(self, session: Session, hook: Callable[..., Any]) -> Steps[Outcome]:
        """Call the tool's `reconcile`, `approve` or `key`."""
        assert self.tool and self.signature
        context, limit = self._context(session)
        arguments = self.signature.for_hook(hook, self._fresh_arguments(), context)
        (outcome,) = yield [Invocation(hook, arguments, limit, self.tool.timeout, is_async(hook))]
        raise_halt(outcome)
        return outcome


def _key_of_read(session: Session, call: ToolCall) -> str:
    """A read has no intent to keep its key in, so that follows from what the journal has already."""
    return blake3(f"{session.run.id} {session.fold.trace} {call.id}".encode(errors="replace")).hexdigest(16)


def _unshared(value: Any) -> Any:
    """Copy the lists and dicts. Code may also pass objects, such as a client, that cannot be copied."""
    if type(value) is dict:
        return {key: _unshared(item) for key, item in value.items()}
    if type(value) is list:
        return [_unshared(item) for item in value]
    return value


def job_for(session: Session, toolkit: Toolkit, call: ToolCall) -> CallJob:
    """For an open call of the last reply."""
    progress = session.fold.progress
    tool = toolkit.by_name.get(call.tool)
    problem = ""
    if progress.ending == "cut" and call is session.draft.open_calls[-1]:
        problem = _CUT_OFF
    elif progress.setback == "refused":
        problem = "The reply was a refusal, so its calls were not run."
    elif tool is None:
        problem = f"There is no tool {call.tool!r}. The tools are: {name_some(list(toolkit.by_name), 100) or 'none'}"
    job = CallJob(session, call, tool, problem)
    job.facts.missing = tool is None
    return job

"""`Agent`: the ready-made loop, over the same calls that a loop of your own would make."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack, cast

from waypost._agent.bridge import from_thread
from waypost._agent.events import Event
from waypost._agent.file_tools import FILE_TOOLS, read_output
from waypost._agent.instructions import instructions_for
from waypost._agent.loop import Confirm, Loop, LoopSettings
from waypost._agent.models import Model, Provider
from waypost._agent.output import OutputType
from waypost._agent.shell import shell_tool
from waypost._base.errors import RunPaused, RunWaiting, UsageError
from waypost._base.text import sendable
from waypost._dialects.intake import user_parts
from waypost._dialects.prices import has_price
from waypost._effects.toolkit import Offered, Toolkit
from waypost._effects.tools import AnyTool, Call, Tool
from waypost._journal.extensions import EPISODE
from waypost._runs.access import parse_output_with, secrets_of, session_of, sync_store, with_more_secrets
from waypost._runs.api.aio import AsyncStore
from waypost._runs.api.run import Run
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView
from waypost._runs.calls.async_drive import off_loop
from waypost._runs.children.folders import FolderUse, check_folder_use
from waypost._runs.children.opening import open_child
from waypost._runs.lifecycle import open_session
from waypost._runs.options import Budget, Content, RunOptions, check_options, check_positive
from waypost._runs.session.limits import no_price
from waypost._runs.session.session import Session
from waypost._runtimes.host import HostRuntime
from waypost._runtimes.interface import CommandRunner

_SHELL_NOTICE = "Each shell command will wait for approval, unless the shell is allowed (--allow-shell)."


class AgentOptions(RunOptions, total=False):
    message: Content | None
    message_key: str | None


class Agent:
    """A model with tools. One agent can drive any number of runs, also at once.

    Args:
        model: `PROVIDER:NAME`, where the provider is `anthropic`, `openai` or `openai-responses`.
        tools: Yours. One with the name of a built-in tool replaces it. A dict is one of the provider's own
            tools, such as its web search.
        store: A `Store` or `AsyncStore`; by default `Store()`.
        system: The system prompt. A run with a workspace has a default one, and its AGENTS.md is added to either.
        output: A type that pydantic can validate. The answer must then fit it, and the result has it as `output`.
        confirm: Called in place for a call that needs approval. True approves it, False or a reason denies it,
            and None leaves it waiting.
        file_tools: Whether a run with a workspace gets the tools to read, write, edit and search it.
        shell: Whether it gets `shell`: with approval for each command (`"ask"`), without (`"allow"`), or not.
        reply_tokens: The limit on one reply.
        model_options: More parameters of the request, such as `thinking` or `reasoning`.
        client: The SDK's sync client, if its environment variables are not enough.
        retries: How often to ask again when the provider is busy, down or breaks off.
        silence_seconds: How long the provider may send nothing before it is asked again: by default 300 for
            Anthropic and 600 for the others. A timeout that is set on `client` wins.
    """

    def __init__(
        self,
        model: str | Model,
        *,
        tools: Iterable[Offered] = (),
        store: Store | AsyncStore | None = None,
        system: Any = None,
        output: Any = None,
        confirm: Confirm | None = None,
        file_tools: bool = True,
        shell: Literal["ask", "allow", "off"] = "ask",
        reply_tokens: int | None = None,
        model_options: Mapping[str, Any] | None = None,
        client: Any = None,
        retries: int = 7,
        silence_seconds: float | None = None,
    ) -> None:
        if shell not in ("ask", "allow", "off"):
            raise UsageError(f"shell is {shell!r:.60}. Use 'ask', 'allow' or 'off'.")
        check_positive("reply_tokens", reply_tokens, whole=True)
        if not isinstance(model, Model):
            model = Provider(str(model), client, silence_seconds=silence_seconds)
        parameters = dict(model_options or {})
        self._toolkit = Toolkit([*tools, *(parameters.pop("tools", None) or ())])
        self._settings = LoopSettings(
            model=model,
            model_options=parameters,
            reply_tokens=reply_tokens,
            retries=retries,
            output=None if output is None else OutputType(output),
            confirm=confirm,
        )
        self._given_store = store
        self._system = system
        self._file_tools = file_tools
        self._shell = shell

    @property
    def _store(self) -> Store:
        self._given_store = self._given_store or Store()
        store = sync_store(self._given_store)
        model = self._settings.model
        if isinstance(model, Provider) and model.secrets:  # for this agent's runs alone
            return with_more_secrets(store, model.secrets)
        return store

    def run(self, id: str, **options: Unpack[AgentOptions]) -> RunView:
        """Create or resume the run `id`, and drive it until the model has finished. The result has the `answer`.

        Takes the options of `Store.run`, and `message` and `message_key` for `Run.send`.
        Raises `RunWaiting` when it has to wait, `RunPaused` at a budget or deadline, and `ModelRefused`.
        """
        opened: list[Run] = []
        for _ in self._events(id, options, opened.append):
            pass
        return self._result(opened[0])

    def _result(self, run: Run) -> RunView:
        view = self._store.read(run.id, run.seq)
        if output := self._settings.output:
            parse_output_with(view, output.parse)
        return view

    def stream(self, id: str, **options: Unpack[AgentOptions]) -> Iterator[Event]:
        """As `run`, event by event. Waiting and pausing are events here, not exceptions."""
        return _ending_in_events(id, self._events(id, options, lambda _: None))

    async def arun(self, id: str, **options: Unpack[AgentOptions]) -> RunView:
        """As `run`. Async tools run on this event loop. If it is cancelled, the run saves and pauses first."""
        opened: list[Run] = []
        async with contextlib.aclosing(from_thread(lambda hook: self._events(id, options, hook), opened)) as events:
            async for _ in events:
                pass
        return await off_loop(lambda: self._result(opened[0]))

    def astream(self, id: str, **options: Unpack[AgentOptions]) -> AsyncIterator[Event]:
        """As `stream`, for `async for`."""
        return from_thread(lambda hook: _ending_in_events(id, self._events(id, options, hook)), [])

    def as_tool(
        self, name: str, description: str, *, folder: FolderUse | None = None, **options: Unpack[RunOptions]
    ) -> AnyTool:
        """A `delegate` tool by which another agent gives this one a `task`, and gets its answer.

        Args:
            name: The tool's.
            description: What the other model is told that it is for.
            folder: `"borrow"` or `"fork"`, as for `Call.child`. Without it, the child has no files.
            options: Of `Store.run`, for each child: a `budget`, `rules` and the like. The task is its goal.
        """
        check_options(options)
        check_folder_use(folder)

        def open_it(call: Call, options: RunOptions) -> Run:
            return self._open_child(session_of(call), call.id, folder, options)

        def delegate(call: Call, task: str) -> str:
            opened: list[Run] = []
            given = cast(AgentOptions, {**options, "goal": task})
            for _ in self._events(call.id, given, opened.append, partial(open_it, call)):
                pass
            return opened[0].answer or ""

        return Tool(delegate, effect="delegate", name=name, description=description)

    def _open_child(self, parent: Session, call_id: str, folder: FolderUse | None, options: RunOptions) -> Run:
        """A child is in its parent's store, whichever this agent was given."""
        model = self._settings.model
        secrets = dict(model.secrets) if isinstance(model, Provider) else {}
        if self._given_store:
            secrets |= secrets_of(sync_store(self._given_store))
        return Run(open_child(parent, call_id, options, folder=folder, secrets=secrets, check=_refuse_others))

    def _events(
        self,
        id: str,
        given: AgentOptions,
        on_open: Callable[[Run], None],
        as_child: Callable[[RunOptions], Run] | None = None,
    ) -> Generator[Event, None, None]:
        model = self._settings.model
        options: Any = {name: value for name, value in given.items() if value is not None}
        message = options.pop("message", None)
        key = options.pop("message_key", None)
        if message is not None:
            user_parts(message, "message", model.dialect)
        self._check_priced(options.get("budget"))
        options = {"system": self._system} | options | {"dialect": model.dialect}
        options["versions"] = {**options.get("versions", {}), "model": model.name}
        with as_child(options) if as_child else self._open(id, options) as run:
            on_open(run)
            loop = Loop(run, self._settings)
            if message is not None:
                run.send(message, key)
            if not run.messages:
                raise UsageError(f"Run {id} has nothing to do. Give it a goal or a message.")
            yield Event("start", run.id, run.turn)
            loop.review_last_reply()
            with self._runtime(run) as runtime:
                yield from self._instruct(run)
                if runtime and self._shell == "ask" and not run.turn:
                    yield Event("notice", _SHELL_NOTICE)
                yield from loop.events(self._tools_for(run, runtime))
        yield Event("done", run.answer or "", run.turn)

    def _check_priced(self, budget: Budget | None) -> None:
        name = self._settings.model.name
        if (
            isinstance(budget, Budget)
            and budget.cost
            and not has_price(name.partition(":")[2], self._settings.base_url)
        ):
            raise no_price(name)

    def _instruct(self, run: Run) -> Iterator[Event]:
        """AGENTS.md is read once for each opening, so that the provider's cache of the prompt holds."""
        output = self._settings.output
        if run.answer is not None and output is None:
            return
        text, notice = instructions_for(
            has_system=run.system is not None,
            workspace=self._project_folder(run),
            output_schema=output.schema if output else None,
        )
        session_of(run).draft.change_setup(instructions=sendable(text), typed_answer=output is not None)
        if notice:
            yield Event("notice", notice)

    def _project_folder(self, run: Run) -> Path | None:
        return run.workspace

    def _open(self, id: str, options: RunOptions) -> contextlib.AbstractContextManager[Run]:
        return Run(open_session(self._store, id, options, check=_refuse_others))

    def _file_tools_for(self, run: Run) -> list[AnyTool]:
        return [*FILE_TOOLS] if run.workspace else []

    @contextlib.contextmanager
    def _runtime(self, run: Run) -> Iterator[CommandRunner | None]:
        if run.workspace is None or self._shell == "off" or "shell" in self._toolkit.by_name:
            yield None
            return
        session = session_of(run)
        with contextlib.closing(HostRuntime(run.workspace, session.owner_tag, session.storage.secrets)) as runtime:
            yield runtime

    def _tools_for(self, run: Run, runtime: CommandRunner | None) -> list[Offered]:
        built_in: list[AnyTool] = self._file_tools_for(run) if self._file_tools else []
        if runtime:
            built_in.append(shell_tool(runtime, approve=self._shell == "ask"))
        built_in += [read_output, *run.working.tools]
        return [*self._toolkit.given, *(tool for tool in built_in if tool.name not in self._toolkit.by_name)]


def _refuse_others(session: Session) -> None:
    id = session.run.id
    if EPISODE.of(session.fold.setup) is not None:
        raise UsageError(f"Run {id} is an episode, whose commands must not run on the host. Use EpisodeAgent.")
    session.driver.policy.check_may(id, "carry it on")


def _ending_in_events(id: str, events: Iterator[Event]) -> Generator[Event, None, None]:
    try:
        yield from events
    except RunWaiting as waiting:
        if waiting.run != id:  # one that a tool drives
            raise
        yield from (Event("waiting", hold.reason, call=hold) for hold in waiting.holds)
    except RunPaused as paused:
        yield Event("paused", str(paused))

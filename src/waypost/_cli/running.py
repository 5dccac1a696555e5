"""`waypost run` and `waypost resume`."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer

from waypost._base.errors import OpenCall, RunBusy, RunNotFound, RunPaused, RunWaiting, UsageError, WaypostError
from waypost._base.media import Media
from waypost._cli import completion
from waypost._cli.app import (
    JsonOption,
    RunId,
    StoreOption,
    app,
    complain,
    new_run_id,
    open_store,
    say,
    say_json,
    spell_cost,
)
from waypost._cli.approving import ask_approval, has_terminal
from waypost._cli.fleet_handoff import awaits_workers, leave_to_workers
from waypost._cli.model_option import model_named
from waypost._cli.next_step import naming_the_next_step, this_command
from waypost._cli.progress import Progress, spell_call
from waypost._cli.run_status import summary
from waypost._cli.sandboxing import agent_for, is_sandboxed
from waypost._cli.settings import bring_back_tools, parse_policy, read_system_prompt, secrets_for, settings_for
from waypost._cli.tools_file import load_tools
from waypost._cli.wrapped_run import resume_wrapped
from waypost._journal.extensions import COMMAND, WRAPPED, CommandSettings
from waypost._runs.access import fold_of, set_secrets, setup_of, storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView, directions_of
from waypost._runs.options import Budget

if TYPE_CHECKING:
    from waypost._agent.agent import Agent
    from waypost._agent.events import Event
    from waypost._effects.tools import AnyTool

_DELEGATE_DESCRIPTION = (
    "Give a task to a sub-agent, and get its answer. It sees nothing of this conversation, so say all that it needs. "
    "It works in a copy of the files, and its changes are merged into yours when it ends; its git commits are not. "
    "Several calls in one reply run side by side."
)
Model = Annotated[
    str | None,
    typer.Option(
        metavar="PROVIDER:NAME",
        help="The model. PROVIDER is anthropic, openai or openai-responses. "
        "Or scripted:FILE.py, which needs no key: the replies come from `script` in that file.",
    ),
]
IdToStart = Annotated[
    str | None,
    typer.Option(
        "--id",
        metavar="ID",
        help="The run's id. An existing id resumes that run. Default: a new one.",
        autocompletion=completion.runs,
    ),
]
Workspace = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="The folder that the agent works in. Default: the run's last workspace, or the current folder for a "
        "new run.",
    ),
]
Tools = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE.py", help="Give the model the @waypost.tool functions of this file. May be repeated."),
]
AllowShell = Annotated[
    bool | None,
    typer.Option(
        "--allow-shell/--ask-shell", help="Whether shell commands run without approval. Default: only in a sandbox."
    ),
]
Delegate = Annotated[
    bool | None,
    typer.Option("--delegate/--no-delegate", help="Let the model give tasks to sub-agents, each a child run."),
]
Network = Annotated[bool | None, typer.Option("--network/--no-network", help="With --sandbox: allow the network.")]
Mounts = Annotated[
    list[str] | None,
    typer.Option(metavar="DIR[:TARGET]", help="With --sandbox: show this folder inside, read-only. May be repeated."),
]
RuntimeName = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="With --sandbox: the runtime, such as bubblewrap (the default), oci or runloop."),
]
System = Annotated[str | None, typer.Option(metavar="FILE", help="Read the system prompt from this file.")]
Rule = Annotated[
    list[str] | None,
    typer.Option(metavar="TEXT", help="Pin a rule, which every handover keeps word for word. May be repeated."),
]
MaxTurns = Annotated[int | None, typer.Option(min=0, metavar="N", help="Pause at N turns in all; 0 lifts the limit.")]
MaxTokens = Annotated[int | None, typer.Option(min=0, metavar="N", help="Pause at N tokens in all; 0 lifts the limit.")]
MaxCost = Annotated[
    float | None, typer.Option(min=0, metavar="DOLLARS", help="Pause at this cost in all; 0 lifts the limit.")
]
Attach = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE", help="Send the model an image or a PDF with the text. May be repeated."),
]
Deadline = Annotated[
    float | None, typer.Option(min=0, metavar="SECONDS", help="Pause after this many seconds; 0 lifts the limit.")
]
ReplyTokens = Annotated[int | None, typer.Option(min=1, metavar="N", help="The most tokens that one reply may have.")]
ToolTimeout = Annotated[
    float | None, typer.Option(min=0, metavar="SECONDS", help="The time limit for those of your tools that set none.")
]
CheckpointPolicy = Annotated[
    str | None,
    typer.Option(
        metavar="POLICY",
        help="When to checkpoint: step (the default), manual, or any of "
        "turns=N,seconds=N,decision,timeout,before=TOOL.",
    ),
]
EnvFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="Keep the values of this .env file out of the store.")
]
Secret = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Keep this environment variable's value out of the store. May be repeated."),
]
Window = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="TOKENS", help="The size of the model's context window. The run hands over before it is full."
    ),
]
HandoverTurns = Annotated[int | None, typer.Option(min=0, metavar="N", help="Hand over every N turns; 0 for never.")]
Archive = Annotated[
    str | None, typer.Option(metavar="DIR", help="At each handover, write STATE.md and the old context to this folder.")
]
Differences = Annotated[
    Literal["keep", "restore"] | None,
    typer.Option(
        help="If the workspace differs from the last checkpoint: keep its files, or restore the checkpoint's."
    ),
]
Replay = Annotated[
    bool | None,
    typer.Option("--replay", help="Let a wrapped program with no profile start afresh and repeat its commands."),
]
Wait = Annotated[
    float,
    typer.Option(min=0, metavar="SECONDS", help="If another process owns the run, wait this long for it to leave."),
]


@app.command()
def run(
    goal: Annotated[str | None, typer.Argument(metavar="[GOAL]", help="What the agent is to do, in quotes.")] = None,
    start_from: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="STATE.md",
            help="Take the goal and the working state from this file, as `waypost state` prints it.",
        ),
    ] = None,
    id: IdToStart = None,
    attach: Attach = None,
    model: Model = None,
    workspace: Workspace = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Work in a new episode of this baseline.", autocompletion=completion.baselines
        ),
    ] = None,
    sandbox: Annotated[
        bool, typer.Option("--sandbox", help="Run the shell and the file tools in a sandbox over the workspace.")
    ] = False,
    network: Network = None,
    mount: Mounts = None,
    runtime: RuntimeName = None,
    tools: Tools = None,
    allow_shell: AllowShell = None,
    delegate: Delegate = None,
    system: System = None,
    rule: Rule = None,
    max_turns: MaxTurns = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    deadline: Deadline = None,
    reply_tokens: ReplyTokens = None,
    tool_timeout: ToolTimeout = None,
    checkpoint: CheckpointPolicy = None,
    env_file: EnvFile = None,
    secret: Secret = None,
    context_window: Window = None,
    handover_turns: HandoverTurns = None,
    archive: Archive = None,
    differences: Differences = None,
    wait: Wait = 0,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Give a task to the ready-made agent, with a model you choose.

    The agent has file tools and a shell, and every step is checkpointed. It needs the provider's key in
    ANTHROPIC_API_KEY or OPENAI_API_KEY. After a kill, repeat the command with the same --id, or use `waypost resume`.

    Examples:
        waypost run "Fix the tests." --id fix --model anthropic:claude-sonnet-5-5
        waypost run "Tidy up." --model anthropic:claude-sonnet-5-5 --sandbox
    """
    given = dict(locals())
    if goal is None and start_from is None:
        raise UsageError("The run has no goal. Give one in quotes, or --from STATE.md.")
    if attach and goal is None:
        raise UsageError("--attach goes with a goal. Start the run, then use `waypost resume ID --attach FILE`.")
    given["goal"] = _with_attachments(goal, given.pop("attach"))
    given["id"] = id if id is not None else new_run_id()
    _drive(given)


@app.command()
def resume(
    id: RunId,
    message: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Send the model a follow-up, or the answer to its question.")
    ] = None,
    message_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Send the message only once for this key.")
    ] = None,
    replay: Replay = None,
    attach: Attach = None,
    model: Model = None,
    workspace: Workspace = None,
    network: Network = None,
    mount: Mounts = None,
    runtime: RuntimeName = None,
    tools: Tools = None,
    allow_shell: AllowShell = None,
    delegate: Delegate = None,
    system: System = None,
    rule: Rule = None,
    max_turns: MaxTurns = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    deadline: Deadline = None,
    reply_tokens: ReplyTokens = None,
    tool_timeout: ToolTimeout = None,
    checkpoint: CheckpointPolicy = None,
    env_file: EnvFile = None,
    secret: Secret = None,
    context_window: Window = None,
    handover_turns: HandoverTurns = None,
    archive: Archive = None,
    differences: Differences = None,
    wait: Wait = 0,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Carry on a run that has stopped, or send it a follow-up.

    This is for runs of `waypost run` and `waypost wrap`, which keep their options unless you give new ones. To resume a
    run of your own program, start that program again.

    Examples:
        waypost resume fix
        waypost resume fix --message "Try it without the cache."
        waypost resume fix --max-turns 100
    """
    given = dict(locals())
    given["message"] = _with_attachments(message, given.pop("attach"))
    _drive(given)


def _with_attachments(text: str | None, files: list[str] | None) -> str | list[str | Media] | None:
    if not files:
        return text
    attachments: list[str | Media] = [Media.from_path(file) for file in files]
    return attachments if text is None else [text, *attachments]


def _drive(given: dict[str, Any]) -> None:
    id = given["id"]
    with open_store(given["store"]) as store:
        earlier = _earlier_run(store, given)
        if earlier and WRAPPED.of(setup_of(earlier)) and "goal" not in given:
            resume_wrapped(store, earlier, given)
        if given.get("replay"):
            raise UsageError(f"--replay is for a run of `waypost wrap`, and {id} is none. Leave it out.")
        takes_over = "goal" in given or given["tools"] or given["model"]
        if earlier and not takes_over and awaits_workers(store, id):
            leave_to_workers(store, earlier, given)
            return
        if earlier is None and given["workspace"] and not os.path.lexists(os.path.expanduser(given["workspace"])):
            complain(f"There is no folder {given['workspace']} yet, so the run starts in a new, empty one.")
        progress = Progress()
        events = _start(store, given, earlier, progress)
        asks_nothing_new = earlier is not None and _asks_nothing_new(given, earlier)
        del earlier  # it holds the whole context in memory
        try:
            with naming_the_next_step(store, id):
                _report(store, id, events, progress, as_json=given["json"])
        except RunBusy:  # a finished run needs no folder to give its answer
            if not asks_nothing_new:
                raise
            view = store.read(id)
            if view.status != "done":
                raise
            if given["json"]:
                say_json(summary(view))
            else:
                say(view.answer or "")
        finally:
            if progress.has_started:
                _say_cost(store, id)


def _asks_nothing_new(given: dict[str, Any], earlier: RunView) -> bool:
    from waypost._runs.session.content import as_text

    goal = given.get("goal")
    if isinstance(goal, list):
        goal = as_text(goal)
    return goal in (None, earlier.goal) and given.get("message") is None


def _say_cost(store: Store, id: str) -> None:
    """However the run has ended. A failure here must not take the place of the one that ended it."""
    with contextlib.suppress(WaypostError, OSError):
        cost = store.read(id).cost
        if cost is not None:
            say(f"run {id}: cost {spell_cost(cost)} in all", error=True)


def _earlier_run(store: Store, given: dict[str, Any]) -> RunView | None:
    from waypost._runs.session.driver import loop_policy_for

    try:
        earlier = store.read(given["id"])
    except RunNotFound:
        if "goal" in given:  # `run` makes it, and `resume` does not
            return None
        raise
    if "goal" in given or not WRAPPED.of(setup_of(earlier)):
        loop_policy_for(setup_of(earlier)).check_may(given["id"], "carry it on")
    return earlier


def _start(store: Store, given: dict[str, Any], earlier: RunView | None, progress: Progress) -> Iterator[Event]:
    """The run's events. It is opened when the first one is asked for."""
    from waypost._agent.models import Provider

    one_at_a_time = threading.Lock()  # sub-agents ask side by side

    def confirm(call: OpenCall) -> bool | str | None:
        with one_at_a_time, progress.set_aside():
            return ask_approval(call)

    settings = settings_for(given, earlier)
    set_secrets(store, secrets_for(settings))
    model = model_named(settings["model"])
    if earlier:
        bring_back_tools(store, earlier, given, settings)
    tools, assumptions = load_tools(settings.get("tools", []))
    for tool in tools:
        tool.timeout = tool.timeout or settings.get("tool_timeout") or None
    make_agent = partial(
        agent_for(given, earlier),
        model,
        store=store,
        system=read_system_prompt(given["system"]),
        shell="allow" if settings.get("allow_shell", is_sandboxed(given, earlier)) else "ask",
        reply_tokens=settings.get("reply_tokens"),
        confirm=confirm if has_terminal() else None,
    )
    if settings.get("delegate"):
        if is_sandboxed(given, earlier):
            raise UsageError("A sub-agent's commands would run outside the sandbox. Leave --delegate out.")
        tools.append(_delegate_tool(make_agent(tools=tools), given, settings, earlier))
    agent = make_agent(tools=tools)
    if earlier is None and isinstance(model, Provider):
        model.check_key()
    workspace = given["workspace"]
    if workspace is None and not earlier and not given.get("baseline"):
        workspace = "."
    budget = Budget(
        turns=settings.get("max_turns") or None,
        tokens=settings.get("max_tokens") or None,
        seconds=settings.get("deadline") or None,
        cost=settings.get("max_cost") or None,
    )
    return agent.stream(
        given["id"],
        goal=given.get("goal"),
        start_from=given.get("start_from"),
        rules=given["rule"],
        assumptions=assumptions,
        message=given.get("message"),
        message_key=given.get("message_key"),
        workspace=workspace,
        differences=given["differences"],
        wait=given["wait"],
        policy=parse_policy(settings.get("checkpoint")),
        budget=budget,
        state_version=setup_of(earlier).state_version if earlier else None,
        context_window=settings.get("context_window"),
        handover_turns=settings.get("handover_turns") or None,
        archive=settings.get("archive"),
        _recorded=COMMAND.entry(cast(CommandSettings, settings)),
    )


def _delegate_tool(agent: Agent, given: dict[str, Any], settings: dict[str, Any], earlier: RunView | None) -> AnyTool:
    """A sub-agent has its parent's model, tools, system prompt and rules. It cannot delegate in turn."""
    has_files = earlier is None or fold_of(earlier).progress.tree is not None or given["workspace"] is not None
    return agent.as_tool(
        "delegate",
        _DELEGATE_DESCRIPTION,
        folder="fork" if has_files else None,
        system=earlier.system if earlier and not given["system"] else None,
        rules=[*(earlier.working.rules if earlier else ()), *(given["rule"] or ())],
        context_window=settings.get("context_window"),
    )


def _report(store: Store, id: str, events: Any, progress: Progress, *, as_json: bool) -> None:
    from waypost._runs.session import stopping

    stop: Exception | None = None
    try:
        stopping.take_over([signal.SIGTERM])  # also while the run is being opened
        with contextlib.closing(events):
            ending = progress.show(events)
    except (KeyboardInterrupt, SystemExit):
        if not storage_of(store).catalog.list_runs(id):
            raise RunPaused(f"Run {id} was stopped before it began. Next: {this_command()}") from None
        ending = []
        stop = RunPaused(f"Run {id} was stopped, and is saved. {directions_of(store.read(id)).carry_on()}")
    holds = [event.call for event in ending if event.call]
    if holds:
        view = store.read(id)
        stop = RunWaiting(id, holds, seq=view.seq, _directions=directions_of(view))
        for hold in holds:
            say(f"{hold.status}: {spell_call(hold, 2000)}", error=True)
    elif ending and ending[0].kind == "paused":
        stop = RunPaused(ending[0].text)
    if as_json:
        say_json(summary(store.read(id)))
    elif not stop:
        say(ending[0].text)
    if stop:
        raise stop

"""`waypost worker`, `submit`, `copy` and `servers`."""

from __future__ import annotations

import shlex
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from waypost._base.directions import Directions
from waypost._base.errors import RunPaused, UsageError, WaypostError, install_advice
from waypost._cli import completion, running
from waypost._cli.app import JsonOption, StoreOption, app, new_run_id, open_store, say, say_json
from waypost._cli.next_step import waiting_error
from waypost._cli.run_status import spell_result, summary
from waypost._cli.settings import parse_json, parse_policy, read_system_prompt, secrets_for
from waypost._cli.tools_file import load_module, load_tools
from waypost._journal.extensions import COMMAND, EPISODE
from waypost._runs.access import set_secrets, setup_of, storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView, directions_of
from waypost._runs.due import will_go_on
from waypost._runs.options import Assumption, Budget, RunOptions
from waypost._runs.worker.submitting import queue_of

if TYPE_CHECKING:
    from waypost._agent.agent import Agent
    from waypost._fleet.fleet import Fleet
    from waypost._fleet.orders import Order

_POLL_SECONDS = 0.1
TemporalOption = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="The Temporal server of a PostgreSQL store. Default: $TEMPORAL_ADDRESS, else localhost:7233.",
    ),
]
QueueOption = Annotated[str, typer.Option(metavar="NAME", help="The queue. A worker takes only the runs of its own.")]


def fleet_of(store: Store, temporal: str | None, queue: str = "default") -> Fleet:
    from waypost._fleet.fleet import Fleet

    return Fleet(store, temporal=temporal, queue=queue)


def _fleet_if_shared(store: Store, temporal: str | None, queue: str) -> Fleet | None:
    """None for a folder store, whose workers need no Temporal."""
    return fleet_of(store, temporal, queue) if storage_of(store).shared or temporal else None


@app.command()
def worker(
    model: Annotated[
        str | None, typer.Option(metavar="PROVIDER:NAME", help="The model for runs that name none.")
    ] = None,
    tools: running.Tools = None,
    allow_shell: running.AllowShell = None,
    tool_timeout: running.ToolTimeout = None,
    reply_tokens: running.ReplyTokens = None,
    checkpoint: running.CheckpointPolicy = None,
    env_file: running.EnvFile = None,
    secret: running.Secret = None,
    trust_baselines: Annotated[
        bool, typer.Option("--trust-baselines", help="Let baselines use this machine's commands, folders and secrets.")
    ] = False,
    function: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE.py:NAME", help="A Python agent that evaluations may run here. May be repeated."),
    ] = None,
    handler: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME",
            help="Call this function with the id of each run that is due, in place of the ready-made agent.",
        ),
    ] = None,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="With a folder store: exit once nothing is due.")
    ] = False,
    slots: Annotated[int, typer.Option(min=1, metavar="N", help="How many runs to work on at once.")] = 16,
    folder: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder of this worker's own, for workspaces.")
    ] = None,
    queue: QueueOption = "default",
    temporal: TemporalOption = None,
    store: StoreOption = None,
) -> None:
    """Carry on the runs that are submitted, until stopped.

    The runs get the tools that you give here. On SIGTERM the worker hands its runs back at their next checkpoints.

    Examples:
        waypost worker --model anthropic:claude-sonnet-5-5 --tools tools.py
        waypost worker --handler trips.py:trip --queue trips --until-idle
    """
    from waypost._fleet.run_driver import RunDriver, own_folder

    with open_store(store) as opened:
        fleet = _fleet_if_shared(opened, temporal, queue)
        if fleet and until_idle:
            raise UsageError("A worker on Temporal cannot tell that nothing is due. Leave --until-idle out.")
        set_secrets(opened, secrets_for({"env_file": env_file, "secret": secret or []}))

        def announce() -> None:
            say(f"Working for {opened.location}, queue {queue}, {slots} slots.", error=True)

        def work_here(handle: Callable[[str], object]) -> None:
            announce()
            opened.work(handle, queue=queue, slots=slots, until_idle=until_idle)

        if handler and (model or tools or function or folder):
            raise UsageError("A handler has its own model, tools and folders. Leave those options out.")
        if handler and fleet:
            fleet.work(handler=_load_handler(handler), slots=slots, on_ready=announce)
        elif handler:
            work_here(_load_handler(handler))
        else:
            agent_for, assumptions = _agents(model, tools or [], tool_timeout, reply_tokens, allow_shell)
            options: RunOptions = {"policy": parse_policy(checkpoint), "assumptions": assumptions}
            if fleet:
                fleet.work(
                    agent_for,
                    slots=slots,
                    folder=folder,
                    functions=function or (),
                    trust_baselines=trust_baselines,
                    on_ready=announce,
                    **options,
                )
            else:
                with own_folder(opened, folder) as runs:
                    work_here(RunDriver(opened, agent_for, runs, queue, options, trusting=trust_baselines).handle)
    say("Drained.", error=True)


def _load_handler(name: str) -> Callable[[str], object]:
    file, _, function = name.rpartition(":")
    if not file:
        raise UsageError(f"--handler {name} names no function. Write it as FILE.py:NAME.")
    found: object = getattr(load_module(file), function, None)
    if not callable(found):
        raise UsageError(f"{file} has no function {function!r}. Check the name.")
    return found


def _agents(
    model: str | None, files: list[str], tool_timeout: float | None, reply_tokens: int | None, allow_shell: bool | None
) -> tuple[Callable[[RunView], Agent], list[Assumption]]:
    """A function that makes the agent for a run, and the assumptions in the tools' files."""
    from waypost._agent.agent import Agent
    from waypost._agent.models import Provider
    from waypost._episodes.agent import EpisodeAgent

    tools, assumptions = load_tools(files)
    for tool in tools:
        tool.timeout = tool.timeout or tool_timeout or None

    @cache
    def agent_with(name: str, is_episode: bool) -> Agent:
        provider = Provider(name)
        provider.check_key()
        allowed = is_episode if allow_shell is None else allow_shell
        kind = EpisodeAgent if is_episode else Agent
        return kind(provider, tools=tools, shell="allow" if allowed else "ask", reply_tokens=reply_tokens)

    def agent_for(view: RunView) -> Agent:
        name = (COMMAND.of(setup_of(view)) or {}).get("model") or model
        if not name:
            raise UsageError(f"Run {view.id} has no model. Pass --model to `waypost submit`, or to the workers.")
        return agent_with(str(name), EPISODE.of(setup_of(view)) is not None)

    if model:
        agent_with(model, False)
    return agent_for, assumptions


@app.command()
def submit(
    goal: Annotated[
        str | None, typer.Argument(metavar="[GOAL]", help="What the agent is to do. An existing run needs none.")
    ] = None,
    id: Annotated[
        str | None,
        typer.Option(
            "--id",
            metavar="ID",
            help="The run's id. An existing id submits that run again. Default: a new one.",
            autocompletion=completion.runs,
        ),
    ] = None,
    model: running.Model = None,
    workspace: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder that has a new run's first files. Default: none.")
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Make a new run an episode of this baseline.", autocompletion=completion.baselines
        ),
    ] = None,
    system: running.System = None,
    message: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Send the model a follow-up, or the answer to its question.")
    ] = None,
    message_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Send the message only once for this key.")
    ] = None,
    rule: running.Rule = None,
    max_turns: running.MaxTurns = None,
    max_tokens: running.MaxTokens = None,
    max_cost: running.MaxCost = None,
    context_window: running.Window = None,
    handover_turns: running.HandoverTurns = None,
    env_file: running.EnvFile = None,
    secret: running.Secret = None,
    metadata: Annotated[
        str | None, typer.Option(metavar="JSON", help="For a worker's --handler: an object, as `run.metadata`.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Wait for the answer, and exit as `run` does.")] = False,
    queue: QueueOption = "default",
    temporal: TemporalOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Queue a run for the workers, and print its id.

    The run may be new, or one that has stopped. Nothing happens until a `waypost worker` takes it.

    Examples:
        waypost submit "Fix the tests." --id fix-7 --workspace . --follow
        waypost submit --id trip-8 --queue trips --metadata '{"city": "Bergen"}'
    """
    from waypost._fleet.orders import Order, check_order, checked_settings, record_order

    if goal is None and id is None:
        raise UsageError("There is nothing to submit. Give a goal in quotes, or the --id of a run.")
    id = id if id is not None else new_run_id(random_bytes=4)
    with open_store(store) as opened:
        fleet = _fleet_if_shared(opened, temporal, queue)
        set_secrets(opened, secrets_for({"env_file": env_file, "secret": secret or []}))
        order = Order(
            goal=goal,
            workspace=workspace,
            baseline=baseline,
            system=read_system_prompt(system),
            rules=rule or (),
            message=message,
            message_key=message_key,
            settings=checked_settings(model, max_turns, max_tokens, max_cost, context_window, handover_turns),
        )
        check_order(id, order)
        earlier_queue = queue_of(storage_of(opened), id)
        if earlier_queue and queue == "default":
            queue = earlier_queue
        if metadata is not None or (earlier_queue and COMMAND.of(setup_of(opened.read(id))) is None):
            _submit_to_handler(opened, id, queue, order, metadata)
        elif fleet:
            fleet._submit(id, order)  # noqa: SLF001 - the order is made and checked already
        else:
            record_order(opened, id, order)
            opened.submit(id, queue=queue)
        if follow:
            say(f"run {id}: submitted", error=True)
            view = fleet.wait(id) if fleet else _wait_here(opened, id)
            _report(view, _directions_for_workers(view, queue, temporal), as_json=json)
        elif json:
            say_json({"id": id})
        else:
            say(id)


def _submit_to_handler(store: Store, id: str, queue: str, order: Order, metadata: str | None) -> None:
    settings = order.settings
    if order.baseline or settings.keys() - {"max_turns", "max_tokens", "max_cost"}:
        raise UsageError("A handler chooses its run's model, window and sandbox itself. Leave those options out.")
    budget = Budget(turns=settings.get("max_turns"), tokens=settings.get("max_tokens"), cost=settings.get("max_cost"))
    store.submit(
        id,
        queue=queue,
        goal=order.goal,
        metadata=parse_json(metadata, "--metadata"),
        budget=budget,
        workspace=order.workspace,
        system=order.system,
        rules=order.rules,
    )
    if order.message is not None:
        store.send(id, order.message, order.message_key)


def _wait_here(store: Store, id: str) -> RunView:
    storage = storage_of(store)
    run = storage.catalog.find(id)
    while will_go_on(storage, run.number):
        time.sleep(_POLL_SECONDS)
    return store.read(id)


def _directions_for_workers(view: RunView, queue: str, temporal: str | None) -> Directions:
    directions = directions_of(view, is_with_worker=True)
    options = [*directions.options, "--follow"]
    if queue != "default":
        options += ["--queue", queue]
    if temporal:
        options += ["--temporal", temporal]
    return replace(directions, options=tuple(options))


def _report(view: RunView, directions: Directions, *, as_json: bool) -> None:
    if as_json:
        say_json(summary(view))
    elif view.status == "done":
        say(spell_result(view))
    if view.status in ("waiting", "sleeping"):
        raise waiting_error(view, directions)
    if view.status != "done":
        why = " ".join((view.checkpoint.reason or "it was cancelled").rstrip(".").split())
        stop = WaypostError if view.status == "failed" else RunPaused
        error = stop(f"Run {view.id} {'has failed' if view.status == 'failed' else 'is paused'}: {why}.")
        error.add_note(directions.carry_on())
        raise error


@app.command()
def copy(
    source: Annotated[str, typer.Argument(metavar="FROM", help="The store to copy. It is not changed.")],
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Copy every run and baseline of another store into this one.

    It copies all or nothing. Afterwards, resume each run in one store only.

    Examples:
        waypost copy ./old-store --store ./new-store
    """
    with open_store(store) as new:
        copied = new.copy_from(source)
    if json:
        say_json(copied)
    else:
        say(f"Copied to {new.location}: runs {copied.runs}, checkpoints {copied.checkpoints}, blobs {copied.blobs}.")
        say("Carry each run on in one store only: neither knows of the other's effects.")


@app.command()
def servers(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="The folder that keeps their data from one start to the next.")
    ],
) -> None:
    """Start local servers, to try a PostgreSQL store and a fleet.

    It runs PostgreSQL, an S3 server and Temporal's development server on loopback until Ctrl-C. All three must be
    installed. This is for development only.

    Examples:
        waypost servers /var/tmp/waypost-dev
    """
    try:
        from waypost._fleet.servers import PROGRAMS, Servers
        from waypost._runs.worker.embedded import draining_on_signals
    except ImportError as error:
        raise UsageError(f"The servers need {error.name}. {install_advice('postgres,temporal')}") from None

    started = Servers(Path(folder).expanduser())
    stopping = threading.Event()
    try:
        with draining_on_signals(stopping):
            started.start(*PROGRAMS)
            lines = (f"export {name}={shlex.quote(value)}\n" for name, value in started.environment.items())
            file = started.write_private("env", "".join(lines))
            say(f"The servers are up. In each shell that is to use them:\n  source {shlex.quote(str(file))}")
            while not stopping.wait(0.5):
                for name, process in started.processes.items():
                    if process.poll() is not None:
                        raise started.failure(name)
    finally:
        started.stop()

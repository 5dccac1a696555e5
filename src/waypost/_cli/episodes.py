"""`waypost episode`. Its `finish` is in `evals`."""

from __future__ import annotations

import codecs
import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, Literal

import msgspec
import typer

from waypost._base.errors import RunNotFound
from waypost._cli import completion
from waypost._cli.app import (
    JsonOption,
    StoreOption,
    YesOption,
    app,
    complain,
    confirm,
    local_time,
    open_store,
    say,
    say_json,
    say_result,
    say_table,
)
from waypost._cli.baselines import say_fields
from waypost._cli.help import Commands, Group
from waypost._cli.next_step import command_in
from waypost._cli.running import Wait
from waypost._cli.settings import recorded_secrets
from waypost._runs.access import set_secrets, setup_of, store_of

if TYPE_CHECKING:
    from waypost._episodes.collections import Episodes
    from waypost._episodes.owned import OwnedEpisode

_ABOUT = """Make, use and judge episodes: runs in a sandbox.

An episode starts from a baseline. Its workspace is checkpointed, and its sandbox is thrown away at every stop.

Examples:
    waypost episode create fix --baseline demo --verify "test -f notes"
    waypost episode exec fix -- touch notes
    waypost episode finish fix
"""
episode_app = Commands(cls=Group, no_args_is_help=True, rich_markup_mode=None, help=_ABOUT)
app.add_typer(episode_app, name="episode")

EpisodeId = Annotated[
    str,
    typer.Argument(
        metavar="ID", help="The episode's id, as `waypost episode list` lists it.", autocompletion=completion.episodes
    ),
]
_TIMED_OUT = 124
_PIPE_CLOSED = 128 + signal.SIGPIPE


@contextlib.contextmanager
def episodes_in(location: str | None, id: str | None = None) -> Iterator[Episodes]:
    """With the id of one that is to be opened, the store also keeps out what its run has named as secret."""
    from waypost._episodes.collections import Episodes

    with open_store(location) as store:
        if id is not None:
            set_secrets(store, recorded_secrets(store.read(id)))
        yield Episodes(store)


def _report(episodes: Episodes, id: str, as_json: bool) -> None:
    info = episodes.inspect(id)
    sandbox = f" in sandbox {info.runtime_id}: {info.isolation}" if info.runtime_id else ""
    text = f"Episode {id}@{info.seq} is {info.state}{sandbox}."
    if step := {"stopped": "start", "detached": "attach"}.get(info.state):
        text += f" Next: {command_in(store_of(episodes), 'episode', step, id)}"
    say_result(info, text, as_json=as_json)


def _sweep(episodes: Episodes) -> None:
    for id in episodes.sweep():
        complain(f"Ended the sandbox that a killed process left for {id}.")


def _opened(episodes: Episodes, id: str, wait: float) -> OwnedEpisode:
    from waypost._episodes.opening import open_episode

    options: Any = _as_it_was(episodes, id, wait)
    return open_episode(store_of(episodes), id, options, start=False, keep_running=True)


def _as_it_was(episodes: Episodes, id: str, wait: float) -> dict[str, Any]:
    return {"wait": wait, "state_version": setup_of(store_of(episodes).read(id)).state_version}


def _take_step(step: str, id: str, wait: float, store: str | None, as_json: bool) -> None:
    with episodes_in(store, id) as episodes:
        was = episodes.inspect(id)
        if step in ("start", "reset") or was.state != "detached" or was.workspace:  # else opening would fetch its files
            with _opened(episodes, id, wait) as episode:
                getattr(episode, step)()
        _report(episodes, id, as_json)


Patterns = list[str] | None


@episode_app.command()
def create(
    id: Annotated[str, typer.Argument(metavar="ID", help="An id for the new episode.")],
    baseline: Annotated[
        str,
        typer.Option(metavar="NAME[@DIGEST]", help="The baseline to start from.", autocompletion=completion.baselines),
    ],
    goal: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The task, for an agent that `waypost resume` starts.")
    ] = None,
    owner: Annotated[
        str | None, typer.Option(metavar="NAME", help="Record who is responsible for the episode.")
    ] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Record the revision of its input, such as a commit.")
    ] = None,
    may_change: Annotated[
        Patterns, typer.Option(metavar="PATTERN", help="Paths that it may change. May be repeated. Default: all.")
    ] = None,
    verify: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="The verifier: a command that says whether the task is done.")
    ] = None,
    verify_files: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder of files that only the verifier sees.")
    ] = None,
    verify_seconds: Annotated[float, typer.Option(metavar="SECONDS", help="The verifier's time limit.")] = 600,
    artifact: Annotated[
        Patterns, typer.Option(metavar="PATTERN", help="Files to hand out when it finishes. May be repeated.")
    ] = None,
    retain: Annotated[
        Literal["workspace", "artifacts", "nothing"], typer.Option(help="What the store keeps once it has finished.")
    ] = "workspace",
    retain_seconds: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long the store keeps that. Default: for good.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Make an episode, and leave it running.

    It runs until `waypost episode stop` or `finish`.

    Examples:
        waypost episode create a --baseline demo
        waypost episode create fix --baseline demo --verify "test -f notes"
    """
    from waypost._episodes.contract import Contract

    contract = Contract(
        owner=owner,
        revision=revision,
        may_change=may_change,
        verify=verify,
        verify_files=verify_files,
        verify_seconds=verify_seconds,
        artifacts=artifact or (),
        retain=retain,
        retain_seconds=retain_seconds,
    )
    with episodes_in(store) as episodes:
        _sweep(episodes)
        episodes.create(id, baseline=baseline, contract=contract, keep_running=True, goal=goal).close()
        _report(episodes, id, json)


@episode_app.command("exec")
def execute(
    id: EpisodeId,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="A program and its arguments.")],
    interactive: Annotated[bool, typer.Option("--stdin", "-i", help="Pass standard input on.")] = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="End the command after this long, and exit with 124.")
    ] = None,
    wait: Wait = 0,
    store: StoreOption = None,
) -> None:
    """Run a command in an episode, then checkpoint.

    It starts in the workspace. Its output and its exit code are passed on.

    Examples:
        waypost episode exec a -- sh -c 'echo hello > notes'
    """
    with episodes_in(store, id) as episodes, _opened(episodes, id, wait) as episode:
        facts = episode.facts
        if not episode.runtime_id and facts.state != "finished":
            episode.keep_running = facts.state == "running" and bool(facts.machine)
            if episode.keep_running:
                complain(f"The sandbox of {id} had ended. This is a new one, with only the saved paths.")
            else:
                complain(f"Episode {id} is {facts.state}, so this command has a sandbox to itself.")
        episode.start()
        try:
            code = episode.exec(
                command,
                stdin=sys.stdin.fileno() if interactive else b"",
                timeout=timeout,
                on_stdout=_Outlet(sys.stdout.buffer),
                on_stderr=_Outlet(sys.stderr.buffer),
            ).code
        except BrokenPipeError:  # `| head` has had enough
            code = _PIPE_CLOSED
    if code is None:
        complain(f"The command passed its time limit of {timeout:g} s, and was ended.")
    raise typer.Exit(_TIMED_OUT if code is None else code)


class _Outlet:
    """Bytes as they are, except to a terminal, which a sandbox must not be able to drive."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode if stream.isatty() else None

    def __call__(self, data: bytes) -> None:
        if self._decode:
            say(self._decode(data), error=self._stream is sys.stderr.buffer, end="")
            return
        try:
            self._stream.write(data)
            self._stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())  # for what is still in the buffer
            raise


@episode_app.command()
def start(id: EpisodeId, wait: Wait = 0, store: StoreOption = None, json: JsonOption = False) -> None:
    """Start a new sandbox on the same workspace.

    The baseline's services start too.

    Examples:
        waypost episode start a
    """
    _take_step("start", id, wait, store, json)


@episode_app.command()
def stop(id: EpisodeId, wait: Wait = 0, store: StoreOption = None, json: JsonOption = False) -> None:
    """Checkpoint, and throw the sandbox away.

    The workspace stays.

    Examples:
        waypost episode stop a
    """
    _take_step("stop", id, wait, store, json)


@episode_app.command()
def reset(id: EpisodeId, wait: Wait = 0, store: StoreOption = None, json: JsonOption = False) -> None:
    """Start again from the baseline, with a new workspace.

    The earlier checkpoints stay in the episode's history.

    Examples:
        waypost episode reset a
    """
    _take_step("reset", id, wait, store, json)


@episode_app.command()
def detach(id: EpisodeId, wait: Wait = 0, store: StoreOption = None, json: JsonOption = False) -> None:
    """Stop, and take the files off this machine.

    The store keeps them, for `waypost episode attach`.

    Examples:
        waypost episode detach a
    """
    _take_step("detach", id, wait, store, json)


@episode_app.command()
def attach(
    id: EpisodeId,
    force: Annotated[bool, typer.Option("--force", help="Take it from a machine where it was left running.")] = False,
    wait: Wait = 0,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Bring the files to this machine, and start.

    Examples:
        waypost episode attach a
    """
    with episodes_in(store, id) as episodes:
        episodes.attach(id, force=force, keep_running=True, **_as_it_was(episodes, id, wait)).close()
        _report(episodes, id, json)


@episode_app.command("inspect")
def inspect_episode(id: EpisodeId, store: StoreOption = None, json: JsonOption = False) -> None:
    """Show an episode's state, ids and contract.

    The contract is what `waypost episode create` was given: the verifier, the artifacts and what may change.

    Examples:
        waypost episode inspect a
    """
    with episodes_in(store) as episodes:
        say_fields(msgspec.structs.asdict(episodes.inspect(id)), json)


@episode_app.command("ls", hidden=True)
@episode_app.command("list")
def list_episodes(store: StoreOption = None, json: JsonOption = False) -> None:
    """List the episodes.

    It also ends any sandbox that a killed process left.

    Examples:
        waypost episode list
    """
    with episodes_in(store) as episodes:
        _sweep(episodes)
        found = episodes.list()
    if json:
        say_json(found)
    elif not found:
        say("No episodes.", error=True)
    else:
        rows = [[e.id, e.state, e.runtime_id or "-", local_time(e.time), e.baseline or "(own folder)"] for e in found]
        say_table(["ID", "STATE", "SANDBOX", "CHANGED", "BASELINE"], rows)


@episode_app.command("delete")
def delete_episode(id: EpisodeId, yes: YesOption = False, store: StoreOption = None) -> None:
    """Delete an episode, with its workspace and history.

    Its sandbox is ended. `waypost gc` then frees the space.

    Examples:
        waypost episode delete a --yes
    """
    with episodes_in(store) as episodes:
        try:
            episodes.inspect(id)
        except RunNotFound:
            episodes.verdict(id)  # retention may have left only that
        confirm(f"Delete episode {id}, with its workspace and its history?", yes)
        episodes.delete(id)
    say(f"Deleted episode {id}.")

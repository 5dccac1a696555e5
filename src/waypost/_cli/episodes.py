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
from waypost._cli.running import Wait
from waypost._cli.settings import recorded_secrets
from waypost._runs.access import set_secrets, setup_of, store_of

if TYPE_CHECKING:
    from waypost._episodes.collections import Episodes
    from waypost._episodes.owned import OwnedEpisode

episode_app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Work in sandboxes made from a baseline.")
app.add_typer(episode_app, name="episode")

EpisodeId = Annotated[str, typer.Argument(metavar="ID", help="The episode.")]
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
    runtime = f" in runtime {info.runtime_id}: {info.isolation}" if info.runtime_id else ""
    say_result(info, f"Episode {id}@{info.seq} is {info.state}{runtime}.", as_json=as_json)


def _sweep(episodes: Episodes) -> None:
    for id in episodes.sweep():
        complain(f"Ended the runtime that a killed process left for {id}.")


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
    id: EpisodeId,
    baseline: Annotated[str, typer.Option(metavar="NAME[@DIGEST]", help="What to make it from.")],
    goal: Annotated[str | None, typer.Option(metavar="TEXT", help="The task, for `waypost resume`.")] = None,
    owner: Annotated[str | None, typer.Option(metavar="NAME", help="Who answers for it.")] = None,
    revision: Annotated[str | None, typer.Option(metavar="TEXT", help="The revision of its input.")] = None,
    may_change: Annotated[Patterns, typer.Option(metavar="PATTERN", help="Paths it may change. Default: all.")] = None,
    verify: Annotated[str | None, typer.Option(metavar="COMMAND", help="Says whether it is done.")] = None,
    verify_files: Annotated[str | None, typer.Option(metavar="DIR", help="Files that only the verifier sees.")] = None,
    verify_seconds: Annotated[float, typer.Option(metavar="SECONDS", help="The verifier's time limit.")] = 600,
    artifact: Annotated[Patterns, typer.Option(metavar="PATTERN", help="Files that leave at the finish.")] = None,
    retain: Annotated[
        Literal["workspace", "artifacts", "nothing"], typer.Option(help="What is kept after the finish.")
    ] = "workspace",
    retain_seconds: Annotated[float | None, typer.Option(metavar="SECONDS", help="And for how long.")] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Make an episode, and leave it running until `stop`."""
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
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="A program and its arguments.")],
    interactive: Annotated[bool, typer.Option("--stdin", "-i", help="Pass standard input on.")] = False,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="Then end it, and exit 124.")] = None,
    wait: Wait = 0,
    store: StoreOption = None,
) -> None:
    """Run a command in the workspace, pass on its output and exit code, and checkpoint."""
    with episodes_in(store, id) as episodes, _opened(episodes, id, wait) as episode:
        facts = episode.facts
        if not episode.runtime_id and facts.state != "finished":
            episode.keep_running = facts.state == "running" and bool(facts.machine)
            if episode.keep_running:
                complain(f"The runtime of {id} had ended. This is a new one, with only the saved paths.")
            else:
                complain(f"Episode {id} is {facts.state}, so this command has a runtime to itself.")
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
    """Make a new runtime on the same workspace, with its services."""
    _take_step("start", id, wait, store, json)


@episode_app.command()
def stop(id: EpisodeId, wait: Wait = 0, store: StoreOption = None, json: JsonOption = False) -> None:
    """Checkpoint, and throw the runtime away."""
    _take_step("stop", id, wait, store, json)


@episode_app.command()
def reset(id: EpisodeId, wait: Wait = 0, store: StoreOption = None, json: JsonOption = False) -> None:
    """Make a new runtime and a new workspace from the baseline."""
    _take_step("reset", id, wait, store, json)


@episode_app.command()
def detach(id: EpisodeId, wait: Wait = 0, store: StoreOption = None, json: JsonOption = False) -> None:
    """Stop, and take the files off this machine. The store keeps them."""
    _take_step("detach", id, wait, store, json)


@episode_app.command()
def attach(
    id: EpisodeId,
    force: Annotated[bool, typer.Option("--force", help="Take it from a machine where it was left running.")] = False,
    wait: Wait = 0,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Bring the files to this machine, and start."""
    with episodes_in(store, id) as episodes:
        episodes.attach(id, force=force, keep_running=True, **_as_it_was(episodes, id, wait)).close()
        _report(episodes, id, json)


@episode_app.command("inspect")
def inspect_episode(id: EpisodeId, store: StoreOption = None, json: JsonOption = False) -> None:
    """Show an episode's state, ids and contract."""
    with episodes_in(store) as episodes:
        say_fields(msgspec.structs.asdict(episodes.inspect(id)), json)


@episode_app.command("ls", hidden=True)
@episode_app.command("list")
def list_episodes(store: StoreOption = None, json: JsonOption = False) -> None:
    """List the episodes, and end any runtime that a killed process left."""
    with episodes_in(store) as episodes:
        _sweep(episodes)
        found = episodes.list()
    if json:
        say_json(found)
    elif not found:
        say("No episodes.", error=True)
    else:
        rows = [[e.id, e.state, e.runtime_id or "-", local_time(e.time), e.baseline or "(own folder)"] for e in found]
        say_table(["ID", "STATE", "RUNTIME", "CHANGED", "BASELINE"], rows)


@episode_app.command("delete")
def delete_episode(id: EpisodeId, yes: YesOption = False, store: StoreOption = None) -> None:
    """End the runtime, and delete the workspace and the history. `waypost gc` then frees the space."""
    with episodes_in(store) as episodes:
        try:
            episodes.inspect(id)
        except RunNotFound:
            episodes.verdict(id)  # retention may have left only that
        confirm(f"Delete episode {id}, with its workspace and its history?", yes)
        episodes.delete(id)
    say(f"Deleted episode {id}.")

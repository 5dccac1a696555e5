"""What `waypost wrap` and `waypost resume` do with a wrapped run: its settings, and the first and last lines."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

import typer

from waypost._base.errors import UsageError
from waypost._cli.app import complain, say, say_json, spell_cost
from waypost._cli.next_step import naming_the_next_step
from waypost._cli.settings import secrets_for
from waypost._journal.extensions import WRAPPED, WrapSettings
from waypost._journal.notes import AgentSession, Exchanged
from waypost._runs.access import fold_of, set_secrets, setup_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView, directions_of

if TYPE_CHECKING:
    from waypost._runs.session.session import Session
    from waypost._wrap.wrapping import Ending

# Recorded with the run, and reused unless given again.
_RECORDED = (
    *("profile", "sandbox", "mount", "env", "env_file", "secret"),
    *("max_turns", "max_tokens", "max_cost", "deadline"),
)
_ALSO_FOR_RESUME = ("id", "message", "workspace", "rule", "replay", "differences", "wait", "store", "json")


def resume_wrapped(store: Store, earlier: RunView, given: dict[str, Any]) -> NoReturn:
    fitting = (*_RECORDED, *_ALSO_FOR_RESUME)
    if stray := [name for name, value in given.items() if name not in fitting and value not in (None, [])]:
        raise UsageError(
            f"Run {earlier.id} wraps another agent, which has no use for --{stray[0].replace('_', '-')}. To change "
            f"that agent's own options, give its command again: `waypost wrap --id {shlex.quote(earlier.id)} -- ...`."
        )
    if not isinstance(given["message"], str | None):
        raise UsageError("A wrapped agent cannot be sent an attachment. Put it in the workspace, and name it.")
    start_wrapped(store, earlier, given)


def start_wrapped(store: Store, earlier: RunView | None, given: dict[str, Any]) -> NoReturn:
    """Exits with the agent's own code."""
    from waypost._wrap.opening import Order
    from waypost._wrap.wrapping import wrap as run_agent

    id = given["id"]
    settings = _settings(earlier, given)
    set_secrets(store, secrets_for(settings))
    order = Order(
        id=id,
        settings=settings,
        workspace=given["workspace"] or (None if earlier else "."),
        message=_message(earlier, settings, given),
        rules=given["rule"] or [],
        replay=bool(given["replay"]),
        differences=given["differences"],
        wait=given["wait"],
    )
    was_done = earlier is not None and earlier.status == "done"
    del earlier  # it holds the whole context in memory
    with naming_the_next_step(store, id):
        ending = run_agent(store, order, was_done=was_done, on_start=_say_start)
    view = store.read(id)
    if given.get("json"):
        from waypost._cli.run_status import summary

        say_json(summary(view))
    elif not ending.has_run and view.answer:
        say(view.answer)
    complain(_last_line(view, ending))
    raise typer.Exit(ending.exit_code)


def _settings(earlier: RunView | None, given: dict[str, Any]) -> WrapSettings:
    recorded: dict[str, Any] = dict(WRAPPED.of(setup_of(earlier)) or {}) if earlier else {}
    if earlier and not recorded and not _has_passed_gateway(earlier):
        raise UsageError(f"Run {earlier.id} was not made by `waypost wrap`. Choose another id.")
    new = {name: given[name] for name in _RECORDED if given.get(name) not in (None, [])}
    if "env_file" in new:
        new["env_file"] = os.path.abspath(new["env_file"])
    if "mount" in new:
        new["mount"] = [os.path.abspath(os.path.expanduser(text)) for text in new["mount"]]
    if new.get("profile", "").endswith(".toml") or os.sep in new.get("profile", ""):
        new["profile"] = os.path.abspath(new["profile"])
    if command := given.get("command"):
        _check_same_program(given["id"], recorded, command)
        if earlier and recorded and not given["workspace"]:
            _check_same_project(earlier, recorded["folder"])
        folder = given["workspace"] or (earlier and earlier.workspace) or "."
        new |= {"command": command, "folder": os.path.realpath(os.path.expanduser(folder))}
    settings = recorded | new
    for name in new.keys() & {"mount", "env"}:
        if not settings.get("sandbox"):
            raise UsageError(f"--{name} goes with --sandbox. Add that, or drop it.")
    return cast(WrapSettings, settings)


def _has_passed_gateway(view: RunView) -> bool:
    """An export leaves the command out, since an import must not bring a program to run."""
    return any(note.kind in (AgentSession.KIND, Exchanged.KIND) for note in fold_of(view).notes)


def _check_same_project(earlier: RunView, first_folder: str) -> None:
    """An id that is used again in another project would set the agent to work on the first one's files."""
    if earlier.workspace is None or not os.path.isdir(earlier.workspace):  # it may have been moved here
        return
    here = Path.cwd()
    for folder in (Path(earlier.workspace), Path(first_folder)):  # they differ for a fork
        if here.is_relative_to(folder) or folder.is_relative_to(here):
            return
    raise UsageError(
        f"Run {earlier.id} exists, and works in {earlier.workspace}. To work here, choose another --id. "
        f"To carry that run on, add --workspace {shlex.quote(str(earlier.workspace))}."
    )


def _check_same_program(id: str, recorded: dict[str, Any], command: list[str]) -> None:
    was = os.path.basename(recorded.get("command", command)[0])
    if was != os.path.basename(command[0]):
        raise UsageError(f"Run {id} wraps {was}, and no other agent can read its session. Choose another id.")


def _message(earlier: RunView | None, settings: WrapSettings, given: dict[str, Any]) -> str | None:
    """The same command carries the run on. One with another prompt sends that as a message."""
    from waypost._wrap.opening import profile_in

    message: str | None = given.get("message")
    if message is not None and not message.strip():
        raise UsageError("The message is empty. Give some text, or leave --message out.")
    if earlier is None or "command" not in given:
        return message
    folder = Path(settings["folder"])
    prompt = profile_in(folder, settings).prompt()
    recorded = WRAPPED.of(setup_of(earlier))
    is_new = prompt not in (earlier.goal, recorded and profile_in(folder, recorded).prompt())
    return prompt if is_new else None


def _say_start(session: Session) -> None:
    turn = session.fold.progress.turn
    began = f"goes on from turn {turn}" if turn else "has begun"
    assert session.workspace
    complain(f"Run {session.run.id} {began}. Each step is saved, with the files in {session.workspace.path}.")


def _last_line(view: RunView, ending: Ending) -> str:
    progress = fold_of(view).progress
    cost = spell_cost(progress.cost_with_children if view.cost is not None else None)
    turns = "1 turn" if view.turn == 1 else f"{view.turn} turns"
    state = {"done": "is done", "failed": "has failed"}.get(view.status, f"is {view.status}")
    ended = f"Run {view.id} {state} after {turns}{f' and {cost}' if cost else ''}."
    directions = directions_of(view)
    log = directions.command("log", view.id)
    if view.status != "done":
        return f"{ended} `{log}` lists what it did. {directions.carry_on()}"
    if ending.can_resume:
        resume = directions.command("resume", view.id, options=["--message", "TEXT"])
        return f"{ended} `{resume}` gives it more to do. Next: {log}"
    return f"{ended} Next: {log}"

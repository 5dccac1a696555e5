"""The settings that `waypost run` records with a run, and that later commands reuse."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import msgspec

from waypost._base.errors import UsageError
from waypost._base.secrets import registered
from waypost._base.text import read_typed
from waypost._cli.model_option import as_recorded
from waypost._journal.extensions import COMMAND, SUBMITTED, WRAPPED, CommandSettings
from waypost._runs.access import setup_of, storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView, directions_of
from waypost._runs.lifecycle import borrowed
from waypost._runs.options import Policy

# Recorded with the run, and reused unless given again.
_RECORDED = (
    *("model", "tools", "allow_shell", "max_turns", "max_tokens", "deadline", "reply_tokens", "tool_timeout"),
    *("checkpoint", "env_file", "secret", "context_window", "handover_turns", "archive", "max_cost", "delegate"),
)


def parse_policy(text: str | None) -> Policy | None:
    if text is None or text == "step":
        return None
    if text == "manual":
        return Policy()
    fields: dict[str, Any] = {}
    for part in text.split(","):
        match part.strip().partition("="):
            case "turns", _, count if count.isdecimal():
                fields["every_turns"] = int(count)
            case "seconds", _, count if count.replace(".", "", 1).isdecimal():
                fields["every_seconds"] = float(count)
            case "before", _, name if name:
                fields["before_tools"] = (*fields.get("before_tools", ()), name)
            case "decision", "", _:
                fields["after_decision"] = True
            case "timeout", "", _:
                fields["on_timeout"] = True
            case _:
                raise UsageError(
                    f"--checkpoint has no policy {part!r}. Use step, manual, or any of "
                    "turns=N,seconds=N,decision,timeout,before=TOOL."
                )
    return Policy(**fields)


def parse_json(text: str | None, what: str) -> Any:
    try:
        return None if text is None else msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"""{what} is not JSON: {error}. Write it as '{{"a": 1}}' or '"text"'.""") from None


def read_system_prompt(file: str | None) -> str | None:
    if not file:
        return file
    return read_typed(file, "system prompt")


def settings_for(given: dict[str, Any], earlier: RunView | None) -> dict[str, Any]:
    new = {name: given[name] for name in _RECORDED if given[name] not in (None, [])}
    for name in new.keys() & {"env_file", "archive"}:
        new[name] = os.path.abspath(new[name])
    if "model" in new:
        new["model"] = as_recorded(new["model"])
    if "tools" in new:
        new["tools"] = [os.path.abspath(file) for file in new["tools"]]
    recorded = COMMAND.of(setup_of(earlier)) if earlier else None
    settings: dict[str, Any] = {**(recorded or {}), **new}
    if "model" not in settings:
        raise UsageError(_why_no_model(earlier))
    return settings


def _why_no_model(earlier: RunView | None) -> str:
    options = "--model PROVIDER:NAME, and --tools if it has any"
    if earlier is None:
        return f"A new run needs a model. Pass {options}."
    if SUBMITTED.of(setup_of(earlier)) is not None:
        return f"Run {earlier.id} is a worker's. Give it back with `waypost submit --id {earlier.id}`."
    directions = directions_of(earlier)
    if directions.carrier in ("program", "evaluation"):
        return (
            f"Run {earlier.id} was not started by this command, which has no recorded model for it. "
            f"{directions.carry_on()} To hand it to the ready-made agent instead, pass {options}."
        )
    return f"Run {earlier.id} has no recorded model. Pass {options}."


def secrets_for(settings: Mapping[str, Any]) -> dict[str, str]:
    unset = [name for name in settings.get("secret", []) if not os.environ.get(name)]
    if unset:
        raise UsageError(f"The run keeps ${unset[0]} secret, but it is not set. Set it.")
    named = {name: os.environ[name] for name in settings.get("secret", [])}
    return registered(settings.get("env_file")) | registered(named)


def recorded_secrets(view: RunView) -> dict[str, str]:
    """Whatever a command adds to a run must leave out what the run itself would."""
    return secrets_for(COMMAND.of(setup_of(view)) or WRAPPED.of(setup_of(view)) or {})


def bring_back_tools(store: Store, earlier: RunView, given: dict[str, Any], settings: dict[str, Any]) -> None:
    """Tools that were kept in a workspace that is gone are loaded from where it is restored."""
    old = earlier.workspace
    if old is None or (old.is_dir() and any(old.iterdir())):
        return
    paths = [Path(file) for file in settings.get("tools", [])]
    if not any(path.is_relative_to(old) for path in paths):
        return
    from waypost._runs.folder.attach import attach
    from waypost._runs.folder.policy import FolderPolicy
    from waypost._workspace.workspace import checked_folder

    new = checked_folder(given["workspace"] or old, storage_of(store).folder)
    settings["tools"] = [str(new / path.relative_to(old) if path.is_relative_to(old) else path) for path in paths]
    with borrowed(
        store, earlier.id, "journal", workspace=new, differences=given["differences"], wait=given["wait"]
    ) as session:
        session.draft.extend(COMMAND, cast(CommandSettings, settings))
        session.memos[FolderPolicy].prepare(session)
        attach(session, adopt=False)

"""`waypost wrap`."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost._base.errors import RunNotFound
from waypost._cli.app import StoreOption, app, new_run_id, open_store
from waypost._cli.running import (
    Deadline,
    Differences,
    EnvFile,
    IdToStart,
    MaxCost,
    MaxTokens,
    MaxTurns,
    Mounts,
    Replay,
    Secret,
    Wait,
    Workspace,
)
from waypost._cli.wrapped_run import start_wrapped


@app.command(context_settings={"allow_interspersed_args": False})
def wrap(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The agent, as you would start it.")],
    id: IdToStart = None,
    workspace: Workspace = None,
    profile: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE",
            help="How to resume this agent: claude, codex, none, or a file of your own. Default: chosen by the "
            "program's name.",
        ),
    ] = None,
    sandbox: Annotated[
        bool | None,
        typer.Option(
            "--sandbox/--no-sandbox",
            help="Run the agent in a sandbox, which has no key and reaches only the model's provider.",
        ),
    ] = None,
    mount: Mounts = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="With --sandbox: pass this environment variable in. May be repeated."),
    ] = None,
    rule: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Pin a rule, and tell the agent. May be repeated.")
    ] = None,
    replay: Replay = None,
    max_turns: MaxTurns = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    deadline: Deadline = None,
    env_file: EnvFile = None,
    secret: Secret = None,
    differences: Differences = None,
    wait: Wait = 0,
    store: StoreOption = None,
) -> None:
    """Run Claude Code, Codex or any agent, and checkpoint each step.

    Each checkpoint holds the agent's conversation and the workspace, so you can resume, rewind and fork it. Put
    waypost's options before `--`, and the agent's command after it.

    Examples:
        waypost wrap --id fix -- claude --allowedTools=Bash,Edit -p "Fix CI."
        waypost wrap --max-turns 50 -- codex exec -s workspace-write "Fix CI."
    """
    given = dict(locals())
    given["id"] = id if id is not None else new_run_id()
    with open_store(store) as opened:
        try:
            earlier = opened.read(given["id"])
        except RunNotFound:
            earlier = None
        start_wrapped(opened, earlier, given)

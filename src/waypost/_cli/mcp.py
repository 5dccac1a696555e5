"""`waypost mcp`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from waypost._base.errors import UsageError, install_advice
from waypost._cli import completion
from waypost._cli.app import StoreOption, app, open_store


@app.command()
def mcp(
    id: Annotated[
        str | None,
        typer.Option(
            "--id",
            metavar="ID",
            help="The run's id. Default: one named after the workspace.",
            autocompletion=completion.runs,
        ),
    ] = None,
    workspace: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to checkpoint. Default: the current one.")
    ] = None,
    store: StoreOption = None,
) -> None:
    """Give an MCP client checkpoints, rewind and recall as tools.

    It also serves the run's working state. It speaks over standard input and output, so name it as a server in the
    client's settings. It needs waypost's `mcp` extra.

    Examples:
        waypost mcp --id notes --workspace .
    """
    import asyncio
    import importlib.util

    if importlib.util.find_spec("mcp") is None:
        raise UsageError(f"This command needs the MCP SDK. {install_advice('mcp')}")
    from waypost._runs.options import check_id
    from waypost.integrations._host import name_for
    from waypost.integrations._mcp_server import serve

    folder = (workspace or Path()).expanduser().resolve()
    if workspace is None and folder in (Path.home().resolve(), Path(folder.anchor)):
        raise UsageError(f"The client started waypost in {folder}, which is no project. Name one with --workspace.")
    if not folder.is_dir():
        raise UsageError(f"The workspace {folder} is not a folder. Check the path.")
    name = re.sub(r"[^\w.-]+", "-", folder.name).lstrip("-.")[:40] or "folder"
    id = check_id(f"{name}-{name_for(str(folder))[:6]}" if id is None else id)
    with open_store(store) as opened:
        asyncio.run(serve(opened, id, folder))

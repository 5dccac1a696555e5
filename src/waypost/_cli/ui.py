"""`waypost ui`."""

from __future__ import annotations

import contextlib
from importlib.util import find_spec
from typing import Annotated
from urllib.parse import urlencode

import typer

from waypost._base.errors import WaypostError, install_advice
from waypost._cli import completion
from waypost._cli.app import JsonOption, StoreOption, app, open_store, say, say_json, split
from waypost._cli.settings import recorded_secrets


@app.command()
def ui(
    reference: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID[@SEQ]]", help="Start at this run or checkpoint.", autocompletion=completion.checkpoints
        ),
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port, on 127.0.0.1. Default: a free one.")
    ] = 0,
    results: Annotated[
        list[str] | None, typer.Option(metavar="FILE.jsonl", help="Show these results of `waypost eval` too.")
    ] = None,
    open: Annotated[bool, typer.Option("--open", help="Open the viewer in your browser.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Read, follow and steer runs in the viewer, a local web page.

    It prints the viewer's URL, and serves until Ctrl-C. It needs waypost's `ui` extra.

    Examples:
        waypost ui --open
        waypost ui fix@turn:2
        waypost ui --results results.jsonl
    """
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise WaypostError(f"The viewer needs the `ui` extra. {install_advice('ui')}")
    from waypost._viewer.results import Results
    from waypost._viewer.server import Viewer

    with open_store(store) as opened, contextlib.suppress(KeyboardInterrupt):
        place = ""
        if reference is not None:
            id, at = split(reference)
            opened.read(id, at)
            place = "#" + urlencode({"run": id} | ({"at": at} if at else {}))
        viewer = Viewer(
            opened,
            port=port,
            results=Results(results or []),
            secrets_of=recorded_secrets,
        )
        url = viewer.url + place
        if json:
            say_json({"url": url}, indent=None)
        else:
            say(url)
        say("Whoever has this URL on this machine can read and steer your runs. Ctrl-C stops the viewer.", error=True)
        if open:
            import threading
            import webbrowser

            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()  # some browsers block
        viewer.serve()

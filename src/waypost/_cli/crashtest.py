"""`waypost crashtest`."""

from __future__ import annotations

import signal
import sys
from typing import Annotated

import typer

from waypost._cli.app import JsonOption, YesOption, app, confirm, say, say_result


@app.command(context_settings={"allow_interspersed_args": False})
def crashtest(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Any program that uses waypost.")],
    setup: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Resets your test doubles before each trial.")
    ] = None,
    check: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Must exit and print as it does after the clean run.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Files or other items that may differ.")
    ] = None,
    at: Annotated[list[str] | None, typer.Option(metavar="NAME:N", help="Try only this point.")] = None,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Try only N of the points.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the sample.")] = 0,
    jobs: Annotated[
        int | None,
        typer.Option("--jobs", "-j", min=1, metavar="N", help="Default: one a core; 1 with --setup or --check."),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="For one start. Default: 10 clean runs, at least 60.")
    ] = None,
    folder: Annotated[str | None, typer.Option(metavar="DIR", help="Copy this folder, not the current one.")] = None,
    replies: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep the model's replies here, and replay those it has.")
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Keep the scratch folders.")] = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Kill a program at each fault point, restart it, and compare with a clean run. Exit code 1: a difference.

    Each trial has a scratch store and a copy of this folder, but the program's tools really run, many times.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from waypost.testing._sweep import Sweep

    sweep = Sweep(
        command,
        {
            "folder": folder,
            "setup": setup,
            "check": check,
            "ignore": ignore or (),
            "at": at or (),
            "sample": sample,
            "seed": seed,
            "jobs": jobs,
            "timeout": timeout,
            "replies": replies,
            "keep": keep,
        },
    )
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task("Killing and restarting")

    def progress(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if not done:
            say(f"The clean run is done. Fault points to try: {total}.", error=True)
            bar.start()

    sweep.progress = progress
    sweep.consent = None if yes else lambda question: confirm(question, False)
    for number in (signal.SIGTERM, signal.SIGHUP):  # trials have sessions of their own, so they must be ended from here
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    say("The program's tools will really run, many times. Only this folder and the store are copies.", error=True)
    try:
        report = sweep.run()
    finally:
        if bar.live.is_started:
            bar.stop()
    say_result(report, str(report), as_json=json)
    raise typer.Exit(0 if report.passed else 1)

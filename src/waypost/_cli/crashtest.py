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
        str | None, typer.Option(metavar="COMMAND", help="Run this before each trial, to reset your test doubles.")
    ] = None,
    check: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND", help="Run this after each trial. It must exit and print as it does after the clean run."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Let the files or other items that match differ. May be repeated."),
    ] = None,
    at: Annotated[
        list[str] | None, typer.Option(metavar="NAME:N", help="Try only this fault point. May be repeated.")
    ] = None,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Try only N of the fault points.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed that chooses the sample.")] = 0,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs",
            "-j",
            min=1,
            metavar="N",
            help="Trials at once. Default: one a core, or 1 with --setup or --check.",
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="The time limit for one start. Default: ten times the clean run, and at least 60."
        ),
    ] = None,
    folder: Annotated[
        str | None, typer.Option(metavar="DIR", help="Give each trial a copy of this folder. Default: the current one.")
    ] = None,
    replies: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Keep the model's replies in this folder, and replay those that it has."),
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Keep the scratch folders.")] = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Check that your program survives a kill at any point.

    It runs the program once undisturbed: the clean run. Then each trial kills it at one fault point, starts it again,
    and compares the result with the clean run. The exit code is 1 if any differs.

    Each trial has a scratch store and a copy of this folder, but the program's tools really run, many times.

    Examples:
        waypost crashtest -- python agent.py
        waypost crashtest --sample 20 --yes -- python agent.py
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

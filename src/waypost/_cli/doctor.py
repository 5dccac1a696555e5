"""`waypost doctor`: which sandboxes work on this machine."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from waypost._cli.app import JsonOption, app, say, say_json

if TYPE_CHECKING:
    from waypost._runtimes.probes import RuntimeProbe


@app.command()
def doctor(
    runtimes: Annotated[
        list[str] | None, typer.Argument(metavar="[RUNTIME]...", help="The runtimes to try. Default: all local ones.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Check which runtimes can make sandboxes on this machine.

    It says how to install those that do not. It exits with 1 if a runtime that you name does not work, or if none does.

    A hosted runtime, such as runloop, is tried only if you name it, since that rents a sandbox.

    Examples:
        waypost doctor
        waypost doctor bubblewrap
    """
    from waypost._runtimes.probes import probe_each

    found = []
    for result in probe_each(runtimes or []):
        found.append(result)
        if not json:
            _say_probe(result)
    if json:
        say_json(found)
    working = [result.works for result in found]
    is_enough = all(working) if runtimes else any(working)
    if not is_enough:
        raise typer.Exit(1)


def _say_probe(result: RuntimeProbe) -> None:
    say(f"{result.runtime:<10}  {_verdict(result):<5}  {result.detail}")
    indent = " " * 19
    if result.works:
        say(f"{indent}limits: {', '.join(result.limits) or 'none'}")
    if result.fix:
        say(f"{indent}{result.fix}")
    if result.caveat:
        say(f"{indent}{result.caveat}")


def _verdict(result: RuntimeProbe) -> str:
    if not result.tried:
        return "?"
    return "works" if result.works else "no"

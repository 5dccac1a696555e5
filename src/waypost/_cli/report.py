"""`waypost report`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from waypost._base.text import name_some
from waypost._cli.app import JsonOption, app, say, say_json, say_table


@app.command()
def report(
    results: Annotated[str, typer.Argument(metavar="RESULTS.jsonl", help="A results file that `waypost eval` wrote.")],
    other: Annotated[
        str | None, typer.Argument(metavar="[OTHER.jsonl]", help="A second results file, to compare with the first.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Sum up an evaluation's results, or compare two.

    It shows pass rates with 95% intervals, the cost, and the commonest reasons for failure.

    Examples:
        waypost report results.jsonl
        waypost report before.jsonl after.jsonl
    """
    from waypost._evals import report as reports

    found = reports.report(results, other)
    if json:
        say_json(found)
        return
    for number, file in enumerate(found["files"]):
        if number:
            say("")
        _say_file(file, with_tasks=other is None)
    if other is not None:
        say("")
        _say_comparison(found["comparison"], results, other)


def _cells(name: str, figures: dict[str, Any]) -> list[str]:
    cells = [name, *(str(figures[key]) for key in ("passed", "failed", "errors"))]
    if figures["interval"]:
        low, high = figures["interval"]
        cells += [f"{figures['pass_rate']:.1%}", f"{low:.1%} to {high:.1%}", f"{figures['reward']:.2f}"]
    else:
        cells += ["-", "-", "-"]
    return [*cells, f"{figures['tokens']:,}", "-" if figures["cost"] is None else f"${figures['cost']:,.4f}"]


def _say_file(file: dict[str, Any], *, with_tasks: bool) -> None:
    total = file["total"]
    rows = [_cells(task["task"], task) for task in file["tasks"]] if with_tasks else []
    say(f"{file['results']}: {len(file['tasks'])} tasks, {total['attempts']} attempts")
    header = ["TASK", "PASSED", "FAILED", "ERRORS", "RATE", "95% INTERVAL", "REWARD", "TOKENS", "COST"]
    say_table(header, [*rows, _cells("(all)", total)])
    if total["cost_per_pass"] is not None:
        say(f"A pass cost ${total['cost_per_pass']:,.4f}.")
    if total["errors"]:
        say(f"The rates leave out {total['errors']} attempts that could not be scored.")
    if file["reasons"]:
        say("")
        reasons = [[str(r["count"]), r["status"], str(r["runs"][0]), r["reason"]] for r in file["reasons"]]
        say_table(["COUNT", "STATUS", "EXAMPLE", "REASON"], reasons)


def _say_comparison(comparison: dict[str, Any], first: str, second: str) -> None:
    low, high = comparison["interval"]
    say(
        f"{second} against {first}, on the {comparison['tasks']} tasks that both scored: "
        f"{100 * comparison['difference']:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f}; "
        f"sign test p = {comparison['p_value']:.3g})."
    )
    for key, words in (("better", "Better on"), ("worse", "Worse on"), ("unpaired", "Left out, as only one scored")):
        if comparison[key]:
            say(f"{words} {len(comparison[key])}: {name_some(comparison[key])}")

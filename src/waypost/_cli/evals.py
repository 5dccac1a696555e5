"""`waypost eval`, `waypost episode finish` and `waypost episode verdict`."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from waypost._base.errors import RunPaused, WaypostError
from waypost._base.text import name_some
from waypost._cli import completion
from waypost._cli.app import JsonOption, StoreOption, app, complain, say, say_json, say_table
from waypost._cli.episodes import EpisodeId, episode_app, episodes_in
from waypost._cli.fleet import QueueOption, TemporalOption, fleet_of
from waypost._cli.next_step import command_in, this_command
from waypost._runs.access import storage_of, store_of
from waypost._runs.api.store import Store

if TYPE_CHECKING:
    from waypost._episodes.verifier import EpisodeVerdict
    from waypost._evals.evaluation import EvaluationProgress

_MOST_ERRORS_SHOWN = 10


def _say_verdict(verdict: EpisodeVerdict, as_json: bool, *, log: bool) -> None:
    if as_json:
        say_json(verdict)
        return
    if log and verdict.log:
        say(verdict.log.rstrip("\n"))
    score = "" if verdict.score is None else f", score {verdict.score:g}"
    say(f"{verdict.episode}@{verdict.seq}: {verdict.status}{score}. {verdict.reason[:1].upper()}{verdict.reason[1:]}")
    for artifact in verdict.artifacts:
        say(f"artifact  {artifact.sha256}  {name_some([artifact.path])}")
    for path, reason in verdict.withheld.items():
        say(f"withheld  {name_some([path])} ({reason})")


@episode_app.command()
def finish(
    id: EpisodeId,
    verify_files: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder of more files that only the verifier sees.")
    ] = None,
    verify: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="The verifier, if the episode has none or is to be judged again."),
    ] = None,
    verify_seconds: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The verifier's time limit, in place of the episode's.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write the verdict and the artifacts to this new folder.")
    ] = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Stop an episode, and judge it with its verifier.

    The verifier runs in a fresh sandbox. Afterwards the store keeps only what the episode's --retain names. The exit
    code is 1 if the episode failed.

    Examples:
        waypost episode finish fix --out delivery
    """
    with episodes_in(store) as episodes:
        known = id.isprintable() and bool(storage_of(store_of(episodes)).catalog.list_runs(id))
    with episodes_in(store, id if known else None) as episodes:
        verdict = episodes.finish(id, verify=verify, verify_files=verify_files, verify_seconds=verify_seconds, out=out)
        again = command_in(store_of(episodes), "episode", "verdict", id)
    _say_verdict(verdict, json, log=verdict.status == "failed")
    if verdict.status == "failed" and not json:
        say(f"To read this again: {again}", error=True)
    raise typer.Exit(verdict.status == "failed")


@episode_app.command()
def verdict(id: EpisodeId, store: StoreOption = None, json: JsonOption = False) -> None:
    """Show why a finished episode passed or failed.

    It prints the verifier's whole log too.

    Examples:
        waypost episode verdict fix
    """
    with episodes_in(store) as episodes:
        _say_verdict(episodes.verdict(id), json, log=True)


@app.command("eval")
def evaluate(
    suite: Annotated[
        str, typer.Argument(metavar="SUITE", help="A suite's TOML file, or the folder of one or more Harbor tasks.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The results file, which gets a line for each attempt.")
    ] = Path("results.jsonl"),
    attempts: Annotated[
        int | None, typer.Option(metavar="N", help="How many attempts at each task. Default: the suite's.")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-j", metavar="N", min=1, max=256, help="How many attempts to run at once. Default: one a core."
        ),
    ] = None,
    task: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this task. May be repeated.")] = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="ID@SEQ",
            help="Fork each attempt from this checkpoint.",
            autocompletion=completion.checkpoints,
        ),
    ] = None,
    agent_name: Annotated[
        str | None,
        typer.Option(
            "--agent", metavar="NAME", help="Use this agent in place of the suite's: oracle, nop, claude-code or codex."
        ),
    ] = None,
    function: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="Use this Python function as the agent.")
    ] = None,
    command: Annotated[str | None, typer.Option(metavar="LINE", help="Use this shell command as the agent.")] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="PROVIDER:NAME", help="Use the ready-made agent with this model. With --agent, that agent's model."
        ),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option("--seconds", "--deadline", metavar="N", help="Limit the agent's time in each attempt."),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option("--tokens", "--max-tokens", metavar="N", help="Limit the agent's tokens in each attempt."),
    ] = None,
    cost: Annotated[
        float | None,
        typer.Option("--cost", "--max-cost", metavar="DOLLARS", help="Limit the agent's spending in each attempt."),
    ] = None,
    retries: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, help="How often to try an attempt again after a failure of the infrastructure."
        ),
    ] = 2,
    artifacts: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each attempt's verdict and artifacts to this folder.")
    ] = None,
    resume: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="Resume the evaluation with this id, if its results file is lost.",
            autocompletion=completion.runs,
        ),
    ] = None,
    rescore: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Judge the attempts of this results file again. No agent runs.")
    ] = None,
    runtime: Annotated[str | None, typer.Option(metavar="NAME", help="In place of the baseline's.")] = None,
    skip_unsupported: Annotated[
        bool, typer.Option("--skip-unsupported", help="Leave out the Harbor tasks that waypost cannot run.")
    ] = False,
    env_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Read secrets, such as the provider's key, from this .env file.")
    ] = None,
    fleet: Annotated[bool, typer.Option("--fleet", help="Run the attempts on workers, through Temporal.")] = False,
    queue: QueueOption = "default",
    temporal: TemporalOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Run an agent on a suite of tasks, and score each attempt.

    Each attempt is an episode, in a sandbox of its own. After a stop, repeat the command to carry on. Wrong answers
    exit with 0; it exits with 1 if some attempt could not be scored.

    Examples:
        waypost eval suite.toml --out results.jsonl --attempts 4
        waypost eval harbor-tasks --agent oracle --out oracle.jsonl
        waypost eval suite.toml --rescore results.jsonl --out rescored.jsonl
    """
    from waypost._base.secrets import PROVIDER_KEYS, read_env_file
    from waypost._evals import evaluation

    agent = {"name": agent_name, "function": function, "command": command, "model": model}
    if env_file:
        os.environ.update({name: key for name, key in read_env_file(env_file).items() if name in PROVIDER_KEYS})
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Store(store, secrets=env_file) as opened, _progress() as show:
            advice = _how_to_go_on(opened, suite, out, is_rescoring=rescore is not None)
            summary = evaluation.evaluate(
                suite,
                out=out,
                store=opened,
                fleet=fleet_of(opened, temporal, queue) if fleet else None,
                agent={kind: given for kind, given in agent.items() if given is not None},
                attempts=attempts,
                seconds=seconds,
                tokens=tokens,
                cost=cost,
                tasks=task or (),
                branch_from=source,
                jobs=jobs,
                retries=retries,
                artifacts=artifacts,
                resume=resume,
                rescore=rescore,
                runtime=runtime,
                skip_unsupported=skip_unsupported,
                on_progress=show,
            )
    except KeyboardInterrupt:
        raise RunPaused(f"The evaluation was stopped, with its progress saved. Next: {this_command()}") from None
    _say_summary(summary, json, advice)


def _how_to_go_on(store: Store, suite: str, out: Path, *, is_rescoring: bool) -> str:
    if is_rescoring:
        return f"After a change to the verifier or baseline, name another --out. To judge them again: {this_command()}"
    rescored = out.parent / f"{out.stem}-rescored{out.suffix}"
    rescore = command_in(store, "eval", suite, options=["--rescore", str(out), "--out", str(rescored)])
    return (
        "Repeating the command resumes them only if their task is unchanged. "
        "A corrected task starts over: its attempts are deleted, and the agent runs again.\n"
        f"To judge the saved work with a corrected verifier, and no agent: {rescore}\n"
        f"To resume them: {this_command()}"
    )


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[EvaluationProgress], None]]:
    """A line for each step; and on a terminal, a bar below them."""
    from rich import progress as rich
    from rich.console import Console

    columns = (rich.BarColumn(), rich.MofNCompleteColumn(), rich.TimeElapsedColumn(), rich.TimeRemainingColumn())
    bar = rich.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)

    def show(progress: EvaluationProgress) -> None:
        if progress.row:
            say(progress.message, error=True)
        else:
            complain(progress.message)
        if progress.total and sys.stderr.isatty():
            if not bar.task_ids:
                bar.add_task("", total=progress.total, completed=progress.done)
                stack.enter_context(bar)
            bar.update(bar.task_ids[0], completed=progress.done)

    with contextlib.ExitStack() as stack:
        yield show


def _say_summary(summary: dict[str, Any], as_json: bool, advice: str) -> None:
    """Print the table. Raises if an attempt has no verdict."""

    def share(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    def cells(name: str, figures: dict[str, Any]) -> list[str]:
        counts = [str(figures[key]) for key in ("passed", "failed", "errors")]
        shares = [share(value) for value in (figures["reward"], *figures["pass_at"].values())]
        return [name, *counts, *shares, f"{figures['tokens']:,}", f"{figures['seconds']:,.1f}"]

    total = summary["total"]
    errors = summary["errors"]
    if as_json:
        say_json(summary)
    else:
        header = ["TASK", "PASSED", "FAILED", "ERRORS", "REWARD", *(f"PASS@{k}" for k in total["pass_at"])]
        rows = [*(cells(task["task"], task) for task in summary["tasks"]), cells("(all)", total)]
        say_table([*header, "TOKENS", "SECONDS"], rows)
    if total["cost"] is not None and not as_json:
        say(f"The replies cost ${total['cost']:,.4f}.")
    if total["retries"]:
        complain(f"Retries after failures of the infrastructure: {total['retries']}.")
    for unscored in errors[:_MOST_ERRORS_SHOWN]:
        complain(f"{unscored['run']}: {unscored['reason']}")
    if errors:
        error = WaypostError(
            f"{len(errors)} of {total['attempts']} attempts could not be scored, and the table leaves them out."
        )
        error.add_note(advice)
        raise error

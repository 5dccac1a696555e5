"""`waypost demo`: a long task on real files, really killed, resumed and checked. Only the model is scripted."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from waypost._base.directions import command_line
from waypost._base.errors import UsageError, WaypostError
from waypost._cli.app import JsonOption, app, say, say_json
from waypost._cli.progress import Progress
from waypost._effects.tools import Call, tool
from waypost._runs.api.store import Store

if TYPE_CHECKING:
    from waypost.testing import Prompt, Reply

_RUN = "demo"
_ORDERS = {order: 500 + order * 37 % 400 for order in range(101, 114)}  # cents. Three turns each, then the answer
_TURNS = 3 * len(_ORDERS) + 1
_FATAL_TURN = 23
_FATAL_ORDER = 108
_READY = "ready to be killed\n"


@app.command()
def demo(
    folder: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Work in this new or empty folder, and keep it. Default: a temporary one."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Watch a run be killed and carry on, with no key.

    A scripted agent refunds orders for 40 turns. It is killed in the middle of a payment and started again, and the
    result is checked. It uses no network.

    Examples:
        waypost demo
        waypost demo --folder demo
    """
    import tempfile

    def tell(text: str) -> None:
        say(text, error=json)

    with contextlib.nullcontext(folder) if folder else tempfile.TemporaryDirectory(prefix="waypost-demo-") as place:
        root = Path(place).absolute()
        _lay_out(root)
        tell(f"An agent refunds {len(_ORDERS)} orders in {_TURNS} turns, in {root}.")
        tell("The model is scripted and the bank is a folder. The loop, the store, the files and the kill are real.\n")
        _start_worker(root, kill=True)
        with Store(root / "store") as store:
            killed_in = store.read(_RUN).turn
        torn = (root / "workspace/books.csv").read_text().splitlines()[-1]
        tell(f"\nSIGKILL in turn {killed_in}. The bank has paid order {_FATAL_ORDER}, and the agent does not know it.")
        tell(f"The last line of books.csv is half written: {torn!r}. Starting the same program again.\n")
        _start_worker(root, kill=False)
        checks = _check(root, killed_in)
    if json:
        kept_in = root if folder else folder
        say_json({"turns": _TURNS, "killed_in_turn": killed_in, "checks": checks, "folder": kept_in})
    else:
        say("\n" + "\n".join(f"{'ok    ' if held else 'FAILED'}  {claim}" for claim, held in checks.items()))
    if not all(checks.values()):
        raise WaypostError("The demo's result is wrong, which is a bug. Run it with --folder DIR and report it.")
    if folder:
        tell(f"\nIts turns: {command_line('log', _RUN, store=str(root / 'store'))}")


def _lay_out(root: Path) -> None:
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise UsageError(f"{root} is not an empty folder. Name a new or empty one.")
    (root / "workspace/orders").mkdir(parents=True)
    (root / "bank").mkdir()
    (root / "workspace/books.csv").write_text("order,cents\n")
    for order, cents in _ORDERS.items():
        (root / f"workspace/orders/{order}.txt").write_text(f"status: returned\ncents: {cents}\n")


def _start_worker(root: Path, *, kill: bool) -> None:
    import subprocess

    stall = "stall" if kill else ""
    command = [sys.executable, "-P", "-c", f"from {__name__} import work; work()", str(root), stall]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        assert worker.stdout
        if worker.stdout.readline() == _READY:
            worker.send_signal(signal.SIGKILL)
    if kill and sys.stderr.isatty():
        print("\r\x1b[2K", end="", file=sys.stderr)  # it died with its status line up
    if worker.returncode != (-signal.SIGKILL if kill else 0):
        raise WaypostError(f"The demo's worker ended with code {worker.returncode}. Its own message is above.")


def _check(root: Path, killed_in: int) -> dict[str, bool]:
    with Store(root / "store") as store:
        run = store.read(_RUN)
    lines = [f"{order},{cents}\n" for order, cents in _ORDERS.items()]
    paid = sorted(file.read_text() for file in (root / "bank").iterdir())
    asked = (root / "model.log").read_text().split()
    books = (root / "workspace/books.csv").read_text()
    orders = [(root / f"workspace/orders/{order}.txt").read_text() for order in _ORDERS]
    return {
        f"the run was killed in turn {_FATAL_TURN} and finished in turn {_TURNS}": (
            (killed_in, run.turn, run.status) == (_FATAL_TURN, _TURNS, "done")
        ),
        "the model was asked for each turn once": asked == [str(turn + 1) for turn in range(_TURNS)],
        f"the bank paid each of the {len(_ORDERS)} orders once": paid == lines,
        "books.csv has each refund once, and no half-written line": books == "order,cents\n" + "".join(lines),
        "every order is marked as refunded": all(text.startswith("status: refunded\n") for text in orders),
        "the answer adds up the refunds from both sides of the kill": run.answer == _answer(sum(_ORDERS.values())),
    }


def _answer(cents: int) -> str:
    return f"Refunded {len(_ORDERS)} orders, {cents} cents in all."


def _script(log: Path) -> Callable[[Prompt], Reply]:
    """All that it knows of the amounts, it reads from its context."""
    from waypost.testing import Reply

    def reply(prompt: Prompt) -> Reply:
        with log.open("a") as file:
            print(prompt.turn + 1, file=file)
        done, step = divmod(prompt.turn, 3)
        if done == len(_ORDERS):
            return Reply(_answer(sum(int(text.split()[1]) for text in prompt.results if text.startswith("Paid "))))
        order = list(_ORDERS)[done]
        path = f"orders/{order}.txt"
        if step == 0:
            return Reply(calls=[("read_file", {"path": path})])
        if step == 1:
            return Reply(calls=[("refund", {"order": order, "cents": int(prompt.results[-1].split()[-1])})])
        return Reply(calls=[("edit_file", {"path": path, "old": "returned", "new": "refunded"})])

    return reply


def work() -> None:
    """The agent's process. It has no code for resuming: both starts run the same lines."""
    from waypost._agent.agent import Agent
    from waypost._cli.app import complain, report_warnings
    from waypost.testing import ScriptedModel

    root = Path(sys.argv[1])
    stall = sys.argv[2]

    @tool(effect="idempotent")
    def refund(call: Call, order: int, cents: int) -> str:
        """Pay an order back, and enter it in the books."""
        with open(root / "workspace/books.csv", "a") as books:
            print(order, end=",", file=books, flush=True)
            (root / "bank" / call.key).write_text(f"{order},{cents}\n")  # like a real one, it pays once per key
            if stall and order == _FATAL_ORDER:
                print(_READY, end="", flush=True)
                sys.stdin.read()
                sys.exit(1)  # the demo went away without killing us
            print(cents, file=books)
        return f"Paid {cents} cents."

    report_warnings()
    try:
        with Store(root / "store") as store:
            agent = Agent(ScriptedModel(_script(root / "model.log")), tools=[refund], store=store, shell="off")
            Progress().show(agent.stream(_RUN, goal="Refund every order in orders/.", workspace=root / "workspace"))
    except (WaypostError, KeyboardInterrupt) as error:
        complain(str(error) or "The demo was stopped.")
        sys.exit(1)

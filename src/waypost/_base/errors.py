"""Every error that a program may catch. A message gives the cause, then the next step.

It is one line, except that `RunWaiting` has a line for each command.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct

from waypost._base.directions import Directions


class WaypostError(Exception):
    """The base of every waypost error."""


class UsageError(WaypostError):
    """The caller asked for something that cannot be done as asked. Nothing was changed."""


class RunNotFound(UsageError):
    """The store has no run, or no checkpoint, of that name."""


class RunMoved(UsageError):
    """A decision was refused, because the run has checkpoints later than the one that was `seen`."""


class StoreDamaged(WaypostError):
    """Stored bytes fail their checksum, or are missing."""


class StoreFailed(WaypostError):
    """The store's disk has refused a read or a write."""


class StoreUnreachable(WaypostError):
    """A shared store's database or bucket has not answered for too long."""


class UnsavedChanges(WaypostError):
    """A rewind was refused, because the workspace has changes that no checkpoint holds. Nothing was changed."""


class MergeConflict(WaypostError):
    """A revert or an apply was refused, and changed nothing. `conflicts` says why, by path.

    For text files, `hunks` has the lines of both sides, between git's conflict markers.
    """

    def __init__(self, conflicts: dict[str, str], hunks: dict[str, str] | None = None) -> None:
        super().__init__(conflicts)
        self.conflicts = conflicts
        self.hunks = hunks or {}

    def __str__(self) -> str:
        named = [f"{path!r} ({why})" for path, why in self.conflicts.items()]
        more = f" and {len(named) - 40} more" if len(named) > 40 else ""
        return (
            f"Nothing was changed, because of conflicts in {', '.join(named[:40])}{more}. "
            "Make each of those as you want it, and run this again with --keep PATH for each. "
            "`waypost cat ID@turn:N PATH` prints a file as that turn left it."
        )


class RunBusy(WaypostError):
    """Another owner holds the run or its folder."""


class LeaseLost(RunBusy):
    """Another owner has taken the run over, so this one's commits are refused."""


class RunPaused(WaypostError):
    """A budget, a deadline, a cancel or `Run.pause` stopped the run. Its text says how to carry on.

    The run's progress is saved.
    """


class UnusableReplies(WaypostError):
    """The model's replies were empty, broken or cut off too often in a row. A resume asks it again.

    `setback` names what was wrong with the last one, such as `empty` or `cut`.
    """

    def __init__(self, message: str, setback: str = "") -> None:
        super().__init__(message)
        self.setback = setback


class ModelRefused(UnusableReplies):
    """The model declined, or its provider filtered the reply. None of its calls ran, and the run can be resumed."""


class ToolFailed(WaypostError):
    """Raise this in a tool that knows that its action did not happen. The model gets the message."""


class RuntimeUnavailable(WaypostError):
    """This machine cannot give the isolation, or enforce the limit, that was asked for."""


class SandboxGone(WaypostError):
    """The sandbox has ended, so it can run no more commands."""


class SandboxLost(SandboxGone):
    """A hosted sandbox has ended or cannot be reached. It is no tool's failure: resume to carry on in a new one."""


class OutsideFailed(WaypostError):
    """A command in a baseline's `outside` table failed, so a fixture on the host is not as an episode needs it."""


class Terminated(SystemExit):
    """SIGTERM, as opposed to an exit by the code that it interrupts."""


class WaitTimedOut(WaypostError, TimeoutError):
    """No signal was stored by the deadline of a `wait_for`."""


WAITS = ("timer", "signal")  # the holds that need no person


class OpenCall(Struct, frozen=True):
    """A call or a wait that has no outcome. It is a *hold*, which stops the run, unless `status` is `pending`.

    Attributes:
        id: What `resolve`, `approve` and `deny` name it by.
        tool: The tool's name.
        args: The call's arguments.
        status: `in_doubt`, `repeat`, `needs_approval`, `question` and `stale` wait for a person. `timer` and `signal`
            do not, and `pending` waits for nothing.
        reason: Why it is held.
        wake_at: Its deadline, if it has one.
        run: The descendant whose own hold it is, if it is a child's.
    """

    id: str
    tool: str
    args: Any
    status: str
    reason: str = ""
    wake_at: datetime | None = None
    run: str | None = None

    @property
    def is_hold(self) -> bool:
        """Whether it stops the run."""
        return self.status != "pending"

    @property
    def needs_person(self) -> bool:
        """Whether it is a hold that neither time nor a signal is meant to end."""
        return self.is_hold and self.status not in WAITS

    def next_step(self, run: str, *, seen: int | None = None) -> str:
        """The commands that can settle this hold, as one line of text. They name no `--store`.

        Args:
            run: The id of the run that has the hold.
            seen: A SEQ. The commands then work only while that checkpoint is the latest.
        """
        return spell_choices(self, run, Directions(run), seen)


def choices(hold: OpenCall, run: str, directions: Directions, seen: int | None) -> dict[str, str]:
    """The commands that settle a hold, each by what it is for. A word in capitals is for the user to fill in."""
    tie = [] if seen is None else ["--seen", str(seen)]

    def ruling(command: str, *options: str) -> str:
        return directions.command(command, run, hold.id, options=[*options, *tie])

    match hold.status:
        case "timer":
            return {}
        case "signal":
            return {"To send the signal": directions.command("signal", hold.run or run, hold.args["signal"])}
        case "question" if directions.carrier == "command" and not hold.run:
            return {"To answer": directions.command("resume", run, options=["--message", "ANSWER"])}
        case "question":
            return {"To answer": directions.command("send", hold.run or run, "ANSWER")}
        case "needs_approval" | "stale":
            return {"To allow it": ruling("approve"), "To refuse it": ruling("deny")}
        case "repeat":
            return {
                "To count it as done": ruling("resolve", "--done", "RESULT"),
                "To run it anyway": ruling("resolve", "--retry"),
                "To give it up": ruling("resolve", "--failed", "REASON"),
            }
        case _:
            return {
                "If it happened": ruling("resolve", "--done", "RESULT"),
                "If not, to run it again": ruling("resolve", "--retry"),
                "If not, to give it up": ruling("resolve", "--failed", "REASON"),
            }


def spell_choices(hold: OpenCall, run: str, directions: Directions, seen: int | None = None) -> str:
    commands = choices(hold, run, directions, seen).values()
    return ", or ".join(commands) or "resume it then, or leave that to a worker"


def how_to_settle(holds: Sequence[OpenCall], run: str, directions: Directions, seen: int | None) -> list[str]:
    """The lines that say what to type. They are about one hold, since settling it makes `seen` out of date."""
    settled_by_command = [hold for hold in holds if hold.status != "timer"]
    if not settled_by_command:
        return [f"It can go on once that time has come. {directions.once_due()}"]
    first = min(settled_by_command, key=lambda hold: not hold.needs_person)
    lines = [f"{purpose}: {command}" for purpose, command in choices(first, run, directions, seen).items()]
    if len(settled_by_command) > 1:
        lines.insert(0, f"Start with {first.tool} ({first.id}).")
    return lines


class RunWaiting(WaypostError):
    """The run cannot go on until its holds are settled: by a person, by a signal or by time.

    As text, it ends with the commands that settle the first of them.

    Attributes:
        run: The run's id.
        holds: The calls that it waits at.
        seq: Once the error has left the run's block: the checkpoint that the run waits at, to pass as `seen`.
    """

    def __init__(
        self, run: str, holds: Sequence[OpenCall], *, seq: int | None = None, _directions: Directions | None = None
    ) -> None:
        super().__init__(run, holds)
        self.run = run
        self.holds = list(holds)
        self.seq = seq
        self._directions = _directions or Directions(run)

    @property
    def wake_at(self) -> datetime | None:
        """The earliest deadline of its holds, if any has one."""
        return min((hold.wake_at for hold in self.holds if hold.wake_at), default=None)

    @property
    def is_sleeping(self) -> bool:
        """Whether it waits only for times and signals, and for no person."""
        return bool(self.holds) and not any(hold.needs_person for hold in self.holds)

    def __str__(self) -> str:
        held = "; ".join(" ".join(f"{hold.tool}: {hold.reason.rstrip('.')}".split()) for hold in self.holds)
        if not held.endswith("?"):
            held += "."
        cause = f"Run {self.run} {'is sleeping' if self.is_sleeping else 'waits for a person'}. {held}"
        return "\n".join([cause, *how_to_settle(self.holds, self.run, self._directions, self.seq)])


def install_advice(extras: str) -> str:
    """It names the source, since a bare `waypost[...]` would be looked for in a package registry."""
    return (
        f"Install waypost again as 'waypost[{extras}] @ SOURCE', with any other extras that you use. SOURCE is where "
        "it came from, as a git+ or file:// URL. Give that to `uv tool install` or `pipx install --force`, "
        "or in a project to `uv add` or `pip install`."
    )


def describe(error: BaseException, hide: Callable[[str], str] = str) -> str:
    """An exception as one line, with its type unless the message is ours.

    Secrets are hidden here, by `hide`: once the text is folded or cut short they can no longer be found.
    """
    text = " ".join(hide(str(error)).split())
    if isinstance(error, WaypostError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def warn(message: str) -> None:
    """Tell the user. With logging unconfigured, Python prints this on standard error."""
    import logging  # slow to import, and most runs never warn

    logging.getLogger("waypost").warning("%s", message)

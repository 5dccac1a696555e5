"""What a crash test found."""

from __future__ import annotations

from collections import Counter
from typing import Literal

from msgspec import Struct

from waypost._base.text import name_some

TrialOutcome = Literal["same", "in_doubt", "different", "missed"]
_FAILURES_IN_FULL = 10


class Trial(Struct, frozen=True, kw_only=True):
    """One kill and restart.

    Attributes:
        point: `NAME:N`, the Nth time that the program reaches the fault point NAME.
        last_checkpoint: The last one before the kill, in words.
        outcome: `same` as the clean run, `different`, or `in_doubt`; or `missed`, if the program ended without coming
            to the point.
        details: The differences, or the calls in doubt.
        reproduce: A shell command that repeats this trial.
    """

    point: str
    last_checkpoint: str
    outcome: TrialOutcome
    details: list[str]
    reproduce: str


class CrashReport(Struct, frozen=True, kw_only=True):
    """The trials of a sweep. As text, it is what `waypost crashtest` prints.

    Attributes:
        passed: Whether the program passed the crash test.
        points: How many fault points the clean run passed, whether sampled or not.
        trials: One for each point that was tried.
        misclassed: Writes in the clean run that a tool's class rules out. Each fails the sweep.
        unstable: What differs even between clean runs, and so was compared only in part.
        scratch: The trials' folder, if it was kept.
    """

    passed: bool
    points: int
    trials: list[Trial]
    misclassed: list[str]
    unstable: list[str]
    scratch: str | None

    @property
    def failures(self) -> list[Trial]:
        """The trials that ended otherwise than the run that was not killed."""
        return [trial for trial in self.trials if trial.outcome == "different"]

    @property
    def in_doubt(self) -> list[Trial]:
        """The trials that ended with a call that waits for a person."""
        return [trial for trial in self.trials if trial.outcome == "in_doubt"]

    def __str__(self) -> str:
        lines = []
        for number, trial in enumerate(self.failures):
            lines.append(f"DIFFERENT after a kill at {trial.point} ({trial.last_checkpoint})")
            shown = trial.details if number < _FAILURES_IN_FULL else [trial.details[0].partition("\n")[0]]
            lines += ["  " + detail.replace("\n", "\n    ") for detail in shown]
            lines += [f"  reproduce: {trial.reproduce}", ""]
        lines += [f"WRONG CLASS: {problem}. Change the tool, or its effect=." for problem in self.misclassed]
        lines += [f"In doubt after a kill at {t.point}: {'; '.join(t.details)}" for t in self.in_doubt]
        missed = [trial.point for trial in self.trials if trial.outcome == "missed"]
        if missed:
            lines.append(f"Not reached the second time, so not tested: {name_some(missed)}.")
        if self.unstable:
            lines.append(f"These differ between clean runs, so only steady parts count: {name_some(self.unstable)}.")
        if self.scratch:
            lines.append(f"The scratch folders are in {self.scratch}.")
        counts = Counter(trial.outcome for trial in self.trials)
        lines.append(
            f"{'Passed' if self.passed else 'Failed'}: {len(self.trials)} of {self.points} fault points tried; "
            f"{counts['same']} the same, {counts['in_doubt']} rightly in doubt, {counts['different']} different."
        )
        return "\n".join(lines)

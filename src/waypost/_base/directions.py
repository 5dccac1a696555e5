"""The command to type next, spelled so that it can be pasted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

# Who carries a run on. command: `waypost resume`. program: the user's own. nobody: it was imported, and has no model.
# person: an episode that is worked in by hand.
Carrier = Literal["command", "workers", "program", "parent", "evaluation", "nobody", "person"]


def command_line(*words: str, options: Sequence[str] = (), store: str | None = None) -> str:
    """`words` are the command and its arguments. `store` is None for the default one."""
    import shlex  # slow to import, and most runs never stop

    flags = [*options, *(() if store is None else ("--store", store))]
    if any(word.startswith("-") for word in words):
        return shlex.join(["waypost", words[0], *flags, "--", *words[1:]])
    return shlex.join(["waypost", *words, *flags])


class Directions(Struct, frozen=True):
    """How one run is carried on."""

    run: str  # for a child, the run that it descends from
    carrier: Carrier = "program"
    store: str | None = None
    options: tuple[str, ...] = ()  # what `resume` or `submit` needs, so as not to stop again at once

    def command(self, *words: str, options: Sequence[str] = ()) -> str:
        return command_line(*words, options=options, store=self.store)

    def carry_on(self) -> str:
        """For a run that has stopped, and that nothing will take up by itself."""
        match self.carrier:
            case "command":
                return f"Next: {self.command('resume', self.run, options=self.options)}"
            case "workers":
                return f"Next: {self.command('submit', options=['--id', self.run, *self.options])}"
            case "parent":
                return f"It is a child, and goes on when {self.run} does. Next: {self.command('show', self.run)}"
            case "evaluation":
                return "It is an attempt: to carry on, start its evaluation again."
            case "nobody":
                return f"Next: {self.command('resume', self.run, options=['--model', 'PROVIDER:NAME'])}"
            case "person":
                return f"Next: {self.command('episode', 'start', self.run)}"
            case "program":
                larger = ", with a larger budget" if any(flag.startswith("--max-") for flag in self.options) else ""
                return f"To carry on, start your program again{larger}."

    def once_due(self) -> str:
        """For a run whose holds are settled or over, which its workers notice by themselves."""
        return "A worker will carry the run on." if self.carrier == "workers" else self.carry_on()

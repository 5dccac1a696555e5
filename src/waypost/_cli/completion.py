"""What the shell offers for a run, a checkpoint, a held call, an episode or a baseline. Typer does the rest."""

from __future__ import annotations

import contextlib
import io
import os
import re
import signal
import time
from collections.abc import Callable
from itertools import pairwise

import typer

from waypost._journal.extensions import EPISODE
from waypost._runs.access import setup_of, storage_of
from waypost._runs.api.store import Store
from waypost._storage.existing import store_exists

REQUEST = "_WAYPOST_COMPLETE"  # the variable by which Typer's scripts ask
_PATIENCE_SECONDS = 3  # for a store that is locked or out of reach
_SORTING_SECONDS = 0.2  # for telling episodes from other runs
_PLAIN = re.compile(r"[\w@%+=:,./-]+")
_BASH_BREAKS = "@:="


def _offer(context: typer.Context, incomplete: str, find: Callable[[Store], list[str]]) -> list[str]:
    """Typer's scripts have the shell expand what they get, so a name that would need quoting is not offered."""
    typed = context.params.get("store")
    location = None if typed is None else os.path.expandvars(typed)
    if not store_exists(location):
        return []
    with Store(location) as store:
        return [name for name in find(store) if name.startswith(incomplete) and _PLAIN.fullmatch(name)]


def _run_ids(store: Store) -> list[str]:
    """The newest first."""
    return [run.id for run in reversed(storage_of(store).catalog.all_runs()) if run.id and run.head]


def _places(store: Store, id: str, typed: str) -> list[str]:
    """What may follow `ID@`. The many SEQs are offered only once a digit is typed."""
    catalog = storage_of(store).catalog
    listed = catalog.list_runs(id)
    if not listed:
        return []
    marks = [name for name, _ in catalog.marks(catalog.find(id).number)]
    places = [name.removeprefix("label:") for name in dict.fromkeys(marks) if name.startswith("label:")]
    places += [f"turn:{turn}" for turn in range(1, listed[0].turn + 1)]
    if typed.isdecimal() or not places:
        places += [str(seq) for seq in range(1, listed[0].seq + 1)]
    return places


def runs(context: typer.Context, incomplete: str) -> list[str]:
    return _offer(context, incomplete, _run_ids)


def checkpoints(context: typer.Context, incomplete: str) -> list[str]:
    """Runs; and after the `@`, that run's labels, turns and SEQs."""
    id, at_sign, typed = incomplete.partition("@")
    if not at_sign:
        return runs(context, incomplete)
    return _offer(context, incomplete, lambda store: [f"{id}@{place}" for place in _places(store, id, typed)])


def places(context: typer.Context, incomplete: str) -> list[str]:
    """The labels, turns and SEQs of the run that the command's `reference` names."""
    typed = context.params.get("reference") or next(iter(context.args), "")  # an unfinished option leaves it unparsed
    return _offer(context, incomplete, lambda store: _places(store, typed.partition("@")[0], incomplete))


def held_calls(context: typer.Context, incomplete: str) -> list[str]:
    """Of the run that the command's `id` names."""
    id = context.params.get("id") or ""
    return _offer(context, incomplete, lambda store: [call.id for call in store.read(id).open_calls if call.is_hold])


def episodes(context: typer.Context, incomplete: str) -> list[str]:
    """Only its journal says that a run is an episode. Runs that there was no time to read are offered too."""

    def find(store: Store) -> list[str]:
        ids = [id for id in _run_ids(store) if id.startswith(incomplete)]
        deadline = time.monotonic() + _SORTING_SECONDS
        return [id for id in ids if time.monotonic() > deadline or EPISODE.of(setup_of(store.read(id))) is not None]

    return _offer(context, incomplete, find)


def baselines(context: typer.Context, incomplete: str) -> list[str]:
    """Names; and after the `@`, that name's builds."""

    def find(store: Store) -> list[str]:
        builds = [root.name.removeprefix("baseline:") for root in storage_of(store).roots.list_roots("baseline:")]
        return builds if "@" in incomplete else sorted({build.partition("@")[0] for build in builds})

    return _offer(context, incomplete, find)


def typed_words() -> list[str]:
    """The command line that is being completed, roughly: enough to tell its command."""
    variable = "COMP_WORDS" if os.environ[REQUEST] == "complete_bash" else "_TYPER_COMPLETE_ARGS"
    return os.environ.get(variable, "").split()


def answer(complete: Callable[[], object]) -> int:
    """Let Typer answer the shell, and return the exit code. Any failure is an empty answer, and nothing else."""

    def give_up(*_: object) -> None:
        os._exit(1)

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_PATIENCE_SECONDS)
    for_shell = _rejoin_bash_words() if os.environ[REQUEST] == "complete_bash" else str
    printed = io.StringIO()
    code = 1
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(Exception):
        try:
            complete()
        except SystemExit as exit:
            code = 1 if exit.code else 0
    signal.alarm(0)
    for line in filter(None, printed.getvalue().splitlines()):
        print(for_shell(line))
    return code


def _rejoin_bash_words() -> Callable[[str], str]:
    """Bash cuts `ID@turn:2` and `--store=DIR` into pieces, and replaces only the last. Typer must see whole words.

    Returns the function that takes one of Typer's answers to what bash is to put in that piece's place.
    """
    pieces = os.environ.get("COMP_WORDS", "").split("\n")
    if len(pieces) == 1:
        return str
    pieces = pieces[: int(os.environ["COMP_CWORD"]) + 1]
    words = pieces[:1]
    for before, piece in pairwise(pieces):
        if _is_break(piece) or (piece and _is_break(before)):
            words[-1] += piece
        else:
            words.append(piece)
    os.environ["COMP_WORDS"] = "\n".join(words)
    os.environ["COMP_CWORD"] = str(len(words) - 1)
    if words[-1] == pieces[-1]:
        return str
    value = words[-1].partition("=")[2] if words[-1].startswith("-") else words[-1]
    replaced = "" if _is_break(pieces[-1]) else pieces[-1]
    if words[-1].endswith(f"@{replaced}"):  # bash counts an `@` as part of the piece that follows it
        replaced = f"@{replaced}"
    return lambda line: replaced + line.removeprefix(value)


def _is_break(piece: str) -> bool:
    return bool(piece) and not piece.strip(_BASH_BREAKS)

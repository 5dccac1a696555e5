"""`waypost size`, `prune`, `delete`, `gc` and `verify`."""

from __future__ import annotations

import contextlib
import re
from datetime import timedelta
from itertools import groupby
from typing import Annotated

import typer

from waypost._base.errors import StoreDamaged, UsageError
from waypost._base.text import name_some, spell_bytes
from waypost._cli import completion
from waypost._cli.app import (
    JsonOption,
    RunId,
    StoreOption,
    YesOption,
    app,
    confirm,
    open_store,
    say,
    say_json,
    say_table,
)
from waypost._cli.next_step import command_in
from waypost._runs.access import storage_of
from waypost._runs.api.store import Store
from waypost._runs.api.upkeep import locate

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
AnyRun = Annotated[
    str | None,
    typer.Argument(metavar="[ID]", help="Only this run. Default: every run.", autocompletion=completion.runs),
]


def _ranges(seqs: list[int]) -> str:
    groups = ([seq for _, seq in group] for _, group in groupby(enumerate(seqs), lambda pair: pair[1] - pair[0]))
    return name_some([str(group[0]) if len(group) == 1 else f"{group[0]}-{group[-1]}" for group in groups])


@app.command()
def size(id: AnyRun = None, store: StoreOption = None, json: JsonOption = False) -> None:
    """Show how much of the store each run takes.

    Runs share equal content. UNSHARED is the part of FILES that deleting the run would free.

    Examples:
        waypost size
    """
    with open_store(store) as opened:
        if id is not None:
            locate(opened, id, None)
        sizes = [found for found in opened.sizes() if id in (None, found.id)]
    if json:
        say_json(sizes)
    elif not sizes:
        say("No runs.", error=True)
    else:
        rows = [
            [
                s.id,
                str(s.checkpoints),
                str(s.restorable),
                *map(spell_bytes, (s.journal_bytes, s.file_bytes, s.unshared_bytes)),
            ]
            for s in sizes
        ]
        say_table(["ID", "CHECKPOINTS", "RESTORABLE", "JOURNAL", "FILES", "UNSHARED"], rows)


def _age(text: str) -> timedelta:
    match = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]+)?) ?([smhdw])", text.strip())
    if not match:
        raise UsageError(f"{text!r:.60} is not an age. Give a number with s, m, h, d or w, such as 12h or 7d.")
    return timedelta(seconds=float(match[1]) * _SECONDS[match[2]])


@app.command()
def prune(
    id: AnyRun = None,
    keep_last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep each run's last N checkpoints.")
    ] = None,
    keep_labelled: Annotated[
        bool, typer.Option("--keep-labelled", help="Keep the checkpoints that have a label.")
    ] = False,
    keep_within: Annotated[
        str | None, typer.Option(metavar="AGE", help="Keep the checkpoints younger than this, such as 12h or 7d.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be pruned, and change nothing.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Give up old checkpoints, to save space.

    A checkpoint that no --keep option keeps can no longer be rewound to or forked. Its messages and effects stay.
    `waypost gc` then frees the space.

    Examples:
        waypost prune --keep-last 20 --keep-within 7d --dry-run
        waypost prune fix --keep-last 5
    """
    within = None if keep_within is None else _age(keep_within)
    with open_store(store) as opened:
        dropped = opened.prune(
            id, keep_last=keep_last, keep_labelled=keep_labelled, keep_within=within, dry_run=dry_run
        )
    if json:
        say_json(dropped)
        return
    for name, seqs in dropped.items():
        say(f"{name}: {'would prune' if dry_run else 'pruned'} {_ranges(seqs)}")
    if not dropped:
        say("Nothing to prune.")
    elif not dry_run:
        say("`waypost gc` frees the space.")


@app.command()
def delete(id: RunId, yes: YesOption = False, store: StoreOption = None) -> None:
    """Delete a run.

    Its children go with it. Its forks, and any folder of yours, stay. `waypost gc` then erases its content.

    Examples:
        waypost delete other --yes
    """
    with open_store(store) as opened:
        run, _ = locate(opened, id, None)
        descendants = [tie.id for tie in storage_of(opened).catalog.children.descendants(run.number) if tie.id]
        too = f", with its children {name_some(descendants)}" if descendants else ""
        confirm(f"Delete run {id} and its checkpoints{too}?", yes)
        opened.delete(id)
    say(f"Deleted {id}. `waypost gc` erases its content and frees the space.")


@app.command()
def gc(store: StoreOption = None, json: JsonOption = False) -> None:
    """Erase what no run needs, and free the disk space.

    It is safe while runs are running. It exits with 1 if it could not clear up on a hosted runtime.

    Examples:
        waypost gc
    """
    with open_store(store) as opened:
        done = opened.gc()
    for id in done.expired:
        say(f"Deleted what episode {id} had retained: its time is up.", error=True)
    if json:
        say_json(done)
    else:
        sizes = f"from {spell_bytes(done.bytes_before)} to {spell_bytes(done.bytes_after)}"
        say(
            f"Removed {done.checkpoints} checkpoint(s) of deleted runs, {done.blobs} blob(s) and {done.leftovers} "
            f"leftover pack(s). The store went {sizes}."
        )
    if done.uncleared:
        raise typer.Exit(1)


@app.command()
def verify(store: StoreOption = None, json: JsonOption = False) -> None:
    """Check the store for damage.

    It checks every checksum and link. It names what is damaged, and each damaged run's last good checkpoint.

    Examples:
        waypost verify
    """
    with contextlib.suppress(StoreDamaged):  # damage that stops a restore from being finished is reported below
        open_store(store).close()
    try:
        opened = Store(store)
    except StoreDamaged as error:
        raise StoreDamaged(f"{str(error).partition('. Run `waypost verify`')[0]}. Restore a backup.") from None
    with opened:
        verdict = opened.verify()
    if json:
        say_json(verdict)
    elif verdict.ok and not (verdict.runs or verdict.blobs):
        say(f"The store {opened.location} is empty.")
    elif verdict.ok:
        say(f"All is sound: {verdict.runs} run(s), {verdict.checkpoints} checkpoint(s), {verdict.blobs} blob(s).")
    else:
        for damage in verdict.damage:
            where = f"{damage.run}@{_ranges(damage.checkpoints)}" if damage.run else "store"
            say(f"{where}: {damage.problem}")
        for id, seq in verdict.last_good.items():
            if seq is None:
                say(f"{id} has no good checkpoint left.")
            else:
                fork = command_in(opened, "fork", f"{id}@{seq}", options=["--id", "NEW"])
                say(f"The last good checkpoint of {id} is {seq}. Next: {fork}")
    if not verdict.ok:
        raise StoreDamaged("The store is damaged. Fork from the last good checkpoints, or restore a backup.")

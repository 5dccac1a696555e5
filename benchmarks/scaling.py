"""Each library call at ten times the turns, runs, forks, children, rewinds or files, in CPU time.

uv run python benchmarks/scaling.py [DIMENSION ...]

A call whose job is the same at both sizes should cost the same. One that has ten times as much to do may cost ten
times as much, and no more.
"""

import argparse
import itertools
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

from workload import call, output, reply

import waypost

FLAT, LINEAR = 2.5, 15  # the most that each kind of call may grow
NOISE_SECONDS = 0.002
names = (f"made-{number}" for number in itertools.count())


@waypost.tool(effect="external")
def fetch(turn: int) -> str:
    """Return 2 KB of text."""
    return output(turn)


@waypost.tool(effect="workspace")
def edit(call: waypost.Call, turn: int) -> str:
    """Change one file."""
    (call.workspace / "edited.py").write_text(output(turn))
    return "Edited."


@waypost.tool(effect="external")
def ping() -> str:
    """Do something that no other branch has done."""
    return "Done."


@waypost.tool(effect="delegate")
def helper(call: waypost.Call) -> str:
    """Have a child take one turn."""
    with call.child(goal="Help.") as child:
        take_turns(child, 1)
    return "Helped."


def take_turns(run, count):
    for _ in range(count):
        run.append(reply(run.turn))
        run.advance([fetch])


def start(store, folder):
    """The run `r`, whose checkpoints `before` and `after` have one edit between them."""
    with store.run("r", goal="Go.", dialect="openai", workspace=folder / "work") as run:
        take_turns(run, 3)
        run.handover()
        for label in ("before", "after"):
            run.append(call(run.turn, "edit", turn=run.turn))
            run.advance([edit])
            run.checkpoint(label)


def with_turns(store, folder, count):
    with store.run("r", goal="Go.", dialect="openai") as run:
        for _ in range(count // 100):
            take_turns(run, 100)
            run.handover()
    start(store, folder)


def with_runs(store, folder, count):
    for _ in range(count):
        with store.run(next(names), goal="Go.") as run:
            take_turns(run, 1)
    start(store, folder)


def with_forks(store, folder, count):
    store.run("r", goal="Go.", dialect="openai").close()
    for id in store.fork_many("r", count=count, hold_repeats=False):
        with store.run(id) as run:
            run.checkpoint()
    start(store, folder)


def with_children(store, folder, count):
    with store.run("r", goal="Go.", dialect="openai") as run:
        for _ in range(count):
            run.perform(next(names), helper)
    start(store, folder)


def with_rewinds(store, folder, count):
    with store.run("r", goal="Go.", dialect="openai") as run:
        for number in range(count):
            mark = run.checkpoint()
            run.checkpoint()
            run.rewind(mark)
            if not number % 30:  # as with turns: a rewind reads the present context, whose size is not the subject here
                take_turns(run, 1)
                run.handover()
    start(store, folder)


def with_files(store, folder, count):
    for number in range(count):
        path = folder / f"work/p{number // 1000}/m{number // 20}/f{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {number}\n{output(number)}")
    start(store, folder)


# What makes a store, the usual count, and the calls whose job grows with that count.
WHOLE_STORE = {"making it", "sizes", "verify", "gc", "prune", "search"}
WHOLE_RUN = {"log", "turns", "export", "export and import", "export_checkpoint", "fork and open"}
# These make a query for each rewind.
ALONG_THE_LINEAGE = {"read a turn", "show", "recall", "the last turn", "diff", "diff of a turn"}
ON_THE_FOLDER = {"resume", "rewind from outside", "preview_rewind", "restore", "revert", "files"}
DIMENSIONS = {
    "turns": (with_turns, 500, WHOLE_STORE | WHOLE_RUN),
    "runs": (with_runs, 100, WHOLE_STORE | {"runs"}),
    "forks": (with_forks, 30, WHOLE_STORE | {"runs", "export", "export and import", "export_checkpoint"}),
    "children": (with_children, 30, WHOLE_STORE | WHOLE_RUN | {"runs", "recall"}),  # too short for an index
    "rewinds": (with_rewinds, 30, WHOLE_STORE | WHOLE_RUN | ALONG_THE_LINEAGE),
    "files": (with_files, 1500, WHOLE_STORE | WHOLE_RUN - {"log", "turns"} | ON_THE_FOLDER),
}


def calls_from_outside(store, folder):
    def export_and_import():
        store.export("r", folder / "r.waypost", overwrite=True)
        with waypost.Store(folder / next(names)) as other:
            other.import_run(folder / "r.waypost")

    def fork_and_open():
        id = store.fork("r", new_id=next(names))
        store.run(id).close()
        store.delete(id)

    return {
        "read": partial(store.read, "r"),
        "read a turn": partial(store.read, "r", "turn:2"),
        "show": lambda: store.read("r").checkpoint,
        "state_md": lambda: store.read("r").state_md(),
        "recall": lambda: store.read("r").recall("Edited"),
        "files": lambda: store.read("r").files(),
        "runs": store.runs,
        "log": partial(store.log, "r"),
        "turns": partial(store.turns, "r"),
        "the last turn": partial(store.turns, "r", last=1),
        "diff": partial(store.diff, "r@before", "r@after"),
        "diff of a turn": partial(store.diff, f"r@turn:{store.read('r').turn}"),
        "search": partial(store.search, "Edited"),
        "sizes": store.sizes,
        "verify": store.verify,
        "gc": store.gc,
        "prune": partial(store.prune, keep_last=1, dry_run=True),
        "export": partial(store.export, "r", folder / "r.waypost", overwrite=True),
        "export and import": export_and_import,
        "export_checkpoint": partial(store.export_checkpoint, "r"),
        "resume": lambda: store.run("r").close(),
        "preview_rewind": partial(store.preview_rewind, "r", "before"),
        "restore": partial(store.restore, "r", "before", ["edited.py"], dry_run=True),
        "revert": partial(store.revert, "r", "after", dry_run=True),
        "rewind from outside": partial(store.rewind, "r", "after"),
        "fork and delete": lambda: store.delete(store.fork("r", new_id=next(names))),
        "fork and open": fork_and_open,
        "send": partial(store.send, "r", "Carry on."),
    }


def calls_of_the_owner(run):
    def ten_turns():
        for _ in range(10):
            run.append(call(run.turn, "ping"))
            run.advance([ping])

    def rewind():
        run.rewind(run.checkpoint())
        run.advance([])

    run.advance([])
    return {"ten turns": ten_turns, "checkpoint": run.checkpoint, "rewind": rewind, "handover": run.handover}


def cpu_seconds(work, times=3):
    spent = []
    for _ in range(times):
        began = time.process_time()
        work()
        spent.append(time.process_time() - began)
    return min(spent)


def measure(make, count, place):
    with tempfile.TemporaryDirectory(prefix="waypost-bench-", dir=place) as top, waypost.Store(f"{top}/store") as store:
        spent = {"making it": cpu_seconds(partial(make, store, Path(top), count), 1)}
        spent |= {name: cpu_seconds(work) for name, work in calls_from_outside(store, Path(top)).items()}
        with store.run("r") as run:
            return spent | {name: cpu_seconds(work) for name, work in calls_of_the_owner(run).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("dimensions", nargs="*", metavar="DIMENSION", help=f"default: all of {', '.join(DIMENSIONS)}")
    parser.add_argument("--folder", help="where to work; default: the temporary folder")
    options = parser.parse_args()
    if unknown := set(options.dimensions) - DIMENSIONS.keys():
        parser.error(f"there is no dimension {min(unknown)}. Use {', '.join(DIMENSIONS)}.")
    warnings.simplefilter("ignore")
    missed = 0
    print("| more | call | usual, ms | ten times, ms | ratio | at most | |\n|" + " --- |" * 7)
    for dimension in options.dimensions or DIMENSIONS:
        make, count, growing = DIMENSIONS[dimension]
        usual, large = (measure(make, size, options.folder) for size in (count, 10 * count))
        for name in usual:
            limit = LINEAR if name in growing else FLAT
            is_missed = large[name] > limit * usual[name] + NOISE_SECONDS
            missed += is_missed
            cells = [f"{figure:.1f}" for figure in (usual[name] * 1000, large[name] * 1000, large[name] / usual[name])]
            print("|", " | ".join(map(str, [dimension, name, *cells, limit, "**MISS**" * is_missed])), "|", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

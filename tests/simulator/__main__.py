"""Runs waypost's storage and journal over a simulated disk and clock, with faults. docs/testing-waypost.md explains it.

uv run python tests/simulator --faults 100000 --jobs 2
"""

import argparse
import contextlib
import hashlib
import logging
import math
import os
import shutil
import sys
import time
from collections import Counter
from functools import partial
from multiprocessing import get_context

from machine import SYNCS, Machine
from model import Model
from workload import Workload

from waypost import WaypostError
from waypost._runs.session.events import watchers
from waypost._storage.catalog import Catalog

FAULTS_A_SEED = 25


def remove_fence():
    """The statements still take the token, and no longer compare it."""
    create = Catalog.__init__

    def without_fence(catalog, *arguments):
        create(catalog, *arguments)
        for name, sql in vars(catalog).items():
            if name.startswith("_fenced"):
                assert "token = ?" in sql
                setattr(catalog, name, sql.replace("token = ?", "? IS NOT NULL"))

    Catalog.__init__ = without_fence


def live_one_life(seed, without, counts, story):
    """One new store, through some faults and to the end of its runs. Returns the promises that were broken."""
    root = f"/dev/shm/waypost-simulator-{without or 'whole'}-{seed}"  # its path is stored, so the seed fixes it
    shutil.rmtree(root, ignore_errors=True)
    machine = Machine(root, seed, without)
    model = Model(machine)
    workload = Workload(machine, model)
    watchers[:] = [model.hear]
    left = FAULTS_A_SEED
    try:
        while left and not model.broken:
            if machine.chance.random() < 0.85:
                machine.arm()
            operation, error = workload.operate()
            if machine.is_off:
                workload.close()
            fault = machine.recover()
            ending = f"raised {error!r:.200}" if error else "returned"
            story(f"{machine.now:.4f} {operation} met {fault or 'no fault'}, and {ending}")
            if fault:
                counts[fault] += 1
                left -= 1
                model.check(workload.store)
            if fault == "power cut":
                model.check_restart(workload.store)
        if not model.broken:
            finish(workload, model)
        for run in workload.store.runs() if model.broken else ():
            for checkpoint in workload.store.log(run.id):
                story(f"{run.id}@{checkpoint.seq} {checkpoint.kind}: {checkpoint.summary}")
    except WaypostError as error:
        model.broken.append(f"with no fault under way: {error}")
    except BaseException:
        print(f"Seed {seed} ended in an error that is not waypost's.")
        raise
    finally:
        workload.close()
        machine.disk.close()
    return model.broken


def finish(workload, model):
    try:
        workload.finish()
        model.check(workload.store)
    except WaypostError as error:
        model.broken.append(f"once the faults had stopped: {error}")


def try_seed(options, seed):
    """Returns the broken promises, the count of each fault, the story, and the CPU seconds."""
    began = time.process_time()
    counts = Counter()
    lines = []

    def story(line):
        lines.append(line)
        if options.story:
            print(line)

    broken = live_one_life(seed, options.without, counts, story)
    return broken, counts, "".join(lines), time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=FAULTS_A_SEED, help="how many to inject")
    parser.add_argument("--seed", type=int, default=0, help=f"the first; each gives {FAULTS_A_SEED} faults")
    parser.add_argument("--without", choices=[*SYNCS, "fence"], help="take this sync, or the fencing check, away")
    parser.add_argument("--story", action="store_true", help="print each operation, and waypost's warnings")
    parser.add_argument("--jobs", type=int, default=1, help="how many seeds to try at a time")
    options = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set must not differ from run to run
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    if not options.story:
        logging.disable()
    if options.without == "fence":
        remove_fence()
    digest = hashlib.sha256()
    counts = Counter()
    seconds = 0
    seeds = range(options.seed, options.seed + math.ceil(options.faults / FAULTS_A_SEED))
    with contextlib.ExitStack() as stack:
        each = map if options.jobs == 1 else stack.enter_context(get_context("fork").Pool(options.jobs)).imap
        for seed, (broken, faults, story, spent) in zip(seeds, each(partial(try_seed, options), seeds), strict=True):
            if broken:
                without = f" --without {options.without}" if options.without else ""
                again = f"uv run python tests/simulator --seed {seed} --story{without}"
                sys.exit(f"BROKEN: {broken[0]}\nTo see it again: {again}")
            digest.update(story.encode())
            counts += faults
            seconds += spent
    print(f"No promise broke in {counts.total():,} faults: {dict(counts.most_common())}")
    print(f"Story {digest.hexdigest()[:16]}")
    print(f"That is {counts.total() / seconds * 3600:,.0f} faults an hour on one core.")


main()

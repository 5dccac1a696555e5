"""The simulator finds no broken promise, and does find one when a sync or the fence is taken away."""

import pytest

from support.core import TESTS

SIMULATOR = (str(TESTS / "simulator"),)


def test_no_promise_breaks(cli):
    assert "No promise broke in 1,500 faults" in cli("--faults", 1500, program=SIMULATOR).stdout


def test_two_processes_tell_the_story_of_one(cli):
    one, two = (cli("--faults", 100, "--jobs", jobs, program=SIMULATOR).stdout.splitlines()[:2] for jobs in (1, 2))
    assert one == two and "in 100 faults" in one[0]


def test_a_seed_tells_the_same_story_again(cli):
    first, second = (cli("--seed", 7, "--story", program=SIMULATOR).stdout.splitlines()[:-1] for _ in range(2))
    assert first == second and len(first) > 25


FILES = ["log", "database", "pack", "export"]
FOLDERS = ["packs-folder", "locks-folder", "store-folder", "parent-folder", "export-folder"]


@pytest.mark.parametrize("part", [*FILES, *FOLDERS, "fence"])
def test_it_notices_what_is_taken_away(cli, part):
    complaint = cli("--without", part, "--faults", 1000, program=SIMULATOR, code=1).stderr
    assert "BROKEN" in complaint and "--seed" in complaint

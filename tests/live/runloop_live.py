"""Against the real Runloop, which costs money. No run collects this file unless it is named:

RUNLOOP_API_KEY=... uv run pytest tests/live/runloop_live.py
"""

import os

import pytest

import waypost
from waypost._episodes.rentals import rented
from waypost._runs.access import storage_of
from waypost.testing import RuntimeConformance

# Read before the fixture `isolated` takes them away.
SETTINGS = {name: value for name, value in os.environ.items() if name.startswith("RUNLOOP_")}
if not SETTINGS.get("RUNLOOP_API_KEY"):
    raise pytest.UsageError("Set RUNLOOP_API_KEY to run these tests.")


@pytest.fixture(autouse=True)
def live(isolated, monkeypatch):
    monkeypatch.delenv("RUNLOOP_BASE_URL")
    for name, value in SETTINGS.items():
        monkeypatch.setenv(name, value)


class TestRunloop(RuntimeConformance):
    runtime = "runloop"


def test_the_proofs_pass_on_an_image_and_nothing_is_left(store, tmp_path):
    file = tmp_path / "baseline.toml"
    file.write_text('name = "live"\nruntime = "runloop"\nbase = "image:debian:12"\nsetup = ["echo v1 > /etc/demo"]')
    baselines = waypost.Baselines(store)
    try:
        assert [finding.residue for finding in baselines.check(baselines.build(file))] == [[], [], []]
        assert not rented(storage_of(store), "runloop")
    finally:
        for baseline in baselines.list():
            baselines.delete(baseline)
        store.gc()

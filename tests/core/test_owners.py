"""One owner per run and per folder, and what a signal does to it. The other owner is a real process."""

import contextlib
import gc
import signal
import threading
import time

import pytest

import waypost
from support.core import call, results, resumed
from support.tools import wait_until
from waypost import RunBusy, tool

OWNER = """
import pathlib, sys, time, waypost
effect, lease = sys.argv[1], float(sys.argv[2])

@waypost.tool(effect=effect)
def slow():
    pathlib.Path("inside").touch()
    while not pathlib.Path("release").exists():
        time.sleep(0.01)
    return "landed"

asks = {"id": "c", "type": "function", "function": {"name": "slow", "arguments": "{}"}}
with waypost.Store(lease_seconds=lease).run("r", goal="Go.") as run:
    run.append({"role": "assistant", "tool_calls": [asks, asks | {"id": "d"}]})
    run.advance([slow])
"""


@pytest.fixture
def owner(cli, tmp_path):
    def start(effect="external", lease=600):
        child = cli.start(effect, lease, program=("-c", OWNER))
        wait_until((tmp_path / "inside").exists)
        return child

    return start


def test_a_live_owner_is_left_alone_and_a_dead_one_is_replaced_at_once(store, owner):
    child = owner()
    with pytest.raises(RunBusy, match=f"process {child.pid}"):
        store.run("r", wait=0.1)
    with pytest.raises(RunBusy):
        store.resolve("r", store.read("r").open_calls[0].id, retry=True)
    assert store.read("r").status == "running"
    child.kill()
    child.wait()
    assert store.read("r").status == "interrupted"
    with store.run("r") as run:
        assert [call.status for call in run.open_calls] == ["in_doubt", "pending"]


def test_the_lease_is_renewed_through_a_tool_that_outlasts_it(store, owner, tmp_path):
    def expiry():
        return store._storage.db.query("SELECT expires FROM leases")[0][0]

    child = owner(lease=3)
    first = expiry()
    wait_until(lambda: first < time.time() < expiry() - 2, "a renewal after the first lease has run out")
    with pytest.raises(RunBusy):
        store.run("r")
    (tmp_path / "release").touch()
    assert child.wait() == 0 and results(store.read("r")) == ["landed", "landed"]


def test_an_owner_that_wakes_after_its_lease_is_fenced_off(store, owner, tmp_path):
    child = owner(lease=0.5)
    # Holding the write lock makes sure that the owner is not frozen while it has it.
    with contextlib.closing(waypost.Store()) as other:
        other._storage.db.transaction(lambda: (child.send_signal(signal.SIGSTOP), time.sleep(0.2)))
    with store.run("r", wait=60) as run:
        run.state["owner"] = "new"
    seq = store.read("r").seq
    (tmp_path / "release").touch()
    child.send_signal(signal.SIGCONT)
    assert "Another owner has taken over" in child.communicate()[1]
    view = store.read("r")
    assert (view.seq, view.state, results(view)) == (seq, {"owner": "new"}, [])


def test_threads_take_turns(store):
    def count():
        for _ in range(5):
            with store.run("r", wait=120) as run:
                run.state["n"] = run.state.get("n", 0) + 1

    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert store.read("r").state == {"n": 20}


@pytest.mark.parametrize("other", [".", "inner", ".."])
def test_one_owner_per_folder(store, workspace, other):
    (folder := workspace / "project").mkdir()
    with store.run("a", workspace=folder), pytest.raises(RunBusy, match="in use by run a"):
        store.run("b", workspace=folder / other)
    assert [run.id for run in store.runs()] == ["a"]
    store.run("b", workspace=folder / other).close()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_running_effect_record_its_outcome(store, owner, tmp_path, number):
    child = owner()
    child.send_signal(number)
    assert "stopping after the running call" in child.stderr.readline()
    (tmp_path / "release").touch()
    assert child.wait() != 0
    view = store.read("r")
    assert (view.status, results(view)) == ("paused", ["landed"]) and number.name in view.checkpoint.reason
    assert [call.status for call in view.open_calls] == ["pending"]


def test_a_second_signal_stops_at_once_and_leaves_the_doubt(store, owner):
    child = owner()
    child.terminate()
    child.stderr.readline()
    child.terminate()
    assert child.wait() == 128 + signal.SIGTERM
    assert store.read("r").open_calls[0].status == "in_doubt"


def test_a_signal_does_not_wait_for_a_read(store, owner):
    child = owner("read")
    child.terminate()
    assert child.wait() == 128 + signal.SIGTERM and store.read("r").status == "paused"
    assert resumed(store, tool(effect="read", name="slow")(lambda: "again")) == "again"


def test_the_programs_own_handlers_are_kept_and_ours_are_taken_away(store):
    def own(*_):
        pass

    before = signal.getsignal(signal.SIGINT)
    previous = signal.signal(signal.SIGTERM, own)
    try:
        with store.run("r", goal="Go.") as run:
            assert call(run, tool(name="hit")(lambda: signal.raise_signal(signal.SIGTERM))) == "Done."
        assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == (own, before)
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_a_store_that_is_dropped_unclosed_lets_go_of_its_files(tmp_path):
    for number in range(5):
        waypost.Store(lease_seconds=0.2).run(f"r{number}").close()
    wait_until(lambda: gc.collect() >= 0 and not any((tmp_path / "store/locks").iterdir()))


def test_a_last_heartbeat_does_not_open_a_closed_store_again(tmp_path):
    store = waypost.Store(tmp_path / "other", lease_seconds=1)
    hearts = []
    is_closing = threading.Event()

    def slow_beat(runs):
        hearts.append(threading.current_thread())
        is_closing.wait()
        time.sleep(0.2)
        store._storage.leases.holders()

    store._storage.leases.on_beat = slow_beat
    with store.run("r", goal="Go."):
        wait_until(lambda: hearts)
    is_closing.set()
    store.close()
    hearts[0].join()
    assert [path.name for path in (tmp_path / "other").glob("waypost.db*")] == ["waypost.db"]


def test_a_lease_whose_commit_failed_and_yet_landed_ends_when_its_store_closes(store, monkeypatch):
    store.run("r", goal="Go.").close()
    with waypost.Store(lease_seconds=600) as unlucky:
        execute = unlucky._storage.db.execute

        def fail_after_commit(sql, *values, **options):
            changed = execute(sql, *values, **options)
            if sql == "COMMIT":
                raise waypost.StoreFailed("The log could not be folded.")
            return changed

        monkeypatch.setattr(unlucky._storage.db, "execute", fail_after_commit)
        with pytest.raises(waypost.StoreFailed):
            unlucky.run("r")
    with store.run("r") as run:
        assert run.goal == "Go."

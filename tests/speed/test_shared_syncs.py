"""Async runs on one store commit together, and each still learns the truth about its own commit."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import waypost
from support.tools import reply
from waypost._runs.access import session_of
from waypost._runs.calls import convoy
from waypost._storage.folder import DiskFull
from waypost._storage.inbox import Inbox
from waypost._storage.sqlite import SQLite

RUNS = 60


@pytest.fixture
def groups(monkeypatch):
    """The size of each group of commits. The first waits until every run has a step ready."""
    sizes, commit, submit = [], convoy.commit_together, convoy.Convoy.submit
    submitted = threading.Semaphore(0)

    def counted(storage, writes, before_sync):
        for _ in range(0 if sizes else RUNS):
            assert submitted.acquire(timeout=60)
        sizes.append(len(writes))
        commit(storage, writes, before_sync)

    monkeypatch.setattr(convoy, "commit_together", counted)
    monkeypatch.setattr(convoy.Convoy, "submit", lambda *args: submit(*args) or submitted.release())
    return sizes


def pay_at_once(store, before=lambda runs: None):
    """Each run makes one payment. Returns those made, and what each run's `advance` gave or raised."""
    paid = []

    @waypost.tool
    async def pay(number: int) -> str:
        """Pay."""
        assert store.log(f"r{number}")[-1].kind == "intent"  # another connection sees it, so it is committed
        paid.append(number)
        return "paid"

    async def crowd():
        async with waypost.AsyncStore() as shared:
            runs = [await shared.run(f"r{number}", goal="Go.") for number in range(RUNS)]
            for number, run in enumerate(runs):
                run.append(reply(("pay", {"number": number})))
            before(runs)
            first = await asyncio.gather(*(run.advance([pay]) for run in runs), return_exceptions=True)
            paid_at_first = sorted(paid)
            await asyncio.gather(*(run.advance([pay]) for run in runs), return_exceptions=True)
            return paid_at_first, first

    return *asyncio.run(crowd()), sorted(paid)


def test_no_effect_starts_before_its_shared_commit(store, groups):
    paid, results, _ = pay_at_once(store)
    assert paid == list(range(RUNS)) and results == [True] * RUNS
    assert max(groups) == convoy._MOST_STEPS and sum(groups) == 2 * RUNS
    assert all(store.read(f"r{number}").messages[-1]["content"] == "paid" for number in range(RUNS))


def test_a_run_that_has_lost_its_lease_fails_alone(store, groups):
    def take_over(runs):
        for number in (30, 31, 50):
            sql = "UPDATE leases SET token = token + 1 WHERE run = ?"
            store._storage.db.execute(sql, (session_of(runs[number]).run.number,))

    _, results, paid = pay_at_once(store, take_over)
    assert paid == [number for number in range(RUNS) if number not in (30, 31, 50)]
    assert [n for n, result in enumerate(results) if isinstance(result, waypost.LeaseLost)] == [30, 31, 50]
    assert [checkpoint.kind for checkpoint in store.log("r30")] == ["create"]


def test_when_the_shared_commit_fails_no_run_in_it_acts_and_each_can_try_again(store, groups, monkeypatch):
    execute, failures = SQLite.execute, []

    def fail_once(db, sql, *args, **options):
        if sql == "COMMIT" and groups and groups[-1] > 1 and not failures:
            failures.append(groups[-1])
            raise DiskFull("The disk is full.")
        return execute(db, sql, *args, **options)

    monkeypatch.setattr(SQLite, "execute", fail_once)
    paid_at_first, results, paid = pay_at_once(store)
    assert [sum(isinstance(result, DiskFull) for result in results)] == failures
    assert paid_at_first == [number for number, result in enumerate(results) if result is True]
    assert paid == list(range(RUNS))


def test_steps_that_commit_nothing_hold_up_no_report_of_an_earlier_step(store):
    has_heard = threading.Event()

    async def main(pool):
        async with waypost.AsyncStore() as shared, shared.run("r") as run:
            session, steps = session_of(run), convoy.Convoy(pool)
            committed, idle, last = (asyncio.Future() for _ in range(3))

            def commit_and_then_have_more_wait():
                session.commit("checkpoint")
                steps.submit(session, lambda: None, idle)
                steps.submit(session, lambda: has_heard.wait(20), last)

            steps.submit(session, commit_and_then_have_more_wait, committed)
            await committed
            has_heard.set()
            return await last

    with ThreadPoolExecutor() as pool:
        assert asyncio.run(main(pool)) is True


def test_effects_of_one_run_that_start_together_are_committed_in_turn(store):
    @waypost.tool
    async def double(number: int) -> int:
        """Double."""
        return 2 * number

    async def main():
        async with waypost.AsyncStore() as shared, shared.run("r") as run:
            return await asyncio.gather(*(run.perform(f"e{n}", double, number=n) for n in range(30)))

    assert asyncio.run(main()) == list(range(0, 60, 2))
    assert [checkpoint.kind for checkpoint in store.log("r")].count("outcome") == 30


def test_a_message_from_elsewhere_reaches_its_run_in_a_crowd(store, groups, monkeypatch):
    def send(runs):
        monkeypatch.setattr(Inbox, "announce", lambda *_: None)  # as if another process had sent it
        store.send("r40", "Stop after this.")
        for run in runs:
            session_of(run).listener.next_look = 1.0  # long ago

    pay_at_once(store, send)
    assert [n for n in range(RUNS) if "Stop after this." in str(store.read(f"r{n}").messages)] == [40]


def test_a_loop_that_closes_in_mid_effect_records_no_outcome(store):
    async def main():
        began = asyncio.Event()

        @waypost.tool
        async def hang() -> str:
            """Never return."""
            began.set()
            await asyncio.Event().wait()

        async def agent():
            async with waypost.AsyncStore() as shared, shared.run("r", goal="Go.") as run:
                run.append(reply(("hang", {})))
                await run.advance([hang])

        task = asyncio.ensure_future(agent())
        await began.wait()
        return task

    assert asyncio.run(main()).cancelled()
    assert [checkpoint.kind for checkpoint in store.log("r")] == ["create", "intent", "pause"]

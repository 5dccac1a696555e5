"""What every kind of store must do. Each test runs on SQLite, on PostgreSQL, and on PostgreSQL with a bucket."""

import json
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest

import waypost
from support.tools import folder_content, reply, wait_until
from waypost._base.errors import LeaseLost
from waypost.testing import Reply, ScriptedModel


@pytest.fixture(autouse=True, params=["sqlite", "postgres", "bucket"])
def engine(request, isolated):
    if request.param != "sqlite":
        request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def store(engine):
    with waypost.Store() as opened:
        yield opened


def together(count, work):
    """Each thread opens the store for itself. Gives what each returned, or the WaypostError that it raised."""
    barrier = Barrier(count)

    def one(number):
        with waypost.Store() as store:
            try:
                return work(store, number, lambda: barrier.wait(60))
            except waypost.WaypostError as error:
                return error

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(one, range(count)))


def expire(store):
    """As if every owner had been silent for a whole lease."""
    store._storage.leases._held.clear()
    store._storage.db.execute("UPDATE leases SET expires = 0, holder = 'silent' WHERE holder IS NOT NULL")


def test_values_and_names_come_back_exactly(store):
    id, label = "é'\"%s?$1;--", "it's ? $1 %(x)s"
    state = {"nul": "a\0b", "odd": "\ud800", "big": 2**80, "bytes": b"\0\xff", "kinds": [1, 1.0, True]}
    with store.run(id, goal="Null \0 and 🙂 and '?'") as run:
        run.state.update(state)
        seq = run.checkpoint(label)
        run.state["later"] = 1
    assert repr(store.read(id, label).state) == repr(state)
    assert store.read(id, label).seq == seq
    assert store.read(id).goal == "Null \0 and 🙂 and '?'"
    assert [(info.id, info.status, info.seq) for info in store.runs()] == [(id, "paused", seq + 1)]
    with pytest.raises(waypost.RunNotFound):
        store.read(id.upper())


def test_a_long_journal_is_read_in_order(store):
    with store.run("long", goal="Count.") as run:
        for number in range(1100):
            run.state["n"] = number
            run.checkpoint()
    assert [checkpoint.seq for checkpoint in store.log("long")] == list(range(1, 1102))
    assert store.read("long", 1030).state == {"n": 1028}


def test_files_return_in_an_empty_folder(store, workspace, tmp_path):
    (workspace / "deep/empty").mkdir(parents=True)
    (workspace / "big").write_bytes(random.Random(1).randbytes(1 << 20))
    (workspace / "link").symlink_to("big")
    (workspace / os.fsdecode(b"\xff")).write_text("odd name")
    store.run("files", goal="Keep.", workspace=workspace).close()
    wanted = folder_content(workspace)
    shutil.rmtree(workspace)
    store._storage.blobs.packs.forget()
    store.run("files", workspace=tmp_path / "elsewhere").close()
    assert folder_content(tmp_path / "elsewhere") == wanted


def test_rewind_and_fork_hold_a_repeat(store, workspace, tmp_path):
    sent = []

    @waypost.tool
    def send(to: str) -> str:
        """Send."""
        sent.append(to)
        return "sent"

    with store.run("a", goal="Send.", workspace=workspace) as run:
        (workspace / "f").write_text("one")
        before = run.checkpoint()
        (workspace / "f").write_text("two")
        run.append(reply(("send", {"to": "x"})))
        run.advance([send])
    store.fork("a", before, new_id="b", workspace=tmp_path / "b")
    store.rewind("a", before)
    assert (workspace / "f").read_text() == (tmp_path / "b/f").read_text() == "one"
    for id in "ab":
        with pytest.raises(waypost.RunWaiting) as waiting, store.run(id) as run:
            run.append(reply(("send", {"to": "x"})))
            run.advance([send])
        assert [hold.status for hold in waiting.value.holds] == ["repeat"]
    assert sent == ["x"]


def test_of_forks_that_race_one_has_the_effect(store):
    sent = []

    @waypost.tool
    def send() -> str:
        """Send."""
        sent.append(1)
        return "sent"

    def race(own, number, start):
        for round in range(8):
            with own.run(f"{round}-{number}") as run:
                run.append(reply(("send", {})))
                start()
                try:
                    run.advance([send])
                except waypost.RunWaiting:
                    continue

    for round in range(8):
        store.run(f"{round}-0", goal="Send.").close()
        for number in (1, 2, 3):
            store.fork(f"{round}-0", new_id=f"{round}-{number}")
    assert together(4, race) == [None] * 4
    assert len(sent) == 8


@pytest.mark.parametrize("prize", ["run", "folder", "fork"])
def test_of_racers_one_wins(store, workspace, prize):
    store.run("source", goal="Be forked.").close()

    def race(own, number, start):
        start()
        try:
            if prize == "fork":
                return own.fork("source", new_id="one")
            if prize == "run":
                return own.run("one", goal="Win.")
            return own.run(f"r{number}", goal="Win.", workspace=workspace.joinpath(*"abcdef"[:number]))
        finally:
            start()

    results = together(6, race)
    losers = [type(result) for result in results if isinstance(result, Exception)]
    assert losers == [waypost.UsageError if prize == "fork" else waypost.RunBusy] * 5


def test_many_make_one_store_at_once():
    def create(own, number, start):
        own.run(f"r{number}", goal="Exist.").close()
        start()
        return len(own.runs())

    assert together(8, create) == [8] * 8


@pytest.mark.parametrize("label", [None, "with extras"])
def test_an_owner_that_was_replaced_cannot_commit(store, label):
    old = store.run("r", goal="Go.")
    expire(store)
    with waypost.Store() as other, other.run("r") as new:
        old.state["from"] = "old"
        with pytest.raises(LeaseLost):
            old.checkpoint(label)
        new.state["from"] = "new"
    assert store.read("r").state == {"from": "new"}


def test_an_owner_whose_folder_was_taken_cannot_commit(store, workspace):
    old = store.run("old", goal="Go.", workspace=workspace)
    expire(store)
    with waypost.Store() as other, other.run("new", goal="Go.", workspace=workspace), pytest.raises(LeaseLost):
        old.checkpoint()


def test_a_lease_is_renewed():
    with waypost.Store(lease_seconds=2) as store, store.run("r", goal="Idle."):
        ((first,),) = store._storage.db.query("SELECT expires FROM leases")
        wait_until(lambda: store._storage.db.query("SELECT expires FROM leases")[0][0] > first)


def test_transactions_are_serial_and_atomic(store):
    store.run("r", goal="0").close()

    def count(own, number, start):
        db = own._storage.db

        def add():
            ((title,),) = db.query("SELECT title FROM runs")
            db.execute("UPDATE runs SET title = ?", (str(int(title) + 1),))

        start()
        for _ in range(20):
            db.transaction(add, scope=["counter"] if number % 2 else None)

    def fail():
        store._storage.db.execute("UPDATE runs SET title = 'lost'")
        raise KeyError

    assert together(4, count) == [None] * 4
    with pytest.raises(KeyError):
        store._storage.db.transaction(fail)
    assert store.runs()[0].goal == "80"


def test_a_message_is_sent_once_for_a_key(store):
    for expected in (True, False):
        with store.run("r", goal="Listen.") as run:
            assert run.send("Hello.", "key") is expected


def test_recall_finds_what_a_handover_archived(store):
    @waypost.tool(effect="read")
    def look() -> str:
        """Look."""
        return "the combination is marmalade"

    waypost.Agent(ScriptedModel([Reply(calls=[("look", {})]), "Seen."]), tools=[look], store=store).run(
        "r", goal="Look"
    )
    assert store.handover("r")
    assert "the combination is marmalade" in str(store.read("r").recall("marmalade"))


KILLED = """
import sys, waypost
from waypost.testing import Reply, ScriptedModel

@waypost.tool(effect="workspace")
def note(call: waypost.Call, n: int) -> str:
    "Note."
    with open(call.workspace / "notes", "a") as file:
        file.write(f"{n}\\n")
    return "ok"

model = ScriptedModel([Reply(calls=[("note", {"n": n})]) for n in range(3)])
waypost.Agent(model, tools=[note], shell="off").run("r", goal="Note.", workspace=sys.argv[1])
"""


def test_kills_lose_and_repeat_nothing(store, cli, tmp_path):
    for number, point in enumerate(["intent.after:1", "pack.written:1", "outcome.after:2"]):
        cli.python(KILLED, tmp_path / str(number), env={"WAYPOST_FAULT": point}, code=-signal.SIGKILL)
    cli.python(KILLED, tmp_path / "last")
    assert (tmp_path / "last/notes").read_text() == "0\n1\n2\n"


def test_a_forked_process_leaves_its_parents_connections_alone(cli):
    program = """
import os, waypost
with waypost.Store() as store, store.run("parent", goal="Go.") as run:
    if not (child := os.fork()):
        store.run("child", goal="Go.").close()
        store.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    run.checkpoint()
    print(sorted((info.id, info.status) for info in store.runs()))
"""
    assert cli.python(program).stdout == "[('child', 'paused'), ('parent', 'running')]\n"


def test_a_store_is_copied_beside_other_runs(store, cli, workspace, tmp_path):
    @waypost.tool
    def pay() -> str:
        """Pay."""
        return "paid"

    store.run("resident", goal="Stay.").close()
    with waypost.Store(tmp_path / "old") as old:
        with old.run("a", goal="Pay.", workspace=workspace) as run:
            (workspace / "big").write_bytes(random.Random(2).randbytes(600_000))
            run.checkpoint("start")
            run.append(reply(("pay", {})))
            run.advance([pay])
            assert "are running" in cli("copy", tmp_path / "old", code=4).stderr
        old.fork("a", "start", new_id="b")
        logs = {id: old.log(id) for id in "ab"}
    cli("copy", tmp_path / "old", env={"WAYPOST_FAULT": "copy.before:1"}, code=-signal.SIGKILL)
    assert [info.id for info in store.runs()] == ["resident"]
    assert cli.json("copy", tmp_path / "old")["runs"] == 2
    assert {id: store.log(id) for id in "ab"} == logs
    assert store.read("a", "start").read_file("big") == (workspace / "big").read_bytes()
    with pytest.raises(waypost.RunWaiting, match="pay"), store.run("b", workspace=tmp_path / "b") as run:
        run.append(reply(("pay", {})))
        run.advance([pay])
    assert folder_content(tmp_path / "b") == folder_content(workspace)
    assert "already has a, b" in cli("copy", tmp_path / "old", code=2).stderr


def test_retention_and_gc_free_what_nothing_needs(store, workspace, tmp_path):
    with store.run("r", goal="Write.", workspace=workspace) as run:
        for number in range(4):
            (workspace / "f").write_bytes(random.Random(number).randbytes(100_000))
            run.checkpoint("kept" if number == 0 else None)
    store.fork("r", 3, new_id="fork")
    assert store.prune("r", keep_last=1, keep_labelled=True) == {"r": [1, 3, 4]}
    store.gc()
    assert 300_000 < sum(store._storage.blobs.packs.sizes().values()) < 310_000
    with pytest.raises(waypost.RunNotFound, match="pruned"):
        store.read("r", 4).files()
    store.export("r", tmp_path / "r.waypost")
    store.delete("r")
    store.gc()
    assert store.read("fork").read_file("f") == random.Random(1).randbytes(100_000)
    assert store.import_run(tmp_path / "r.waypost") == "r"
    assert store.read("r", "kept").read_file("f") == random.Random(0).randbytes(100_000)
    assert store.verify().ok and {size.id for size in store.sizes()} == {"r", "fork"}
    for id in ("r", "fork"):
        store.delete(id)
    store.gc()
    assert store._storage.blobs.packs.sizes() == {} and store._storage.db.query("SELECT * FROM journal") == []


def test_history_is_drawn_compared_and_exported(store, cli, workspace, tmp_path):
    with store.run("r", goal="Write.", workspace=workspace) as run:
        (workspace / "f").write_text("new line\n")
        run.checkpoint("written")
    store.fork("r", 1, new_id="sprout")
    assert "sprout" in cli("log", "r").stdout
    assert "+new line" in str(store.diff("sprout", "r"))
    assert store.bisect("r", "test ! -e f").seq == 2 and [hit.run for hit in store.search("Write")] == ["r"]
    (tmp_path / "home").mkdir()
    assert [change.path for change in store.apply("r", to=tmp_path / "home").files] == ["f"]
    (tmp_path / "r.json").write_text(json.dumps(store.export_checkpoint("r")))
    assert store.read(store.import_run(tmp_path / "r.json", id="again")).messages == store.read("r").messages


def test_gc_is_safe_beside_writers_on_other_machines(engine, store, request, tmp_path):
    """The writers keep returning to content that retention has just given up."""
    open_store = (lambda _: waypost.Store()) if engine == "sqlite" else request.getfixturevalue("machine")
    stores, enough = [open_store(name) for name in "ab"], Event()

    def write(number):
        rng, folder = random.Random(number), tmp_path / f"w{number}"
        with stores[number] as own, own.run(f"r{number}", goal="Write.", workspace=folder) as run:
            while not enough.is_set():
                (folder / "f").write_bytes(content := random.Random(rng.randrange(4)).randbytes(5000))
                run.checkpoint()
                assert own.read(run.id).read_file("f") == content

    with ThreadPoolExecutor() as pool:
        writers, swept = [pool.submit(write, number) for number in (0, 1)], []
        try:

            def sweep():
                store.prune(keep_last=1)
                swept.append(store.gc().blobs)
                return sum(map(bool, swept)) >= 5 or any(writer.done() for writer in writers)

            wait_until(sweep, "gc to find work", 200)
        finally:
            enough.set()
        assert [writer.result() for writer in writers] == [None, None]
    assert store.verify().damage == []


def test_verify_names_damage_and_the_last_good_checkpoint(engine, store, workspace):
    packs = store._storage.blobs.packs
    with store.run("r", goal="Write.", workspace=workspace) as run:
        before = packs.sizes().keys()
        (workspace / "f").write_text("precious")
        run.checkpoint()
    assert store.verify().ok
    (name,) = packs.sizes().keys() - before
    if engine == "bucket":
        packs._bucket.put(name, b"rot")  # this machine's cache still has it whole
    elif engine == "postgres":
        store._storage.db.execute("UPDATE packs SET data = ? WHERE name = ?", (b"rot", name))
    else:
        (packs.folder / name).write_bytes(b"rot")
    verdict = store.verify()
    assert (verdict.last_good, name in verdict.damage[0].problem) == ({"r": 1}, True)


def test_a_baseline_survives_gc_and_reaches_another_machine(engine, store, request, baseline_file):
    built = waypost.Baselines(store).build(baseline_file)
    store.gc()
    other = store if engine == "sqlite" else request.getfixturevalue("machine")("other")
    with waypost.Episodes(other).open("e", baseline=str(built)) as episode:
        assert episode.exec("cat /opt/made answer").stdout == b"built\n0\n"


def test_a_limit_lists_the_latest_runs(store):
    for id in "abc":
        store.run(id, goal="Go.").close()
    store.fork("a", new_id="d")
    assert [run.id for run in store.runs(limit=2)] == ["d", "c"]

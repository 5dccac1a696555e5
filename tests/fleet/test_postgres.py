"""What only a shared store has to survive: lost connections, other machines, and URLs with passwords."""

import contextlib
import itertools
import os
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psycopg
import pytest

import waypost
from support.history import call, mailer, noise, save
from support.pasting import offered, paste
from support.tools import folder_content, reply, wait_until
from waypost._base.errors import LeaseLost
from waypost._base.threads import on_thread
from waypost._storage.blobs import Batch
from waypost._storage.existing import store_exists
from waypost._storage.shared import schema
from waypost._storage.shared.cache import PackCache

WAITING_FOR_THE_GATE = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND objid = 0 AND NOT granted"


class Relay:
    """Passes messages on to the test's PostgreSQL. `judge(message)` may cut the line `before` or `after` one runs."""

    def __init__(self, port):
        self.port, self.judge = port, lambda message: None
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self.accept, daemon=True).start()

    def url(self, direct):
        return direct.replace(f":{self.port}/", f":{self.listener.getsockname()[1]}/") + "&sslmode=disable"

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.carry, args=(self.listener.accept()[0],), daemon=True).start()

    def carry(self, client):
        deaf = threading.Event()

        def answer():
            with contextlib.suppress(OSError):
                while (data := server.recv(1 << 16)) and not deaf.is_set():
                    client.sendall(data)
                client.shutdown(socket.SHUT_RDWR)

        with client, socket.create_connection(("127.0.0.1", self.port)) as server, contextlib.suppress(OSError):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=answer, daemon=True).start()
            while (data := client.recv(1 << 16)) and (cut := self.judge(data)) != "before":
                if cut == "after":
                    deaf.set()
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay(postgres, servers):
    yield (opened := Relay(servers.ports["postgres"]))
    opened.listener.shutdown(socket.SHUT_RDWR)
    opened.listener.close()


def payer():
    paid = []

    @waypost.tool
    def pay(call: waypost.Call) -> str:
        """Pay."""
        paid.append(call.key)
        if call.workspace:
            (call.workspace / "receipt").write_text(call.key)
        return "paid"

    return pay, paid


@pytest.mark.parametrize("cut", ["before", "after"])
def test_a_connection_may_drop_at_any_message(relay, postgres, tmp_path, cut):
    def task(id):
        pay, paid = payer()
        with store.run(id, goal="Pay.", workspace=tmp_path / id) as run:
            run.append(reply(("pay", {})))
            run.advance([pay])
        store.fork(id, new_id=f"{id}-fork")
        return paid

    with waypost.Store(relay.url(postgres)) as store, waypost.Store() as direct:
        task("whole")
        kinds = [checkpoint.kind for checkpoint in direct.log("whole")]
        for at in itertools.count():
            count = itertools.count()
            relay.judge = lambda _: cut if next(count) == at else None  # noqa: B023
            (key,) = task(f"r{at}")
            assert [checkpoint.kind for checkpoint in direct.log(f"r{at}")] == kinds
            assert direct.read(f"r{at}-fork").read_file("receipt").decode() == key
            if next(count) <= at:
                break
        assert at > 30
        assert {info.status for info in direct.runs()} == {"paused"}


def test_no_effect_starts_while_the_store_is_unreachable(relay, postgres):
    pay, paid = payer()
    with waypost.Store(relay.url(postgres) + "&patience=0.3") as store, store.run("r", goal="Pay.") as run:
        run.append(reply(("pay", {})))
        relay.judge = lambda _: "before"
        with pytest.raises(waypost.WaypostError, match="Cannot reach the store postgresql://127"):
            run.advance([pay])
        assert paid == []
        relay.judge = lambda _: None
        run.advance([pay])
    assert len(paid) == 1


def test_no_effect_starts_while_the_bucket_is_unreachable(bucket, machine, workspace, monkeypatch):
    pay, paid = payer()
    machine("a").run("r", goal="Pay.", workspace=workspace).close()
    run = machine("a", f"{bucket}&patience=0.3").run("r")
    run.append(reply(("pay", {})))
    (workspace / "new").write_text("not yet stored")
    run._session.storage.blobs.packs._bucket = None
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    with pytest.raises(waypost.WaypostError, match="Cannot reach the bucket s3://waypost/tests"):
        run.advance([pay])
    assert paid == []


def test_an_intent_that_landed_unheard_starts_nothing_and_is_not_overwritten(relay, postgres):
    pay, paid = payer()
    with waypost.Store(relay.url(postgres) + "&patience=0.3") as store:
        run = store.run("r", goal="Pay.")
        run.append(reply(("pay", {})))

        def lose_the_commit(message):
            if b"active" in message:  # the row's status
                relay.judge = lambda _: "before"
                return "after"
            return None

        relay.judge = lose_the_commit
        with pytest.raises(waypost.WaypostError, match="Cannot reach"):
            run.advance([pay])
        relay.judge = lambda _: None
        with pytest.raises(waypost.WaypostError, match="r@2 reached the store"):
            run.advance([pay])
        assert (paid, [checkpoint.kind for checkpoint in store.log("r")]) == ([], ["create", "intent"])


def test_an_answer_that_comes_after_a_takeover_starts_no_effect(postgres, machine, monkeypatch):
    pay, paid = payer()
    slow, other = machine("slow", lease_seconds=0.2), machine("other")
    run, db = slow.run("r", goal="Pay."), slow._storage.db
    query = db.query

    def freeze_after_the_commit(sql, values=()):
        rows = query(sql, values)
        if "commit_row" in sql:
            slow._storage.leases._held.clear()
            other.run("r", wait=60).close()
        return rows

    monkeypatch.setattr(db, "query", freeze_after_the_commit)
    run.append(reply(("pay", {})))
    with pytest.raises(LeaseLost):
        run.advance([pay])
    assert paid == []


@contextlib.contextmanager
def frozen_in(store, step, scope=(), *, sending=False):
    """The store's process stands still inside a transaction, after `step`. Gives the attempts at that transaction."""
    db, holding, thawed, attempts = store._storage.db, threading.Event(), threading.Event(), []

    def rows():
        yield from ((number,) for number in range(2000 * sending))
        holding.set()
        thawed.wait(60)

    def work():
        attempts.append(1)
        with contextlib.suppress(waypost.RunBusy):
            step()
        if not sending:
            return list(rows())
        with db._explaining(cursor := db._thread.cursor):
            return cursor.executemany("SELECT $1", rows())

    with ThreadPoolExecutor() as pool:
        result = pool.submit(db.transaction, work, scope=scope)
        try:
            assert holding.wait(60)
            yield attempts
        finally:
            thawed.set()
        result.result()


def at_once(work):
    """Raises `TimeoutError` if it is held up for anything like a lease."""
    return on_thread(work).result(20)


@pytest.mark.parametrize("sending", [False, True])
def test_a_client_frozen_in_a_transaction_loses_its_locks(postgres, machine, sending):
    frozen, other = machine("frozen", lease_seconds=2), machine("other", lease_seconds=2)
    with frozen_in(frozen, lambda: None, ["id r"], sending=sending) as attempts:
        at_once(lambda: other.run("r", goal="Get past.").close())
    assert len(attempts) == 2


@pytest.mark.parametrize("wanted", ["run", "folder"])
def test_a_frozen_contender_does_not_hold_up_the_owner(postgres, machine, workspace, wanted):
    frozen, owner = machine("frozen", lease_seconds=600), machine("owner")
    leases, own = frozen._storage.leases, frozen.run("other", goal="Want.")._session.lease
    run = owner.run("r", goal="Stay.", workspace=workspace)
    steps = {
        "run": lambda: leases.acquire(run._session.run.number, "r"),
        "folder": lambda: leases.claim_folder(own, workspace),
    }
    with frozen_in(frozen, steps[wanted]):
        assert at_once(run.checkpoint) == 2


def test_a_locked_lease_does_not_hold_up_the_renewal_of_others(postgres, machine):
    frozen, owner = machine("frozen", lease_seconds=600), machine("owner", lease_seconds=2)
    for id in "ab":
        owner.run(id, goal="Stay.")
    query = frozen._storage.db.query
    with frozen_in(frozen, lambda: query("SELECT FROM leases WHERE run = 1 FOR UPDATE")):
        first = query(sql := "SELECT expires FROM leases WHERE run = 2")
        wait_until(lambda: query(sql) > first, "a renewal", 20)


def test_upkeep_that_waits_for_a_frozen_client_lets_others_pass(postgres, machine):
    frozen, store = machine("frozen", lease_seconds=600), machine("other")
    store.run("old", goal="Go.").close()
    with frozen_in(frozen, lambda: None):
        deleting = on_thread(lambda: store.delete("old"))
        wait_until(lambda: store._storage.db.query(WAITING_FOR_THE_GATE))
        at_once(lambda: store.run("new", goal="Pass.").close())
        assert not deleting.done()
    deleting.result(60)
    assert [info.id for info in store.runs()] == ["new"]


def test_only_a_commit_that_adds_more_than_its_row_waits_for_upkeep(postgres, machine, workspace):
    keeper, store = machine("keeper"), machine("writer")
    run = store.run("r", goal="Write.", workspace=workspace)
    with frozen_in(keeper, lambda: None, scope=None):
        assert at_once(run.checkpoint) == 2
        (workspace / "f").write_text("new")
        commit = on_thread(run.checkpoint)
        wait_until(lambda: store._storage.db.query(WAITING_FOR_THE_GATE))
        assert store.read("r").seq == 2
    assert commit.result(60) == 3


def test_a_restart_of_the_server_is_waited_out(postgres, servers):
    with waypost.Store() as store, store.run("r", goal="Last.") as run, ThreadPoolExecutor() as pool:
        servers.stop("postgres", crash=True)
        commit = pool.submit(run.checkpoint, "through")
        servers.start("postgres")
        assert commit.result() == store.read("r", "through").seq == 2


def test_leases_go_by_the_databases_clock(postgres, machine, monkeypatch):
    owner, hasty = machine("owner"), machine("hasty")
    real = time.time
    with owner.run("r", goal="Stay."), monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real() + 7200)
        with pytest.raises(waypost.RunBusy):
            hasty.run("r")
    owner._storage.db.execute("UPDATE leases SET beat = ?", (real(),))
    monkeypatch.setattr(time, "time", lambda: real() + 7200)
    with hasty.run("r") as run:  # the last beat is compared with this machine's file times
        assert abs(run._session.lease.last_beat - time.time()) < 600


def test_another_machine_waits_out_the_lease_of_the_dead(postgres, machine, cli):
    cli.python("import os, waypost; waypost.Store().run('r', goal='Die.'); os._exit(0)")
    with pytest.raises(waypost.RunBusy):
        machine("other").run("r")
    with waypost.Store() as here:
        here.run("r").close()


def test_the_bucket_is_remembered_and_read_through_a_cache(bucket, postgres, machine, workspace, tmp_path):
    (workspace / "data").write_bytes(random.Random(3).randbytes(500_000))
    for number in range(50):
        (workspace / f"small-{number}").write_text(str(number))
    machine("a").run("r", goal="Keep.", workspace=workspace).close()
    other = machine("b", postgres)
    assert other._storage.db.query("SELECT count(*), count(data) FROM packs") == [(1, 0)]
    other.run("r", workspace=tmp_path / "b").close()
    assert folder_content(tmp_path / "b") == folder_content(workspace)
    copy = max((other._storage.folder / "packs").iterdir(), key=os.path.getsize)
    copy.write_bytes(b"\0" * copy.stat().st_size)
    assert other.read("r").read_file("data") == (workspace / "data").read_bytes()
    other._storage.blobs.packs._bucket.delete(copy.name)
    assert other.read("r").read_file("small-7") == b"7"
    with pytest.raises(waypost.StoreDamaged):
        machine("c").read("r").read_file("small-7")
    with pytest.raises(waypost.UsageError, match="keeps its files in s3://waypost/tests"):
        waypost.Store(f"{postgres}&bucket=s3://another")


def test_a_bucket_can_be_added_later_but_not_a_wrong_one(postgres, need, machine, workspace, monkeypatch, servers):
    need("weed")
    early = machine("early")
    (workspace / "one").write_text("in the database")
    early.run("r", goal="Keep.", workspace=workspace).close()
    with monkeypatch.context() as patch, pytest.raises(waypost.WaypostError, match="bucket s3://typo refused") as error:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret-key")
        waypost.Store(f"{postgres}&bucket=s3://typo")
    assert "not-the-secret-key" not in str(error.value) and "\n" not in str(error.value)
    (workspace / "two").write_text("in the bucket")
    machine("late", f"{postgres}&bucket=s3://waypost").run("r").close()
    assert [early.read("r").read_file(name) for name in ("one", "two")] == [b"in the database", b"in the bucket"]


@pytest.mark.parametrize("kind", ["postgres", "bucket"])
def test_gc_spares_another_machines_pack_for_a_day(request, kind, machine):
    request.getfixturevalue(kind)
    writer, keeper = machine("writer"), machine("keeper")
    run = writer.run("r", goal="Write.")
    for waited in (0, 2 * 86400):
        ref = run._session.draft.keep(content := os.urandom(100))
        run._session.batch.flush()
        keeper._storage.db.execute("UPDATE packs SET made = made - ?", (waited,))
        assert keeper.gc().leftovers == bool(waited)
        if not waited:
            run.checkpoint()
            assert keeper._storage.blobs.read(ref) == content
    with pytest.raises(waypost.WaypostError, match="waited over a day"):
        run.checkpoint()
    assert keeper.verify().ok


@pytest.mark.parametrize("kind", ["postgres", "bucket"])
def test_upkeep_of_a_shared_store(request, kind, workspace, tmp_path):
    @waypost.tool(effect="read")
    def fetch() -> bytes:
        """Download."""
        return noise(9, 50_000)

    mail, sent = mailer()
    with waypost.Store(request.getfixturevalue(kind)) as store:
        packs = store._storage.blobs.packs
        save(store, "r", workspace, {"kept": noise(1, 400_000), "pruned": noise(2, 400_000)})
        save(store, "r", workspace, {"pruned": None}, "start")
        store.fork("r", new_id="f", workspace=tmp_path / "f")
        save(store, "r", workspace, {"deleted": noise(3, 400_000)})
        with store.run("r") as run:
            call(run, fetch)
            call(run, fetch)
            call(run, mail, to="ann")
        store.delete("r")
        store.prune(keep_last=1, keep_labelled=True)
        store.gc()
        assert 400_000 < sum(packs.sizes().values()) < 410_000
        assert store.verify().damage == [] and store.sizes()[0].unshared_bytes > 400_000
        store.export("f", tmp_path / "f.waypost")
        assert store.export_checkpoint("f")["waypost"]["effects"][0]["result"] == "receipt-ann"
        store.delete("f")
        store.gc()
        assert packs.sizes() == {}
        store.import_run(tmp_path / "f.waypost")
        store.rewind("f", "start")
        with store.run("f") as run, pytest.raises(waypost.RunWaiting):
            assert (run.workspace / "kept").read_bytes() == noise(1, 400_000)
            call(run, mail, to="ann")
        assert sent == ["ann"] and store.verify().damage == []


def test_a_graph_resumes_on_another_machine_with_its_files(postgres, machine, tmp_path):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Command, interrupt

    from waypost.integrations.langgraph import WaypostSaver

    def write(state):
        (folder / "draft").write_text("written")
        return {"messages": [("ai", "Drafted.")]}

    def ask(state):
        return {"messages": [("ai", interrupt("Send?"))]}

    builder = StateGraph(MessagesState).add_sequence([write, ask]).add_edge(START, "write")
    for name, given in [("a", {"messages": [("user", "Go.")]}), ("b", Command(resume="yes"))]:
        (folder := tmp_path / name).mkdir()
        with WaypostSaver(machine(name), workspace=folder) as saver:
            state = builder.compile(checkpointer=saver).invoke(given, {"configurable": {"thread_id": "t"}})
    assert [message.text for message in state["messages"]] == ["Go.", "Drafted.", "yes"]
    assert (tmp_path / "b/draft").read_text() == "written"


def test_a_sweep_sees_what_was_indexed_after_it_read_the_index(postgres, machine):
    writer, keeper, used = (store := machine("writer"))._storage, machine("keeper")._storage, set()

    def stored(content):
        digest = (batch := Batch(writer.blobs)).put(content)[:-1]
        batch.flush()
        return digest, batch.publish

    early, wanted, open_then, late = map(stored, [b"early", b"wanted", b"open", b"late"])
    for _, publish in (early, wanted):
        writer.db.transaction(publish, scope=())
    with frozen_in(store, open_then[1]):
        unused = keeper.maintenance.unused_blobs(used)
    writer.db.transaction(late[1], scope=())
    used.add(wanted[0])
    assert keeper.db.transaction(unused).keys() == {early[0], open_then[0], late[0]}


def test_the_cache_keeps_to_its_size(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_CACHE_MB", "32")
    cache = PackCache(tmp_path)
    for number in range(50):
        cache.put(str(number), bytes([number]) * (1 << 20))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 32 << 20
    assert (cache.get("0", 0, 1), cache.get("49", 5, 1)) == (None, b"1")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://waypost:hunter2hunter@127.0.0.1:PORT/postgres",
        "postgres://127.0.0.1:PORT/postgres?user=waypost&password=hunter2hunter",
        "postgresql://waypost:x@hunter2hunter@127.0.0.1:PORT/postgres",
        "postgresql://waypost:hunter2/hunter@127.0.0.1:PORT/postgres",
        "postgresql://waypost:hunter2?hunter@127.0.0.1:PORT/postgres",
        "postgresql://waypost:hunter2%zz@127.0.0.1:PORT/postgres",
        "postgresql://waypost:hunter2%ff@127.0.0.1:PORT/postgres",
        "postgresql://127.0.0.1:hunter2/postgres",
        "postgresql://waypost:hunter2hunter@127.0.0.1:PORT/postgres?nonsense=1",
        "postgresql://waypost:hunter2hunter@127.0.0.1:PORT/postgres?schema=a;b",
        "postgresql://waypost:hunter2hunter@127.0.0.1:PORT/postgres?bucket=s3://key:hunter2%40b",
        "postgresql://waypost:hunter2hunter@127.0.0.1:PORT/postgres?patience=soon",
        "postgresql+psycopg://waypost:hunter2hunter@127.0.0.1:PORT/postgres",
    ],
)
def test_a_bad_url_gets_one_line_without_its_password(postgres, servers, url):
    with pytest.raises(waypost.WaypostError) as error:
        waypost.Store(url.replace("PORT", str(servers.ports["postgres"])))
    assert "hunter" not in str(error.value) and "\n" not in str(error.value)
    assert error.value.__cause__ is None


def test_other_addresses_and_a_mistyped_source_keep_their_passwords(postgres, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://key:hunter2@127.0.0.1:1")
    with waypost.Store() as store:
        for mistake, said in [
            (lambda: waypost.Store(f"{postgres}&bucket=s3://b"), "Cannot reach the bucket"),
            (lambda: waypost.Fleet(store, temporal="me:hunter2@127.0.0.1:1").submit("r"), "TEMPORAL_API_KEY"),
            (lambda: store.copy_from("postgresql:/me:hunter2@127.0.0.1:1/db"), "no store to copy"),
        ]:
            with pytest.raises(waypost.WaypostError, match=said) as error:
                mistake()
            assert "hunter" not in str(error.value)


def test_creation_may_be_cut_off_at_any_message(relay, postgres):
    for at in itertools.count():
        count = itertools.count()
        relay.judge = lambda _: "after" if next(count) == at else None  # noqa: B023
        with contextlib.suppress(waypost.WaypostError):  # a first connection is tried once
            waypost.Store(relay.url(f"{postgres}_{at}")).close()
        with waypost.Store(f"{postgres}_{at}") as store:
            store.run("r", goal="Exist.").close()
            assert store._storage.db.query("SELECT count(*) FROM waypost") == [(1,)]
        if next(count) <= at:
            break
    assert at > 5


def test_workers_that_start_at_once_migrate_once_beside_an_older_one(postgres, machine, monkeypatch):
    run, barrier = (old := machine("old")).run("r", goal="Carry on."), threading.Barrier(6)
    changes = ["CREATE TABLE later (n BIGINT)", "INSERT INTO later VALUES (1)"]

    released = schema.MIGRATIONS

    def start(_):
        barrier.wait(60)
        waypost.Store().close()

    with monkeypatch.context() as patch, ThreadPoolExecutor(6) as pool:
        patch.setattr(schema, "MIGRATIONS", [*released, changes[0], f"{changes[1]}; PERFORM 1 / 0"])
        with pytest.raises(waypost.WaypostError, match="division by zero"):
            waypost.Store()
        assert old._storage.db.query("SELECT migrations, (SELECT count(*) FROM later) FROM waypost") == [
            (len(released) + 1, 0)
        ]
        patch.setattr(schema, "MIGRATIONS", [*released, *changes])
        list(pool.map(start, range(6)))
    assert old._storage.db.query("SELECT migrations, n FROM waypost, later") == [(len(released) + 2, 1)]
    assert run.checkpoint("after") == machine("also-old").read("r").seq


def test_foreign_tables_and_newer_formats_are_refused(postgres, servers):
    with waypost.Store() as store:
        store._storage.db.execute("UPDATE waypost SET format = 99")
    with pytest.raises(waypost.WaypostError, match=r"format 99.*Upgrade"):
        waypost.Store()
    with psycopg.connect(servers.database_url) as connection:
        connection.execute("CREATE SCHEMA shop; CREATE TABLE shop.orders (id int)")
    with pytest.raises(waypost.UsageError, match="not waypost's"):
        waypost.Store(f"{servers.database_url}?schema=shop")


def test_the_default_install_needs_none_of_it(cli):
    program = """
import sys
sys.modules.update(dict.fromkeys(["psycopg", "obstore", "temporalio"]))
from waypost._cli import main
main()
"""
    cli.python(program, "ls")
    assert "waypost[postgres]" in cli.python(program, "ls", "--store", "postgresql://127.0.0.1:1/x", code=2).stderr
    assert "Drained" in cli.python(program, "worker", "--until-idle").stderr
    assert "postgresql://" in cli.python(program, "worker", "--temporal", "127.0.0.1:1", code=2).stderr
    assert "waypost[postgres,temporal]" in cli.python(program, "servers", "data", code=2).stderr


def test_a_printed_command_names_the_store_without_its_password(postgres, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_STORE", str(tmp_path / "unused"))
    shell = {"_WAYPOST_COMPLETE": "complete_bash", "COMP_WORDS": f"waypost show --store {postgres} ", "COMP_CWORD": "4"}
    assert cli(env=shell, code=None).stdout == "" and not store_exists(postgres)
    with waypost.Store(postgres) as store, pytest.raises(waypost.RunWaiting) as raised, store.run("r") as run:
        run.wait_for("paid")
    assert cli(env=shell).stdout == "r\n"
    password = urlsplit(postgres).password
    assert password not in str(raised.value)
    assert "in the inbox" in paste(
        offered(str(raised.value))["To send the signal"], tmp_path, env={"PGPASSWORD": password}
    )

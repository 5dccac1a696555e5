import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest

import waypost
from support.history import call, mailer, noise, packs, save, stored_bytes, user
from support.tools import wait_until
from waypost._journal.reader import Span
from waypost._storage.blobs import Batch
from waypost._storage.roots import Root
from waypost._upkeep import collect
from waypost._upkeep.roots import Reach
from waypost._workspace.trees import changed_names


def restorable(store, id):
    return [checkpoint.seq for checkpoint in store.log(id) if checkpoint.restorable]


def test_retention_rules_combine(cli, store, workspace, monkeypatch):
    now = time.time()
    with store.run("r", workspace=workspace) as run:
        for number in range(2, 9):
            with monkeypatch.context() as patch:
                patch.setattr(time, "time", lambda days=8.5 - number: now - days * 86400)
                (workspace / "f").write_bytes(noise(number, 1000))
                run.append(user(str(number)))
                run.checkpoint("good" if number == 3 else None)
    assert cli.json("prune", "--keep-within", "2d", "--dry-run") == {"r": [2, 3, 4, 5, 6]}
    assert store.prune("r", keep_within=timedelta(0), dry_run=True) == {"r": [1, 2, 3, 4, 5, 6, 7]}
    assert "r: pruned 1-2, 4-5" in cli("prune", "r", "--keep-last", 3, "--keep-labelled").stdout
    store.gc()
    assert restorable(store, "r") == [3, 6, 7, 8]
    assert [n for n in range(2, 9) if noise(n, 1000) in stored_bytes(store)] == [3, 6, 7, 8]
    assert store.read("r", 4).messages == [user("2"), user("3"), user("4")]
    assert "pruned" in cli("fork", "r@4", code=2).stderr
    for words in ([], ["--keep-within", "soon"], ["--keep-last", 0], ["none", "--keep-last", 1]):
        cli("prune", *words, code=2)


def test_retention_keeps_rescued_files_effects_and_a_forks_start(store, workspace):
    mail, _ = mailer()
    seq = save(store, "r", workspace, {"f": "start"})
    store.fork("r", new_id="lazy")
    with store.run("r") as run:
        call(run, mail, to="ann")
    (workspace / "mine").write_text("rescued")
    store.rewind("r", 1, force=True)
    store.prune(keep_last=1)
    store.gc()
    assert seq not in (kept := restorable(store, "r"))
    assert store.read("r", kept[0]).read_file("mine") == b"rescued"
    with store.run("lazy") as run, pytest.raises(waypost.RunWaiting):
        assert (run.workspace / "f").read_text() == "start"
        call(run, mail, to="ann")


def test_a_fork_can_prune_what_it_inherited_unless_a_sibling_keeps_it(store, workspace):
    save(store, "r", workspace, {"f": noise(1, 999)}, "early")
    save(store, "r", workspace, {"f": noise(2, 999)})
    one, other = store.fork("r"), store.fork("r")
    store.delete("r")
    store.prune(one, keep_last=1)
    store.gc()
    assert store.read(other, "early").read_file("f") == noise(1, 999)
    store.prune(keep_last=1)
    store.gc()
    assert noise(1, 999) not in stored_bytes(store) and store.read(one).read_file("f") == noise(2, 999)


def test_deleted_content_is_gone_but_for_a_forks_history_and_the_ledger(store, workspace):
    mail, sent = mailer(key=lambda to: to)
    with store.run("r", goal="Go.", workspace=workspace) as run:
        run.append(user("inherited"))
        (workspace / "f").write_bytes(noise(0, 3000))
        store.fork("r", run.checkpoint(), new_id="f")
        (workspace / "private-name").write_bytes(noise(1, 3000))
        run.append(user(noise(2, 3000)))
        run.state["x"] = noise(3, 3000)
        run.checkpoint("private-label")
        call(run, mail, to="ann")
    private = [*(noise(n, 3000)[1000:1040] for n in (1, 2, 3)), b"private-label", b"private-name"]
    assert all(piece in stored_bytes(store) for piece in private)
    store.delete("r")
    assert store.gc().checkpoints == 3
    assert [piece for piece in private if piece in stored_bytes(store)] == []
    assert (workspace / "private-name").exists() and store.gc().checkpoints == 0 and store.verify().ok
    with store.run("f") as run:
        assert user("inherited") in run.messages and (run.workspace / "f").read_bytes() == noise(0, 3000)
        run.advance([mail])
        assert "receipt-ann" in str(run.messages)
        call(run, mail, to="ann")  # its business key still finds the recorded result
        assert (run.messages[-1]["content"], sent) == ("receipt-ann", ["ann"])
        made = run.workspace
    store.delete("f")
    store.gc()
    assert not made.exists() and noise(0, 3000) not in stored_bytes(store) and b"Go." not in stored_bytes(store)


def test_an_output_stored_twice_is_gone_while_its_writer_lives(store):
    @waypost.tool(effect="read")
    def fetch() -> bytes:
        """Download."""
        return noise(1, 50_000)

    with store.run("r", goal="Go.") as run:
        call(run, fetch)
        call(run, fetch)
    assert len(packs(store)) == 2
    store.delete("r")
    store.gc()
    assert packs(store) == {}


def test_delete_asks_refuses_a_live_run_and_frees_the_id(cli, store):
    with store.run("r", goal="First."):
        cli("delete", "r", "--yes", code=4)
    assert "--yes" in cli("delete", "r", code=2).stderr
    cli("delete", "r", "--yes")
    cli("delete", "r", "--yes", code=2)
    with store.run("r", goal="Second.") as run:
        assert run.seq == 1


def test_delete_spares_a_made_folder_that_another_run_now_uses(store, workspace):
    save(store, "r", workspace, {"f": "1"})
    (fork,) = store.fork_many("r", count=1)
    made = store.read(fork).workspace
    store.run("other", workspace=made).close()
    store.delete(fork)
    assert (made / "f").exists()


@pytest.mark.parametrize("fault", ["delete.before", "delete.after"])
def test_a_killed_delete_leaves_a_whole_run_or_none(cli, store, workspace, fault):
    save(store, "r", workspace, {"f": "1"})
    store.fork_many("r", count=1, new_id="f")
    cli("delete", "f-1", "--yes", env={"WAYPOST_FAULT": fault}, code=-9)
    store.gc()
    assert not any(Path(store.location, "trash").iterdir())
    if fault == "delete.before":
        with store.run("f-1") as run:
            assert (run.workspace / "f").read_text() == "1"
    else:
        assert [run.id for run in store.runs()] == ["r"]


@pytest.mark.parametrize("point", ["erased", "marked", "swept", "copied", "moved", "deleted", "repacked"])
def test_a_killed_gc_loses_nothing_and_the_next_finishes(cli, store, workspace, tmp_path, point):
    save(store, "r", workspace, {"kept": noise(1, 500_000)})
    store.fork("r", new_id="f")
    save(store, "r", workspace, {"mixed": noise(2, 500_000), "private": noise(3, 500_000)})
    save(store, "r", workspace, {"private": noise(4, 500_000)})
    save(store, "other", tmp_path / "other", {"mixed": noise(2, 500_000)})
    store.delete("r")
    cli("gc", env={"WAYPOST_FAULT": f"gc.{point}"}, code=-9)
    assert store.verify().damage == []
    cli("gc")  # the store that wrote the packs is still open
    assert sum(packs(store).values()) < 1_010_000
    assert store.read("f").read_file("kept") + store.read("other").read_file("mixed") == noise(1, 500_000) + noise(
        2, 500_000
    )
    assert store.verify().damage == []


def test_leftovers_of_killed_writers_go_and_a_live_writers_pack_stays(cli, store, workspace):
    (workspace / "f").write_bytes(noise(1, 100_000))
    program = "import waypost; waypost.Store().run('unborn', workspace='workspace')"
    cli.python(program, env={"WAYPOST_FAULT": "pack.written"}, code=-9)
    batch = Batch(store._storage.blobs)
    ref = batch.put(noise(2, 1000))
    batch.flush()
    assert cli.json("gc")["leftovers"] == 1 and len(packs(store)) == 1
    assert store._storage.db.query("SELECT id FROM runs") == []
    assert len(list(Path(store.location, "locks").iterdir())) == 1
    store._storage.roots.put(Root("baseline:x", 0.0, [], [ref], b""), batch)
    store.gc()
    assert store._storage.blobs.read(ref) == noise(2, 1000)


def test_a_commit_or_fork_between_mark_and_sweep_is_kept(store, workspace, tmp_path, monkeypatch):
    save(store, "old", tmp_path / "old", {"d/f": noise(1, 400_000)})
    store.delete("old")

    def meanwhile(point):
        if point == "gc.marked":
            save(store, "new", workspace, {"d/f": noise(1, 400_000)})

    monkeypatch.setattr(collect.faults, "reach", meanwhile)
    store.gc()
    assert store.read("new").read_file("d/f") == noise(1, 400_000)


def test_a_familys_last_run_may_be_deleted_while_gc_runs(store, workspace, monkeypatch):
    save(store, "r", workspace, {"f": "1"})
    store.fork("r", new_id="last")
    store.delete("r")
    listed = store._storage.catalog.all_runs

    def delete_after_the_first_list():
        monkeypatch.setattr(store._storage.catalog, "all_runs", listed)
        runs = listed()
        store.delete("last")
        return runs

    monkeypatch.setattr(store._storage.catalog, "all_runs", delete_after_the_first_list)
    assert store.gc().checkpoints == 3 and not packs(store)


def test_a_writer_whose_blob_is_swept_before_its_commit_stores_it_again(store, workspace, tmp_path):
    save(store, "old", tmp_path / "old", {"f": noise(1, 400_000)})
    store.delete("old")
    with store.run("new", workspace=workspace) as run:
        (workspace / "f").write_bytes(noise(1, 400_000))
        run._session.snapshot()
        assert store.gc().blobs
        run.checkpoint()
    assert store.read("new").read_file("f") == noise(1, 400_000)


def test_a_swept_listing_can_still_be_read_by_the_writer_that_found_it(store, workspace, tmp_path):
    save(store, "old", tmp_path / "old", {"d/f": "1"})
    store.delete("old")
    with store.run("new", workspace=workspace) as run:
        (tmp_path / "old/d").rename(workspace / "d")
        tree = run._session.snapshot()
        store.gc()
        assert changed_names(run._session.batch, None, tree) == ["d/f"]
        run.checkpoint()
    assert store.read("new").read_file("d/f") == b"1"


def test_a_snapshot_that_no_checkpoint_named_is_not_trusted_after_gc(store, workspace):
    save(store, "r", workspace, {".waypostignore": "*.log\n", "f": "1"})
    (workspace / "x.log").touch()
    with store.run("r", system="so that the resume commits") as run:
        store.gc()
        run.checkpoint()
    assert store.verify().damage == []


def test_a_reader_survives_a_frame_rewritten_between_two_pages(store, monkeypatch):
    monkeypatch.setattr("waypost._storage.catalog._PAGE", 2)
    with store.run("r", goal="Go.") as run:
        for number in range(5):
            run.append(user(str(number)))
            run.checkpoint()
        number = run._session.run.number
    store.fork("r", 1)
    store.delete("r")
    rows, pending = store._storage.catalog.rows, [store.gc]

    def interrupted(*span):
        for page in rows(*span):
            yield page
            while pending:
                pending.pop()()

    monkeypatch.setattr(store._storage.catalog, "rows", interrupted)
    assert [record.seq for record in store._journal.records(Span(number, 1, 6))] == [1, 2, 3, 4, 5, 6]


CHURN = """
import os, random, sys, waypost
store, rng, name = waypost.Store(), random.Random(sys.argv[1]), sys.argv[1]
for round in range(6):
    with store.run(name, workspace=name) as run:
        for step in range(5):
            (run.workspace / str(step % 2)).write_bytes(content := random.Random(rng.randrange(4)).randbytes(300_000))
            seq = run.checkpoint()
            assert store.read(name).read_file(str(step % 2)) == content
            if step == 2:
                store.prune(name, keep_last=1)
    fork = store.fork(name, workspace=f"{name}-{round}")
    store.delete(name)
    assert store.read(fork).read_file("0") == content
    if round < 5:
        store.delete(fork)
"""


def test_gc_beside_live_writers_and_another_gc(cli, store):
    writers, verdicts = [cli.start(name, program=("-c", CHURN)) for name in "ab"], []

    def keep_collecting():
        def finished():
            store.gc()
            verdicts.append(store.verify().damage)
            return all(writer.poll() is not None for writer in writers)

        wait_until(finished, seconds=240)

    other = threading.Thread(target=keep_collecting)
    other.start()
    keep_collecting()
    other.join()
    assert [writer.communicate()[1] for writer in writers] == ["", ""]
    assert len(verdicts) > 2 and not any(verdicts)


def test_small_packs_are_joined(store, workspace):
    seqs = [save(store, "r", workspace, {"f": str(number)}) for number in range(20)]
    store.gc()
    assert len(packs(store)) == 1
    assert [store.read("r", seq).read_file("f") for seq in seqs] == [b"%d" % number for number in range(20)]


def test_sizes_tell_what_deleting_would_free(cli, store, workspace, tmp_path):
    save(store, "r", workspace, {"shared": noise(1, 400_000)})
    store.fork("r", new_id="f", workspace=tmp_path / "f")
    save(store, "f", None, {"own": noise(2, 200_000)})
    fork, parent = store.sizes()
    assert (fork.id, fork.file_bytes // 10_000, fork.unshared_bytes // 10_000) == ("f", 60, 20)
    assert (parent.file_bytes // 10_000, parent.unshared_bytes) == (
        40,
        0,
    ) and fork.journal_bytes > parent.journal_bytes > 0
    assert "200 kB" in cli("size", "f").stdout
    store.gc()
    before = sum(packs(store).values())
    store.delete("f")
    store.gc()
    assert before - sum(packs(store).values()) == fork.unshared_bytes


def test_marking_that_fails_at_any_read_is_whole_when_run_again(store, workspace, monkeypatch):
    (workspace / "a/b").mkdir(parents=True)
    (workspace / "a/b/large").write_bytes(noise(1, 600_000))
    with store.run("r", workspace=workspace) as run:
        tree, blobs = run._fold.progress.tree, store._storage.blobs
    (whole := Reach(blobs)).add(tree, True)
    real, left = blobs.blob, 0

    def blob(digest):
        nonlocal left
        if (left := left - 1) == 0:
            raise ConnectionError
        return real(digest)

    monkeypatch.setattr(blobs, "blob", blob)
    for failing_read in range(1, 5):
        left, reach = failing_read, Reach(blobs)
        with pytest.raises(ConnectionError):
            reach.add(tree, True)
        reach.add(tree, True)
        assert reach.hashes == whole.hashes

import json
import random
import shutil

import pytest
import zstandard
from blake3 import blake3
from msgspec.structs import replace

import waypost
from support.history import call, git, mailer, noise, packs, repository, save, user
from support.images import SHOWN, run_with_images
from support.tools import folder_content, reply
from waypost._base.codec import encode
from waypost._base.values import same
from waypost._journal.records import Attachment, Pending, Progress, Record, Setup, StoredMedia
from waypost._storage.blobs import pack_blob, ref_of
from waypost._upkeep.archive import MAGIC
from waypost._upkeep.run_import import Outline
from waypost._workspace.trees import TreeEntry, encode_listing

ODD = {"bytes": b"\0\xff", 1: "int key", "nan": float("inf"), "big": 7**6000, "text": "\ud83d\ude00", "$waypost": 1.0}


@pytest.fixture
def other(tmp_path):
    with waypost.Store(tmp_path / "other") as opened:
        yield opened


def is_empty(store):
    tables = ("runs", "journal", "blobs", "anchors", "marks")
    return not packs(store) and not any(store._storage.db.query(f"SELECT 1 FROM {table}") for table in tables)


def test_a_fork_travels_with_its_history_files_and_ledger(cli, store, other, workspace, tmp_path):
    mail, sent = mailer()
    save(store, "parent", workspace, {"f": noise(1, 600_000)}, "early")
    save(store, "parent", workspace, {"f": "second"})
    store.fork("parent", new_id="r", workspace=tmp_path / "r")
    save(store, "parent", workspace, {"private": noise(2, 999)})
    with store.run("parent") as run:
        run.append(user(noise(3, 999)))
        call(run, mail, to="ann")
    with store.run("r") as run:
        run.state.update(ODD)
        run.send("Hello.", key="once")
        run.handover()
    assert cli("export", "r").stdout == "r.waypost\n"
    data = (tmp_path / "r.waypost").read_bytes()
    assert noise(2, 999) not in data and noise(3, 999) not in data
    assert cli("import", "r.waypost", "--store", other.location).stdout == "r\n"
    other.gc()
    assert (
        other.verify().damage == [] and other.log("r") == store.log("r") and [run.id for run in other.runs()] == ["r"]
    )
    assert same(other.read("r").state, ODD) and other.read("r").messages == store.read("r").messages
    assert other.read("r", "early").read_file("f") == noise(1, 600_000)
    with other.run("r") as run, pytest.raises(waypost.RunWaiting):
        assert run.workspace.is_relative_to(other.location) and folder_content(run.workspace) == folder_content(
            tmp_path / "r"
        )
        assert not run.send("Hello.", key="once")
        call(run, mail, to="ann")
    assert sent == ["ann"]
    assert "--id" in cli("import", "r.waypost", code=2).stderr
    assert "--force" in cli("export", "r", code=2).stderr


@pytest.mark.parametrize("name", ["r.waypost", "r.json"])
def test_an_import_brings_no_folder_tools_or_approval(cli, store, other, workspace, tmp_path, name):
    mail, sent = mailer(approve=True)
    command = {"model": "openai:x", "tools": [str(tmp_path / "tools.py")], "allow_shell": True, "archive": "/x"}
    with store.run("r", goal="Go.", workspace=workspace, _recorded={"command": command}, metadata={"mine": 1}) as run:
        with pytest.raises(waypost.RunWaiting) as waiting:
            call(run, mail, to="ann")
        run.approve(waiting.value.holds[0].id)
    cli("export", "r", "-o", name)
    other.import_run(tmp_path / name)
    for checkpoint in other.log("r"):
        view = other.read("r", checkpoint.seq)
        assert (view.workspace, view._fold.setup.options, view.metadata) == (None, {}, {"mine": 1})
    with other.run("r") as run, pytest.raises(waypost.RunWaiting, match="approval"):
        run.advance([mail])
    assert sent == []


def test_imported_files_run_no_code_by_themselves(cli, store, other, workspace, tmp_path):
    ran = tmp_path / "ran"
    for name in ("plain", "hooked", "linked"):
        repository(workspace / name)
    for path in ("hooked/.git/hooks/pre-commit", "linked/scripts/pre-commit", "tool"):
        (script := workspace / path).parent.mkdir(exist_ok=True)
        script.write_text(f"#!/bin/sh\necho {path} >> {ran}\n")
        script.chmod(0o6755 if path == "tool" else 0o755)
    shutil.rmtree(workspace / "linked/.git/hooks")
    (workspace / "linked/.git/hooks").symlink_to("../scripts")
    git(workspace / "hooked", "remote", "add", "origin", "../plain")
    with open(workspace / "hooked/.git/config", "a") as config:
        config.write(f"[core] fsmonitor = {workspace}/tool\n[core]\n\tFSMonitor = {workspace}/\\\ntool\n")

    def commit_in(folder):
        ran.write_text("")
        for name in ("hooked", "linked"):
            git(folder / name, "commit", "--allow-empty", "-m", "Try")
        return set(ran.read_text().split())

    assert commit_in(workspace) == {"tool", "hooked/.git/hooks/pre-commit", "linked/scripts/pre-commit"}
    first = save(store, "r", workspace, {})
    save(store, "r", workspace, {"later": ""})
    store.export("r", tmp_path / "r.waypost")
    said = cli("import", "r.waypost", "--store", other.location).stderr
    assert "hooked/.git/config, hooked/.git/hooks/pre-commit, linked/.git/hooks, tool." in said
    other.gc()
    other.fork("r", first, workspace=(copy := tmp_path / "copy"))
    assert commit_in(copy) == set() and (copy / "tool").stat().st_mode & 0o7777 == 0o755
    assert git(copy / "hooked", "remote", "get-url", "origin") == "../plain"
    assert folder_content(copy / "plain") == folder_content(workspace / "plain") and other.verify().ok


def test_a_checkpoint_as_json_comes_back_exactly(cli, store, other, tmp_path):
    mail, sent = mailer()
    with store.run("r", goal="Go.", system="Be brief.", budget=waypost.Budget(turns=9)) as run:
        run.state.update(ODD)
        run.working.decide("Use email.", reason="It is quick.")
        assert run.perform("welcome", mail, to="zed") == "receipt-zed"
        run.append(reply(("mail", {"to": "ann"})))
        seq = run.checkpoint()
        run.advance([mail])
    text = cli("export", f"r@{seq}").stdout
    document = json.loads(text, parse_constant=pytest.fail)
    assert (document["checkpoint_id"], document["turn"]) == (f"r@{seq}", 1) and document["timestamp"].endswith("+00:00")
    assert document["conversation_history"] == store.read("r", seq).messages
    assert document["agent_state"]["decision_log"] == [{"decision": "Use email.", "reason": "It is quick."}]
    assert document["agent_state"]["budget_remaining"] == {"turns": 8} and "context_used" in document["agent_state"]
    assert document["recovery_metadata"] == {"can_restart_from": True, "resumption_point": "calls"}
    (tmp_path / "r.json").write_text(text)
    with other.run(other.import_run(tmp_path / "r.json")) as run:
        assert same(run.state, ODD) and (run.goal, run.system, run.turn) == ("Go.", "Be brief.", 1)
        run.advance([mail])  # the original went on to send it
        assert run.messages[-1]["content"] == "receipt-ann"
        assert run.perform("welcome", mail, to="zed") == "receipt-zed"
    assert sent == ["zed", "ann"] and other.verify().ok


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_another_programs_checkpoint_holds_its_open_call(other, tmp_path, encoding):
    mail, sent = mailer()
    document = {
        "checkpoint_id": "theirs",
        "turn": 12.0,
        "conversation_history": [user("Mail Zoë."), reply(("mail", {"to": "zoë"}))],
        "agent_state": {"decision_log": ["Be polite."], "context_used": 900, "budget_remaining": 5, "step": 3},
        "recovery_metadata": {"can_restart_from": True, "resumption_point": "after_tool_call"},
    }
    text = json.dumps(document, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "in.json").write_bytes(text.encode(encoding))
    with other.run(other.import_run(tmp_path / "in.json")) as run:
        assert (run.id, run.goal, run.turn, run.state) == ("theirs", "Mail Zoë.", 12, {"step": 3})
        with pytest.raises(waypost.RunWaiting) as waiting:
            run.advance([mail])
        assert (waiting.value.holds[0].status, sent) == ("in_doubt", [])
        run.resolve(waiting.value.holds[0].id, retry=True)
        run.advance([mail])
    assert sent == ["zoë"]
    assert other.export_checkpoint("theirs")["agent_state"]["decision_log"] == [{"decision": "Be polite."}]


def test_a_written_checkpoint_keeps_its_budget_and_an_odd_role_is_pointed_out(other, tmp_path, caplog):
    left = {"turns": 5, "tokens": 900}
    for id, state in (("bare", None), ("limited", {"budget_remaining": left})):
        document = {"turn": 3, "conversation_history": [user("Go."), {"role": "USER"}], "agent_state": state}
        (tmp_path / "in.json").write_text(json.dumps(document))
        other.import_run(tmp_path / "in.json", id=id)
    assert [other.read(id).checkpoint.budget_left for id in ("bare", "limited")] == [{}, left]
    assert "Message 2 has the role 'USER'" in caplog.text


def test_an_edited_history_is_read_afresh(store, other, tmp_path):
    with store.run("r", goal="Go.") as run:
        run.append(reply(text="Done."))
    document = store.export_checkpoint("r")
    document["conversation_history"].append(user("One more thing."))
    (tmp_path / "r.json").write_text(json.dumps(document))
    with other.run(other.import_run(tmp_path / "r.json")) as run:
        assert run.advance() and run.origins == ["user", "model", "user"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[" * 100_000,
        '{"conversation_history": [',
        '{"conversation_history": []}',
        '{"checkpoint_id": "../x", "conversation_history": []}',
        '{"checkpoint_id": "x", "conversation_history": "hello"}',
        '{"checkpoint_id": "x", "conversation_history": [], "turn": -1}',
        '{"checkpoint_id": "x", "conversation_history": [], "waypost": {"version": 2}}',
        '{"checkpoint_id": "x", "conversation_history": [], "waypost": {"progress": {"turn": "x"}}}',
        '{"checkpoint_id": "x", "conversation_history": [{"a": {"$waypost": "dict", "value": [[[], 1]]}}]}',
    ],
    ids=range(10),
)
def test_bad_json_is_refused(other, tmp_path, text):
    (tmp_path / "in.json").write_text(text)
    with pytest.raises(waypost.UsageError):
        other.import_run(tmp_path / "in.json")
    assert is_empty(other)


def test_a_damaged_archive_leaves_nothing(store, other, workspace, tmp_path, monkeypatch):
    monkeypatch.setattr("waypost._storage.blobs.PACK_BYTES", 100)
    save(store, "r", workspace, {"a": noise(1, 300), "b": noise(2, 300)})
    store.export("r", file := tmp_path / "r.waypost")
    data, rng = file.read_bytes(), random.Random(1)
    places = [*range(40), *rng.sample(range(len(data)), 60)]
    for broken in [
        data + b"x",
        *(data[:at] for at in places),
        *(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in places),
    ]:
        file.write_bytes(broken)
        with pytest.raises(waypost.UsageError):
            other.import_run(file)
        assert is_empty(other)


def test_oversized_files_are_refused(cli, store, other, workspace, tmp_path):
    save(store, "r", workspace, {"zeros": bytes(3 << 20)})
    store.export("r", tmp_path / "r.waypost")
    assert (
        "over the limit of 2 MB"
        in cli("import", "r.waypost", "--max-size", 2, "--store", other.location, code=2).stderr
    )
    for start in (MAGIC, b"{"):
        with open(tmp_path / "huge", "wb") as file:
            file.write(start)
            file.truncate(17 << 30)
        with pytest.raises(waypost.UsageError, match="over the limit"):
            other.import_run(tmp_path / "huge")
    (tmp_path / "huge").unlink()
    assert is_empty(other)


def test_a_killed_import_leaves_only_what_gc_takes(cli, store, other, workspace, tmp_path):
    save(store, "r", workspace, {"a": "1"})
    store.export("r", tmp_path / "r.waypost")
    cli("import", "r.waypost", "--store", other.location, env={"WAYPOST_FAULT": "import.before"}, code=-9)
    assert other.runs() == [] and other.gc().leftovers == 1 and is_empty(other)


class Forgery:
    """An archive with a true checksum and whatever content."""

    def __init__(self):
        self.blobs = []

    def blob(self, data):
        self.blobs.append(blake3(data).digest() + pack_blob(data))
        return blake3(data).digest() + b"\0"

    def folder(self, *entries):
        return self.blob(encode_listing(list(entries)))

    def write(self, path, *records, outline=None):
        sections = [(b"H", encode({"version": 1, "id": "r"})), (b"J", encode(outline or Outline(True)))]
        sections += [(b"R", zstandard.compress(encode(list(records)))), *((b"B", blob) for blob in self.blobs)]
        data = MAGIC + b"".join(letter + len(part).to_bytes(4) + part for letter, part in sections)
        path.write_bytes(data + b"E" + (32).to_bytes(4) + blake3(data).digest())
        return path


def bomb(forgery, names=b"ab", levels=60):
    tree = forgery.folder()
    for _ in range(levels):
        tree = forgery.folder(*(TreeEntry(bytes([name]), "d", 0o755, 0, tree) for name in names))
    return tree


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        (lambda f: f.folder(TreeEntry(b"..", "d", 0o755, 0, f.folder())), "invalid path"),
        (lambda f: f.folder(TreeEntry(b"../x", "f", 0o644, 1, f.blob(b"x"))), "invalid path"),
        (
            lambda f: f.folder(TreeEntry(b"x", "l", ref=b".."), TreeEntry(b"x", "d", 0o755, 0, f.folder())),
            "invalid path",
        ),
        (lambda f: f.folder(TreeEntry(b"x", "f", 0o644, 1, bytes(33))), "lacks content"),
        (lambda f: f.folder(TreeEntry(b"x", "f", 0o644, 1, f.blob(b"long"))), "stated size"),
        (bomb, "paths"),
        (lambda f: bomb(f, b"a", 2000), "nested"),
    ],
)
def test_a_forged_tree_is_refused(other, tmp_path, tree, cause):
    forgery = Forgery()
    file = forgery.write(tmp_path / "forged", Record(1, "create", 0.0, Progress(tree=tree(forgery))))
    with pytest.raises(waypost.UsageError, match=cause):
        other.import_run(file)
    assert is_empty(other)


@pytest.mark.parametrize(
    "changes",
    [
        {"seq": 3},
        {"time": float("nan")},
        {"progress": None},
        {"messages": ["text"], "origins": "u"},
        {"messages": [{}], "origins": "?"},
        {"edits": [(0, ["no", "such"], 1)]},
        {"kind": "rewind", "source": "r@9"},
        {"blobs": (b"",)},
        {"progress": Progress(cost=float("nan"))},
    ],
)
def test_a_forged_record_is_refused(other, tmp_path, changes):
    first = Record(1, "create", 0.0, Progress())
    file = Forgery().write(tmp_path / "forged", first, replace(first, **{"seq": 2, "kind": "step"} | changes))
    with pytest.raises(waypost.UsageError, match="checkpoint"):
        other.import_run(file)
    assert is_empty(other)


def with_image(ref, *, message=0, path=("content", 0, "data"), times=1):
    media = (StoredMedia(message, list(path), "", "image/png", ref),) * times
    content = [{"type": "image", "data": ""}]
    return Record(1, "create", 0.0, Progress(), [{"role": "user", "content": content}], "u", blobs=(ref,), media=media)


def with_queued_image(ref):
    progress = Progress(inbox=(("u", "Look."),), inbox_parts=(("Look.", [Attachment(ref, "image/png")]),))
    return Record(1, "create", 0.0, progress)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (lambda ref: with_image(ref, message=1), "invalid checkpoint"),
        (lambda ref: with_image(ref, message=-1), "its images"),
        (lambda ref: with_image(ref, path=()), "its images"),
        (lambda ref: with_image(ref, path=("role",)), "its images"),
        (lambda ref: with_image(ref, path=("role", 0)), "its images"),
        (lambda ref: with_image(ref, path=("content", 5, "data")), "invalid checkpoint"),
        (lambda ref: with_image(ref, times=5000), "over 1 GB of images"),
        (lambda ref: replace(with_image(ref), blobs=()), "its images"),
        (lambda ref: with_image(bytes(33)), "lacks content"),
        (with_queued_image, "its inbox"),
        (lambda ref: replace(with_image(ref), setup=Setup(versions={"format": "99"})), "has format 99"),
    ],
)
def test_a_forged_image_is_refused(other, tmp_path, record, cause):
    forgery = Forgery()
    file = forgery.write(tmp_path / "forged", record(forgery.blob(bytes(250_000))))
    with pytest.raises(waypost.UsageError, match=cause):
        other.import_run(file)
    assert is_empty(other)
    assert other._storage.db.format() == 1


def test_a_file_cannot_name_an_image_of_another_run(other, tmp_path):
    run_with_images(other, "private")
    for record in (with_image(ref_of(SHOWN)), replace(with_queued_image(ref_of(SHOWN)), blobs=(ref_of(SHOWN),))):
        with pytest.raises(waypost.UsageError, match="lacks content"):
            other.import_run(Forgery().write(tmp_path / "forged", record))
    assert [run.id for run in other.runs()] == ["private"]


def test_an_image_raises_the_format_whatever_the_file_says(other, tmp_path):
    forgery = Forgery()
    other.import_run(forgery.write(tmp_path / "forged", with_image(forgery.blob(b"abc"))))
    assert other.read("r").messages[0]["content"][0]["data"] == "YWJj"
    assert other._storage.db.format() == 2


def test_a_forged_interruption_does_not_get_past_approval(other, tmp_path):
    mail, sent = mailer(approve=True)
    pending = Pending("x.1", "mail", "interrupted", "key", "workspace", 1.0, True, approved=True, cleared=True)
    record = Record(1, "create", 0.0, Progress(reply="x", pending=(pending,)), [reply(("mail", {"to": "ann"}))], "m")
    other.import_run(Forgery().write(tmp_path / "forged", record))
    with other.run("r") as run, pytest.raises(waypost.RunWaiting):
        run.advance([mail])
    assert sent == []

"""The store beside a user's files, on a disk that fills, with folders that move and processes that freeze."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import waypost
from support.core import needs
from support.history import noise, save
from support.tools import folder_content
from waypost._upkeep import archive
from waypost._workspace import progress

THEIRS = [
    "packs/add-cafe",
    "packs/0123456789abcdef-0123456789abcdef",
    "locks/README",
    "locks/0123456789abcdef",
    "stamps/1",
    "stamps/2",
    "stamps/1840",
    "trash/old.txt",
    "trash/0123456789abcdef/a.jpg",
    "scratch/draft.py",
    "scratch/tmpabcd1234/results.csv",
    "sandboxes/demo/main.py",
    "baselines/june/numbers.csv",
    "workspaces/r-1/thesis.txt",
    "workspaces/f-3/thesis.txt",
]


def test_no_clean_up_takes_a_user_s_files_from_the_store_s_folder(tmp_path, workspace):
    top = tmp_path / "theirs"

    def plant(names):
        for name in names:
            (top / name).parent.mkdir(0o755, parents=True, exist_ok=True)
            (top / name).write_text("mine")
            os.utime(top / name, (1e9, 1e9))

    plant(THEIRS[:1] + THEIRS[2:])
    with waypost.Store(top) as store:
        plant(THEIRS[1:2])
        save(store, "r", workspace, {"a": "1"})
        store.fork("r", new_id="f")
        store.run("f").close()
        made = store.read("f").workspace
        store.run("bare").close()
        later = f"workspaces/bare-{store._storage.catalog.find('bare').number}/notes"
        plant([later])
        assert os.listdir(made) == ["a"]
        for id in ("r", "f", "bare"):
            store.delete(id)
        store.gc()
    left = {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}
    del left["waypost.db"]
    left.pop("waypost.db-reserve", None)
    assert left == dict.fromkeys([*THEIRS, later], b"mine")


def test_what_an_older_release_left_in_the_trash_is_removed(store):
    trash = Path(store.location, "trash")
    trash.mkdir(0o700)
    (trash / os.urandom(8).hex()).mkdir(0o700)
    store.gc()
    assert os.listdir(trash) == []


@pytest.mark.parametrize(
    ("old", "new", "stand_in", "found"),
    [
        ("a/project", "a/renamed", ".", "a/renamed"),
        ("a", "b", ".", "b/project"),
        ("a/project", "far/away/renamed", "far/away/renamed/src", "far/away/renamed"),
    ],
)
def test_a_resume_follows_a_moved_project(store, tmp_path, monkeypatch, caplog, old, new, stand_in, found):
    (tmp_path / "a/project").mkdir(parents=True)
    save(store, "r", tmp_path / "a/project", {"src/main.py": "pass"})
    (tmp_path / new).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / old).rename(tmp_path / new)
    monkeypatch.chdir(tmp_path / stand_in)
    with store.run("r") as run:
        assert run.workspace == tmp_path / found
    assert f"has moved to {tmp_path / found}" in caplog.text and not (tmp_path / old).exists()
    assert store.read("r").workspace == tmp_path / found


def test_the_old_path_is_not_rebuilt_from_inside_the_moved_project(store, workspace, tmp_path, monkeypatch, caplog):
    save(store, "r", workspace, {"a": "1"})
    monkeypatch.chdir(workspace.rename(tmp_path / "renamed"))
    with pytest.raises(waypost.WaypostError, match=f"has moved to {tmp_path}/renamed"):
        store.run("r", workspace=workspace)
    assert not workspace.exists()
    store.run("r", workspace=workspace, differences="restore").close()
    assert os.listdir(workspace) == ["a"] and f"is now {tmp_path}/renamed" in caplog.text


@pytest.mark.parametrize("limit", ["_JOURNAL_BYTES", "_MOST_RECORDS"])
def test_an_export_over_the_usual_limits_says_how_to_import_it(cli, store, workspace, monkeypatch, caplog, limit):
    monkeypatch.setattr(archive, limit, 2)
    for text in "123":
        save(store, "r", workspace, {"a": text})
    store.export("r", cli.folder / "r.waypost")
    needed = int(re.search(r"--max-size (\d+)", caplog.text)[1])
    with pytest.raises(waypost.UsageError, match="Pass a larger --max-size"):
        store.import_run(cli.folder / "r.waypost", id="copy", max_bytes=needed - 1 << 20)
    store.import_run(cli.folder / "r.waypost", id="copy", max_bytes=needed << 20)
    assert store.read("copy").read_file("a") == b"3"


def test_a_deleted_folder_is_restored_with_a_warning(store, workspace, caplog):
    save(store, "r", workspace, {"a": "1"})
    shutil.rmtree(workspace)
    workspace.with_name("unrelated").mkdir()  # it is likely to get the same inode
    store.run("r").close()
    assert os.listdir(workspace) == ["a"] and f"{workspace} was missing or empty" in caplog.text


@pytest.mark.parametrize("line", ["[a-Z]*.log", "!", "tail\\"])
def test_a_bad_ignore_line_is_named_and_the_outcome_is_kept(store, workspace, line):
    calls = []

    @waypost.tool
    def set_up() -> str:
        """Write the ignore file."""
        calls.append((workspace / ".waypostignore").write_text(f"fine\n{line}\n"))
        return "done"

    with pytest.raises(waypost.UsageError, match="line 2"), store.run("r", workspace=workspace) as run:
        run.perform("a", set_up)
    (workspace / ".waypostignore").write_text("fine\n")
    with store.run("r") as run:
        assert run.perform("a", set_up) == "done" and len(calls) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ignore_patterns_match_in_any_locale_as_any_editor_saves_them(store, workspace, encoding):
    (workspace / ".waypostignore").write_bytes("café \r\n*.log".encode(encoding))
    for name in ("café", "a.log", "kept"):
        (workspace / name).touch()
    program = "import sys, waypost; waypost.Store(sys.argv[1]).run('r', workspace=sys.argv[2]).close()"
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", program, store.location, workspace], env=ascii_only, check=True)
    assert sorted(store.read("r").left_out()) == ["a.log", "café"]


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {1: inner}], ids=["lists", "dicts"])
def test_the_deepest_state_is_exported_and_imported(cli, store, wrap):
    value = []
    for _ in range(198):
        value = wrap(value)
    with store.run("r", goal="g") as run:
        run.state["x"] = value
    for name in ("r.json", "r.waypost"):
        cli("export", "r", "-o", name)
        assert store.read(store.import_run(cli.folder / name, id=name)).state == {"x": value}


def test_a_killed_export_leaves_nothing_for_long(cli, store, workspace, tmp_path):
    save(store, "r", workspace, {"a": "1"})
    (tmp_path / "out").mkdir()
    cli("export", "r", "-o", "out/r.waypost", env={"WAYPOST_FAULT": "export.written"}, code=-9)
    assert len(os.listdir(tmp_path / "out")) == (0 if sys.platform == "linux" else 1)
    (tmp_path / "out/.waypost-0123abcd.partial").write_text("as an older release leaves it")
    cli("export", "r", "-o", "out/r.waypost")
    cli("export", "r", "-o", "out/r.waypost", "--force")
    assert os.listdir(tmp_path / "out") == ["r.waypost"]


def test_deleting_a_killed_fork_removes_its_half_written_file(cli, store, workspace, tmp_path):
    save(store, "r", workspace, {"a": "1", "d/b": "2"})
    cli("fork", "r", "--id", "f", "--workspace", "f", env={"WAYPOST_FAULT": "restore.partial:2"}, code=-9)
    assert os.listdir(tmp_path / "f/d") == [".waypost-partial"]
    store.delete("f")
    assert os.listdir(tmp_path / "f/d") == [] and (tmp_path / "f/a").read_text() == "1"


def test_a_large_snapshot_is_announced_before_it_is_stored(store, workspace, monkeypatch, caplog):
    monkeypatch.setattr(progress, "LARGE_BYTES", 1_000_000)
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    (workspace / "data/raw").mkdir(parents=True)
    for name, size in {"data/raw/a": 600_000, "data/raw/b": 600_000, "model.bin": 300_000}.items():
        (workspace / name).write_bytes(noise(name, size))
    before = folder_content(workspace)
    store.run("r", workspace=workspace).close()
    first, *_, last = caplog.messages
    assert "1.5 MB in 3 file(s)" in first and "'data/raw/' (1.2 MB), 'model.bin' (300 kB)" in first
    assert f"{workspace}/.waypostignore" in first and last == "Read 1.5 MB of 1.5 MB."
    caplog.clear()
    store.run("r").close()
    assert caplog.messages == [] and folder_content(workspace) == before


def test_files_written_just_before_a_run_are_not_announced_again(store, workspace, monkeypatch, caplog):
    monkeypatch.setattr(progress, "LARGE_BYTES", 1000)
    for number in range(5):  # each file is so new that its stamp cannot be trusted yet
        (workspace / f"new-{number}").write_bytes(noise(str(number), 2000))
        store.run(f"r{number}", workspace=workspace).close()
        assert caplog.messages
        caplog.clear()
        store.run(f"r{number}").close()
        assert caplog.messages == []


FILLS_ITS_DISK = """
import json, os, subprocess, sys, waypost
subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", "disk"])
with waypost.Store("disk") as store, store.run("r", workspace="work") as run:
    for number in range(6):
        (run.workspace / f"stays-{number}").write_bytes(os.urandom(1 << 20))
        (run.workspace / "changes").write_bytes(os.urandom(2 << 20))
        run.checkpoint()
with open("disk/filler", "wb", buffering=0) as filler:
    filler.write(bytes(24 << 20))
free = [os.statvfs("disk").f_bavail]
with waypost.Store("disk") as store:
    store.prune(keep_last=1) if sys.argv[1] == "prune" else store.delete("r")
with waypost.Store("disk") as store:
    store.gc()
    assert store.verify().ok
print(json.dumps([*free, os.statvfs("disk").f_bavail * os.statvfs("disk").f_frsize]))
"""


@pytest.mark.parametrize("how", ["prune", "delete"])
def test_a_full_disk_gets_its_space_back(tmp_path, how):
    (tmp_path / "disk").mkdir()
    command = [*needs("unshare", "-rm"), sys.executable, "-c", FILLS_ITS_DISK, how]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    before, after = json.loads(done.stdout)
    assert before == 0 and after > 7 << 20


FREEZES = """
import os, signal, waypost
waypost.Store()._storage.transaction(lambda: os.kill(os.getpid(), signal.SIGSTOP))
"""
WAITS = """
import waypost, waypost._storage.sqlite
waypost._storage.sqlite._SILENT_SECONDS = 0
waypost.Store().run("r").close()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists who has a lock")
def test_a_process_frozen_in_mid_commit_is_named(cli, store):
    frozen = cli.start(program=("-c", FREEZES))
    os.waitpid(frozen.pid, os.WUNTRACED)
    waiting = cli.start(program=("-c", WAITS))
    assert f"(kill -CONT {frozen.pid})" in waiting.stderr.readline()
    frozen.send_signal(signal.SIGCONT)
    frozen.communicate()
    waiting.communicate()
    assert waiting.returncode == 0

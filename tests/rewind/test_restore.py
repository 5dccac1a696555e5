import errno
import fcntl
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest

import waypost
from support.history import noise, save
from support.tools import folder_content


@pytest.fixture
def two_trees(store, workspace):
    """Every path changes its kind between two checkpoints. Returns the first one's SEQ and content."""
    with store.run("r", workspace=workspace) as run:
        for name in ("to-folder", "to-link", "to-fifo", "gone"):
            (workspace / name).write_text(name)
        (workspace / "folder/deep").mkdir(parents=True)
        (workspace / "folder/deep/large").write_bytes(noise(1, 700_000))
        os.mkfifo(workspace / "fifo")
        (workspace / "link").symlink_to("gone")
        seq, first = run.checkpoint(), folder_content(workspace)
        for name in ("to-folder", "to-link", "to-fifo", "gone", "fifo", "link"):
            (workspace / name).unlink()
        (workspace / "folder").rename(workspace / "to-folder")
        (workspace / "to-link").symlink_to("..")
        (workspace / "folder").symlink_to("..")
        os.mkfifo(workspace / "to-fifo")
        (workspace / "fifo").write_text("now a file")
        (workspace / "link").mkdir()
    return seq, first


FAULTS = ["rewind.after:1", "restore.entry:2", "restore.entry:7", "restore.partial:1", "restore.partial:4"]


@pytest.mark.parametrize("fault", [*FAULTS, "restored.before:1"])
@pytest.mark.parametrize("then", ["resume", "rewind"])
def test_a_killed_restore_is_finished_by_the_next_owner(cli, store, workspace, two_trees, fault, then):
    seq, first = two_trees
    cli("rewind", f"r@{seq}", env={"WAYPOST_FAULT": fault}, code=-9)
    store.gc()
    if then == "rewind":
        store.rewind("r", seq)
    with store.run("r") as run:
        assert run._fold.progress.inbox == ()  # the half-done restore is not taken for a person's edits
    assert folder_content(workspace) == first
    assert not (workspace.parent / "deep").exists()


def test_an_edit_made_after_the_kill_is_saved(cli, store, workspace, two_trees):
    cli("rewind", f"r@{two_trees[0]}", env={"WAYPOST_FAULT": "restore.entry:2"}, code=-9)
    (workspace / "mine").write_text("mine")
    store.run("r").close()
    assert folder_content(workspace) == two_trees[1]
    found = next(checkpoint.seq for checkpoint in store.log("r") if checkpoint.kind == "found")
    assert store.read("r", found).read_file("mine") == b"mine"


def test_a_fork_of_a_twice_killed_restore_has_the_target(cli, store, two_trees, tmp_path):
    for _ in range(2):
        cli("rewind", f"r@{two_trees[0]}", env={"WAYPOST_FAULT": "restore.partial:1"}, code=-9)
    store.fork("r", workspace=tmp_path / "fork")
    assert folder_content(tmp_path / "fork") == two_trees[1]


@pytest.mark.parametrize("fault", ["fork.after:1", "restore.partial:2"])
def test_a_killed_fork_is_whole_when_resumed_or_forked(cli, store, two_trees, tmp_path, fault):
    cli("fork", f"r@{two_trees[0]}", "--id", "f", "--workspace", "f", env={"WAYPOST_FAULT": fault}, code=-9)
    store.fork("f", workspace=tmp_path / "g")
    store.run("f", workspace=tmp_path / "f").close()
    assert folder_content(tmp_path / "f") == folder_content(tmp_path / "g") == two_trees[1]


def test_restored_files_are_newer_and_the_rest_untouched(store, workspace):
    seq = save(store, "r", workspace, {"old": "1", "same": "s"})
    save(store, "r", workspace, {"old": "2"})
    for name in ("old", "same"):
        os.utime(workspace / name, (1e9, 1e9))
    began = time.time()
    store.rewind("r", seq)
    assert (workspace / "old").stat().st_mtime > began - 2 and (workspace / "same").stat().st_mtime == 1e9


def test_a_hard_link_to_the_outside_is_not_written_through(store, workspace, tmp_path):
    seq = save(store, "r", workspace, {"f": "old"})
    save(store, "r", workspace, {"f": "new"})
    os.link(workspace / "f", tmp_path / "outside")
    store.rewind("r", seq)
    assert ((workspace / "f").read_text(), (tmp_path / "outside").read_text()) == ("old", "new")


def test_sockets_and_ignored_files_stay(store, workspace, monkeypatch):
    seq = save(store, "r", workspace, {".waypostignore": "*.log\n"})
    save(store, "r", workspace, {"d/kept.log": "log", "d/tracked": "x"})
    monkeypatch.chdir(workspace)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("d/socket")
        store.rewind("r", seq)
    assert sorted(os.listdir(workspace / "d")) == ["kept.log", "socket"]


READ_ONLY = """
import os, pathlib, sys, waypost, waypost._workspace.git, waypost._upkeep.deleting, waypost._runtimes.orphans
import waypost._runs.branches.fork, waypost._runs.branches.rewind
root = pathlib.Path(sys.argv[1])
waypost.Store(root / "warm").run("load-every-module", workspace=root / "warm-up").close()
if os.getuid() == 0:  # root may write anywhere
    os.setuid(65534)
os.environ["HOME"], work = str(root / "home"), root / "work"
store = waypost.Store(root / "store")
with store.run("r", workspace=work) as run:
    (work / "ro/in").mkdir(parents=True)
    (work / "ro/in/f").write_text("1")
    for path, mode in (("ro/in/f", 0o444), ("ro/in", 0o555), ("ro", 0o500)):
        (work / path).chmod(mode)
    first = run.checkpoint()
    (work / "ro/in/f").chmod(0o644)
    (work / "ro/in/f").write_text("2")
store.rewind("r", first)
print((work / "ro/in/f").read_text(), *(oct((work / p).stat().st_mode)[-3:] for p in ("ro", "ro/in", "ro/in/f")))
(fork,) = store.fork_many("r", count=1)
made = store.read(fork).workspace
print((made / "ro/in/f").read_text())
store.delete(fork)
store.rewind("r", 1)
print(os.listdir(work), made.exists(), os.listdir(root / "store/trash"))
"""


def test_read_only_folders_as_an_ordinary_user(cli):
    with tempfile.TemporaryDirectory() as root:
        Path(root).chmod(0o777)
        assert cli.python(READ_ONLY, root).stdout.split("\n") == ["1 500 555 444", "1", "[] False []", ""]


LARGE = """
import os, pathlib, resource, sys, waypost
big = pathlib.Path("work/big")
with waypost.Store().run("r", workspace="work") as run:
    with big.open("wb") as file:
        for offset in (0, 1 << 30, (2 << 30) - 4):
            file.seek(offset)
            file.write(b"mark")
    seq = run.checkpoint()
    big.unlink()
    run.checkpoint()
    run.rewind(seq)
with big.open("rb") as file:
    print(big.stat().st_size, os.pread(file.fileno(), 4, 1 << 30), os.pread(file.fileno(), 9, (2 << 30) - 4))
big.unlink()
if sys.platform == "darwin":
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20)
else:  # on Linux, ru_maxrss starts at the size of the parent
    print(int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10)
"""


@pytest.mark.soak
def test_two_gigabytes_in_bounded_memory(cli):
    content, megabytes = cli.python(LARGE).stdout.splitlines()
    assert content == f"{2 << 30} b'mark' b'mark'" and int(megabytes) < 400


def test_a_damaged_blob_stops_a_restore_before_it_starts(store, workspace):
    seq = save(store, "r", workspace, {"a": "1", "z": (content := noise(1, 5000))})
    save(store, "r", workspace, {"a": "2", "z": None})
    for pack in Path(store.location, "packs").iterdir():
        pack.write_bytes(pack.read_bytes().replace(content[:50], bytes(50)))
    with pytest.raises(waypost.StoreDamaged, match="'z'"):
        store.rewind("r", seq)
    assert os.listdir(workspace) == ["a"] and (workspace / "a").read_text() == "2"


@pytest.mark.skipif(sys.platform != "linux", reason="reflinks are made on Linux")
class TestReflinks:
    """The ioctl is replaced, since a test cannot count on a file system that has it."""

    @pytest.fixture
    def cloning(self, monkeypatch):
        def replace(clone, real=fcntl.ioctl):
            monkeypatch.setattr(fcntl, "ioctl", lambda *words: (clone if words[1] == 0x40049409 else real)(*words))

        return replace

    def test_a_clone_is_used_only_if_it_has_the_stored_content(self, store, workspace, tmp_path, cloning):
        cloned = []

        def clone(target, request, source):
            cloned.append(os.path.relpath(os.readlink(f"/proc/self/fd/{source}"), tmp_path))
            os.pwrite(target, os.pread(source, 1 << 24, 0), 0)

        seq = save(store, "r", workspace, {"d/same": noise(1, 400_000), "edited": noise(2, 9000), "tiny": "x"})
        expected = folder_content(workspace)
        (workspace / "edited").write_bytes(noise(3, 9000))
        cloning(clone)
        store.fork_many("r", seq, count=2, new_id="f", workspace=tmp_path / "forks")
        assert cloned == ["workspace/d/same", "workspace/edited", "forks/f-1/d/same", "forks/f-1/edited"]
        assert folder_content(tmp_path / "forks/f-1") == folder_content(tmp_path / "forks/f-2") == expected

    def test_a_file_system_without_them_is_asked_once(self, store, workspace, tmp_path, cloning):
        asked = []

        def refuse(*arguments):
            asked.append(arguments)
            raise OSError(errno.EOPNOTSUPP, "not supported")

        save(store, "r", workspace, {"a": noise(1, 9000), "b": noise(2, 9000)})
        cloning(refuse)
        store.fork("r", workspace=tmp_path / "fork")
        assert len(asked) == 1 and folder_content(tmp_path / "fork") == folder_content(workspace)


@pytest.mark.parametrize("kills", [1, 2])
def test_ignored_files_outlive_a_killed_rewind_that_removed_the_ignore_file(kills, cli, store, workspace):
    for name in ("a.txt", "b.txt"):
        (workspace / name).write_text("old")
    with store.run("r", workspace=workspace) as run:
        (workspace / ".waypostignore").write_text("*.db\n")
        (workspace / "var").mkdir()
        for name in ("a.txt", "b.txt", "live.db", "var/live.db", "var/notes.txt"):
            (workspace / name).write_text("new")
        run.checkpoint()
    for _ in range(kills):
        cli("rewind", "r@1", env={"WAYPOST_FAULT": "restore.partial:1"}, code=-9)
    assert not (workspace / ".waypostignore").exists()

    store.run("r").close()
    files = {str(path.relative_to(workspace)): path.read_text() for path in workspace.rglob("*") if path.is_file()}
    assert files == {"a.txt": "old", "b.txt": "old", "live.db": "new", "var/live.db": "new"}
    store.gc()
    assert store.verify().ok


@pytest.mark.parametrize("command", [["ls"], ["show", "r"], ["state", "other"]], ids=" ".join)
def test_any_command_finishes_a_killed_restore(command, cli, store, workspace):
    first = save(store, "r", workspace, {"a": "old", "b": "old"})
    save(store, "r", workspace, {"a": "new", "b": "new"})
    store.run("other").close()
    cli("rewind", f"r@{first}", env={"WAYPOST_FAULT": "restore.partial:2"}, code=-9)
    assert (workspace / "b").read_text() == "new"
    assert "Finished the restore of run r" in cli(*command).stderr
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"a": "old", "b": "old"}
    assert cli(*command).stderr == ""


def test_a_rewind_spares_ignored_files_and_warns_when_they_stop_being_ignored(caplog, store, workspace):
    with store.run("r", workspace=workspace) as run:
        (workspace / ".waypostignore").write_text("*.db\n")
        (workspace / "live.db").write_text("rows")
        run.rewind(run.checkpoint())
        assert "was rewound too" not in caplog.text
        run.rewind(1)
    assert [path.name for path in workspace.iterdir()] == ["live.db"]
    assert ".waypostignore was rewound too" in caplog.text


def test_a_listing_does_not_finish_a_restore_over_later_work(cli, store, workspace):
    first = save(store, "r", workspace, {"a": "old", "b": "old"})
    save(store, "r", workspace, {"a": "new", "b": "new"})
    cli("rewind", f"r@{first}", env={"WAYPOST_FAULT": "restore.partial:2"}, code=-9)
    (workspace / "thesis").write_text("mine")
    before = folder_content(workspace)
    assert "half restored. Someone has changed thesis" in cli("ls").stderr and folder_content(workspace) == before
    assert "over thesis. They are saved" in cli("rewind", f"r@{first}").stderr

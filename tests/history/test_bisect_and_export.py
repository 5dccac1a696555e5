"""`bisect`, and a run as a git branch."""

import os
import sys
from pathlib import Path

import pytest

import waypost
from support.history import git
from support.tools import folder_content

TEST = "test ! -e bad"


def test_bisect_moves_one_copy_and_writes_only_what_differs(store, project, work, tmp_path):
    work(*("touch bad" if turn == 11 else f"echo {turn} > f" for turn in range(1, 17)))
    before = folder_content(project)
    probe = f"ls -i n >> {tmp_path}/inodes; date -r n +%N >> {tmp_path}/inodes; test ! -e dirt && touch dirt && {TEST}"
    found = store.bisect("r", probe)
    assert (found.turn, found.step.calls, found.untested, found.tests) == (11, ["shell touch bad"], [], 6)
    assert "bad" in store.read("r", found.seq).files()
    assert len(set((tmp_path / "inodes").read_text().splitlines())) == 2
    assert folder_content(project) == before and not os.listdir(Path(store.location, "scratch"))


def test_bisect_does_not_blame_a_turn_for_a_persons_edit(cli, store, project, work):
    work("touch a")
    (project / "bad").touch()
    work("touch b")
    said = cli("bisect", "r", "--", TEST).stdout
    assert "which follows turn 1" in said
    store.revert(*said.split()[-1].split("@"))
    assert sorted(os.listdir(project)) == [".git", ".gitignore", "a", "b", "n"]


def test_bisect_trusts_neither_end(store, project, work):
    work("touch a", f"echo '{TEST}' > check; chmod +x check", "touch skip", "rm skip; touch bad", "touch b")
    assert store.bisect("r", "./check").turn == 4  # which does not exist at the start
    skipping = store.bisect("r", f"test -e skip && exit 125; {TEST}", good="turn:1")
    assert (skipping.turn, skipping.untested) == (4, [3])
    assert store.bisect("r", f"{TEST} || sleep 100", good="turn:3", bad="turn:4", timeout=1).turn == 4
    for command, options, why in (
        (["true"], {}, "passes at the end"),
        (["no-such-program"], {"progress": pytest.fail}, "^Cannot run no-such-program"),
        (TEST, {"good": "turn:4"}, "does not pass at turn 4"),
        (TEST, {"good": "turn:5"}, "No files changed"),
    ):
        with pytest.raises(waypost.WaypostError, match=why):
            store.bisect("r", command, **options)


def test_a_branch_has_a_commit_for_each_turn_that_changed_files(cli, store, project, work):
    (project / "dirty").touch()
    work("printf '\\0' > bin; ln -s n link; chmod +x n", "touch a.o; git add n", "mkdir d; mv n d", "echo > .gitignore")
    status = git(project, "status", "--porcelain")
    assert "3 commit(s)" in cli("export", "r", "--format", "git").stdout
    subjects = git(project, "log", "--format=%s", "main..waypost/r").splitlines()
    assert [subject[:6] for subject in subjects] == ["Turn 4", "Turn 3", "Turn 1", "The fi"]
    assert git(project, "status", "--porcelain") == status and not git(project, "fsck", "--strict", "--no-dangling")
    git(project, "add", "-A")
    assert git(project, "write-tree") == git(project, "rev-parse", "waypost/r^{tree}")
    tip = git(project, "rev-parse", "waypost/r")
    work("touch more")
    assert git(project, "rev-parse", store.export_git("r").commit + "^") == tip
    for options, why in (({}, "other commits"), ({"branch": "main", "overwrite": True}, "checked out")):
        with pytest.raises(waypost.UsageError, match=why):
            store.export_git("r", "turn:1", **options)
    assert store.export_git("r", "turn:1", overwrite=True).commits == 1


def test_an_export_is_nobodys_work_until_someone_commits_to_it(store, project, work, caplog):
    work("touch a")
    store.export_git("r", branch="mine")
    work("touch b")
    assert "someone else" not in str(store.read("r").messages) and not caplog.text
    store.export_git("r", branch="mine")
    store.rewind("r", "turn:0")
    assert "the exported branch mine" in caplog.text and "a person" not in caplog.text
    work("touch c")
    tip = store.export_git("r").commit
    git(project, "branch", "-f", "waypost/r", git(project, "commit-tree", "-p", tip, "-m", "More", f"{tip}^{{tree}}"))
    with pytest.raises(waypost.UnsavedChanges, match="waypost/r"):
        store.rewind("r", "turn:0")


def test_a_folder_without_git_is_exported_to_a_new_repository(store, workspace, work, tmp_path):
    work("printf x > $(printf 'caf\\351')", "mkdir empty")
    assert store.export_git("r", to=tmp_path / "r.git").commits == 1
    assert git(tmp_path / "r.git", "ls-tree", "--name-only", "HEAD") == '"caf\\351"'
    with pytest.raises(waypost.UsageError, match="neither a git repository"):
        store.export_git("r", to=workspace)


def test_a_linked_worktree_is_exported_onto_its_commit(store, project, work, tmp_path):
    git(project, "worktree", "add", "-q", tmp_path / "linked")
    work("touch a", folder=tmp_path / "linked")
    store.export_git("r")
    assert git(project, "rev-parse", "waypost/r^") == git(project, "rev-parse", "main")


def test_bisect_takes_the_workspaces_programs_and_modules_from_the_copy(store, project, work, monkeypatch):
    (project / "bin").mkdir()
    (project / "lib").mkdir()
    (project / "bin/check").write_text("#!/bin/sh\nexit 0\n")
    (project / "bin/check").chmod(0o755)
    (project / "lib/price.py").write_text("CENTS = 1\n")
    work("touch a", "sed -i 's/exit 0/exit 1/' bin/check", "touch b", "echo 'CENTS = 20' > lib/price.py", "touch c")
    monkeypatch.setenv("PATH", str(project / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(project / "lib"))
    assert store.bisect("r", ["check"]).turn == 2
    assert store.bisect("r", [sys.executable, "-Bc", "import price; assert price.CENTS == 1"]).turn == 4


def test_a_fork_is_bisected_and_applied_after_its_parent_was_pruned(store, project, work, tmp_path):
    work("touch a", "touch b", "touch c")
    store.fork("r", "turn:1", new_id="f", workspace=tmp_path / "f")
    work("touch bad", "touch d", id="f", folder=tmp_path / "f")
    store.prune("r", keep_last=1)
    store.gc()
    assert store.bisect("f", TEST).turn == 2
    store.apply("f", to=project)
    assert {"a", "b", "c", "bad", "d"} <= set(os.listdir(project))
    store.prune("f", keep_last=1)
    with pytest.raises(waypost.WaypostError, match="The files of the start have been pruned"):
        store.bisect("f", TEST)

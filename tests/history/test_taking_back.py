"""`restore`, `revert` and `apply`."""

import os
import shutil
import subprocess
import sys
import time

import pytest

import waypost
from support.history import git
from support.tools import folder_content, reply

KILLED = """
import os, sys, waypost
@waypost.tool(effect="workspace")
def write() -> str:
    "Write."
    open("workspace/half", "w").close()
    os.kill(os.getpid(), 9)
with waypost.Store().run("r", workspace="workspace") as run:
    run.perform("write", write)
"""


def words(folder, name="n"):
    return [line for line in (folder / name).read_text().split() if not line.isdigit()]


def edit(line, word):
    return f"sed -i 's/^{line}$/{word}/' n"


def told(store, id="r"):
    with store.run(id) as run:
        run.send("Go on.")
        run.advance([])
        return str(run.messages)


def test_a_revert_keeps_later_work_and_can_be_undone(store, project, work):
    work(edit(2, "a"), f"{edit(20, 'bad')}; chmod +x n; printf '\\0' > bin; ln -s n link; git add -A", "mv n m")
    (project / "mine").write_text("unsaved\n")
    before = folder_content(project)
    preview = store.revert("r", "turn:2", dry_run=True)
    assert folder_content(project) == before and store.read("r").seq == preview.seen
    done = store.revert("r", "turn:2", seen=preview.seen)
    assert done.files == preview.files and [change.path for change in done.files] == ["bin", "link", "m"]
    assert words(project, "m") == ["a"] and not os.access(project / "m", os.X_OK)
    assert "bin" in git(project, "ls-files")
    assert [(turn.kind, turn.files) for turn in store.turns("r", last=2)] == [
        ("outside", ["mine"]),
        ("restore", ["bin", "link", "m"]),
    ]
    assert store.turns("r")[2].seq == preview.seen
    assert [change.path for change in store.diff("r@turn:3").files] == ["m", "n"]
    with pytest.raises(waypost.RunMoved):
        store.revert("r", "turn:1", seen=preview.seen)
    assert store.revert("r", "turn:2").checkpoint is None
    store.revert(*done.checkpoint.split("@"))
    assert folder_content(project) == before
    assert "reverted the changes of turn 2" in told(store) and "someone else: mine" in told(store)


def test_a_seq_that_changed_nothing_may_have_been_meant_as_a_turn(cli, work):
    work("touch a")
    assert "write r@turn:1" in cli("revert", "r@1").stderr


def test_a_conflict_changes_nothing(cli, store, project, work):
    work(f"{edit(2, 'a')}; touch new", edit("a", "b"))
    before = (folder_content(project), store.log("r"))
    assert list(store.revert("r", "turn:1", dry_run=True).conflicts) == ["n"]
    assert cli.json("revert", "r@turn:1", code=1) == {
        "conflicts": {"n": "both sides changed the same lines"},
        "hunks": {"n": "<<<<<<< yours\nb\n=======\n2\n>>>>>>> incoming\n"},
    }
    assert (folder_content(project), store.log("r")) == before
    assert list(store.revert("r", "turn:1", keep="n").skipped) == ["n"]
    assert words(project) == ["b"] and not (project / "new").exists()


def test_a_conflict_is_settled_by_hand_and_kept(cli, store, project, work, tmp_path):
    work("echo 1 > gone")
    store.fork("r", new_id="f", workspace=tmp_path / "f")
    work(f"{edit(2, 'fork')}; echo 2 > gone; echo theirs > both; touch new", id="f", folder=tmp_path / "f")
    subprocess.run(f"{edit(2, 'mine')}; mv n m; rm gone; echo mine > both", shell=True, cwd=project)
    refusal = cli("apply", "f", "--to", project, code=1)
    assert "Conflict in m:\n  <<<<<<< yours\n  mine\n  =======\n  fork\n" in refusal.stdout
    assert "  theirs\n" in refusal.stdout and "--keep" in refusal.stderr
    (project / "m").write_text((project / "m").read_text().replace("mine", "merged"))
    for path, why in (("typo", "no 'typo' to keep"), (".", "whole folder")):
        with pytest.raises(waypost.UsageError, match=why):
            store.apply("f", to=project, keep=[path])
    assert list(store.apply("f", to=project, keep=["m"], dry_run=True).conflicts) == ["both", "gone"]
    cli("apply", "f", "--to", project, "--keep", "m", "--keep", "gone", "--keep", "both")
    assert words(project, "m") == ["merged"] and words(project, "both") == ["mine"]
    assert sorted(os.listdir(project)) == [".git", ".gitignore", "both", "m", "new"]


def test_restore_takes_files_and_folders_and_spares_git(store, project, work):
    (project / ".waypostignore").write_text("d/private\n")
    work("mkdir d; echo 1 > d/f", f"echo 2 > d/f; touch d/g d/private top; {edit(2, 'a')}; git add n")
    (project / "d/f").write_text("unsaved\n")
    done = store.restore("r", "turn:1", ["d/", project / "top"])
    assert sorted(os.listdir(project / "d")) == ["f", "private"] and (project / "d/f").read_text() == "1\n"
    assert words(project) == ["a"] and not (project / "top").exists()
    store.restore("r", "turn:1", ["."])
    assert words(project) == [] and git(project, "diff", "--cached", "--name-only") == "n"
    for path, why in (("typo", "neither"), ("d/private", "leave out"), (".git/index", "git's own"), ("../x", "not a")):
        with pytest.raises(waypost.UsageError, match=why):
            store.restore("r", "turn:1", [path])
    store.prune("r", keep_last=1)
    store.gc()
    assert store.read(*done.saved.split("@")).read_file("d/f") == b"unsaved\n" and store.verify().ok


def test_apply_brings_a_line_of_forks_home(store, project, work, tmp_path):
    work(edit(2, "parent"))
    for parent, id, line in (("r", "child", 10), ("child", "grandchild", 20)):
        store.fork(parent, new_id=id, workspace=tmp_path / id)
        work(edit(line, id), id=id, folder=tmp_path / id)
    work(edit(30, "later"))
    (project / "sub").mkdir()
    for folder, why in (
        (tmp_path / "grandchild", "own folder"),
        (project / "sub", "part of"),
        ("/no/where", "no folder"),
    ):
        with pytest.raises(waypost.UsageError, match=why):
            store.apply("grandchild", to=folder)
    with store.run("r"), pytest.raises(waypost.RunBusy):
        store.apply("grandchild", to=project)
    store.apply("grandchild", to=project)
    assert words(project) == ["parent", "child", "grandchild", "later"]
    assert store.apply("grandchild", to=project).checkpoint is None and "applied the changes" in told(store)


def test_a_second_apply_brings_what_is_new_unless_the_first_was_undone(store, project, work, tmp_path):
    work(edit(2, "first"), edit("first", "parent"))
    store.fork("r", new_id="f", workspace=tmp_path / "f")
    work(f"{edit(10, 'draft')}; touch scratch", id="f", folder=tmp_path / "f")
    store.apply("f", to=project)
    work(f"{edit('draft', 'final')}; rm scratch", id="f", folder=tmp_path / "f")
    store.apply("f", to=project)
    assert words(project) == ["parent", "final"] and not (project / "scratch").exists()
    work(edit("final", 10))
    work(edit(20, "more"), id="f", folder=tmp_path / "f")
    store.apply("f", to=project)
    assert words(project) == ["parent", "final", "more"]
    work(edit("parent", "newer"))
    store.apply("r", to=tmp_path / "f")
    assert words(tmp_path / "f") == ["newer", "final", "more"] and store.verify().ok


def test_what_a_person_changed_after_a_kill_is_not_the_turns(cli, store, project):
    cli.python(
        KILLED.replace('run.perform("write", write)', f"run.append({reply(('write', {}))}); run.advance([write])"),
        code=-9,
    )
    (project / "mine").touch()
    os.utime(project / "mine", (time.time() + 60,) * 2)
    with store.run("r"):
        pass
    for options in ({}, {"all": True}):
        rows = [(turn.kind, turn.files) for turn in store.turns("r", **options)]
        assert rows == [("turn", ["half"]), ("outside", ["mine"])]
    assert [change.path for change in store.diff("r@turn:1").files] == ["half"]
    assert [store.bisect("r", f"test ! -e {name}").step.kind for name in ("half", "mine")] == ["turn", "outside"]
    store.export_git("r")
    log = git(project, "log", "--format=%s", "--name-only", "main..waypost/r")
    assert log == "Changed outside the run's calls\n\nmine\nTurn 1: write()\n\nhalf"
    assert list(store.revert("r", "turn:1").skipped) == ["mine"]
    assert (project / "mine").exists() and not (project / "half").exists()


def test_a_dry_run_with_conflicts_alone_does_not_say_that_there_is_nothing_to_change(cli, project, work):
    work(edit(2, "a"), "sed -i s/a/b/ n")
    said = cli("revert", "r@turn:1", "--dry-run", code=1).stdout
    assert said.startswith(f"Every change to {project} has a conflict.\nConflict in n:")


def test_apply_to_a_folder_of_no_run_saves_it_in_a_new_one(store, project, work, tmp_path, caplog):
    git(tmp_path, "clone", "-q", project, "clone")
    clone = tmp_path / "clone"
    work(edit(2, "a"))
    (project / "unsaved").touch()
    subprocess.run(edit(2, "mine"), shell=True, cwd=clone)
    with pytest.raises(waypost.MergeConflict):
        store.apply("r", to=clone)
    assert len(store.runs()) == 1 and "holds the changes to unsaved" in caplog.text
    subprocess.run(f"git checkout -q n; {edit(30, 'mine')}", shell=True, cwd=clone)
    done = store.apply("r", to=clone)
    assert words(clone) == ["a", "mine"] and store.runs()[0].status == "done"
    store.revert(*done.checkpoint.split("@"))
    assert words(clone) == ["mine"]


def test_apply_leaves_no_path_into_the_fork(store, project, work, tmp_path):
    work(f"{sys.executable} -m venv --without-pip .venv")
    activate = (project / ".venv/bin/activate").read_text()
    store.fork("r", new_id="f", workspace=tmp_path / "f")
    work('ln -s "$(pwd)/n" link; echo "#!$(pwd)/.venv/bin/python" > .venv/bin/tool', id="f", folder=tmp_path / "f")
    assert [change.path for change in store.apply("f", to=project).files] == [".venv/bin/tool", "link"]
    assert (project / "link").resolve() == project / "n" and (project / ".venv/bin/activate").read_text() == activate
    assert str(tmp_path / "f") + "/" not in (project / ".venv/bin/tool").read_text()


def test_make_rebuilds_after_a_revert_and_an_apply(store, project, work, tmp_path):
    (project / "Makefile").write_text("z.o: n\n\tcp n z.o\n")
    work(edit(2, "bad"), f"{edit(30, 'good')}; make")
    store.revert("r", "turn:1")
    subprocess.run(["make", "-s"], cwd=project, check=True)
    assert words(project, "z.o") == ["good"]
    work("true")
    store.fork("r", new_id="f", workspace=tmp_path / "f")
    work(f"{edit(10, 'fork')}; make", id="f", folder=tmp_path / "f")
    subprocess.run(edit(20, "mine"), shell=True, cwd=project)
    store.apply("f", to=project)
    subprocess.run(["make", "-s"], cwd=project, check=True)
    assert words(project, "z.o") == ["fork", "mine", "good"]


@pytest.mark.parametrize(
    ("command", "point", "is_finished"),
    [
        ("revert", "found.before:1", False),
        ("revert", "restore.partial:2", True),
        ("restore", "found.after:1", True),
        ("apply", "restore.entry:2", True),
    ],
)
def test_a_kill_changes_nothing_or_is_finished(cli, store, workspace, work, tmp_path, command, point, is_finished):
    work("echo 1 | tee a b c", "echo 2 | tee a b c")
    folder = workspace
    arguments = {"revert": ["r@turn:2"], "restore": ["r@turn:1", "."]}.get(command)
    if command == "apply":
        folder = shutil.copytree(workspace, tmp_path / "copy")
        store.fork("r", new_id="f", workspace=tmp_path / "f")
        work("echo 1 | tee a b c", id="f", folder=tmp_path / "f")
        arguments = ["f", "--to", folder]
    cli(command, *arguments, env={"WAYPOST_FAULT": point}, code=-9)
    cli("ls")
    assert {path.name: path.read_text() for path in folder.iterdir()} == dict.fromkeys(
        "abc", "1\n" if is_finished else "2\n"
    )


def test_a_resume_does_not_undo_a_revert_made_after_a_kill(cli, store, project, work):
    work(edit(2, "bad"))
    cli.python(KILLED, code=-9)
    store.revert("r", "turn:1")
    assert (
        "RunWaiting"
        in cli.python(f"import sys\nsys.excepthook = lambda kind, *_: print(kind)\n{KILLED}", code=1).stdout
    )
    assert words(project) == [] and (project / "half").exists()

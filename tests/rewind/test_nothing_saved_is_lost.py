"""Whatever a person saves during snapshots, rewinds and kills is in the folder or in a checkpoint.

The seed fixes what each side does. How the two interleave is up to the machine.
"""

import contextlib
import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import person
from support.history import repository

KILLS = ["restore.entry", "restore.partial", "rewind.after", "found.before", "restored.before", "pack.written"]
DATABASE = ["app.db", "app.db-wal", "app.db-journal"]

# It notes the manual's race window for each path that it replaces: from its last look until the path is gone.
AGENT = """
import os, random, sys, time, waypost
windows, looked = open("windows", "a", buffering=1), {}

def lstat(name, *, dir_fd=None, real=os.lstat):
    looked[name, dir_fd] = time.time()
    return real(name, dir_fd=dir_fd)

def note(name, at):
    if at is not None and (name, at) in looked:
        print(os.fsdecode(name), looked.pop((name, at)), time.time(), file=windows)

def rename(old, new, real=os.rename, **at):
    real(old, new, **at)
    note(new, at.get("dst_dir_fd"))

def unlink(name, real=os.unlink, **at):
    real(name, **at)
    note(name, at.get("dir_fd"))

os.lstat, os.rename, os.unlink = lstat, rename, unlink
chance = random.Random(sys.argv[1])
with waypost.Store().run("r") as run:
    for step in range(5):
        for number in range(30):
            (run.workspace / f"code-{number}").write_text(f"{sys.argv[1]} {step}")
        run.rewind(chance.randint(1, run.checkpoint()), force=True)
"""


def rows_of(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        with contextlib.closing(sqlite3.connect(Path(folder, "app.db"))) as db:
            assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
            return {("app.db", word) for (word,) in db.execute("select word from t")}


def saves_in(names, read):
    found = rows_of({name: read(name) for name in DATABASE if name in names})
    for name in names:
        if name.endswith(".txt"):
            found |= {(name, word) for word in read(name).decode().split()}
        elif name.startswith(".git/objects/"):
            found.add(("git", name.removeprefix(".git/objects/").replace("/", "")))
    return found


def is_in_a_window(save, windows):
    if not save["place"].endswith(".txt"):  # rows and commits have no excuse
        return False
    spans = [(float(start), float(end)) for name, start, end in windows if name == os.path.basename(save["place"])]
    return any(start <= save["ended"] and save["began"] <= end for start, end in spans)


@pytest.mark.parametrize(("seed", "mode"), [(1, "wal"), (2, "delete")])
def test_every_save_is_in_the_folder_or_in_a_checkpoint(cli, store, workspace, tmp_path, seed, mode):
    chance = random.Random(seed)
    repository(workspace)
    with contextlib.closing(sqlite3.connect(workspace / "app.db")) as db:
        db.executescript(f"pragma journal_mode={mode}; create table t(word primary key, padding)")
    store.run("r", workspace=workspace).close()
    command = [sys.executable, person.__file__, workspace, str(seed), mode]
    with open(tmp_path / "saves", "w") as log, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log) as editing:
        codes = []
        for point in chance.sample(KILLS, 4):
            fault = f"{point}:{chance.randint(2, 60 if point.startswith('restore.') else 4)}"
            codes.append(cli.python(AGENT, chance.random(), env={"WAYPOST_FAULT": fault}, code=None).returncode)
        cli.python(AGENT, chance.random())
    assert editing.returncode == 0 and -9 in codes and set(codes) <= {0, -9}

    names = [str(path.relative_to(workspace)) for path in workspace.rglob("*") if path.is_file()]
    found = saves_in(names, lambda name: (workspace / name).read_bytes())
    in_folder = set(found)
    for checkpoint in store.log("r"):
        view = store.read("r", checkpoint.seq)
        found |= saves_in(view.files(), view.read_file)
    saves = [json.loads(line) for line in (tmp_path / "saves").read_text().splitlines()]
    windows = [line.split() for line in (tmp_path / "windows").read_text().splitlines()]
    lost = [save for save in saves if (save["place"], save["word"]) not in found]
    assert [save for save in lost if not is_in_a_window(save, windows)] == []
    assert {"app.db", "git", "a.txt"} <= {save["place"] for save in saves}
    assert any((save["place"], save["word"]) not in in_folder for save in saves)  # the rewinds did take work back
    assert store.verify().ok

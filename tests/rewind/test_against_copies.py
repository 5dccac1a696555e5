"""Random edits, checkpoints, rewinds, forks, deletes, pruning and gc, checked against plain copies of the folders."""

import os
import random
import shutil

import pytest

import waypost
from support.history import packs, user
from support.tools import folder_content

NAMES = ["a", "b", "c d", "é", os.fsdecode(b"\xff"), "x\ny"]


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def edit(rng, root):
    path = root
    for _ in range(rng.randrange(3)):
        path /= rng.choice(NAMES)
        if path.is_symlink() or not path.is_dir():
            remove(path)
            path.mkdir()
    path /= rng.choice(NAMES)
    is_file = path.is_file() and not path.is_symlink()
    action = rng.choice(["write", "write", "large", "append", "remove", "folder", "link", "mode", "hard", "move"])
    other = root / rng.choice(NAMES)
    if action == "append" and is_file:
        with path.open("ab") as file:
            file.write(rng.randbytes(5))
    elif action == "mode" and is_file:
        path.chmod(rng.choice([0o600, 0o755, 0o640]))
    elif action in ("hard", "move") and is_file and not os.path.lexists(other):
        (os.link if action == "hard" else os.rename)(path, other)
    else:
        remove(path)
        if action == "folder":
            path.mkdir()
        elif action == "link":
            path.symlink_to(rng.choice([*NAMES, "..", "nowhere"]))
        elif action != "remove":  # few seeds, so that content comes back after gc has taken it
            path.write_bytes(random.Random(rng.randrange(6)).randbytes(600_000 if action == "large" else 40))


class World:
    def __init__(self, store, root, rng):
        self.store, self.root, self.rng = store, root, rng
        self.copies = {}  # by run and SEQ: a copy of the folder, the state and the user's messages
        self.now = {}
        self.count = 0

    def name(self):
        self.count += 1
        return f"r{self.count}"

    def remember(self, id, seq):
        copy = self.root / "copies" / self.name()
        shutil.copytree(self.root / id, copy, symlinks=True)
        self.copies[id][seq] = (copy, *self.now[id])

    def expect(self, id, saved):
        copy, state, said = saved
        view = self.store.read(id)
        assert folder_content(self.root / id) == folder_content(copy)
        assert view.state == state
        assert [m for m, origin in zip(view.messages, view.origins, strict=True) if origin == "user"] == said
        self.now[id] = (state, said)

    def create(self, _=None):
        id = self.name()
        self.copies[id], self.now[id] = {}, ({}, [])
        self.work(id)

    def work(self, id):
        with self.store.run(id, workspace=self.root / id) as run:
            for _ in range(self.rng.randint(1, 3)):
                for _ in range(self.rng.randint(1, 4)):
                    edit(self.rng, self.root / id)
                state, said = self.now[id]
                self.now[id] = (state | {self.rng.choice(NAMES): self.count}, [*said, user(self.name())])
                run.state.update(self.now[id][0])
                run.append(self.now[id][1][-1])
                self.remember(id, run.checkpoint())
                if self.rng.random() < 0.2:
                    self.store.prune(id, keep_last=1)
                    self.copies[id] = {run.seq: self.copies[id][run.seq]}
                    self.store.gc()

    def rewind(self, id):
        seq, saved = self.rng.choice(list(self.copies[id].items()))
        if self.rng.random() < 0.3:
            (self.root / id / "unsaved").write_text(self.name())
            with pytest.raises(waypost.WaypostError, match="unsaved"):
                self.store.rewind(id, seq)
        head = self.store.rewind(id, seq, force=True)
        self.expect(id, saved)
        self.remember(id, head)

    def fork(self, id):
        seq, saved = self.rng.choice(list(self.copies[id].items()))
        new = self.name()
        self.store.fork(id, seq, new_id=new, workspace=self.root / new)
        self.expect(new, saved)
        self.copies[new] = {1: saved, self.store.read(new).seq: saved}

    def travel(self, id):
        new = self.name()
        self.store.export(id, self.root / f"{new}.waypost")
        self.store.import_run(self.root / f"{new}.waypost", id=new)
        self.store.run(new, workspace=self.root / new).close()
        self.expect(new, self.copies[id][max(self.copies[id])])
        self.copies[new] = self.copies[id].copy()
        self.remember(new, self.store.read(new).seq)

    def delete(self, id):
        before = folder_content(self.root / id)
        self.store.delete(id)
        assert folder_content(self.root / id) == before
        del self.copies[id]
        if not self.copies:
            self.create()

    def prune(self, id):
        for seq in self.store.prune(id, keep_last=self.rng.randint(1, 4)).get(id, []):
            self.copies[id].pop(seq, None)
            with pytest.raises(waypost.RunNotFound, match="pruned"):
                self.store.rewind(id, seq)

    def gc(self, _):
        self.store.gc()
        assert self.store.verify().damage == []


@pytest.mark.parametrize("seed", range(int(os.environ.get("WAYPOST_TEST_SEEDS", 6))))
def test_every_kept_checkpoint_equals_its_copy(store, tmp_path, seed):
    rng = random.Random(seed)
    world = World(store, tmp_path, rng)
    world.create()
    weights = {"work": 6, "rewind": 4, "fork": 3, "delete": 2, "prune": 1, "gc": 3, "travel": 1, "create": 0.3}
    for action in rng.choices(list(weights), list(weights.values()), k=50):
        getattr(world, action)(rng.choice(list(world.copies)))
    world.gc(None)
    for id, copies in world.copies.items():
        for seq, saved in copies.items():
            store.rewind(id, seq)
            world.expect(id, saved)
    for id in world.copies:
        store.delete(id)
    store.gc()
    assert packs(store) == {}
    for table in ("runs", "journal", "anchors", "marks", "blobs"):
        assert store._storage.db.query(f"SELECT count(*) FROM {table}") == [(0,)]

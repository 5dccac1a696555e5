"""A machine with a simulated disk and clock, on which faults strike. All its chance comes from one seed."""

import errno
import os
import random
import time
from concurrent.futures import Future
from pathlib import Path

import apsw
from disk import Disk, FileSystem

from waypost._base import faults
from waypost._runs import advance
from waypost._runs.children import side_by_side
from waypost._runs.folder import attach
from waypost._storage import leases

FAULTS = {"power cut": 10, "failed write": 2, "failed sync": 2, "full disk": 2, "lapsed lease": 4, "clock step": 2}
# What `--without` can take away, by the path that is synced.
SYNCS = {
    "log": lambda path: path.endswith("-wal"),
    "database": lambda path: path.endswith("waypost.db"),
    "pack": lambda path: "/packs/" in path,
    "packs-folder": lambda path: path.endswith("/packs"),
    "locks-folder": lambda path: path.endswith("/locks"),
    "store-folder": lambda path: path.endswith("/store"),
    "parent-folder": lambda path: path.endswith("/home"),
    "export": lambda path: "/exports/" in path,
    "export-folder": lambda path: path.endswith("/exports"),
}
_START = 4_000_000_000.0  # later than any real file's time
_file_system = FileSystem()
_list_folder = os.listdir


class PowerCut(BaseException):
    """Hurries along a process whose machine is off. Nothing that it does after the cut is kept."""


class Machine:
    def __init__(self, root, seed, without):
        self.chance = random.Random(seed)
        self.disk = Disk(root, self.chance)
        self.now = _START
        self.boots = 0
        self.is_off = False
        self.struck = None  # the fault of the present operation, once it has struck
        self.while_frozen = None  # what other processes do while a lease lapses
        self._steady = 0.0
        self._skips_sync = SYNCS.get(without, lambda path: False)
        self._fault = None
        self._countdown = 0
        self._left_on_disk = None
        self._take_over(random.Random(f"bytes {seed}"))

    def _take_over(self, chance):
        """The clock, chance and threads are the sources of difference between two runs."""
        _file_system.machine = self
        time.time = lambda: self.now
        time.monotonic = advance.monotonic = lambda: self._steady
        time.sleep = self.pass_time
        os.urandom = chance.randbytes
        os.getpid = lambda: 1
        os.listdir = _with_no_other_process
        os.fsync = self._fsync
        random.seed(chance.random())
        faults.armed = True
        faults.reach = self.reach
        attach.boot_id = lambda: str(self.boots)
        attach.folder_identity = lambda path: (1, 1)
        side_by_side.on_thread = _at_once
        leases.Leases._start_heart = lambda self: None

    def pass_time(self, seconds):
        self.now += seconds
        self._steady += seconds

    def arm(self):
        """Have one fault strike in what follows, unless that is over too soon."""
        (self._fault,) = self.chance.choices(list(FAULTS), list(FAULTS.values()))
        most = {"failed sync": 8, "lapsed lease": 4}.get(self._fault, 60)
        self._countdown = self.chance.randrange(self.chance.choice([most // 4, most, most * 3]))

    def recover(self):
        """End the present fault. Returns it, if it struck."""
        struck = self.struck
        self.struck = self._fault = None
        if self.is_off:
            self.disk.restart(self._left_on_disk)
            self.is_off = False
            self.boots += 1
            self.pass_time(self.chance.uniform(1, 60))
        return struck

    def _strikes(self, *kinds):
        if self._fault not in kinds:
            return False
        self._countdown -= 1
        if self._countdown >= 0:
            return False
        self.struck = self._fault
        self._fault = None
        return True

    def _at_any_point(self):
        self.pass_time(0.0001)
        if self._strikes("power cut"):
            self._left_on_disk = self.disk.after_power_cut()
            self.is_off = True
        elif self._strikes("clock step"):
            self.now += self.chance.choice([-3600, -20, 20, 3600])
        else:
            self._strikes("full disk")

    def before_write(self, *, grows):
        self._at_any_point()
        if grows and self.struck == "full disk":
            raise apsw.FullError("the simulated disk is full")
        if self._strikes("failed write"):
            raise apsw.IOError("a simulated write failed")

    def sync(self, path, error):
        self._at_any_point()
        if self._strikes("failed sync"):
            raise error(errno.EIO, "a simulated sync failed")
        if not self._skips_sync(os.path.realpath(path)):
            self.disk.sync(self.disk.node(path))

    def _fsync(self, descriptor):
        path = f"/proc/self/fd/{descriptor}"
        if not Path(os.readlink(path)).is_relative_to(self.disk.root):
            return
        if self.struck == "full disk" and not os.path.isdir(path):  # where a file system that allocates late says so
            raise OSError(errno.ENOSPC, "the simulated disk is full")
        self.sync(path, OSError)

    def reach(self, point):
        """One of waypost's fault points, or one in a tool."""
        self._at_any_point()
        if self.is_off:
            raise PowerCut
        # Only where the process is in no transaction, and is not about to write to its folder.
        may_freeze = point in ("intent.before", "outcome.before", "step.before", "hold.before", "in a tool")
        if may_freeze and self.while_frozen and self._strikes("lapsed lease"):
            self.while_frozen()


def _with_no_other_process(path):
    """waypost looks in /proc for programs that use a folder. Here it finds one that has just ended."""
    ended = {"/proc": ["99999999"], b"/proc": [b"99999999"]}
    return ended.get(path) or _list_folder(path)


def _at_once(work):
    future = Future()
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
    return future

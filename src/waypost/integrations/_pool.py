"""Runs for frameworks that never say when they have finished with one: each is owned while used, and a moment more."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Generic, TypeVar
from urllib.parse import quote

from waypost._base.errors import RunNotFound, RunWaiting, WaypostError, warn
from waypost._base.retry import wait_while_busy
from waypost._journal.extensions import FRAMEWORK
from waypost._journal.fold import Fold
from waypost._runs.access import fold_of
from waypost._runs.api.store import Store
from waypost._runs.calls.async_drive import off_loop
from waypost._storage.catalog import lingering
from waypost.integrations._host import Host, in_thread, name_for

H = TypeVar("H", bound=Host)
LINGER_SECONDS = 1.0
WAIT_SECONDS = 10.0  # by default, for another process to stop lingering

os.register_at_fork(after_in_child=lingering.clear)  # they are the parent's to let go


def run_id(name: object) -> str:
    """The framework's name for a conversation, with what a run id cannot hold percent-encoded."""
    text = str(name)
    id = "".join(c if c.isprintable() and c not in "@/\\ %" else quote(c, "", errors="surrogatepass") for c in text)
    if id.startswith(("-", ".")):
        id = f"%{ord(id[0]):X}{id[1:]}"
    return id if len(id) <= 128 else f"{id[:100]}~{name_for(text)}"


def read_fold(store: Store, id: str, framework: str) -> Fold | None:
    """The run as committed, without its lease. None if there is none of this framework's."""
    try:
        fold = fold_of(store.read(id))
    except RunNotFound:
        return None
    return fold if FRAMEWORK.of(fold.setup) == framework else None


def delete_run(store: Store, id: str, seconds: float) -> None:
    """Delete the run, if there is one, once another process has stopped lingering."""
    with contextlib.suppress(RunNotFound):
        wait_while_busy(lambda: store.delete(id), seconds)


class _Slot(Generic[H]):
    def __init__(self) -> None:
        self.lock = threading.Lock()  # for opening and closing
        self.host: H | None = None
        self.users = 0
        self.due = 0.0  # when to let go, once nobody uses it
        self.error: BaseException | None = None


class Pool(Generic[H]):
    def __init__(self, *, one_folder: bool) -> None:
        self._one_folder = one_folder  # then a run that is about to open needs it from the idle ones
        self._lock = threading.Lock()
        self._slots: dict[str, _Slot[H]] = {}
        self._reaper: threading.Thread | None = None

    def take(self, id: str, open: Callable[[], H]) -> H:
        with self._lock:
            slot = self._slots.setdefault(id, _Slot())
            slot.users += 1
            if self._reaper is None or not self._reaper.is_alive():
                self._reaper = threading.Thread(target=self._reap, name="waypost-linger", daemon=True)
                self._reaper.start()
                atexit.register(self.close)
                lingering.add(self.release)
        try:
            if slot.host is None and self._one_folder:
                self.close()
            with slot.lock:
                if slot.host is None or slot.host.session.closed:
                    slot.host = open()
                return slot.host
        except BaseException:
            self.give_back(id)
            raise

    def give_back(self, id: str, error: BaseException | None = None) -> None:
        """After a hold or a failure of the store, the run is let go at once: a person is about to need it."""
        with self._lock:
            slot = self._slots[id]
            slot.users -= 1
            slot.due = time.monotonic() + LINGER_SECONDS
            if isinstance(error, WaypostError) and isinstance(slot.error, RunWaiting | None):
                slot.error = error
        if slot.error:
            self.release(id)

    @contextlib.contextmanager
    def use(self, id: str, open: Callable[[], H]) -> Iterator[H]:
        host = self.take(id, open)
        error = None
        try:
            yield host
        except BaseException as raised:
            error = raised
            raise
        finally:
            self.give_back(id, error)

    @contextlib.asynccontextmanager
    async def ause(self, id: str, open: Callable[[], H]) -> AsyncIterator[H]:
        taken: list[H] = []
        error = None
        try:
            await in_thread(lambda: taken.append(self.take(id, open)))
            yield taken[0]
        except BaseException as raised:
            error = raised
            raise
        finally:
            if taken:
                await off_loop(lambda: self.give_back(id, error))

    def held(self, id: str) -> H | None:
        slot = self._slots.get(id)
        host = slot.host if slot else None
        return host if host and not host.session.closed else None

    def release(self, id: str) -> None:
        """Let the run go, unless it is in use."""
        slot = self._slots.get(id)
        if not slot or slot.users:
            return
        with slot.lock:
            if slot.users:
                return
            host = slot.host
            error = slot.error
            slot.host = None
            slot.error = None
            try:
                if host:
                    host.close(error)
            except WaypostError as failure:  # every step has had its commit: only a last snapshot is lost
                warn(f"Could not close run {id}: {failure}")
            with self._lock:
                if not slot.users and self._slots.get(id) is slot:
                    del self._slots[id]

    def close(self) -> None:
        for id in list(self._slots):
            self.release(id)

    def _reap(self) -> None:
        while True:
            time.sleep(LINGER_SECONDS / 4)
            with self._lock:
                if not self._slots:
                    self._reaper = None
                    atexit.unregister(self.close)
                    lingering.discard(self.release)
                    return
                due = [id for id, slot in self._slots.items() if slot.due < time.monotonic()]
            for id in due:
                self.release(id)

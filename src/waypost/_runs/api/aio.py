"""`AsyncStore` and `AsyncRun`: the same sessions and steps, with the disk work on threads."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from waypost._base.retry import POLL_SECONDS, await_while_busy
from waypost._base.secrets import SecretSource
from waypost._base.threads import on_thread_soon
from waypost._effects.toolkit import Offered, Toolkit
from waypost._effects.tools import AnyTool
from waypost._runs import assumptions
from waypost._runs.access import session_of, sync_store
from waypost._runs.advance import advance, perform
from waypost._runs.api.log import Checkpoint
from waypost._runs.api.run import Owned, Run
from waypost._runs.api.store import Store, poll
from waypost._runs.calls.async_drive import async_drive, off_loop, to_the_end
from waypost._runs.harness import harness
from waypost._runs.lifecycle import close_session
from waypost._runs.options import Assumption, Path, RunOptions, check_options
from waypost._runs.session import stopping
from waypost._runs.waits import steps, waiting
from waypost._runs.waits.undo import UndoReport, undo
from waypost._storage import printable_location

P = ParamSpec("P")
T = TypeVar("T")


def _of_run(method: Callable[Concatenate[Run, P], T]) -> Callable[Concatenate[AsyncRun, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: AsyncRun, /, *args: P.args, **options: P.kwargs) -> T:
        return await off_loop(lambda: method(self._run, *args, **options))

    return call


def _of_store(
    method: Callable[Concatenate[Store, P], T],
) -> Callable[Concatenate[AsyncStore, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: AsyncStore, /, *args: P.args, **options: P.kwargs) -> T:
        return await _when_free(options, lambda now: off_loop(lambda: method(self._opened(), *args, **now)))

    return call


async def _when_free(options: Any, attempt: Callable[[Any], Awaitable[T]]) -> T:
    """Wait for a lease on the loop: waiters on the pool would starve the owner that they wait for."""
    at_once = {name: value for name, value in options.items() if name != "wait"}
    return await await_while_busy(lambda: attempt(at_once), options.get("wait") or 0)


@functools.cache
def _import_what_requests_need() -> None:
    """`request` is not awaited, and the first schema that it made would import pydantic on the loop."""
    from waypost._runs.handover.tools import HANDOVER_TOOLS

    Toolkit(list(HANDOVER_TOOLS))


class AsyncRun(Owned):
    """As `Run`. Whatever commits is awaited; `append`, `request`, `messages` and `state` are not."""

    def __init__(self, run: Run) -> None:
        super().__init__(session_of(run))
        self._run = run
        self._session.guests.are_welcome = True
        with contextlib.suppress(RuntimeError):  # where its children's async tools run
            self._session.driver.event_loop = asyncio.get_running_loop()

    async def __aenter__(self) -> Self:
        if task := asyncio.current_task():
            stopping.watch(self._session.stop, functools.partial(task.get_loop().call_soon_threadsafe, task.cancel))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            await off_loop(lambda: close_session(self._session, error))
        finally:
            stopping.unwatch(self._session.stop)

    async def close(self) -> None:
        """As `Run.close`."""
        await self.__aexit__(None, None, None)

    async def advance(self, tools: Iterable[Offered] = ()) -> bool:
        """As `Run.advance`. If it is cancelled, a running effect first records its outcome."""
        return await async_drive(self._session, advance(self._session, tools))

    async def perform(self, name: str, tool: AnyTool, /, **arguments: Any) -> Any:
        """As `Run.perform`."""
        return await async_drive(self._session, perform(self._session, name, tool, arguments))

    async def step(self, name: str, function: Callable[..., Any], /, **arguments: Any) -> Any:
        """As `Run.step`."""
        return await async_drive(self._session, steps.step(self._session, name, function, arguments))

    async def sleep(self, name: str, seconds: float) -> None:
        """As `Run.sleep`."""
        await async_drive(self._session, waiting.sleep(self._session, name, seconds))

    async def wait_for(self, name: str, *, signal: str | None = None, timeout: float | None = None) -> Any:
        """As `Run.wait_for`."""
        return await async_drive(self._session, waiting.wait_for(self._session, name, signal, timeout))

    async def undo(self, name: str, tools: Iterable[AnyTool], since: int | str | None = None) -> UndoReport:
        """As `Run.undo`."""
        return await async_drive(self._session, undo(self._session, name, tools, since))

    async def assume(self, name: str, check: Callable[[], Any], *, max_age: float = 60, critical: bool = False) -> Any:
        """As `Run.assume`."""
        assumption = Assumption(name, check, max_age=max_age, critical=critical)
        return await async_drive(self._session, assumptions.assume(self._session, assumption))

    finish = _of_run(Run.finish)
    handover = _of_run(Run.handover)
    overflowed = _of_run(Run.overflowed)
    send = _of_run(Run.send)
    checkpoint = _of_run(Run.checkpoint)
    resolve = _of_run(Run.resolve)
    approve = _of_run(Run.approve)
    deny = _of_run(Run.deny)
    rewind = _of_run(Run.rewind)


class OpeningRun:
    """What `AsyncStore.run` returns. Use it with `async with`, or await it for the `AsyncRun`."""

    def __init__(self, store: AsyncStore, id: str, options: RunOptions) -> None:
        self._store = store
        self._id = id
        self._options = options

    def __await__(self) -> Generator[Any, None, AsyncRun]:
        return _when_free(self._options, self._open).__await__()

    async def _open(self, options: RunOptions) -> AsyncRun:
        opened: list[Run] = []
        try:
            await off_loop(_import_what_requests_need)
            await off_loop(lambda: opened.append(sync_store(self._store).run(self._id, **options)))
        except asyncio.CancelledError:
            if opened:
                await off_loop(opened[0].close)
            raise
        return AsyncRun(opened[0])

    async def __aenter__(self) -> AsyncRun:
        self._run = await self
        return await self._run.__aenter__()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._run.__aexit__(kind, error, trace)


class AsyncStore:
    """As `Store`, without blocking the event loop. It opens at its first use."""

    def __init__(
        self, location: Path | None = None, *, secrets: SecretSource | None = None, lease_seconds: float | None = None
    ) -> None:
        self._open = functools.partial(Store, location, secrets=secrets, lease_seconds=lease_seconds)
        self._location = location
        self._store: Store | None = None
        self._lock = threading.Lock()

    def _opened(self) -> Store:
        with self._lock:
            self._store = self._store or self._open()
            return self._store

    @property
    def location(self) -> str:
        """As `Store.location`."""
        if self._store:
            return self._store.location
        return printable_location(harness().store_location(self._location))

    async def __aenter__(self) -> Self:
        await off_loop(self._opened)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """As `Store.close`."""
        if self._store:
            await off_loop(self._store.close)

    def run(self, id: str, **options: Unpack[RunOptions]) -> OpeningRun:
        """As `Store.run`, for `async with`."""
        check_options(options)
        return OpeningRun(self, id, options)

    async def follow(self, id: str, *, after: int = 0) -> AsyncIterator[Checkpoint]:
        """As `Store.follow`."""
        store = await off_loop(self._opened)
        is_live = True
        while is_live:
            new, is_live = await off_loop(functools.partial(poll, store, id, after))
            for checkpoint in new:
                yield checkpoint
                after = checkpoint.seq
            await asyncio.sleep(POLL_SECONDS if is_live else 0)

    async def work(
        self,
        handler: Callable[[str], Any],
        *,
        queue: str = "default",
        slots: int = 16,
        until_idle: bool = False,
        on_hold: Callable[[str], Any] | None = None,
    ) -> None:
        """As `Store.work`, with async functions on this event loop. It leaves signals to your program.

        Cancel it to stop it: its runs are handed back at their next safe points first.
        """
        from waypost._runs.worker.embedded import Worker

        stop = threading.Event()
        worker = Worker(await off_loop(self._opened), handler, on_hold, queue, slots, asyncio.get_running_loop())
        working = on_thread_soon(lambda: worker.work(stop, until_idle=until_idle))
        await to_the_end(asyncio.wrap_future(working), stop.set)

    submit = _of_store(Store.submit)
    send = _of_store(Store.send)
    signal = _of_store(Store.signal)
    cancel = _of_store(Store.cancel)
    handover = _of_store(Store.handover)
    read = _of_store(Store.read)
    runs = _of_store(Store.runs)
    log = _of_store(Store.log)
    resolve = _of_store(Store.resolve)
    approve = _of_store(Store.approve)
    deny = _of_store(Store.deny)
    rewind = _of_store(Store.rewind)
    fork = _of_store(Store.fork)
    preview_rewind = _of_store(Store.preview_rewind)
    fork_many = _of_store(Store.fork_many)
    turns = _of_store(Store.turns)
    diff = _of_store(Store.diff)
    patch = _of_store(Store.patch)
    restore = _of_store(Store.restore)
    revert = _of_store(Store.revert)
    apply = _of_store(Store.apply)
    bisect = _of_store(Store.bisect)
    export_git = _of_store(Store.export_git)
    search = _of_store(Store.search)
    prune = _of_store(Store.prune)
    delete = _of_store(Store.delete)
    gc = _of_store(Store.gc)
    verify = _of_store(Store.verify)
    sizes = _of_store(Store.sizes)
    export = _of_store(Store.export)
    export_checkpoint = _of_store(Store.export_checkpoint)
    import_run = _of_store(Store.import_run)
    copy_from = _of_store(Store.copy_from)

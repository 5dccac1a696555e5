"""Running a user's function, sync or async, within a time limit. Whatever happens, an `Outcome` comes back."""

from __future__ import annotations

import contextvars
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from waypost._base.errors import RunPaused, RunWaiting, SandboxLost, Terminated, ToolFailed
from waypost._base.threads import on_thread_soon
from waypost._effects.tools import TimeLimit

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
Halt = RunWaiting | RunPaused | SandboxLost
_GRACE_SECONDS = 1.0  # for a function that has been told to stop
_forks = 0  # how many lie between this process and the one that imported waypost
in_effect = contextvars.ContextVar("waypost_in_effect", default=False)  # true for the code of a tool that is no read


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


class Invocation(Struct):
    function: Callable[..., Any]
    arguments: dict[str, Any]
    limit: TimeLimit | None = None
    timeout: float | None = None
    is_async: bool = False
    is_effect: bool = False  # a signal or a cancellation waits for its outcome


class Outcome(Struct):
    """Not `gc=False`: an error's traceback leads back to the frames that hold this, and they hold the whole run."""

    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False
    still_running: bool = False  # Python cannot stop a thread


def halt_in(error: BaseException | None) -> Halt | None:
    """The hold, pause or lost sandbox that a function raised: bare, in a task group's errors, or as a wrapper's cause.

    It is not that function's failure, and must reach whoever drives the run.
    """
    errors = [error]
    for each in errors:
        if isinstance(each, Halt):
            return each
        if each is None or isinstance(each, ToolFailed):  # the tool has dealt with it
            continue
        inner = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        errors += [other for other in (*inner, each.__cause__) if other not in errors]
    return None


def raise_halt(outcome: Outcome) -> None:
    if halt := halt_in(outcome.error):
        raise halt


def invoke(invocations: list[Invocation], loop: asyncio.AbstractEventLoop | None) -> list[Outcome]:
    """From sync code. Plain functions run on this thread, in turn; async ones overlap on `loop`."""
    first = invocations[0]
    if len(invocations) == 1 and not first.is_async and first.timeout is None:
        return [_call_here(first, loop)]
    return _invoke_with_loop(invocations, loop)


def _invoke_with_loop(invocations: list[Invocation], loop: asyncio.AbstractEventLoop | None) -> list[Outcome]:
    import asyncio

    started = {
        index: asyncio.run_coroutine_threadsafe(invoke_async(invocation), loop or _shared_loop())
        for index, invocation in enumerate(invocations)
        if invocation.is_async
    }
    outcomes = []
    try:
        for index, invocation in enumerate(invocations):
            if index in started:
                outcomes.append(started[index].result())
            elif invocation.timeout is None:
                outcomes.append(_call_here(invocation, loop))
            else:
                outcomes.append(
                    asyncio.run_coroutine_threadsafe(invoke_async(invocation), loop or _shared_loop()).result()
                )
    finally:
        for future in started.values():
            future.cancel()
    return outcomes


def _call_here(invocation: Invocation, loop: asyncio.AbstractEventLoop | None) -> Outcome:
    forks = _forks
    token = in_effect.set(True) if invocation.is_effect else None
    try:
        value = invocation.function(**invocation.arguments)
        if type(value) is CoroutineType:  # a plain wrapper around an async function
            import asyncio

            value = asyncio.run_coroutine_threadsafe(_without_exit(value), loop or _shared_loop()).result()
    except Exception as error:
        return Outcome(error=error)
    except SystemExit as stop:
        if forks != _forks or _ends_the_program(stop):  # a child that the tool has forked just exits
            raise
        return Outcome(error=_exited(stop))
    finally:
        if token:
            in_effect.reset(token)
    return Outcome(value)


def _ends_the_program(stop: SystemExit) -> bool:
    """Else it is a tool's failure, as when argparse refuses the model's flags."""
    handlers = map(signal.getsignal, (signal.SIGTERM, signal.SIGHUP, signal.SIGINT))
    own_handler = any(
        callable(h) and not str(getattr(h, "__module__", "")).startswith(("waypost.", "_signal")) for h in handlers
    )
    return (
        isinstance(stop, Terminated)
        or not stop.code
        or (own_handler and threading.current_thread() is threading.main_thread())
    )


def _exited(stop: SystemExit) -> Exception:
    return RuntimeError(f"the tool exited with {stop.code!r}")


async def _without_exit(work: Awaitable[T]) -> T:
    try:
        return await work
    except SystemExit as stop:  # it would end the event loop
        if isinstance(stop, Terminated):
            raise
        raise _exited(stop) from None


async def _attempt(invocation: Invocation) -> Any:
    import asyncio

    if invocation.is_effect:
        in_effect.set(True)  # it has a task, and so a context, of its own
    if invocation.is_async:
        return await invocation.function(**invocation.arguments)
    value = await asyncio.wrap_future(on_thread_soon(lambda: _without_stop_iteration(invocation)))
    return await value if isinstance(value, Awaitable) else value


def start_async(invocation: Invocation) -> asyncio.Task[Any]:
    """From an event loop, with no time limit. A plain function gets a thread."""
    import asyncio

    return asyncio.get_running_loop().create_task(_without_exit(_attempt(invocation)))


async def invoke_async(invocation: Invocation) -> Outcome:
    """As `start_async`, within the invocation's time limit."""
    import asyncio

    task = start_async(invocation)
    try:
        await asyncio.wait([task], timeout=invocation.timeout)
        if task.done():
            return outcome_of(task)
        if invocation.limit:
            invocation.limit.has_passed = True
        if invocation.is_async:
            task.cancel()
        await asyncio.wait([task], timeout=min(_GRACE_SECONDS, invocation.timeout or 0))
        if invocation.is_effect and task.done() and not task.cancelled() and not task.exception():
            return Outcome(task.result(), timed_out=True)  # an effect's late result is still the truth
        if task.done() and not task.cancelled() and halt_in(task.exception()):
            return Outcome(error=task.exception(), timed_out=True)
        error = TimeoutError(f"no result within the time limit of {invocation.timeout:g} s")
        return Outcome(error=error, timed_out=True, still_running=not task.done())
    finally:
        task.cancel()


def outcome_of(task: asyncio.Future[Any]) -> Outcome:
    if task.cancelled():
        return Outcome(error=RuntimeError("the tool was cancelled"))
    if isinstance(failure := task.exception(), Exception):
        return Outcome(error=failure)
    return Outcome(task.result())


def _without_stop_iteration(invocation: Invocation) -> Any:
    try:
        return invocation.function(**invocation.arguments)
    except StopIteration as error:  # a future cannot carry it
        raise RuntimeError("the tool raised StopIteration") from error


_loop_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _shared_loop() -> asyncio.AbstractEventLoop:
    """One loop for the async tools of sync runs, since async clients stay bound to the loop that first used them."""
    import asyncio

    with _loop_lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="waypost-async-tools", daemon=True).start()
        return _loops[os.getpid()]

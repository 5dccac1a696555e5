"""Giving a function a thread of its own.

It is a new daemon thread, and not one of a pool. A function that hangs must block neither others nor the exit, and
what it leaves in thread-local storage, such as an open transaction, must not reach the next one.
"""

from __future__ import annotations

import contextvars
import functools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future
    from queue import SimpleQueue

T = TypeVar("T")


def on_thread(function: Callable[[], T]) -> Future[T]:
    """Returns once the thread has started. The function sees the caller's context variables."""
    thread, future = _thread_for(function)
    thread.start()
    return future


def on_thread_soon(function: Callable[[], T]) -> Future[T]:
    """As `on_thread`, for an event loop: it returns at once, and a failure to start comes through the future.

    `Thread.start` waits until the new thread has had Python's lock, which in a busy process takes milliseconds.
    """
    thread, future = _thread_for(function)
    _starter(os.getpid()).put((thread, future))
    return future


def _thread_for(function: Callable[[], T]) -> tuple[threading.Thread, Future[T]]:
    from concurrent.futures import Future

    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    return threading.Thread(target=context.run, args=(work,), name="waypost-tool", daemon=True), future


@functools.cache
def _starter(_process: int) -> SimpleQueue[tuple[threading.Thread, Future[Any]]]:
    """The queue of a thread that starts others. Not an executor, which refuses work once the main thread has ended."""
    from queue import SimpleQueue

    to_start: SimpleQueue[tuple[threading.Thread, Future[Any]]] = SimpleQueue()

    def start_each() -> None:
        while True:
            _start(*to_start.get())

    threading.Thread(target=start_each, name="waypost-starter", daemon=True).start()
    return to_start


def _start(thread: threading.Thread, future: Future[Any]) -> None:
    try:
        thread.start()
    except Exception as error:  # the process may have no more threads
        future.set_exception(error)

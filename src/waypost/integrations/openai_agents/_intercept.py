"""Changing a method of an object that the SDK keeps to itself, such as the agent inside `as_tool`, for one call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_lock = threading.Lock()


class _Switch:
    """Stands in the method's place while any call needs it, and tells the callers apart by their context."""

    def __init__(self, method: Callable[..., Any], shadowed: Any) -> None:
        self.method = method
        self.shadowed = shadowed  # what the object itself had under that name, if anything
        self.users = 0
        self.chosen: ContextVar[Callable[..., Any]] = ContextVar("waypost_method")

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.chosen.get(self.method)(*args, **options)


@contextlib.contextmanager
def intercept(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this block and the tasks that it starts, `owner.name(...)` is `wrapper(the method, ...)`.

    Other callers see no change, and the object is as it was afterwards.
    """
    attributes = vars(owner)
    with _lock:
        switch = attributes.get(name)
        if not isinstance(switch, _Switch):
            switch = attributes[name] = _Switch(getattr(owner, name), switch)
        switch.users += 1
    method = switch.method
    token = switch.chosen.set(lambda *args, **options: wrapper(method, *args, **options))
    try:
        yield
    finally:
        switch.chosen.reset(token)
        with _lock:
            switch.users -= 1
            if not switch.users:
                del attributes[name]
                if switch.shadowed is not None:
                    attributes[name] = switch.shadowed

"""waypost's errors in the one form that LangChain's retries, fallbacks and error handlers all let through."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from langgraph.errors import GraphBubbleUp

from waypost._base.errors import WaypostError


class Bubbling(GraphBubbleUp):
    """Mixed into the error's own class, so that a program catches it as it would anywhere else."""

    def __reduce__(self) -> Any:
        return plain(self).__reduce__()  # pickle cannot find the mixed class by its name


@functools.cache
def _mixed(kind: type[Exception]) -> type[Exception]:
    return type(kind.__name__, (kind, Bubbling), {"__module__": kind.__module__})


def _recast(error: BaseException, kind: type[Exception]) -> Exception:
    copy = kind.__new__(kind)
    copy.args = error.args
    vars(copy).update(vars(error))
    copy.__cause__ = error.__cause__
    return copy.with_traceback(error.__traceback__)


def bubbling(error: Exception) -> Exception:
    kind: Any = type(error)
    return error if isinstance(error, Bubbling) else _recast(error, _mixed(kind))


def plain(error: Exception) -> Exception:
    return _recast(error, type(error).__bases__[0]) if isinstance(error, Bubbling) else error


@contextlib.contextmanager
def bubbling_up() -> Iterator[None]:
    """A hold that became a failed call would be made again by the model. So would a commit that failed."""
    try:
        yield
    except WaypostError as error:
        raise bubbling(error) from error.__cause__

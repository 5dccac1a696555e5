"""Stored values: plain data that comes back exactly, and the differences between two of them."""

from __future__ import annotations

import contextlib
import marshal
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from waypost._base.errors import UsageError
from waypost._base.fingerprints import Fingerprints

MAX_DEPTH = 200
LEAVES = frozenset({str, int, float, bool, bytes, type(None)})

# An edit is (verb, path, value). SPLICE's value is [start, stop, items], on a list, str or bytes.
SET, DELETE, SPLICE = range(3)
Edit = tuple[int, list[Any], Any]
_WORTH_SPLICING = 256
_WORTH_A_FINGERPRINT = 4096  # bytes
_PROBE = 32  # how many items or characters are looked for, to find where a sequence has slid to
_MOST_PROBES = 8


class _Refused(Exception):
    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.inside_out: list[Any] = []


def spell(root: str, path: Iterable[Any]) -> str:
    steps = [f"[{step!r:.60}]" for step in path]
    if len(steps) > 12:
        steps = [*steps[:10], "…"]
    return root + "".join(steps)


def freeze(value: Any, root: str, path: Sequence[Any] = (), wrapping: int = 0) -> Any:
    """A deep copy of `value`, or an error that names the part that would not come back as it is.

    `wrapping` is how many of its levels only hold stored values, and so do not count as depth.
    """
    try:
        return _copy(value, len(path) - wrapping)
    except _Refused as refusal:
        where = spell(root, [*path, *reversed(refusal.inside_out)])
        raise UsageError(f"Cannot store {where}: {refusal.problem}.") from None


def _copy(value: Any, depth: int) -> Any:
    kind = type(value)
    # It is the copy that is walked, since another thread may be changing the original.
    if kind is dict:
        copy = value.copy()
        places = copy.items()
    elif kind is list:
        copy = value.copy()
        places = enumerate(copy)
    elif kind in LEAVES:
        return value
    else:
        raise _Refused(f"it is a {kind.__name__}. Use dict, list, str, bytes, int, float, bool or None")
    if depth >= MAX_DEPTH:
        raise _Refused(f"it holds itself, or is nested over {MAX_DEPTH} deep. Flatten it")
    for key, item in places:
        if type(key) is not str and type(key) is not int:
            raise _Refused(f"its key {key!r:.60} is a {type(key).__name__}. Use str or int keys")
        if type(item) is not str and type(item) not in LEAVES:  # text is the usual item, and the quicker test
            try:
                copy[key] = _copy(item, depth + 1)
            except _Refused as refusal:
                refusal.inside_out.append(key)
                raise
    return copy


def same(old: Any, new: Any) -> bool:
    """Stricter than `==`: 1, 1.0 and True differ, and so do two orders of the same keys."""
    return old is new or _size_if_same(old, new) > 0


def _size_if_same(old: Any, new: Any) -> int:
    """Roughly, in bytes. 0 if they differ."""
    try:
        if old != new:
            return 0
        spelled = marshal.dumps(old, 2)  # only for a quick, type-exact comparison. It is never stored or loaded
        return len(spelled) if spelled == marshal.dumps(new, 2) else 0
    except Exception:  # a foreign object, which `freeze` will name
        return 0


def differences(old: dict[Any, Any], new: dict[Any, Any], root: str, known: Fingerprints | None = None) -> list[Edit]:
    """The edits that turn `old` into `new`. They share nothing mutable with `new`.

    `known` keeps fingerprints of the parts of `old` that have not changed, so the next comparison reads only `new`.
    """
    edits: list[Edit] = []
    if old or new:
        _compare_dicts(old, new, root, [], edits, known)
    return edits


def _compare(old: Any, new: Any, root: str, path: list[Any], edits: list[Edit], known: Fingerprints | None) -> None:
    kind = type(new)
    if kind is not type(old):
        edits.append((SET, path, freeze(new, root, path)))
    elif kind is dict:
        _compare_dicts(old, new, root, path, edits, known)
    elif kind is list:
        _compare_lists(old.copy(), new.copy(), root, path, edits)
    elif (kind is str or kind is bytes) and len(old) > _WORTH_SPLICING:
        _compare_texts(old, new, path, edits)
    else:
        edits.append((SET, path, new))


def _compare_dicts(
    old: Any, new: Any, root: str, path: list[Any], edits: list[Edit], known: Fingerprints | None
) -> None:
    # A key stays in place while it keeps the old order. From the first that does not, keys are set anew.
    old = old.copy()  # either may be the program's own, which another thread may be changing
    old_keys = iter(old)
    for key, value in new.copy().items():
        if type(key) is not str and type(key) is not int:
            freeze({key: None}, root, path)
        for old_key in old_keys:
            if old_key == key:
                if old[key] is not value:
                    _compare_entry(old[key], value, root, [*path, key], edits, known)
                break
            edits.append((DELETE, [*path, old_key], None))
        else:
            edits.append((SET, [*path, key], freeze(value, root, [*path, key])))
    for old_key in old_keys:
        edits.append((DELETE, [*path, old_key], None))


def _compare_entry(
    old: Any, new: Any, root: str, path: list[Any], edits: list[Edit], known: Fingerprints | None
) -> None:
    if type(new) is int and type(old) is int and new != old:  # a counter is the usual change
        edits.append((SET, path, new))
        return
    if type(old) in LEAVES:
        known = None
    if known and known.matches(tuple(path), new):
        return
    size = _size_if_same(old, new)
    if not size:
        _compare(old, new, root, path, edits, known)
    elif known and size >= _WORTH_A_FINGERPRINT:
        known.remember(tuple(path), old)


def _compare_texts(old: Any, new: Any, path: list[Any], edits: list[Edit]) -> None:
    start, tail = _shared_ends(old, new)
    old = old[start : len(old) - tail]
    new = new[start : len(new) - tail]
    if dropped := _slide(old, new):
        edits.append((SPLICE, path, [start, start + dropped, new[:0]]))
        kept = _shared_length(old[dropped:], new)
        edits.append((SPLICE, path, [start + kept, start + len(old) - dropped, new[kept:]]))
    else:
        edits.append((SPLICE, path, [start, start + len(old), new]))


def _compare_lists(old: list[Any], new: list[Any], root: str, path: list[Any], edits: list[Edit]) -> None:
    """`old` is a copy, which is kept in step with the splices."""

    def splice(start: int, old_stop: int, new_stop: int) -> None:
        items = [freeze(new[index], root, [*path, index]) for index in range(start, new_stop)]
        edits.append((SPLICE, path, [start, old_stop, items]))
        old[start:old_stop] = new[start:new_stop]

    start, tail = _shared_ends(old, new)
    old_part = old[start : len(old) - tail]
    new_part = new[start : len(new) - tail]
    if dropped := _slide(old_part, new_part):
        splice(start, start + dropped, start)
        start += _shared_length(old_part[dropped:], new_part)
    elif added := _slide(new_part, old_part):
        splice(start, start, start + added)
        start += added + _shared_length(old_part, new_part[added:])
    paired = min(len(old), len(new)) - tail
    for index in range(start, paired):
        if not same(old[index], new[index]):
            _compare(old[index], new[index], root, [*path, index], edits, None)
    if len(old) != len(new):
        splice(paired, len(old) - tail, len(new) - tail)


def _shared_ends(old: Any, new: Any) -> tuple[int, int]:
    """How many items two sequences share at their starts, and how many others at their ends."""
    start = _shared_length(old, new)
    return start, _shared_length(old[start:][::-1], new[start:][::-1])


def _shared_length(old: Any, new: Any) -> int:
    """The steps double until one meets a difference, and then halve. So it reads little beyond that."""
    shared = 0
    most = min(len(old), len(new))
    step = 1
    while shared < most:
        stop = min(shared + step, most)
        if same(old[shared:stop], new[shared:stop]):
            shared = stop
            step *= 2
        else:
            most = stop - 1
            step = max((stop - shared) // 2, 1)
    return shared


def _slide(old: Any, new: Any) -> int:
    """How many items `old` must lose at its front to start as `new` does; 0 if that would not save much."""
    if len(old) < 2 or not new:
        return 0
    for dropped in islice(_places(old, new), _MOST_PROBES):
        kept = _shared_length(old[dropped:], new)
        if 2 * kept >= min(len(old) - dropped, len(new)) and (kept >= dropped or kept >= _PROBE):
            return dropped
    return 0


def _places(old: Any, new: Any) -> Iterator[int]:
    """Where, beyond its first item, `old` looks like the start of `new`."""
    is_list = type(old) is list
    at = 0
    with contextlib.suppress(Exception):  # there are no more; or a foreign object, which `freeze` will name
        while True:
            at = old.index(new[0] if is_list else new[:_PROBE], at + 1)
            length = min(_PROBE, (len(old) - at + 1) // 2, (len(new) + 1) // 2)
            if old[at : at + length] == new[:length]:
                yield at


def patch(value: dict[Any, Any], edits: Iterable[Edit]) -> None:
    """Apply `edits` in place."""
    for verb, path, new in edits:
        holder = value
        last = path[-1]
        if len(path) > 1:
            for step in path[:-1]:
                holder = holder[step]
        if verb == SET:
            holder[last] = new
        elif verb == DELETE:
            del holder[last]
        else:
            start, stop, items = new
            if type(items) is list:
                holder[last][start:stop] = items
            else:
                holder[last] = holder[last][:start] + items + holder[last][stop:]

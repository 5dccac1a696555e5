"""Telling a trial's differences from the noise that clean runs have among themselves."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import reduce
from operator import and_

from waypost._base.text import clip, name_some
from waypost.testing._observe import TEMPORARY, Item

Items = dict[str, Item]
_DIFF_LINES = 8
_MOST_DIFFERENCES = 12
_WORD = re.compile(r"""[^\s,;|="'()[\]{}<>]+""")  # a time, a number or an id is one word


class _Shape:
    """What stays the same in a text that holds noise, such as a balance beside a timestamp."""

    def __init__(self, texts: list[str]) -> None:
        self._lines = {len(text.splitlines()) for text in texts}
        words = [Counter(_WORD.findall(text)) for text in texts]
        self._sizes = {some.total() for some in words}
        self._steady = reduce(and_, words)

    def difference(self, text: str) -> str:
        lines = len(text.splitlines())
        words = Counter(_WORD.findall(text))
        if len(self._lines) == 1 and lines not in self._lines:
            return f"has {lines} lines, and {min(self._lines)} after a clean run"
        if len(self._sizes) > 1:  # free text, whose words agree only by chance
            return ""
        if words.total() not in self._sizes:
            return f"has {words.total()} words, and {min(self._sizes)} after a clean run"
        lost = [clip(word, 40) for word in self._steady - words]
        return f"lacks {name_some(lost, 5)}, which every clean run has" if lost else ""


class Expectation:
    """What all clean runs agree on: an item's text, or else its shape, or else the number of items."""

    def __init__(self, clean: Sequence[Items], ignore: Sequence[str]) -> None:
        self._ignore = ignore
        clean = [self._kept(items) for items in clean]
        first, *others = clean
        self._always = {name: item for name, item in first.items() if all(name in items for items in others)}
        self._shapes = {
            name: _Shape([items[name].text or "" for items in clean])
            for name, item in self._always.items()
            if any(items[name] != item for items in others)
        }
        strays = [self._strays(items) for items in clean]
        self._counts = {group: {found[group] for found in strays} for group in set().union(*strays)}

    @property
    def unstable(self) -> list[str]:
        return sorted([*self._shapes, *(f"the names in {group}" for group in self._counts)])

    def _kept(self, items: Items) -> Items:
        return {name: item for name, item in items.items() if not is_ignored(name, self._ignore)}

    def _strays(self, items: Items) -> Counter[str]:
        strays = (item for name, item in items.items() if name not in self._always)
        return Counter(item.group for item in strays if not item.group.startswith(TEMPORARY))

    def _difference(self, name: str, now: Item | None) -> str:
        """How one item departs from the clean runs. Empty if it does not."""
        was = self._always.get(name)
        if now is None:
            return f"{name} is missing"
        if was is None:
            if now.group in self._counts or now.group.startswith(TEMPORARY):
                return ""
            return f"{name} is new: {clip(now.text or '', 200)}"
        if was.text is None or now.text is None or was.text == now.text:
            return ""
        if name not in self._shapes:
            return f"{name} differs (- clean run, + after the crash)\n{_diff(was.text, now.text)}"
        if difference := self._shapes[name].difference(now.text):
            return f"{name} {difference}\n{_diff(was.text, now.text)}"
        return ""

    def differences(self, items: Items) -> list[str]:
        items = self._kept(items)
        found = []
        for name in sorted(self._always.keys() | items.keys()):
            if difference := self._difference(name, items.get(name)):
                found.append(difference)
        strays = self._strays(items)
        for group, counts in sorted(self._counts.items()):
            if len(counts) == 1 and strays[group] not in counts:
                found.append(f"{group} has {strays[group]} with changing names, and {min(counts)} after a clean run")
        if len(found) > _MOST_DIFFERENCES:
            found[_MOST_DIFFERENCES:] = [f"and {len(found) - _MOST_DIFFERENCES} more"]
        return found


_AROUND = (("", ""), ("*/", ""), ("", "/*"), ("*/", "/*"))  # a pattern also matches in any folder, and as a folder


def is_ignored(name: str, patterns: Sequence[str]) -> bool:
    bare = [pattern.removeprefix("./").rstrip("/") for pattern in patterns]
    return any(fnmatchcase(name, f"{up}{pattern}{down}") for pattern in bare for up, down in _AROUND)


def _diff(was: str, now: str) -> str:
    lines = list(difflib.unified_diff(was.splitlines(), now.splitlines(), n=0, lineterm=""))[2:]
    lines = [f"{line[0]} {clip(line[1:], 200)}" for line in lines if not line.startswith("@@")]
    if len(lines) > _DIFF_LINES:
        lines[_DIFF_LINES:] = [f"and {len(lines) - _DIFF_LINES} more lines"]
    return "\n".join(lines) or "in its line endings"

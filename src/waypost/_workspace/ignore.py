"""The patterns of `.waypostignore`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import NamedTuple


class Rules(NamedTuple):
    ignores: Callable[[str], bool] | None  # by the lines that are sound
    problems: list[str]  # one for each of the others


def parse(text: str) -> Rules:
    if not text:
        return Rules(None, [])
    from pathspec import GitIgnoreSpec

    lines = text.split("\n")
    problems = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # `re` has plans for `[[`, which are nothing to the user
        try:
            return Rules(GitIgnoreSpec.from_lines(lines).match_file, [])
        except (ValueError, re.error):
            sound = []
        for number, line in enumerate(lines, 1):
            try:
                GitIgnoreSpec.from_lines([line])
            except (ValueError, re.error) as error:
                why = error.msg if isinstance(error, re.error) else "not a pattern"
                problems.append(f"line {number}, {line.strip()!r:.80} ({why})")
            else:
                sound.append(line)
        return Rules(GitIgnoreSpec.from_lines(sound).match_file, problems)

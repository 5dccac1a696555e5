"""Follows a page of the manual from top to bottom, in one folder, as its reader would.

- A `python` block is run. One that starts with a line such as `# agent.py` is saved under that name instead.
- A `text` block after the words "It prints:" is all that the block before it prints.
- In a `console` block each `$` line is run, and the lines below it must be in its output, in that order.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

BLOCK = re.compile(r"^(`{3,})(python|console)\n(.*?)^\1\n(?:\nIt prints:\n\n```text\n(.*?)^```\n)?", re.S | re.M)
VARYING = re.compile(r"\d{4}-\d\d-\d\d[ T][\d:]+|\b[0-9a-f]{7,}\b|\b[\d.]+ ?(?:[kKM]?B|s)\b|\S*waypost-replies-\w+")
HOME = "/home/me"  # what the pages call the reader's folder


@dataclass
class Step:
    source: str
    is_command: bool
    shown: str | None
    printed: str
    complaints: str
    code: int

    def check(self):
        report = f"{self.source}\n{self.printed}{self.complaints}"
        if self.is_command:
            printed = iter(steady_lines(self.printed))
            assert "Traceback (most recent" not in self.printed, report
            assert [line for line in steady_lines(self.shown) if line not in printed] == [], report
        else:
            assert self.code == 0, report
            assert self.shown is None or steady_lines(self.shown) == steady_lines(self.printed), report


def steady_lines(text):
    """The lines without what differs from one time to the next: times, random names, sizes and padding."""
    return [" ".join(VARYING.sub("*", line).split()) for line in text.splitlines() if line.strip()]


def steps(text, folder):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}

    def run(words, stderr):
        done = subprocess.run(
            words, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, text=True
        )
        return done.stdout.replace(str(folder), HOME), done.stderr or "", done.returncode

    for block in BLOCK.finditer(text):
        _, kind, source, shown = block.groups()
        if kind == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", source, re.M):
                yield Step(command, True, shown, *run(["bash", "-c", command], subprocess.STDOUT))
        elif name := re.match(r"# (\w+\.py)\n", source):
            assert re.search(rf"^\$ .*\b{name[1]}", text[block.end() :], re.M), f"no command runs {name[1]}"
            (folder / name[1]).write_text(source)
        else:
            yield Step(source, False, shown, *run([sys.executable, "-c", source], subprocess.PIPE))

"""Write docs/reference/ from the docstrings and the commands: `uv run scripts/make_reference.py [FOLDER]`."""

from __future__ import annotations

import sys
from pathlib import Path

from api_pages import api_pages
from command_pages import command_pages

NOTE = "<!-- Written by `uv run scripts/make_reference.py`. To change this page, change the docstrings. -->"


def write_reference(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (title, *paragraphs) in (api_pages() | command_pages()).items():
        (folder / name).write_text("\n\n".join([title, NOTE, *paragraphs]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_reference(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs/reference")

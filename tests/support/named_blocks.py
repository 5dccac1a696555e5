"""The files that a guide shows. A block whose first line is a comment such as `# suite.toml` is that file."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def text_of(page):
    return (DOCS / f"{page}.md").read_text()


def blocks(page, language=r"\w*"):
    return re.findall(rf"^```(?:{language})\n(.*?)^```$", text_of(page), re.S | re.M)


def block(page, words):
    """The one block that has these words."""
    (text,) = [text for text in blocks(page) if words in text]
    return text


def files(page):
    named = [(name[1], text) for text in blocks(page) if (name := re.match(r"# (\S+)\n", text))]
    assert len(dict(named)) == len(named), f"{page} shows two files of one name"
    return dict(named)


def printed(page, command):
    """What the page shows below `$ command`."""
    (output,) = re.findall(
        rf"^\$ {re.escape(command)}\n(.*?)(?=^\$ |\Z)", "".join(blocks(page, "console")), re.S | re.M
    )
    return output


class Guides:
    """Hands a test the files of a page, and remembers which, so that no Python block can go unrun."""

    def __init__(self, *pages):
        self.pages = [*pages, *(f"details/{page}" for page in pages if (DOCS / f"details/{page}.md").exists())]
        self._taken = set()

    def take(self, page, *names):
        """Call it at import: one worker of several runs only some of the tests."""
        taken = {name: files(page)[name] for name in names}
        self._taken.update((page, text) for text in taken.values())
        return taken

    def python_left(self):
        shown = [(page, text) for page in self.pages for text in blocks(page, "py|python")]
        return [(page, text.partition("\n")[0]) for page, text in shown if (page, text) not in self._taken]

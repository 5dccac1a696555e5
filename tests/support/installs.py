"""Installing waypost as a user would: from a repository of the checkout, into a home of its own."""

import os
import shutil
import subprocess
import sys

from support.core import PROJECT
from support.tools import missing

OWN_ENVIRONMENT = dict(os.environ)  # before the tests' isolation takes away a proxy that an installer may need


def make_repository(folder):
    """A repository of the checkout as it is now, with what is not yet committed."""
    if not (shutil.which("uv") and shutil.which("git")):
        missing("uv and git are needed")
    shutil.copytree(PROJECT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(PROJECT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=0"]
    for words in (["init"], ["add", "."], ["commit", "-m", "The checkout"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    return folder


def install(command, *, cwd, home):
    """Run a shell line of `uv tool` or `pipx`. Returns the folder that then has `waypost`."""
    places = {"UV_TOOL_DIR": "uv", "UV_TOOL_BIN_DIR": "bin", "PIPX_HOME": "pipx", "PIPX_BIN_DIR": "bin"}
    places["PIPX_MAN_DIR"] = "man"
    env = OWN_ENVIRONMENT | {name: str(home / place) for name, place in places.items()}
    env |= {"UV_PYTHON": sys.executable, "PIPX_DEFAULT_PYTHON": sys.executable}
    done = subprocess.run(command, shell=True, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return home / "bin"

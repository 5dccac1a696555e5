"""Files that are laid over a workspace: a task's own, and those that only its verifier sees."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from waypost._base.errors import UsageError
from waypost._runtimes.folders import remove

Files = dict[str, tuple[int, bytes]]  # by path: mode and content
MOST_BYTES = 256 << 20


def is_plain_path(path: str) -> bool:
    parts = path.split("/")
    return "\0" not in path and all(part not in ("", ".", "..") and len(os.fsencode(part)) < 256 for part in parts)


def read_folder(root: Path) -> Files:
    """A link to a file counts as that file. Python's caches are left behind."""

    def fail(error: OSError) -> None:
        raise error

    files: Files = {}
    total = 0
    try:
        for folder, folders, names in os.walk(root, onerror=fail):
            folders[:] = sorted(set(folders) - {"__pycache__", ".pytest_cache"})
            links = [name for name in folders if Path(folder, name).is_symlink()]
            for path in (Path(folder, name) for name in sorted(names + links)):
                status = path.stat()
                name = str(path.relative_to(root))
                if not stat.S_ISREG(status.st_mode) or name.encode(errors="ignore").decode() != name:
                    raise UsageError(f"{str(path)!r} is not a plain file with a UTF-8 name. Put it in the baseline.")
                total += status.st_size
                if total > MOST_BYTES:
                    raise UsageError(f"{root} holds over {MOST_BYTES >> 20} MB. Put large files in the baseline.")
                files[name] = (0o755 if status.st_mode & 0o100 else 0o644, path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Name a folder that you can read.") from None
    return files


def lay_over(root: Path, files: Files) -> None:
    """Whatever is in the way is replaced, so a link that an agent left there leads nowhere.

    The names must be plain paths, and nothing else may be writing to `root`.
    """
    for name, (mode, content) in files.items():
        path = root
        for part in name.split("/"):
            if os.path.islink(path) or not os.path.isdir(path):
                path.unlink(missing_ok=True)
                path.mkdir()
            if not os.access(path, os.W_OK | os.X_OK):
                path.chmod(path.stat().st_mode | stat.S_IRWXU)
            path /= part
        remove(path)
        path.write_bytes(content)
        path.chmod(mode)

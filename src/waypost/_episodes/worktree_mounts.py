"""How a sandbox sees the repository of a workspace that is a linked git worktree.

Commands may commit. They may not write what tells the host's git which programs to run, or where to look for that.
"""

from __future__ import annotations

import os
from pathlib import Path

from waypost._base.errors import warn
from waypost._base.text import name_some
from waypost._runtimes.spec import Mount
from waypost._workspace.git_worktree import LinkedWorktree

LIMITS_NOTICE = (
    "This folder is a linked git worktree, and part of its repository is read-only here. You can stage, commit and "
    "make branches, but not delete a ref or change settings. Git may print an error about packed-refs.lock even when "
    'it succeeds. After a rebase or cherry-pick has finished, run: rm -f "$(git rev-parse --git-path CHERRY_PICK_HEAD)"'
)
_WRITABLE = ("objects", "refs", "logs")
_SHARED_READ_ONLY = ("objects/info", "objects/pack")
_OWN_READ_ONLY = ("commondir", "gitdir", "config.worktree", "modules")


def worktree_mounts(worktree: LinkedWorktree, workdir: str, taken: list[str]) -> tuple[Mount, ...]:
    """`taken` are the targets of the sandbox's other mounts."""
    repository = worktree.repository
    own = worktree.git_folder
    pointer = worktree.folder / ".git"
    # Git looks where the `.git` file says, which may be relative, or lead through a link that the sandbox lacks.
    named = os.fsdecode(pointer.read_bytes().removeprefix(b"gitdir: ").rstrip(b"\r\n"))
    place = Path(os.path.normpath(Path(workdir, named))).parent.parent
    if place.is_relative_to(workdir) or Path(workdir).is_relative_to(place):
        warn(f"The sandbox has no place for the git repository {repository}, so git does not work there.")
        return ()
    # What does not exist cannot be made read-only, and a command could then create it.
    (own / "config.worktree").touch()
    for folder in (own / "modules", *(repository / name for name in (*_WRITABLE, *_SHARED_READ_ONLY))):
        folder.mkdir(exist_ok=True)
    remove_links(worktree)
    writable = [own, *(repository / name for name in _WRITABLE)]
    read_only = [
        repository,
        *(repository / name for name in _SHARED_READ_ONLY),
        *(own / name for name in _OWN_READ_ONLY),
    ]
    mounts = [Mount(path, str(place / path.relative_to(repository)), path in writable) for path in read_only + writable]
    mounts.append(Mount(pointer, f"{workdir}/.git"))
    return tuple(mount for mount in mounts if mount.target not in taken)


def remove_links(worktree: LinkedWorktree) -> None:
    """Git writes its reflogs and messages through a link, so one that a command left could reach any file."""
    links = []
    for top in (worktree.git_folder, worktree.repository / "logs"):
        for folder, folders, files in os.walk(top):
            if Path(folder) == worktree.git_folder and "modules" in folders:
                folders.remove("modules")  # a command cannot write there
            links += [path for path in (Path(folder, name) for name in folders + files) if path.is_symlink()]
    for link in links:
        link.unlink()
    if links:
        warn(f"Removed links from the git folders that a sandbox writes to: {name_some(list(map(str, links)))}.")

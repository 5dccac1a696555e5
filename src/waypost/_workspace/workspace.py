"""A run's folder, and what is remembered of it between snapshots."""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from pathlib import Path

from waypost._base.descriptors import close_released
from waypost._base.errors import UsageError, WaypostError, warn
from waypost._base.machine import boot_id, own_output_files
from waypost._base.secrets import Secrets
from waypost._base.text import name_some, read_typed
from waypost._storage.blobs import HASH_BYTES, Batch
from waypost._workspace import ignore, stamp_cache
from waypost._workspace.files import SECRET, Stamp, stamp
from waypost._workspace.scan import IGNORED, SPECIAL, Node, Scan, hints_for
from waypost._workspace.trees import FILE, changes, walk
from waypost._workspace.watch import Linked, Mappings, Watcher

IGNORE_FILE = ".waypostignore"
WATCH_FROM = 1000  # entries. A smaller folder is scanned whole, since a user has few inotify instances
_THOROUGH_SECONDS = 30
_CHEAP_FILES = 200
_CHEAP_BYTES = 16 << 20


def checked_folder(folder: str | os.PathLike[str], store: Path) -> Path:
    """The real path of a folder that may serve as a workspace."""
    if "\0" in os.fspath(folder) or not os.fspath(folder):
        raise UsageError(f"{os.fspath(folder)!r} is not a path. Name a folder as the workspace.")
    path = Path(os.path.realpath(os.path.expanduser(folder)))
    if Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(path) or path == path.parent:
        raise UsageError(f"The workspace cannot be {path}: every checkpoint would cover it all. Name a project folder.")
    if path == store or any(path.is_relative_to(store / own) for own in ("packs", "locks", "stamps", "trash")):
        raise UsageError(f"The workspace cannot be the store's own folder {path}. Name another folder.")
    if os.path.exists(path) and not os.path.isdir(path):
        raise UsageError(f"The workspace {path} is not a folder. Name a folder.")
    return path


class Workspace:
    def __init__(
        self, path: Path, batch: Batch, secrets: Secrets, store: Path, cache: Path, withheld: set[bytes]
    ) -> None:
        """`withheld` paths are left out as holding a secret, whatever they hold."""
        self._withheld = withheld
        self.path = path
        self.batch = batch
        self._secrets = secrets
        self._cache = cache
        self._root = os.fsencode(path)
        # Our own log is no part of the work, and a restore would take it from under us.
        ours = (own for own in {os.fsencode(store), *own_output_files()} if own.startswith(self._root + b"/"))
        self._ours = {own[len(self._root) + 1 :] for own in ours}
        self._linked = Linked()
        self._mappings = Mappings(self._root, self._linked)
        self._is_made = path.is_relative_to(store / "workspaces")
        self._rules: str | None = None
        self._ignores: Callable[[str], bool] | None = None
        self._watcher: Watcher | None = None
        self._can_watch = True
        self._warned: set[bytes] = set()
        self._mappings_due = 0.0
        self._mapped: set[bytes] = set()
        # Read while some processes' mappings were not looked at. One of those may write on without a trace.
        self._unvouched: set[bytes] = set()
        self.newly_read: set[bytes] = set()  # the files that snapshots have read, until someone takes these
        self.latest = b""  # the tree of the last snapshot
        self.forget()
        self._load_cache()

    def forget(self) -> None:
        """Make the next snapshot read every file."""
        self._tree = Node()
        self._unsteady: set[bytes] = set()
        self._suspects: set[bytes] = set()
        self._entries = 0
        self._full_scan_due = 0.0

    def snapshot(self, *, same_mappings: bool = False) -> bytes:
        """Put the folder's content in the batch, and return the ref of its tree. Never writes to the folder.

        `same_mappings` skips the look for newly mapped files, when only waypost has worked since the last one.
        """
        try:
            return self._snapshot(same_mappings)
        except BaseException as error:
            self.forget()  # the tree in memory may be half updated
            if isinstance(error, OSError):
                raise WaypostError(
                    f"Cannot read the workspace {self.path}: {error.strerror}. Put that right, then resume."
                ) from None
            raise
        finally:
            close_released()

    def _snapshot(self, same_mappings: bool) -> bytes:
        began = time.monotonic()
        previous = self._tree.ref
        new_rules = self._read_rules()
        thorough = began >= self._mappings_due and not same_mappings
        mapped = self._mapped if same_mappings else self._mappings.paths(thorough=thorough)
        distrusted = mapped | self._mapped | self._suspects
        self._mapped = mapped
        if thorough:
            distrusted |= self._unvouched
            self._unvouched = set()
            self._mappings_due = began + _THOROUGH_SECONDS
        touched = self._watcher.drain() if self._watcher else None
        if touched is not None and not new_rules and began < self._full_scan_due and self._is_same_folder():
            linked = self._linked.count
            scan = self._scan(touched | distrusted | self._linked.unwatched | self._unsteady, distrusted, same_mappings)
            if self._linked.count > linked:  # a new name for a file whose other names sent no event
                touched = None
        else:
            touched = None
        if touched is None:
            self._start_watching()
            self._linked.clear()
            scan = self._scan(None, distrusted, same_mappings)
            self._entries = scan.seen
            self._full_scan_due = time.monotonic() + max(_THOROUGH_SECONDS, 20 * (time.monotonic() - began))
        self._unsteady = scan.unsteady
        self._suspects = set()
        if not (thorough or same_mappings):
            self._vouch_for(scan)
        if previous and previous != self._tree.ref:
            self.batch.rely_on(previous)  # for the files that were not read again
        self.latest = self._tree.ref
        return self.latest

    def _vouch_for(self, scan: Scan) -> None:
        """Look at every process now, or read the changed files once more later: whichever costs less."""
        read = scan.read_sizes()
        if len(read) > _CHEAP_FILES or sum(read.values()) > _CHEAP_BYTES:
            self._mapped |= self._mappings.paths(thorough=True)
        else:
            self._unvouched.update(read)

    def _is_same_folder(self) -> bool:
        return os.stat(self._root).st_ino == self._tree.inode

    def _scan(self, paths: set[bytes] | None, distrusted: set[bytes], is_our_work: bool) -> Scan:
        needles = self._secrets.needles
        scan = Scan(self._root, self.batch, needles, self._why_left_out, self._watcher, self._linked, distrusted)
        self._tree.inode = os.stat(self._root).st_ino
        scan.run(self._tree, None if paths is None else hints_for(paths), quietly=is_our_work or self._is_made)
        self._warn_of(scan.left_out)
        self._warn_of_torn(scan.torn)
        self.newly_read.update(scan.read_sizes())
        return scan

    def _start_watching(self) -> None:
        if self._watcher and not self._watcher.complete:
            self._can_watch = False
            warn(f"The limit on inotify watches is too low for {self.path}, so each checkpoint scans it whole.")
        self._stop_watching()  # a fresh one has no watches on folders that have since moved away
        if self._can_watch and self._is_large():
            with contextlib.suppress(OSError):
                self._watcher = Watcher()

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.close()
            self._watcher = None

    def _is_large(self) -> bool:
        if self._entries:
            return self._entries >= WATCH_FROM
        count = 0
        for _, folders, files in os.walk(self._root):
            count += len(folders) + len(files)
            if count >= WATCH_FROM:
                return True
        return False

    def _read_rules(self) -> bool:
        """Load the ignore file. True if it has changed."""
        try:
            return self._load_rules()
        except UsageError as error:
            if not self._is_made:
                raise
            problem = str(error)
        # No person tends a folder that waypost made, and an agent must not be able to stop its own checkpoints.
        if IGNORE_FILE.encode() not in self._warned:
            self._warned.add(IGNORE_FILE.encode())
            warn(f"{self.path / IGNORE_FILE} is not a usable ignore file, so nothing is ignored. {problem}")
        has_changed = self._rules != ""
        self._rules = ""
        self._ignores = None
        return has_changed

    def _load_rules(self) -> bool:
        file = self.path / IGNORE_FILE
        rules = read_typed(file, "ignore file", 1 << 20) if os.path.isfile(file) else ""
        if rules == self._rules:
            return False
        ignores, problems = ignore.parse(rules)
        if problems and not self._is_made:
            raise UsageError(f"{file} has a bad pattern: {name_some(problems, 3)}. Correct that line.")
        if problems:
            warn(f"{file} has a bad pattern, which is passed over: {name_some(problems, 3)}.")
        self._ignores = ignores
        self._rules = rules
        return True

    def _why_left_out(self, path: bytes, is_folder: bool) -> bytes | None:
        if path in self._ours:
            return IGNORED
        if self._ignores:
            spelled = path + b"/" if is_folder else path
            if self._ignores(spelled.decode(errors="surrogateescape")):  # as the patterns are, in any locale
                return IGNORED
        return SECRET if path in self._withheld and not is_folder else None

    def _warn_of(self, left_out: dict[bytes, bytes]) -> None:
        reasons: dict[bytes, list[str]] = {}
        for path, reason in left_out.items():
            if reason not in (IGNORED, SPECIAL) and path not in self._warned:
                self._warned.add(path)
                reasons.setdefault(reason, []).append(os.fsdecode(path))
        for reason, names in reasons.items():
            warn(f"Left out of snapshots ({reason.decode()}): {name_some(sorted(names))}.")

    def _warn_of_torn(self, databases: set[bytes]) -> None:
        for path in sorted(databases - self._warned):
            self._warned.add(path)
            warn(
                f"The database {os.fsdecode(path)!r} was written to all the while that it was read, so this "
                "checkpoint's copy may be torn, and later ones too. After a restore, run SQLite's integrity check "
                f"on it. To leave it out of checkpoints, list it in {IGNORE_FILE}."
            )

    def mtimes(self, paths: Iterable[bytes] | None) -> Iterator[tuple[bytes, int]]:
        """When these files, or all, had last been written as of the last snapshot."""
        if paths is None:
            paths = (path for path, entry in walk(self.batch, self.latest) if entry.kind == FILE)
        for path in paths:
            *folders, name = path.split(b"/")
            with contextlib.suppress(KeyError, OSError):
                node = reduce(lambda above, folder: above.folders[folder], folders, self._tree)
                mark = node.stamps.get(name) or stamp(os.lstat(self._root + b"/" + path))
                yield path, mark[2]

    def last_change(self, path: bytes) -> float:
        """When a path last changed; for one that is gone, when its nearest folder did."""
        while True:
            try:
                status = os.lstat(self._root + b"/" + path)
            except OSError:
                if not path:
                    raise
                path = path.rpartition(b"/")[0]
            else:
                if status.st_mtime > time.time() + 86400:  # it was set by hand, and says nothing
                    return status.st_ctime
                return max(status.st_ctime, status.st_mtime)

    def stamp_of(self, path: bytes) -> Stamp | None:
        """A file's stamp in the last snapshot, if that vouches for its content."""
        *folders, name = path.split(b"/")
        node = self._tree
        for folder in folders:
            if folder not in node.folders:
                return None
            node = node.folders[folder]
        return None if path in self._mapped else node.stamps.get(name)

    def _cache_seed(self) -> int:
        """A power cut can keep a file's stamp and lose its content, so stamps do not outlast a restart."""
        return zlib.crc32(self._root + boot_id().encode(), self._secrets.fingerprint())

    def _load_cache(self) -> None:
        """Take over the last owner's stamps, so that a resume need not read every file."""
        tree = stamp_cache.load(self._cache, self._cache_seed())
        if tree and not self.batch.missing([tree.ref[:HASH_BYTES]]):
            self._tree = tree
            self.batch.rely_on(tree.ref)

    def save_cache(self) -> None:
        if self._tree.ref and not (self._mapped or self._unvouched):
            stamp_cache.save(self._cache, self._cache_seed(), self._tree)

    def suspect(self, target: bytes) -> None:
        """Make the next snapshot stat the files that a restore to `target` would replace, events or no events."""
        replaced = changes(self.batch, self.latest, target)
        paths = {change.path for change in replaced if change.old and change.old.kind == FILE}
        self._unsteady |= paths
        self._suspects |= paths & self._unvouched

    def distrust_shortcuts(self) -> None:
        """Make the next snapshot stat every path, and read again what may have been written through a mapping."""
        self._full_scan_due = 0.0
        if self._unvouched or self._unsteady:  # an unsteady file is read again, and would then be unvouched for
            self._mappings_due = 0.0

    def close(self) -> None:
        self._stop_watching()

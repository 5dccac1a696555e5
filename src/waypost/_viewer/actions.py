"""What a person can do from the page. Each is the library call that the matching command makes."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec
from blake3 import blake3
from msgspec import Struct

from waypost._base.errors import RunMoved, UsageError
from waypost._base.text import clip
from waypost._runs.access import set_secrets
from waypost._runs.api.store import Store
from waypost._runs.api.views import RunView
from waypost._runs.branches.others import describe_work
from waypost._runs.branches.rewind import rewind_run
from waypost._runs.calls.child_holds import SEPARATOR
from waypost._runs.children.decisions import update_ancestors
from waypost._runs.conversation.messages import send
from waypost._runs.history.edits import FolderEdit
from waypost._runs.lifecycle import borrowed
from waypost._viewer.display import Json, shown
from waypost._viewer.files import changes_page, diff_page

_MOST_NAMED = 5
SecretsOf = Callable[[RunView], dict[str, str]]  # those that a run was started with


class Action(Struct, kw_only=True, forbid_unknown_fields=True):
    run: str
    seen: int | None = None  # the latest SEQ when the hold or the preview was drawn

    @property
    def stores_content(self) -> bool:
        """Whether text or files enter the store, so that the run's secrets must be known."""
        return False

    def do(self, store: Store) -> Json:
        raise NotImplementedError


class Decide(Action):
    call: str
    verdict: Literal["done", "retry", "failed", "approve", "deny", "answer"]
    text: str = ""

    @property
    def stores_content(self) -> bool:
        return bool(self.text)

    def do(self, store: Store) -> Json:
        match self.verdict:
            case "done":
                store.resolve(self.run, self.call, done=self.text or "A person said that it happened.", seen=self.seen)
            case "retry":
                store.resolve(self.run, self.call, retry=True, seen=self.seen)
            case "failed":
                reason = self.text or "A person said that it did not happen."
                store.resolve(self.run, self.call, failed=reason, seen=self.seen)
            case "approve":
                store.approve(self.run, self.call, seen=self.seen)
            case "deny":
                store.deny(self.run, self.call, reason=self.text, seen=self.seen)
            case "answer":
                self._answer(store)
        return {}

    def _answer(self, store: Store) -> None:
        """A child's question is answered in the child, which its parent then hears of."""
        view = store.read(self.run)
        if self.seen not in (None, view.seq):
            raise RunMoved
        child = next((call.run for call in view.open_calls if call.id == self.call), None)
        with borrowed(store, child or self.run, "journal", seen=None if child else self.seen) as session:
            asked = session.draft.pending(self.call.rpartition(SEPARATOR)[2])
            if asked is None or asked.hold != "question":
                raise UsageError("That question no longer waits for an answer. Reload the page.")
            send(session, self.text, None)
            update_ancestors(store, session)


class Rewind(Action):
    to: int
    force: bool = False
    only: Literal["files", "conversation"] | None = None

    @property
    def stores_content(self) -> bool:
        return True

    def do(self, store: Store) -> Json:
        with _warnings() as warnings:
            done = rewind_run(store, self.run, self.to, force=self.force, only=self.only, seen=self.seen, undo=None)
        return {"undo": done.record.seq - 1, "warnings": warnings}


class Preview(Rewind):
    def do(self, store: Store) -> Json:
        seen = store.read(self.run).seq
        preview = store.preview_rewind(self.run, self.to, only=self.only)
        effects = [f"{effect['tool']} {clip(shown(effect['args']), 200)}" for effect in preview.effects]
        unsaved = [*map(shown, preview.unsaved)]
        others = [shown(describe_work(work)) for work in preview.others]
        return diff_page(preview.diff) | {"unsaved": unsaved, "effects": effects, "others": others, "seen": seen}


class Fork(Action):
    at: int
    id: str = ""

    def do(self, store: Store) -> Json:
        return {"run": store.fork(self.run, self.at, new_id=self.id.strip() or None)}


class EditFolder(Action, kw_only=True):
    dry_run: bool = False
    digest: str | None = None  # of the preview. A folder can change without a checkpoint, so `seen` is not enough

    @property
    def stores_content(self) -> bool:
        return True

    def edit(self, store: Store, *, dry_run: bool) -> FolderEdit:
        raise NotImplementedError

    def do(self, store: Store) -> Json:
        if self.digest is not None:
            self._check_as_previewed(store)
        with _warnings() as warnings:
            edit = self.edit(store, dry_run=self.dry_run)
        return changes_page(edit.files, hidden=edit.hidden) | {
            "folder": shown(str(edit.folder)),
            "conflicts": [[shown(path), shown(why)] for path, why in edit.conflicts.items()],
            "skipped": [[shown(path), shown(why)] for path, why in edit.skipped.items()],
            "warnings": warnings,
            "seen": edit.seen,
            "digest": _digest(edit),
            "checkpoint": edit.checkpoint,
        }

    def _check_as_previewed(self, store: Store) -> None:
        now = self.edit(store, dry_run=True)
        if self.seen not in (None, now.seen):
            raise RunMoved
        if _digest(now) != self.digest:
            raise UsageError(
                f"Files in {now.folder} have changed since the preview, so nothing was done. Look, then press again."
            )


def _digest(edit: FolderEdit) -> str:
    return blake3(ascii((edit.folder, edit.files, edit.conflicts, edit.skipped)).encode()).hexdigest()


class Restore(EditFolder):
    at: int
    paths: list[str]

    def edit(self, store: Store, *, dry_run: bool) -> FolderEdit:
        return store.restore(self.run, self.at, self.paths, dry_run=dry_run, seen=self.seen)


class Revert(EditFolder):
    at: int | str
    keep: tuple[str, ...] = ()

    def edit(self, store: Store, *, dry_run: bool) -> FolderEdit:
        return store.revert(self.run, self.at, keep=self.keep, dry_run=dry_run, seen=self.seen)


class Apply(EditFolder):
    to: str
    keep: tuple[str, ...] = ()

    def edit(self, store: Store, *, dry_run: bool) -> FolderEdit:
        return store.apply(self.run, to=self.to, keep=self.keep, dry_run=dry_run, seen=self.seen)


ACTIONS: dict[str, type[Action]] = {
    action.__name__.lower(): action for action in (Decide, Rewind, Preview, Fork, Restore, Revert, Apply)
}


class _ThreadsWarnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self.lines.append(shown(record.getMessage()))


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    """What a command would print on standard error. Nobody is watching the viewer's terminal."""
    handler = _ThreadsWarnings()
    logger = logging.getLogger("waypost")
    logger.addHandler(handler)
    try:
        yield handler.lines
    finally:
        logger.removeHandler(handler)


def act(address: str, secrets_of: SecretsOf, name: str, body: bytes) -> Json:
    try:
        action = msgspec.json.decode(body, type=ACTIONS[name])
    except UnicodeError:
        raise UsageError("The request is not UTF-8. Reload the page.") from None
    with Store(address) as store:  # one of its own, since secrets differ from run to run
        if action.stores_content:
            set_secrets(store, secrets_of(store.read(action.run)))
        try:
            return action.do(store)
        except RunMoved as error:
            raise RunMoved(_what_has_changed(store, action) or str(error)) from None


def _what_has_changed(store: Store, action: Action) -> str:
    """In the page's terms: the library's message sends a person to the command line."""
    since = store.log(action.run, after=action.seen or 0)
    if not since:
        return ""
    lines = [f"Run {action.run} has moved on since you looked, so nothing was changed. Look, then press again."]
    if earlier := since[:-_MOST_NAMED]:
        lines.append(f"{len(earlier)} checkpoint(s), and then:")
    lines += [f"{c.seq} {c.kind}: {c.summary or c.label or ''}".rstrip(": ") for c in since[-_MOST_NAMED:]]
    return shown("\n".join(lines))

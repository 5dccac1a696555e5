"""What the model last saw of each file, so that it cannot write over a change that it does not know of.

It is kept as notes in the journal: a restart and a handover keep it, and a rewind takes it back with the messages.
"""

from __future__ import annotations

from blake3 import blake3

from waypost._base.errors import ToolFailed
from waypost._base.text import sendable
from waypost._journal import notes
from waypost._runs.session.session import Session

_ABSENT = ""


class SeenFile:
    """`name` is relative to the workspace, which may move. A content of None means that there is no such file."""

    def __init__(self, session: Session, name: str) -> None:
        self._session = session
        self._name = sendable(session.secrets.hide(name))

    def _last_digest(self) -> str | None:
        seen = self._session.draft.facts.find(notes.SeenFile, self._name)
        return None if seen is None else seen.digest

    def _digest(self, content: bytes | None) -> str:
        """Secrets are hidden first: the digest of a small file would let a guess at one be checked."""
        if content is None:
            return _ABSENT
        return blake3(self._session.secrets.hide(content)).hexdigest(16)

    def is_known(self) -> bool:
        return self._last_digest() is not None

    def remember(self, content: bytes | None) -> None:
        digest = self._digest(content)
        with self._session.lock:
            if digest != self._last_digest():
                self._session.draft.note(notes.SeenFile(self._name, digest))

    def check_unchanged(self, content: bytes | None, shown: str) -> None:
        if self._last_digest() in (None, self._digest(content)):
            return
        if content is None:
            self.remember(None)
            raise ToolFailed(
                f"{shown} has been deleted or moved since you last saw it, so nothing was written. "
                "If it should exist again, create it with write_file."
            )
        raise ToolFailed(
            f"{shown} has changed since you last read or wrote it, so nothing was written. "
            "A person or a command changed it. Read it again, and keep those changes in what you write."
        )

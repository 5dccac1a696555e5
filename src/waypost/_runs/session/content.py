"""Goals, messages and results that hold images or PDFs beside their text."""

from __future__ import annotations

import re
from typing import Any

from waypost._base.errors import UsageError
from waypost._base.media import Media, Part, pointer
from waypost._base.text import sendable
from waypost._dialects import DIALECTS, Json, user_message
from waypost._dialects.intake import parts_of, user_parts
from waypost._runs.session.session import Session
from waypost._storage.blobs import ref_of
from waypost._storage.database import FIRST_FORMAT


def _dialect(session: Session) -> str | None:
    return session.fold.setup.dialect or session.options.get("dialect")


def read_user_content(session: Session, content: Any, what: str) -> list[Part]:
    """A goal or a message, checked and without secrets."""
    parts = user_parts(content, what, _dialect(session))
    if _dialect(session) is None and not is_text(parts):
        raise UsageError(f"The {what} has an image or a PDF, whose form depends on the provider. Pass dialect=.")
    return [without_secrets(session, part) for part in parts]


def result_parts(value: Any, dialect: str) -> list[Part] | None:
    """None unless the tool has returned an image or a PDF, alone or in a list with text."""
    parts = parts_of(value, dialect)
    return None if parts is None or is_text(parts) else parts


def is_text(parts: list[Part]) -> bool:
    return all(isinstance(part, str) for part in parts)


def without_secrets(session: Session, part: Part) -> Part:
    """A draft could not find a secret in media, which it gets as base64."""
    if isinstance(part, Media):
        return Media(session.secrets.hide(part.data), part.media_type, sendable(session.secrets.hide(part.name)))
    hidden: Part = session.secrets.hide(part)
    return hidden


def as_text(parts: list[Part]) -> str:
    """The words, with a pointer in the place of each image or PDF."""
    lines = []
    for part in parts:
        if isinstance(part, Media):
            lines.append(pointer(part.media_type, ref_of(part.data)))
        else:
            lines.append(str(part))
    return "\n".join(lines)


def as_message(session: Session, parts: list[Part]) -> Json:
    if is_text(parts):
        return user_message(sendable(as_text(parts)))
    return DIALECTS[str(_dialect(session))].user_message(parts)


def stored_media(session: Session, reference: str) -> Media | None:
    """The image or PDF of this branch's history that a pointer names."""
    wanted = re.search(r"output:([0-9a-f]{66})", reference)
    if wanted is None or session.fold.setup.versions.get("format") == str(FIRST_FORMAT):  # such a run has none
        return None
    for record in session.records(whole=True):
        for media in record.media:
            if media.ref.hex() == wanted[1]:
                return Media(session.batch.read(media.ref), media.media_type)
    return None

"""Writing a transcript in one provider's form, for the agents whose own form is no provider's."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from waypost._base.media import Media, Part, why_unsendable
from waypost._dialects import DIALECTS, ToolCall, user_message
from waypost._dialects.base import ANTHROPIC, CHAT
from waypost._dialects.blocks import as_dict, kind_of
from waypost._dialects.intake import parts_of
from waypost._formats.chat import chat_reply
from waypost._formats.transcript import Json, Transcript, Turn, text_at
from waypost._formats.words import Splitter, none_typed

Call = tuple[Any, Any, Any]  # the source's id for it, its tool and its arguments

_SENDABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")  # what all three APIs take
_UNSENDABLE_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


class Builder:
    """Content is text, or a list of text and image blocks. Reasoning has no place here: it is kept as private.

    That is because its signatures hold only for the model and the account that made them.
    """

    def __init__(self, format: str, dialect: str = CHAT) -> None:
        self.transcript = Transcript(format)
        self.transcript.dialect = dialect
        self._dialect = DIALECTS[dialect]
        self._ids: set[str] = set()
        self._open: dict[str, list[ToolCall]] = {}  # by the source's id

    def user(self, content: Any, split: Splitter) -> None:
        """Something under the user's role. `split` tells how much of it a person typed."""
        parts = self._parts(content)
        if any(isinstance(part, Media) for part in parts):
            self.transcript.add_from_user(self._dialect.user_message(parts), split)
            return
        for message, origin in _joined_by_origin(piece for part in parts for piece in split(str(part))):
            self.transcript.add(message, origin)

    def notice(self, content: Any) -> None:
        self.user(content, none_typed)

    def reply(self, text: str, calls: Iterable[Call] = ()) -> Turn:
        turn = self.transcript.start_turn()
        made = [(str(id), self._call(id, tool, args)) for id, tool, args in calls]
        self._open |= {id: [] for id, _ in made}  # ids are reused, and the latest reply has the claim
        for id, call in made:
            self._open[id].append(call)
        for message in _reply_messages(self._dialect.name, text, [call for _, call in made]):
            self.transcript.extend(turn, message)
        return turn

    def awaits(self, id: Any) -> bool:
        """Whether a call with the source's `id` has no result yet."""
        return bool(self._open.get(str(id)))

    def knows(self, id: Any) -> bool:
        return str(id) in self._open

    def result(self, id: Any, content: Any, *, failed: bool = False) -> None:
        call = self._open[str(id)].pop(0) if self.awaits(id) else ToolCall("", None, "", {}, self._dialect.name)
        parts = self._parts(content)
        has_media = any(isinstance(part, Media) for part in parts)
        shown = parts if has_media else "\n".join(map(str, parts))
        # The other dialects would mark a failure by changing the text.
        message = self._dialect.result_message(call, shown, failed=failed and self._dialect.name == ANTHROPIC)
        self.transcript.add(message, failed=failed)

    def _call(self, id: Any, tool: Any, args: Any) -> ToolCall:
        """The call keeps its id, unless that is taken or a provider would refuse it."""
        sent = id if isinstance(id, str) and _SENDABLE_ID.fullmatch(id) else ""
        number = len(self._ids)
        while not sent or sent in self._ids:
            number += 1
            sent = f"call{number:05}"
        self._ids.add(sent)
        name = _UNSENDABLE_IN_NAME.sub("_", str(tool or "unnamed"))[:64]
        return ToolCall("", sent, name, {} if args is None else args, self._dialect.name)

    def _parts(self, content: Any) -> list[Part]:
        parts: list[Part] = []
        for block in content if isinstance(content, list) else [content]:
            part = self._part(block)
            if isinstance(part, Media) or part:
                parts.append(part)
        return parts

    def _part(self, block: Any) -> str | Media:
        if isinstance(block, str | None):
            return block or ""
        if isinstance(as_dict(block).get("text"), str):
            return text_at(block, "text")
        if not kind_of(block):
            return json.dumps(block, ensure_ascii=False)
        for media in parts_of([block], None) or ():
            if isinstance(media, Media) and not why_unsendable(media):
                return media
        self.transcript.keep_private("a block", block)
        return f"[{kind_of(block)}, which cannot be sent to a model]"


def _joined_by_origin(pieces: Iterable[tuple[str, str]]) -> list[tuple[Json, str]]:
    messages: list[tuple[Json, str]] = []
    for text, origin in pieces:
        if messages and messages[-1][1] == origin:
            messages[-1][0]["content"] += "\n" + text
        elif text.strip():
            messages.append((user_message(text), origin))
    return messages


def _reply_messages(dialect: str, text: str, calls: list[ToolCall]) -> list[Json]:
    if not calls:
        return [{"role": "assistant", "content": text}]
    if dialect == CHAT:
        return [chat_reply(text, [(call.provider_id, call.tool, call.args) for call in calls])]
    if dialect == ANTHROPIC:
        blocks: list[Json] = [{"type": "text", "text": text}] if text else []
        blocks += [{"type": "tool_use", "id": c.provider_id, "name": c.tool, "input": c.args} for c in calls]
        return [{"role": "assistant", "content": blocks}]
    items: list[Json] = [{"role": "assistant", "content": text}] if text else []
    for call in calls:
        arguments = call.args if isinstance(call.args, str) else json.dumps(call.args, ensure_ascii=False)
        items.append({"type": "function_call", "call_id": call.provider_id, "name": call.tool, "arguments": arguments})
    return items


def image_blocks(urls: Any) -> list[Json]:
    """For a source that lists its images as URLs."""
    return [{"type": "image_url", "image_url": {"url": url}} for url in urls] if isinstance(urls, list) else []

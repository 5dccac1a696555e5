"""From a file of any known form to a run, with a checkpoint for each turn."""

from __future__ import annotations

import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from waypost._base.errors import UsageError, warn
from waypost._base.secrets import Secrets
from waypost._base.text import decode_typed, text_before
from waypost._base.values import freeze
from waypost._dialects import Reply, join_results, result_message, text_of
from waypost._dialects.reading import refusal_in
from waypost._formats import atif, claude_code, message_lists
from waypost._formats.transcript import Json, Malformed, Transcript, Turn
from waypost._journal.extensions import IMPORTED, ImportedFrom
from waypost._journal.records import TOOL, USER
from waypost._runs.access import secrets_of, storage_of
from waypost._runs.api.store import Store
from waypost._runs.lifecycle import configure, new_trace
from waypost._runs.options import check_id
from waypost._runs.session.session import Session

MAX_BYTES = 256 << 20
NO_RESULT = "The imported transcript has no result for this call. It may or may not have run, and was not run again."
_NOT_FILLER = re.compile(r"[^\s\0\ufeff]")  # a power cut leaves NULs, and joining two files a second BOM


def _read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            data = file.read(MAX_BYTES + 1) if size <= MAX_BYTES else b""
            if max(size, len(data)) > MAX_BYTES:
                raise UsageError(f"The transcript {path} is over the limit of {MAX_BYTES >> 20} MB. Split it.")
    except OSError as error:
        raise UsageError(f"Cannot read the transcript {path}: {error.strerror}. Check the path.") from None
    # JSON starts with an ASCII character, so it may be UTF-16 without a BOM to say so.
    assumed = {"utf-16-le": "utf-16le", "utf-16-be": "utf-16be"}.get(json.detect_encoding(data), "utf-8")
    try:
        return decode_typed(data, assumed=assumed)
    except UnicodeDecodeError as error:
        before = text_before(error)
        if error.reason in ("unexpected end of data", "truncated data"):  # torn inside a character
            return before
        line = before.count("\n") + 1
        raise Malformed(f"line {line} is neither UTF-8 nor UTF-16") from None


def _parse(text: str, remarks: list[str]) -> list[tuple[str, Any]]:
    """The file's JSON values, however they are spread over its lines."""
    values: list[tuple[str, Any]] = []
    decode = json.JSONDecoder().raw_decode
    line = 1
    start = 0
    end = 0
    while found := _NOT_FILLER.search(text, end):
        line = line + text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            if values and not _NOT_FILLER.search(text[start:].partition("\n")[2]):
                remarks.append(f"Left out the end of line {line}, the last, which is not whole JSON.")
                break
            where = f"at column {error.colno}" if error.lineno == line else f"by line {error.lineno}"
            if not values:
                line = error.lineno
                where = f"at column {error.colno}"
            raise Malformed(f"line {line} is not JSON {where} ({error.msg})") from None
        values.append((f"line {line}", value))
    return values


def _recognise(values: list[tuple[str, Any]], system: Any = None) -> Transcript:
    if any(claude_code.is_line(value) for _, value in values):
        return claude_code.read(values)
    whole = next((where for where, value in values if _is_conversation(value)), "")
    if not whole:
        return message_lists.read(values, system)
    if len(values) > 1:
        raise Malformed(f"{whole} is a whole conversation, and a run holds only one. Give each its own file")
    value = values[0][1]
    if atif.is_trajectory(value):
        return atif.read(value)
    if isinstance(value, dict):
        system = value.get("system") or value.get("instructions")
        value = value[_list_name(value)]
    if not isinstance(value, list):
        raise Malformed("its messages are not a list")
    entries = [(f"{'item' if _is_conversation(item) else 'message'} {n}", item) for n, item in enumerate(value, 1)]
    return _recognise(entries, system)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) or atif.is_trajectory(value) or bool(_list_name(value))


def _list_name(value: Any) -> str:
    """The key under which an object has its messages. Requests and data sets each have their own."""
    if not isinstance(value, dict) or "role" in value or value.get("object") == "response":
        return ""
    if "messages" in value:
        return "messages"
    lists = {name: items for name, items in value.items() if isinstance(items, list)}
    names = [name for name, items in lists.items() if any(isinstance(m, dict) and "role" in m for m in items)]
    return names[0] if len(names) == 1 else ""


def read(path: Path) -> Transcript:
    remarks: list[str] = []
    try:
        transcript = _recognise(_parse(_read_text(path), remarks))
        if len(transcript.turns) == 1 and not transcript.turns[0].after:
            raise Malformed("it has no messages")
    except (Malformed, RecursionError, ValueError) as error:
        cause = error if isinstance(error, Malformed) else "it is nested too deeply, or has a number that is too long"
        raise UsageError(
            f"Cannot import {path}: {cause}. waypost reads its own archives, lists of OpenAI or Anthropic messages, "
            "Claude Code logs and ATIF."
        ) from None
    transcript.remarks += remarks
    if missing := sum(len(turn.unanswered) for turn in transcript.turns):
        transcript.remarks.append(f"{missing} call(s) had no result. Each now has one that says so; none will run.")
    return transcript


def _results(turn: Turn) -> list[Json]:
    merged: list[Json] = []
    for result in [*turn.results, *(result_message(call, NO_RESULT, failed=True) for call in turn.unanswered)]:
        joined = join_results(merged[-1], result) if merged else None
        if joined:
            merged[-1] = joined
        else:
            merged.append(result)
    return merged


def _note_unusable_ending(session: Session, last: Turn) -> None:
    """A conversation that breaks off at a refusal or an empty reply is not done."""
    if not last.reply or last.results or last.unanswered or last.after:
        return
    if last.is_refused or any(map(refusal_in, last.reply)):
        session.draft.add_setback("refused", "the transcript ends in a refusal")
    elif not "".join(map(text_of, last.reply)).strip():
        session.draft.add_setback("empty", "the transcript ends in an empty reply")
    session.draft.set_setback(session.fold.progress.setback, 0)  # so that a resume asks, and does not give up at once


def _write(session: Session, transcript: Transcript, source: str) -> None:
    """Every reply is added as history, so at no checkpoint is a call open."""
    draft = session.draft
    said = (text_of(message) for turn in transcript.turns for message, origin in turn.after if origin == USER)
    draft.set_trace(new_trace())
    configure(session)
    draft.change_setup(
        goal=next((text for text in said if text.strip()), None),
        system=freeze(transcript.system, "system"),
        dialect=transcript.dialect,
    )
    draft.extend(IMPORTED, ImportedFrom(format=transcript.format, file=source))
    for turn in transcript.turns:
        if turn.model:
            draft.set_version("model", turn.model)
        # With no model named it gets no price: a transcript does not say which tokens were cached.
        reply = Reply(freeze(turn.reply, "messages"), "", "", turn.input_tokens, turn.output_tokens)
        draft.add_reply(reply, name="", continues=not turn.reply, signed=False)
        for message, origin in [*((result, TOOL) for result in _results(turn)), *turn.after]:
            draft.add_message(freeze(message, "message"), origin)
        if turn is transcript.turns[-1]:
            _note_unusable_ending(session, turn)
        session.commit("import" if session.seq else "create", files=False)


def import_transcript(store: Store, path: str | os.PathLike[str], *, id: str | None = None) -> str:
    """Make a run of another agent's transcript, whole or not at all, and return its id. None of its calls is run.

    Args:
        store: Where to put the run.
        path: A list of OpenAI or Anthropic messages, a Claude Code log or an ATIF trajectory.
        id: The new run's; by default the file's name.
    """
    path = Path(path)
    storage = storage_of(store)
    if id is None:
        id = re.sub(r"[^\w.-]+", "-", path.stem).lstrip("-.")[:128] or "imported"
    id = check_id(id)
    transcript = read(path)
    run, lease = storage.catalog.own(id, create=True)
    try:
        if storage.catalog.head(run.number):
            raise UsageError(f"There is already a run {id}. Choose another id with --id.")
        session = functools.partial(Session, storage, run, lease, Secrets(secrets_of(store)), {})
        storage.transaction(lambda: _write(session(), transcript, path.name))
    finally:
        storage.leases.release(lease)
    for remark in transcript.remarks:
        warn(remark)
    return id

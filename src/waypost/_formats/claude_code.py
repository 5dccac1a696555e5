"""Claude Code's session logs: a tree of lines, in which one reply takes a line for each of its blocks."""

from __future__ import annotations

from typing import Any

from waypost._dialects import answered, calls_in
from waypost._formats.message_lists import check_message
from waypost._formats.transcript import Json, Malformed, Transcript, count
from waypost._journal.records import USER, WAYPOST


def is_line(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.get("type") in ("user", "assistant") and "message" in entry


def is_synthetic(entry: Json) -> bool:
    """Claude Code's own stand-in for a reply that failed or was never asked for."""
    return bool(entry["message"].get("model") == "<synthetic>")


def blocks_of(message: Json) -> list[Any]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def tokens_of(message: Json) -> tuple[int, int]:
    usage = message.get("usage")
    prompt = count(usage, "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    return prompt, count(usage, "output_tokens")


def _text(entry: Json, *names: str) -> str:
    values = (entry.get(name) for name in names)
    return next((value for value in values if isinstance(value, str)), "")


def _last_branch(entries: list[Json], lines: list[Json]) -> list[Json]:
    """Going back in Claude Code leaves the abandoned lines in the file."""
    places: dict[str, int] = {}
    for at, entry in enumerate(entries):
        if name := _text(entry, "uuid"):
            places.setdefault(name, at)
    at = start = places.get(_text(lines[-1], "uuid"), len(entries))
    path: set[int] = set()
    while at < len(entries) and at not in path:
        path.add(at)
        start = at
        at = places.get(_text(entries[at], "parentUuid", "logicalParentUuid"), len(entries))
    # Where the chain breaks off, nothing says that the lines before were abandoned.
    kept = {id(entry) for at, entry in enumerate(entries) if at in path or at < start}
    # Parallel calls and their results hang beside the path.
    replies = {_text(line["message"], "id") for line in lines if id(line) in kept} - {""}
    kept |= {id(line) for line in lines if _text(line["message"], "id") in replies}
    calls = {repr(call.provider_id) for line in lines if id(line) in kept for call in calls_in(line["message"])}
    return [line for line in lines if id(line) in kept or calls.intersection(map(repr, answered(line["message"])))]


def _message_lines(entries: list[tuple[str, Any]]) -> list[Json]:
    """Checked, and each only once."""
    lines: dict[str, Json] = {}
    for where, entry in entries:
        if not isinstance(entry, dict):
            raise Malformed(f"{where} is not a JSON object")
        name = _text(entry, "uuid") or where
        if is_line(entry) and name not in lines:
            check_message(where, entry["message"])
            lines[name] = entry
    return list(lines.values())


def read(entries: list[tuple[str, Any]]) -> Transcript:
    transcript = Transcript("claude-code")
    transcript.dialect = "anthropic"
    lines = _message_lines(entries)
    main = [line for line in lines if not line.get("isSidechain")] or lines  # a sub-agent's own file has only those
    branch = _last_branch([entry for _, entry in entries], main)
    for dropped, what in ((len(lines) - len(main), "side chains"), (len(main) - len(branch), "abandoned branches")):
        if dropped:
            transcript.remarks.append(f"Left out {dropped} line(s) of {what}.")
    _add_lines(transcript, branch)
    return transcript


def _add_lines(transcript: Transcript, branch: list[Json]) -> None:
    """The lines of one reply are joined, at the place of the first."""
    replies: dict[object, list[Json]] = {}
    for line in branch:
        if line["type"] == "assistant" and not is_synthetic(line):
            replies.setdefault(_text(line["message"], "id") or id(line), []).append(line["message"])
    for line in branch:
        message = line["message"]
        if line["type"] == "user":
            origin = WAYPOST if line.get("isMeta") or line.get("isCompactSummary") else USER
            transcript.add({"role": "user", "content": message.get("content") or ""}, origin)
        elif parts := replies.pop(_text(message, "id") or id(line), None):
            turn = transcript.add({"role": "assistant", "content": [b for part in parts for b in blocks_of(part)]})
            turn.input_tokens, turn.output_tokens = tokens_of(parts[-1])
            turn.model = _text(message, "model")
            turn.is_refused = parts[-1].get("stop_reason") == "refusal"

"""A run's history as ATIF or as chat JSONL."""

from __future__ import annotations

import json
from collections.abc import Iterable

from waypost._base.errors import UsageError
from waypost._formats import atif, chat
from waypost._formats.transcript import Transcript
from waypost._journal.records import MODEL, WAYPOST, Progress, Record, Setup
from waypost._runs.access import fold_of, journal_of, point_of
from waypost._runs.api.store import Store

FORMATS = ("atif", "chat")


def _transcripts(records: Iterable[Record], *, per_context: bool) -> list[Transcript]:
    found = [Transcript("")]
    before = Progress()
    setup = Setup()
    for record in records:
        setup = record.setup or setup
        progress = record.progress or before
        messages = list(zip(record.messages, record.origins, strict=True))
        if record.keyframe and per_context:
            found.append(Transcript(""))
        elif record.keyframe:  # only STATE.md is new
            messages = [pair for pair in messages if pair[1] == WAYPOST][:1]
        transcript = found[-1]
        transcript.system = setup.system
        known = len(transcript.turns)
        for message, origin in messages:
            if origin == MODEL and progress.turn == before.turn and transcript.turns[-1].reply:
                transcript.extend(transcript.turns[-1], message)  # a reply that was mirrored in parts
            else:
                transcript.add(message, origin)
        new = transcript.turns[known:]
        for turn in new:
            turn.time = record.time
            turn.model = setup.versions.get("model", "")
            if len(new) == 1:  # the journal has only the sum for replies that share a checkpoint
                turn.input_tokens = progress.input_tokens - before.input_tokens
                turn.output_tokens = progress.output_tokens - before.output_tokens
        before = progress
    return found


def export_transcript(store: Store, id: str, *, format: str, at: int | str | None = None) -> str:
    """Return a run's history as text that other tools read.

    Args:
        store: Where the run is.
        id: The run.
        format: `atif` for one ATIF trajectory, or `chat` for a line of chat messages for each context.
        at: The SEQ or label of the checkpoint that it ends at; by default the latest.
    """
    if format not in FORMATS:
        raise UsageError(f"There is no transcript format {format!r:.60}. Use one of {', '.join(FORMATS)}.")
    view = store.read(id, at)
    transcripts = _transcripts(
        map(journal_of(store).with_media, journal_of(store).history(point_of(view))), per_context=format == "chat"
    )
    if format == "chat":
        return "".join(json.dumps(chat.write(transcript), default=repr) + "\n" for transcript in transcripts)
    progress = fold_of(view).progress
    trajectory = atif.write(transcripts[0], id, progress.input_tokens, progress.output_tokens)
    if not trajectory["steps"]:
        raise UsageError(f"Run {id} has no messages, and a trajectory needs one. Export it as an archive.")
    return json.dumps(trajectory, indent=2, default=repr) + "\n"

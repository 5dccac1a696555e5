"""One checkpoint as plain JSON, without its files. Other programs may write such a document too."""

from __future__ import annotations

import base64
import math
import os
import re
import time
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec
from blake3 import blake3
from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from waypost._base.codec import encode
from waypost._base.errors import UsageError, warn
from waypost._base.media import Media, Part
from waypost._base.secrets import Secrets
from waypost._base.values import freeze
from waypost._dialects import DIALECTS, answered, dialect_of, is_from_model, text_of
from waypost._effects.ledger import Ledger, effects_of_branch
from waypost._journal import markers
from waypost._journal.extensions import portable
from waypost._journal.fold import Fold
from waypost._journal.kinds import CallStatus, Stage
from waypost._journal.notes import Decision, foreign_decision, particulars
from waypost._journal.reader import Journal
from waypost._journal.records import (
    MODEL,
    TOOL,
    USER,
    Attachment,
    Effect,
    Keyframe,
    Note,
    Pending,
    Progress,
    Record,
    Setup,
    StoredPart,
)
from waypost._storage.catalog import Point, RunRow
from waypost._storage.database import FIRST_FORMAT
from waypost._upkeep.deleting import ERASED
from waypost._upkeep.run_import import MALFORMED, Arrival, Outline, Refused

VERSION = 1
_PARTIAL = 2  # the version of a document that lacks what its run needs, and so is for reading alone
_NO_FILES: dict[str, Any] = dict.fromkeys(("tree", "restoring", "worktree", "worktree_move", "times"))
MAX_BYTES = 256 << 20
_OWN_LEVELS = 8  # no stored value starts deeper in a document
_TAG = "$waypost"  # marks a value that JSON lacks
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Line(Struct):
    """An outside effect, with all that the family's ledger knows of it."""

    key: str
    call: str
    tool: str
    status: Literal["begun"] | CallStatus
    args: Any = None
    result: Any = None
    unheld: bool = False
    began: bool = True
    mark: str = ""  # its business key, as indexed


class _Ours(Struct):
    """What a resume needs beyond the fields that any program can read."""

    version: int = VERSION
    history_hash: str = ""  # tells whether the history has been edited, and so no longer fits `progress`
    origins: str = ""
    setup: dict[str, Any] = {}
    progress: dict[str, Any] = {}
    notes: list[Note] = []
    carried: dict[str, Any] = {}
    told: list[str] = []
    accounted: list[str] = []
    sent: list[str] = []
    effects: list[_Line] = []


class _Left(Struct):
    turns: Annotated[int, Meta(ge=0)] | None = None
    tokens: Annotated[int, Meta(ge=0)] | None = None


class _Document(Struct):
    conversation_history: list[dict[Any, Any]]
    checkpoint_id: str | int | None = None
    turn: int | None = None
    agent_state: dict[Any, Any] | None = None
    waypost: _Ours = field(default_factory=_Ours)


def document(journal: Journal, run: RunRow, point: Point, budget_left: dict[str, float], fold: Fold) -> Any:
    """The checkpoint of `run` at `point`, whose fold is given, as values that `json.dumps` takes."""
    lineage = journal.lineage(point)
    progress = fold.progress
    setup = fold.setup
    own = effects_of_branch(journal, run, point, with_open=False)
    decisions = []
    is_partial = bool(fold.signals) or any(each.child or markers.is_wait(each.id) for each in progress.pending)
    for span in lineage:
        for record in journal.records(span):
            is_partial |= bool(record.named or (record.progress and record.progress.finished))
            if record.kind == "handover":  # it repeats earlier notes
                continue
            for note in record.notes:
                if note.kind == Decision.KIND:
                    decisions.append({"decision": note.text, **particulars(note)})
    marks = journal.catalog.family_marks(run)
    sent = [name for name, at in marks if name.startswith("sent:") and journal.latest_in(lineage, [at])]
    options = portable(setup)
    versions = setup.versions | {"format": str(FIRST_FORMAT)}  # the document has its images inline
    pending = [asdict(replace(p, before=None, stage=_without_files(p, progress))) for p in progress.pending]
    ours = {
        "version": _PARTIAL if is_partial else VERSION,
        "history_hash": _hash(fold.messages),
        "origins": "".join(fold.origins),
        "setup": asdict(replace(setup, options=options, versions=versions)),
        "progress": asdict(replace(progress, **_NO_FILES, inbox_parts=_inline_inbox(journal, fold)))
        | {"pending": pending},
        "notes": [[note.kind, note.text, particulars(note)] for note in fold.notes],
        "carried": fold.carried,
        "told": sorted(fold.told),
        "accounted": sorted(fold.accounted | own.keys()),
        "sent": sorted(sent),
        "effects": [asdict(line) for line in _ledger(journal, run, marks)],
    }
    return _to_json(
        {
            "checkpoint_id": f"{journal.catalog.name(point.run)}@{point.seq}",
            "timestamp": datetime.fromtimestamp(fold.last.time, UTC).isoformat(),
            "turn": progress.turn,
            "conversation_history": fold.messages,
            "agent_state": {
                "decision_log": decisions,
                "context_used": progress.context_tokens,
                "budget_remaining": budget_left,
                "state": fold.state,
            },
            "recovery_metadata": {
                "can_restart_from": not journal.catalog.dropped(point.run, point.seq, point.seq),
                "resumption_point": progress.resume_at,
            },
            "waypost": ours,
        }
    )


def _inline_inbox(journal: Journal, fold: Fold) -> tuple[tuple[str, list[StoredPart]], ...]:
    """The messages that wait with images or PDFs, with those as blocks of the run's dialect."""
    inline = []
    for text, stored in fold.progress.inbox_parts:
        parts: list[Part] = []
        for part in stored:
            if isinstance(part, Attachment):
                parts.append(Media(journal.catalog.blobs.read(part.ref), part.media_type, part.name))
            else:
                parts.append(part)
        message = DIALECTS[str(fold.setup.dialect)].user_message(parts)
        inline.append((text, message["content"]))
    return tuple(inline)


def _without_files(pending: Pending, progress: Progress) -> Stage:
    """A call that was under way cannot be undone where its files are not."""
    return "unsure" if pending.began and progress.tree else pending.stage


def _ledger(journal: Journal, run: RunRow, marks: list[tuple[str, Point]]) -> list[_Line]:
    ledger = Ledger(journal, RunRow(0, "", run.family), 0)  # as seen from no branch, so that all of it is read
    ledger.refresh(force=True)
    named = {}
    for name in {name for name, _ in marks if name.startswith(("business:", "performed:"))}:
        if effect := ledger.of_business(name):
            named[effect.key] = name
    return [
        _Line(e.key, e.call, e.tool, e.status, e.args, e.result, e.unheld, e.first is not None, named.get(e.key, ""))
        for e in ledger.elsewhere.values()
    ]


def _hash(messages: list[Any]) -> str:
    """Of the content alone: a program that only reformats the document may reorder keys."""

    def ordered(value: Any) -> Any:
        if type(value) is dict:
            return sorted(([repr(key), ordered(item)] for key, item in value.items()), key=lambda pair: pair[0])
        return [ordered(item) for item in value] if type(value) is list else value

    return blake3(encode(ordered(messages))).hexdigest(16)


def _to_json(value: Any) -> Any:
    if isinstance(value, dict):
        if _TAG in value or not all(type(key) is str and not _SURROGATE.search(key) for key in value):
            return {_TAG: "dict", "value": [[_to_json(key), _to_json(item)] for key, item in value.items()]}
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, Struct):
        return _to_json(msgspec.structs.astuple(value))
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, bytes):
        return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, str) and _SURROGATE.search(value):
        return {_TAG: "text", "value": base64.b64encode(value.encode(errors="surrogatepass")).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: "float", "value": repr(value)}
    if type(value) is int and abs(value) >= 1 << 64:
        return {_TAG: "int", "value": hex(value)}
    return value


def from_json(found: dict[str, Any]) -> Any:
    """An `object_hook` that undoes `_to_json`."""
    match found.get(_TAG), found.get("value"):
        case "dict", list(pairs):
            return dict(pairs)
        case "bytes", str(text):
            return base64.b64decode(text, validate=True)
        case "text", str(text):
            return base64.b64decode(text, validate=True).decode(errors="surrogatepass")
        case "float", str(text):
            return float(text)
        case "int", str(text):
            return int(text, 16)
    return found


def is_document(data: Any) -> bool:
    """Whether decoded JSON is meant as a checkpoint."""
    return type(data) is dict and "conversation_history" in data


def read(data: Any, secrets: Secrets) -> tuple[str, list[Arrival]]:
    """The id that the document suggests, and its run. Raises `Refused`."""
    try:
        given = msgspec.convert(
            secrets.hide(freeze(data, "the document", wrapping=_OWN_LEVELS)), _Document, strict=False
        )
        if given.waypost.version == _PARTIAL:
            raise Refused("is of a run with steps, waits or children at work, which only an archive holds")
        if given.waypost.version != VERSION:
            raise Refused(f"has version {given.waypost.version}, and this waypost reads {VERSION}")
        arrivals = _kin(given.waypost.effects)
        arrivals.append(Arrival(Outline(True, marks=[(name, 1) for name in given.waypost.sent]), arrivals))
        arrivals[-1].add(_first_record(given))
    except (*MALFORMED, UsageError, msgspec.MsgspecError) as error:
        raise Refused(f"is not a valid checkpoint ({str(error).rstrip('.'):.200})") from None
    return str(given.checkpoint_id or "").partition("@")[0], arrivals


def _kin(effects: list[_Line]) -> list[Arrival]:
    """The ledger arrives as a deleted run of the family."""
    if not effects:
        return []
    arrival = Arrival(Outline(marks=[(line.mark, seq) for seq, line in enumerate(effects, 1) if line.mark]), [])
    for seq, line in enumerate(effects, 1):
        lines = []
        if line.began:
            lines.append(Effect(line.key, "begun", line.call, line.tool, args=line.args, unheld=line.unheld))
        if line.status != "begun":
            lines.append(Effect(line.key, line.status, line.call, line.tool, result=line.result))
        arrival.add(Record(seq, ERASED, time.time(), effects=lines))
    return [arrival]


def _first_record(given: _Document) -> Record:
    ours = given.waypost
    messages = given.conversation_history
    extra = dict(given.agent_state or {})
    decisions = extra.pop("decision_log", None)
    used = extra.pop("context_used", None)
    left = extra.pop("budget_remaining", None)
    state = extra["state"] if extra.keys() == {"state"} and type(extra["state"]) is dict else extra
    setup = _struct(Setup, ours.setup)
    progress = _struct(Progress, ours.progress | {"pending": []} | _NO_FILES)
    progress.pending = tuple(_struct(Pending, pending) for pending in ours.progress.get("pending", []))
    origins = ours.origins
    notes = ours.notes
    if ours.history_hash != _hash(messages):
        origins = "".join(map(_origin_of, messages))
        progress = _progress_of(messages, origins, progress)
    if not ours.history_hash:  # another program wrote it
        notes = [_decision(entry) for entry in msgspec.convert(decisions or [], list)]
        progress.turn = origins.count(MODEL) if given.turn is None else given.turn
        if type(used) is int and used > 0:
            progress.context_tokens = used
            progress.measured = len(messages)
        setup = _setup_of(messages, progress.turn, left)
        _warn_of_odd_role(messages)
    if setup.dialect not in (None, *DIALECTS):
        raise ValueError(f"there is no dialect {setup.dialect!r}")
    return Record(
        1,
        "create",
        time.time(),
        progress,
        messages,
        origins,
        notes=notes,
        reason=f"imported from {given.checkpoint_id or 'JSON'!s:.200}",
        setup=setup,
        trace=os.urandom(16).hex(),
        keyframe=Keyframe(state, ours.told, ours.accounted, ours.carried),
    )


def _origin_of(message: Any) -> str:
    if is_from_model(message):
        return MODEL
    return TOOL if answered(message) else USER


def _setup_of(messages: list[Any], turn: int, budget_left: Any) -> Setup:
    """The settings that another program's checkpoint implies."""
    goal = next((text_of(message) for message in messages if message.get("role") == "user"), None)
    dialects = (dialect_of(message) for message in messages if is_from_model(message))
    setup = Setup(goal=goal or None, dialect=next(filter(None, dialects), None), versions={"format": str(FIRST_FORMAT)})
    if type(budget_left) is dict:  # a bare number does not say what it counts
        budget = msgspec.convert(budget_left, _Left, strict=False)
        setup.turn_budget = None if budget.turns is None else turn + budget.turns
        setup.token_budget = budget.tokens
    return setup


def _warn_of_odd_role(messages: list[Any]) -> None:
    for number, message in enumerate(messages, 1):
        if message.get("role") not in _ROLES and "type" not in message:
            warn(f"Message {number} has the role {message.get('role')!r:.40}, which no provider knows. It is kept.")
            return


def _struct(kind: type[Any], fields: dict[str, Any]) -> Any:
    """A stored struct from its fields by name. Those of a later version are passed over."""
    known = kind(**{name: value for name, value in fields.items() if name in kind.__struct_fields__})
    try:
        return msgspec.convert(msgspec.structs.astuple(known), kind, strict=False)
    except msgspec.ValidationError as error:  # it names the field by its place
        raise ValueError(re.sub(r"\$\[(\d+)]", lambda at: kind.__struct_fields__[int(at[1])], str(error))) from None


def _decision(entry: Any) -> Note:
    if type(entry) is not dict:
        return foreign_decision(str(entry), {})
    fields = {str(key): str(value) if key == "reason" else value for key, value in entry.items()}
    text = next((fields.pop(key) for key in ("decision", "text", "action") if key in fields), None)
    return foreign_decision(str(entry), {}) if text is None else foreign_decision(str(text), fields)


def _progress_of(messages: list[Any], origins: str, earlier: Progress) -> Progress:
    """Where a history of unknown making stands. Whoever made it may have run its unanswered calls."""
    start = origins.rfind(MODEL)
    while start > 0 and origins[start - 1] == MODEL and "type" in messages[start]:  # one Responses reply
        start -= 1
    fold = Fold()
    fold.add(messages, origins)
    reply = os.urandom(4).hex() if start >= 0 else ""
    progress = replace(earlier, reply=reply, reply_at=max(start, 0), measured=0, context_tokens=0)
    fold.progress = progress
    reason = "it was open in the imported checkpoint"
    progress.pending = tuple(
        Pending(call.id, call.tool, "unsure", os.urandom(16).hex(), began=time.time(), reason=reason)
        for call in fold.open_calls()
    )
    if progress.pending:
        progress.resume_at = "calls"
    elif fold.model_is_next() or not messages:
        progress.resume_at = "model"
    else:
        progress.resume_at = "end"
    progress.status = "done" if progress.resume_at == "end" else "active"
    return progress

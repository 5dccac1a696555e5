"""Claude Agent SDK: a session store on the journal, and hooks that snapshot the workspace.

Claude Code runs its own loop and tools, and the store is only its mirror. So this keeps the transcript and the
files, but does not commit them together, and has no ledger.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self, Unpack

from claude_agent_sdk import ClaudeAgentOptions, HookMatcher, SessionKey, SessionStoreEntry, fold_session_summary
from claude_agent_sdk.types import HookEvent, SessionListSubkeysKey, SessionStoreListEntry, SessionSummaryEntry

from waypost._base.errors import RunPaused, UsageError
from waypost._dialects import DIALECTS, Reply, answered
from waypost._formats import claude_code
from waypost._journal.extensions import CLAUDE_SESSION
from waypost._journal.fold import Fold
from waypost._journal.kinds import Status
from waypost._journal.notes import private_data
from waypost._journal.records import TOOL, USER, WAYPOST
from waypost._runs.options import RunOptions
from waypost.integrations._host import AnyStore, Host, check_setup, in_thread, name_for, opened
from waypost.integrations._pool import WAIT_SECONDS, Pool, delete_run, read_fold, run_id

__all__ = ["WaypostSessionStore"]

_FRAMEWORK = "claude-agent"
_EVENTS: tuple[HookEvent, ...] = ("UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure", "Stop")
_BEFORE_A_REQUEST = ("UserPromptSubmit", "PostToolUse", "PostToolUseFailure")
_WHEN = {"UserPromptSubmit": "at a prompt", "PreToolUse": "before", "Stop": "at the end"}


def _transcripts(fold: Fold | None) -> dict[str, list[Any]]:
    """The entries by subpath; the main transcript's is empty."""
    found: dict[str, list[Any]] = {}
    for note in private_data(fold.notes if fold else (), _FRAMEWORK):
        if "entries" in note:
            found.setdefault(note["subpath"], []).extend(note["entries"])
        else:
            found.pop(note["subpath"], None)
    return found


class _Mirror(Host):
    def __init__(self, store: AnyStore, id: str, options: RunOptions) -> None:
        super().__init__(store, id, _FRAMEWORK, options)
        self.drop_notices()
        self.is_working = False
        self._recall()

    def _recall(self) -> None:
        transcripts = _transcripts(self.session.fold)
        self._stored = {(subpath, entry.get("uuid")) for subpath, entries in transcripts.items() for entry in entries}
        self._counted: dict[Any, Reply] = {}  # by its id, each reply's usage so far
        for entries in transcripts.values():
            for line in filter(_is_reply, entries):
                if id := line["message"].get("id"):
                    self._counted[id] = _usage_of(line["message"])

    def add(self, key: SessionKey, entries: list[Any]) -> None:
        subpath = key.get("subpath") or ""
        new = []
        for entry in entries:
            if not entry.get("uuid") or (subpath, entry["uuid"]) not in self._stored:  # the SDK retries batches
                self._stored.add((subpath, entry.get("uuid")))
                new.append(entry)
        if not new:
            return
        session = self.session
        session.draft.extend(CLAUDE_SESSION, [key["project_key"], key["session_id"]])
        self.note(subpath=subpath, entries=new)
        for line in new:
            if not subpath and _is_message(line) and not line.get("isSidechain"):
                self._show(line)
            if _is_reply(line):  # a sub-agent's are paid for too
                self._count(line["message"])
        self.commit("step", files=False, status=self._status())

    def _status(self) -> Status | None:
        """The last entries come after the hook that paused the agent."""
        if self.is_working:
            return "active"
        if self.session.fold.progress.setback:
            return "failed"
        return "paused" if self.session.fold.progress.status == "paused" else None

    def _count(self, message: dict[str, Any]) -> None:
        """Each line of a reply repeats its usage so far."""
        now = _usage_of(message)
        before = self._counted.get(message.get("id"))
        self._counted[message.get("id")] = now
        if before is None:
            self.session.draft.count_spending(now)
        elif now != before:
            self.session.draft.correct_spending(before, now)

    def reason_to_stop(self) -> str:
        """At a budget or deadline, pause the run and say why. No exception would reach Claude Code's loop."""
        try:
            self.check_limits()
        except RunPaused as paused:
            return str(paused)
        except UsageError as error:
            self.session.commit("pause", status="paused", reason=str(error))
            return str(error)
        return ""

    def _show(self, line: dict[str, Any]) -> None:
        """The calls are history here, and are never open. `_count` counts what a reply cost."""
        draft = self.session.draft
        message = line["message"]
        if line["type"] == "user":
            origin = USER
            if answered(message):
                origin = TOOL
            elif line.get("isMeta") or line.get("isCompactSummary"):
                origin = WAYPOST
            draft.add_message({"role": "user", "content": message.get("content") or ""}, origin)
        elif not claude_code.is_synthetic(line):
            is_begun = message.get("id") in self._counted
            blocks = claude_code.blocks_of(message)
            if not (is_begun and draft.extend_last_reply(blocks)):
                reply = Reply([{"role": "assistant", "content": blocks}], "anthropic", "", 0, 0)
                draft.add_reply(reply, name="", continues=is_begun, signed=False)
            draft.set_version("model", str(message.get("model")))
            draft.set_setback()
        if message.get("stop_reason") == "refusal":
            self.stage_refusal()

    def remove(self, subpath: str) -> None:
        self.note(subpath=subpath)
        self.commit(files=False)
        self._recall()


def _is_message(line: Any) -> bool:
    return claude_code.is_line(line) and isinstance(line["message"], dict)


def _is_reply(line: Any) -> bool:
    return _is_message(line) and line["type"] == "assistant" and not claude_code.is_synthetic(line)


def _usage_of(message: dict[str, Any]) -> Reply:
    """A reply with only what its price depends on."""
    response = {"type": "message", "model": message.get("model"), "usage": message.get("usage")}
    reply = DIALECTS["anthropic"].read_response(response)
    assert reply
    return reply


class WaypostSessionStore:
    """A `SessionStore` in which a session is the run of the same id. `attach` adds it, with its hooks, to options.

    Args:
        store: A `Store` or an `AsyncStore`.
        options: Those of `Store.run`. With `workspace`, the folder is snapshotted around every tool call.
    """

    def __init__(self, store: AnyStore, **options: Unpack[RunOptions]) -> None:
        check_setup(store, options)
        self._store = store
        self._options = options
        self._options |= {"wait": options.get("wait", WAIT_SECONDS), "dialect": "anthropic"}
        self._pool: Pool[_Mirror] = Pool(one_folder=options.get("workspace") is not None)
        self._working: set[str] = set()  # the runs that are held from a prompt until the agent stops
        self._ids: dict[str, tuple[str, str]] = {}  # by session, its project and its run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of every run, also of one whose agent never reached its end."""
        for id in list(self._working):
            self._rest(id)
        self._pool.close()

    def attach(self, options: ClaudeAgentOptions | None = None) -> ClaudeAgentOptions:
        """A copy of the options with this store, eager flushing, and the snapshot hooks ahead of your own."""
        options = options or ClaudeAgentOptions()
        hooks = dict(options.hooks or {})
        for event in _EVENTS:
            hooks[event] = [HookMatcher(hooks=[self._hook], timeout=600), *hooks.get(event, ())]
        cwd = options.cwd or self._options.get("workspace")
        return dataclasses.replace(
            options, session_store=self, session_store_flush="eager", hooks=hooks, cwd=str(cwd) if cwd else None
        )

    def _id(self, key: SessionKey | SessionListSubkeysKey) -> str:
        """The session's own id, unless another project has a session of that name."""
        project = key["project_key"]
        session = key["session_id"]
        if self._ids.get(session, ("",))[0] != project:
            plain = run_id(session)
            apart = run_id(f"{session}-{name_for(project)}")
            fold = self._fold(plain)
            if not fold:
                return apart if self._fold(apart) else plain
            taken = (CLAUDE_SESSION.of(fold.setup) or [project])[0] != project
            self._ids[session] = (project, apart if taken else plain)
        return self._ids[session][1]

    def _fold(self, id: str) -> Fold | None:
        return read_fold(opened(self._store), id, _FRAMEWORK)

    def _opener(self, id: str) -> Callable[[], _Mirror]:
        return partial(_Mirror, self._store, id, self._options)

    @contextlib.contextmanager
    def _writing(self, id: str) -> Iterator[_Mirror]:
        with self._pool.use(id, self._opener(id)) as mirror, mirror.lock:
            yield mirror

    async def _hook(self, event: Any, tool_use_id: str | None, context: Any) -> Any:
        if reason := await in_thread(self._on_event, event):
            return {"continue_": False, "stopReason": reason}
        return {}

    def _on_event(self, event: dict[str, Any]) -> str:
        """Snapshot the folder. Returns why the agent must stop, if it must."""
        name = event["hook_event_name"]
        known = self._ids.get(event["session_id"])
        id = known[1] if known else run_id(event["session_id"])
        with self._writing(id) as mirror:
            if id not in self._working:
                self._working.add(id)
                self._pool.take(id, self._opener(id))
            mirror.is_working = name != "Stop"
            session = mirror.session
            if session.fold.progress.tree != session.snapshot() or name != "PreToolUse":
                when = _WHEN.get(name, "after")
                reason = f"{when} {event.get('tool_name', '')}".strip()
                ending: Status = "failed" if session.fold.progress.setback else "done"
                status: Status = ending if name == "Stop" else "active"
                session.commit("checkpoint", files=False, status=status, reason=reason)
            reason_to_stop = mirror.reason_to_stop() if name in _BEFORE_A_REQUEST else ""
            if reason_to_stop:
                mirror.is_working = False
        if name == "Stop" or reason_to_stop:
            self._rest(id)
        return reason_to_stop

    def _rest(self, id: str) -> None:
        if id in self._working:
            self._working.remove(id)
            self._pool.give_back(id)

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Commit `entries` to the transcript that `key` names. Those that it already has are passed over."""

        def append() -> None:
            with self._writing(self._id(key)) as mirror:
                mirror.add(key, entries)

        if entries:
            await in_thread(append)

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """The entries of the transcript that `key` names, or None if there is none."""
        return await in_thread(lambda: _transcripts(self._fold(self._id(key))).get(key.get("subpath") or ""))

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        """The subpaths of the other transcripts of the session `key`, such as its sub-agents'."""
        return await in_thread(lambda: [subpath for subpath in _transcripts(self._fold(self._id(key))) if subpath])

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        """A summary of each session of that project. It reads every run in the store."""

        def summaries() -> Iterator[SessionSummaryEntry]:
            for run in opened(self._store).runs():
                fold = self._fold(run.id)
                recorded = CLAUDE_SESSION.of(fold.setup) if fold else None
                project, session = recorded or (None, "")
                entries = _transcripts(fold).get("") if project == project_key else None
                if entries:
                    key: SessionKey = {"project_key": project_key, "session_id": session}
                    if self._id(key) != run.id:  # a fork, which has its parent's names
                        key["session_id"] = run.id
                    summary = fold_session_summary(None, key, entries)
                    summary["mtime"] = int(run.time.timestamp() * 1000)
                    yield summary

        return await in_thread(lambda: list(summaries()))

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        """The id and the time of the last change of each session of that project."""
        summaries = await self.list_session_summaries(project_key)
        return [{"session_id": summary["session_id"], "mtime": summary["mtime"]} for summary in summaries]

    async def delete(self, key: SessionKey) -> None:
        """Drop the transcript that `key` names. With no subpath, that deletes the run, with its snapshots."""

        def delete() -> None:
            id = self._id(key)
            if not self._fold(id):
                return
            if subpath := key.get("subpath"):
                with self._writing(id) as mirror:
                    mirror.remove(subpath)
            else:
                self._rest(id)
                self._pool.release(id)
                delete_run(opened(self._store), id, self._options.get("wait") or 0)
                self._ids.pop(key["session_id"], None)

        await in_thread(delete)

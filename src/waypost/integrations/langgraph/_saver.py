"""`WaypostSaver`: each thread is a run, and each of LangGraph's checkpoints a note in its journal."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self
from urllib.parse import unquote

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_serializable_checkpoint_metadata,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from waypost._base.errors import RunNotFound, UsageError
from waypost._journal.extensions import THREAD_ID
from waypost._journal.notes import private_data
from waypost._runs.access import journal_of, storage_of
from waypost._runs.options import Path, RunOptions
from waypost._storage.catalog import Point
from waypost.integrations._host import AnyStore, check_setup, in_thread, opened
from waypost.integrations._pool import WAIT_SECONDS, delete_run, read_fold, run_id
from waypost.integrations.langgraph._history import INPUT, History, Key, PendingNote, Recent, Saved, restored, shrunk
from waypost.integrations.langgraph._inputs import has_only_known_messages, is_same_input
from waypost.integrations.langgraph._thread import LANGGRAPH, Thread, Threads

_TRIGGERS = ("branch:", INPUT)  # channels that make a node run next
_TASKS = "__pregel_tasks"


def threads_of(saver: WaypostSaver) -> Threads:
    """For the middleware, which LangGraph hands only the saver."""
    return saver._pool  # noqa: SLF001 - the class is public


def _config(thread: str, namespace: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": id}}


def _place(config: RunnableConfig) -> tuple[Any, str]:
    thread = config.get("configurable", {}).get("thread_id")
    if thread in (None, ""):
        raise UsageError('A thread needs an id. Pass config={"configurable": {"thread_id": ...}}.')
    return thread, config["configurable"].get("checkpoint_ns") or ""


class WaypostSaver(BaseCheckpointSaver[int]):
    """A LangGraph checkpointer, sync and async. A thread is the run of the same id.

    Its methods and their arguments are those of LangGraph's `BaseCheckpointSaver`.

    Args:
        store: A `Store` or an `AsyncStore`.
        workspace: The folder to snapshot with each checkpoint, or a function from a thread's id to it.
        allow: Your own classes that the state holds. No other type outside LangGraph's safe list is built on load.
        options: Further options of `Store.run`, such as `wait`, `deps` or `differences`.
    """

    def __init__(
        self,
        store: AnyStore,
        *,
        workspace: Path | Callable[[str], Path] | None = None,
        allow: Iterable[type | tuple[str, ...]] = (),
        **options: Any,
    ) -> None:
        super().__init__(serde=JsonPlusSerializer(allowed_msgpack_modules=None).with_msgpack_allowlist(allow))
        self._options: RunOptions = {"wait": WAIT_SECONDS} | options  # type: ignore[assignment]
        check_setup(store, self._options)
        self._store = store
        self._recent = Recent()
        self._pool = Threads(store, workspace, self._options, self._recent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of idle threads now. Otherwise each is let go a second after its last use."""
        self._pool.close()

    @contextlib.contextmanager
    def _writing(self, thread: Any, *, midway: bool = True) -> Iterator[Thread]:
        with self._pool.use_thread(thread, midway=midway) as owned, owned.lock:
            yield owned

    @contextlib.contextmanager
    def _reading(self, thread: Any, *, keep: bool = False) -> Iterator[History]:
        """With `keep`, this is what a graph goes on from: its next save checks that nobody else has."""
        id = run_id(thread)
        if owned := self._pool.held(id):
            with owned.lock:
                yield owned.history
            return
        store = opened(self._store)
        history, known = self._recent.get(id)
        try:
            run = storage_of(store).catalog.find(id)
            head = Point(run.number, storage_of(store).catalog.head(run.number))
        except RunNotFound:
            history = History(())
            head = None
        if head and (history is None or head != known):
            history = History(private_data(journal_of(store).fold(head).notes, LANGGRAPH))
        assert history
        if keep:
            self._recent.keep(id, history, head)
        yield history

    def _threads(self) -> Iterator[str]:
        store = opened(self._store)
        for run in store.runs():
            if fold := read_fold(store, run.id, LANGGRAPH):
                named = THREAD_ID.of(fold.setup) or ""
                yield named if run_id(named) == run.id else unquote(run.id)

    def _load(self, history: History, value: int) -> Any:
        items = history.resolve(value)
        if isinstance(items, int):
            return self.serde.loads_typed(history.items[items])
        return [self.serde.loads_typed(history.items[item]) for item in items]

    def _tuple(self, thread: Any, history: History, key: Key) -> CheckpointTuple:
        saved = history.saved[key]
        values = {name: self._load(history, value) for name, value in saved.channels.items()}
        return CheckpointTuple(
            _config(thread, *key),
            restored(self.serde.loads_typed(saved.checkpoint), key[1], values),
            self.serde.loads_typed(saved.metadata),
            _config(thread, key[0], saved.parent) if saved.parent else None,
            [(write.task, write.channel, self._load(history, write.value)) for write in history.writes(key)],
        )

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The LangGraph checkpoint that `config` names, or its thread's latest. None if there is none."""
        thread, namespace = _place(config)
        if not namespace:
            self._pool.forget_holds(thread)
        if not namespace and "__pregel_runtime" in config["configurable"]:
            # A graph is starting. Its first node, which waits for no save, needs the files and the latest state.
            with self._writing(thread, midway=False):
                pass
        with self._reading(thread, keep=not namespace) as history:
            key = history.find(namespace, get_checkpoint_id(config) or None)
            return self._tuple(thread, history, key) if key else None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """The LangGraph checkpoints that match, the newest first. The arguments are LangGraph's own."""
        wanted = (config or {}).get("configurable", {})
        namespace = wanted.get("checkpoint_ns")
        id = wanted.get("checkpoint_id")
        end = get_checkpoint_id(before) if before else None
        found: builtins.list[tuple[Any, History, Key]] = []
        for thread in [wanted["thread_id"]] if "thread_id" in wanted else self._threads():
            with self._reading(thread) as history:
                for key in history.visible():
                    if namespace in (None, key[0]) and (not id or id == key[1]) and (not end or key[1] < end):
                        metadata = self.serde.loads_typed(history.saved[key].metadata) if filter else {}
                        if all(metadata.get(name) == value for name, value in (filter or {}).items()):
                            found.append((thread, history, key))
        found.sort(key=lambda entry: entry[2][1], reverse=True)
        for entry in found[: None if limit is None else max(limit, 0)]:
            yield self._tuple(*entry)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """What LangGraph needs to rebuild these delta `channels` at the checkpoint that `config` names."""
        thread, namespace = _place(config)
        found: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
        with self._reading(thread) as history:
            start = history.find(namespace, get_checkpoint_id(config) or None)
            unseeded = set(channels)
            for key in history.ancestors(start) if start else ():
                for write in reversed(history.writes(key)):
                    if write.channel in unseeded:
                        value = self._load(history, write.value)
                        found[write.channel]["writes"].append((write.task, write.channel, value))
                for channel in unseeded & history.saved[key].channels.keys():
                    found[channel]["seed"] = self._load(history, history.saved[key].channels[channel])
                    unseeded.remove(channel)
                if not unseeded:
                    break
        for entry in found.values():
            entry["writes"].reverse()
        return found

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Commit a LangGraph checkpoint to the thread's run. LangGraph calls this, with its own arguments."""
        thread, namespace = _place(config)
        parent = get_checkpoint_id(config)
        values = checkpoint["channel_values"]
        with self._writing(thread) as owned:
            draft = PendingNote(owned.history)
            earlier = owned.history.saved.get((namespace, parent or ""))
            before = earlier.channels if earlier else {}
            # An unchanged channel is carried over, whether or not the caller sent its value again.
            channels = {
                n: v for n, v in before.items() if n not in new_versions and n in checkpoint["channel_versions"]
            }
            for name in values.keys() - channels.keys():
                channels[name] = owned.pack(draft, self.serde, values[name], before.get(name))
            rest = owned.dump(self.serde, shrunk(checkpoint))
            about = owned.dump(self.serde, get_serializable_checkpoint_metadata(config, metadata))
            resent = self._resent(owned, parent, values[INPUT]) if not namespace and INPUT in values else None
            owned.record(
                **draft.put((namespace, checkpoint["id"]), Saved(parent, rest, about, channels)), resent=resent
            )
            if "messages" in new_versions and isinstance(values.get("messages"), builtins.list):
                owned.show(values["messages"])
            elif "messages" in new_versions and parent:  # a DeltaChannel, which has only its writes
                self._show_writes(owned, (namespace, parent))
            goes_on = namespace or values.get(_TASKS) or any(name.startswith(_TRIGGERS) for name in channels)
            if owned.is_refused and not goes_on:
                owned.commit("failure", status="failed")
            else:
                owned.commit(status="active" if goes_on else "done")
        return _config(thread, namespace, checkpoint["id"])

    def _resent(self, owned: Thread, parent: str | None, given: Any) -> str | None:
        """`answered` for an input that has had its answer, and `unfinished` for one that cuts earlier work off."""
        history = owned.history
        is_known = has_only_known_messages(owned, given)
        has_nested_effects = bool(history.nested_tools or history.dropped_tools)
        if history.input is None or not (is_known or has_nested_effects):
            return None
        latest = history.find("", None)
        if latest is None or latest[1] != parent:  # time travel
            return None
        channels = history.saved[latest].channels
        has_tasks = _TASKS in channels and self._load(history, channels[_TASKS])
        is_unfinished = has_tasks or any(name.startswith(_TRIGGERS) for name in channels)
        is_the_last = is_same_input(given, self._load(history, history.input))
        if is_unfinished and is_the_last and not history.is_answered:
            return "unfinished"
        if is_known:
            return "answered"
        # LangGraph drops the unfinished work at any new input, and no model will hear of that work's effects.
        return "unfinished" if is_unfinished and has_nested_effects else None

    def _show_writes(self, owned: Thread, key: Key) -> None:
        for write in owned.history.writes(key):
            if write.channel == "messages":
                added = self._load(owned.history, write.value)
                messages = added if type(added) is builtins.list else [added]
                owned.show(message for message in messages if getattr(message, "id", None))

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Commit a task's `writes` to the thread's run. LangGraph calls this, with its own arguments."""
        thread, namespace = _place(config)
        with self._writing(thread) as owned:
            draft = PendingNote(owned.history)
            entries = [
                (WRITES_IDX_MAP.get(channel, index), channel, owned.pack(draft, self.serde, value))
                for index, (channel, value) in enumerate(writes)
            ]
            id = config["configurable"]["checkpoint_id"]
            owned.record(**draft.writes((namespace, id), task_id, task_path, entries))
            # They may arrive after the checkpoint that follows them.
            status = owned.session.fold.progress.status
            has_ended = status == "done" or (status == "failed" and owned.is_refused)
            owned.commit("writes", status=status if has_ended else "active")

    def delete_thread(self, thread_id: str) -> None:
        """Deletes the run, with its ledger and snapshots, as `Store.delete` does."""
        id = run_id(thread_id)
        self._pool.release(id)
        store = opened(self._store)
        if read_fold(store, id, LANGGRAPH):
            delete_run(store, id, self._options.get("wait") or 0)
        self._recent.forget(id)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """A fork: nothing is copied, and the two threads share one ledger of outside effects."""
        store = opened(self._store)
        source = run_id(source_thread_id)
        if read_fold(store, source, LANGGRAPH):
            target = store.fork(source, new_id=run_id(target_thread_id))
            if unquote(target) != str(target_thread_id):
                with self._writing(target_thread_id, midway=False):
                    pass  # opening records the name that the id cannot hold

    def _hide(self, thread: Any, choose: Callable[[History], builtins.list[Key]]) -> None:
        with self._reading(thread) as history:
            if not choose(history):
                return
        with self._writing(thread, midway=False) as owned:
            owned.record(hide=[[*key] for key in choose(owned.history)])
            owned.commit("prune", files=False, status=owned.session.fold.progress.status)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """`keep_latest` hides older checkpoints from LangGraph. The journal keeps them, so DeltaChannel is safe."""
        if strategy not in ("keep_latest", "delete"):
            raise UsageError(f"There is no strategy {strategy!r:.60}. Use 'keep_latest' or 'delete'.")

        def older(history: History) -> builtins.list[Key]:
            latest = dict(sorted(history.visible()))
            return [key for key in history.visible() if latest[key[0]] != key[1]]

        for thread in thread_ids:
            if strategy == "delete":
                self.delete_thread(thread)
            else:
                self._hide(thread, older)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Hides the checkpoints of these LangGraph runs, as `prune` does. It reads every run in the store."""
        unwanted = {str(id) for id in run_ids}

        def theirs(history: History) -> builtins.list[Key]:
            made_by = ((key, self.serde.loads_typed(history.saved[key].metadata)) for key in history.visible())
            return [key for key, metadata in made_by if str(metadata.get("run_id")) in unwanted]

        for thread in self._threads() if unwanted else ():
            self._hide(thread, theirs)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """As `get_tuple`, for an async graph."""
        return await in_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """As `list`, for an async graph."""
        tuples = self.list(config, filter=filter, before=before, limit=limit)
        while found := await in_thread(lambda: next(tuples, None)):
            yield found

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """As `get_delta_channel_history`, for an async graph."""
        return await in_thread(partial(self.get_delta_channel_history, config=config, channels=channels))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """As `put`, for an async graph."""
        return await in_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """As `put_writes`, for an async graph."""
        await in_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        """As `delete_thread`, for an async graph."""
        await in_thread(self.delete_thread, thread_id)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """As `copy_thread`, for an async graph."""
        await in_thread(self.copy_thread, source_thread_id, target_thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """As `prune`, for an async graph."""
        await in_thread(partial(self.prune, thread_ids, strategy=strategy))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """As `delete_for_runs`, for an async graph."""
        await in_thread(self.delete_for_runs, run_ids)

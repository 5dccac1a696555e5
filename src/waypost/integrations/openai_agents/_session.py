"""`WaypostSession`: the SDK's items are the run's own messages, in the Responses dialect."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, Unpack

from agents import SessionSettings, TResponseInputItem

from waypost._base.errors import UsageError
from waypost._journal.fold import Fold
from waypost._journal.notes import private_data
from waypost._runs.calls.async_drive import off_loop
from waypost._runs.conversation.messages import append
from waypost._runs.options import RunOptions, check_id
from waypost.integrations._host import AnyStore, Host, check_setup, hosting, opened
from waypost.integrations._pool import read_fold

T = TypeVar("T")
FRAMEWORK = "openai-agents"


def items_of(fold: Fold) -> dict[int, Any]:
    """By their place in the run's messages. Those that were popped or cleared stay only in the journal."""
    items = dict(enumerate(fold.messages))
    for note in private_data(fold.notes, FRAMEWORK):
        for place in range(*note.get("removed", [0])):
            items.pop(place, None)
        place = note.get("place", -1)
        if place in items:  # a result with images or files, of which the message has the text
            items[place] = items[place] | {"output": note["output"]}
    return items


def host_for(session: WaypostSession) -> Host:
    """Take the session's run."""
    return Host(session._store, session.session_id, FRAMEWORK, session._options)  # noqa: SLF001 - the class is public


def _remove(host: Host, start: int, stop: int) -> None:
    host.session.draft.close_reply()
    host.note(removed=[start, stop])
    host.commit()


class WaypostSession:
    """A `Session` that is the run of the same id. Give it to this module's `run`.

    With `Runner.run` itself it keeps history and snapshots, but a crash inside a tool makes the model call again.

    Args:
        store: A `Store` or an `AsyncStore`.
        session_id: The run's id.
        options: Those of `Store.run`, such as `workspace`.
    """

    session_settings: SessionSettings | None = None

    def __init__(self, store: AnyStore, session_id: str, **options: Unpack[RunOptions]) -> None:
        check_setup(store, options)
        self.session_id = check_id(session_id)
        self._store = store
        self._options = options
        self._options["dialect"] = "openai-responses"

    async def _change(self, work: Callable[[Host], T]) -> T:
        async with hosting(lambda: host_for(self)) as host:
            if host.session.fold.progress.pending:
                raise UsageError(f"Run {self.session_id} has a call with no outcome. Finish it with run() first.")
            return await off_loop(lambda: work(host))

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The history, or with `limit` that many of its latest items."""
        fold = await off_loop(lambda: read_fold(opened(self._store), self.session_id, FRAMEWORK))
        items = list(items_of(fold).values()) if fold else []
        if limit is None and self.session_settings:
            limit = self.session_settings.limit
        return items if limit is None else items[max(len(items) - limit, 0) :]

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Commit `items` at the end of the history."""

        def add(host: Host) -> None:
            append(host.session, tuple(items))
            host.commit()

        if items:
            await self._change(add)

    async def pop_item(self) -> TResponseInputItem | None:
        """Take the latest item out of the history, and return it. The journal keeps it."""

        def pop(host: Host) -> Any:
            items = items_of(host.session.fold)
            if not items:
                return None
            place, item = items.popitem()
            _remove(host, place, place + 1)
            return item

        return await self._change(pop)  # type: ignore[no-any-return]

    async def clear_session(self) -> None:
        """Empty the history. The journal keeps the items, and the ledger its effects."""
        await self._change(lambda host: _remove(host, 0, len(host.session.fold.messages)))

"""`WaypostSession`: the SDK's items are the run's own messages, in the Responses dialect."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, Unpack

from agents import SessionSettings, TResponseInputItem

from waypost._base.errors import UsageError
from waypost._dialects import answered, calls_in
from waypost._journal.fold import Fold
from waypost._journal.notes import private_data
from waypost._runs.calls.async_drive import off_loop
from waypost._runs.conversation.messages import append
from waypost._runs.options import RunOptions, check_id
from waypost.integrations._host import AnyStore, Host, check_setup, hosting, opened
from waypost.integrations._pool import read_fold

T = TypeVar("T")
FRAMEWORK = "openai-agents"
_WITHHELD = "This result is withheld, because it has not passed a guardrail. The call may have taken effect."


def items_of(fold: Fold) -> dict[int, Any]:
    """The history, by each item's place in the run's messages.

    What was popped or cleared, or has not passed its guardrails, stays only in the journal.
    """
    items = dict(enumerate(fold.messages))
    notes = private_data(fold.notes, FRAMEWORK)
    for note in notes:
        for place in range(*note.get("removed", [0])):
            items.pop(place, None)
        if "withheld" in note:
            _set_output(items, place_of_result(fold, note["withheld"], note["after"]), _WITHHELD)
        if "place" in note:  # what a guardrail let through, or a result with images or files
            _set_output(items, note["place"], note["output"])
    passed = {note.get("passed") for note in notes}
    for note in notes:
        if note.get("guarded") and note["reply"] not in passed:
            _withhold_answer(items, fold, *note["span"])
    return items


def place_of_result(fold: Fold, provider_id: str | None, start: int) -> int | None:
    """Where the first result for that call is, from `start` on."""
    places = range(start, len(fold.messages))
    return next((place for place in places if provider_id in answered(fold.messages[place])), None)


def _set_output(items: dict[int, Any], place: int | None, output: Any) -> None:
    if place is not None and place in items:
        items[place] = items[place] | {"output": output}


def _withhold_answer(items: dict[int, Any], fold: Fold, start: int, stop: int) -> None:
    """The answer is the reply itself or, for an agent that stops at a tool, that tool's result."""
    calls = [call for item in fold.messages[start:stop] for call in calls_in(item)]
    for call in calls:
        _set_output(items, place_of_result(fold, call.provider_id, stop), _WITHHELD)
    if not calls:
        for place in range(start, stop):
            items.pop(place, None)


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

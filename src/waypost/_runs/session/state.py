"""`run.state`: the user's own dict, and how it differs from the last checkpoint's."""

from __future__ import annotations

from typing import Any

from waypost._base.errors import UsageError
from waypost._base.secrets import Secrets
from waypost._base.values import SET, SPLICE, Edit, spell
from waypost._effects.invoke import in_effect


class StateUsers:
    """A memo of the session: who has asked for `run.state` since a call that is no read began."""

    tools = False
    others = False  # the program's other threads and tasks

    def add_caller(self) -> None:
        if in_effect.get():
            self.tools = True
        else:
            self.others = True


def replace_in_place(state: dict[Any, Any], new: dict[Any, Any]) -> None:
    """The program's reference to `state` holds."""
    if new is not state:
        new = dict(new)
        state.clear()
        state.update(new)


def refuse_secrets(edits: list[Edit], state: dict[Any, Any], secrets: Secrets) -> None:
    for edit in edits:
        verb, path, _ = edit
        inner = secrets.locate({path[-1]: _new_content(edit, state)})
        if inner is not None:
            where = spell("state", [*path[:-1], *(inner if verb == SET else inner[:1])])
            raise UsageError(f"Cannot store {where}: it holds a secret. Pass secrets in `deps`, which is not stored.")


def _new_content(edit: Edit, state: dict[Any, Any]) -> Any:
    verb, path, value = edit
    if verb != SPLICE:
        return value
    _, _, items = value
    if type(items) is list:
        return items
    whole: Any = state  # in text, a secret may span the ends of the edit
    for step in path:
        whole = whole[step]
    return whole

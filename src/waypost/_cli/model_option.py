"""`--model` of `waypost run` and `resume`: a provider's model, or a script in the user's own Python file."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from waypost._base.errors import UsageError
from waypost._base.modules import load_module

if TYPE_CHECKING:
    from waypost._agent.models import Model

# This runs a file, so only the command knows it. A worker, which takes its model from a stored run, refuses it.
_SCRIPTED = "scripted:"


def as_recorded(name: str) -> str:
    """The name by which a resume in any folder finds the same model."""
    file = name.removeprefix(_SCRIPTED)
    return _SCRIPTED + os.path.abspath(file) if file and file != name else name


def model_named(name: str) -> Model:
    from waypost._agent.models import Provider

    if not name.startswith(_SCRIPTED):
        return Provider(name)
    from waypost.testing import Reply, ScriptedModel

    file = name.removeprefix(_SCRIPTED)
    if not file:
        raise UsageError("A scripted model needs a file. Write --model scripted:FILE.py.")
    script = getattr(load_module(file, "model's script"), "script", None)
    is_a_list = isinstance(script, list | tuple) and all(isinstance(reply, Reply | str) for reply in script)
    if script is None or not (is_a_list or callable(script)):
        raise UsageError(
            f"{file} has no script for the model. Set `script` to a list of texts and waypost.testing.Reply, "
            "or to a function from the prompt to one of those."
        )
    return ScriptedModel(script)

"""An output function's call. Its value goes to the program, not to the model, so a replay must keep its type."""

from __future__ import annotations

import dataclasses
import json
import sys
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_ai import RunContext, exceptions

from waypost._base.errors import UsageError
from waypost.integrations._host import Result
from waypost.integrations.pydantic_ai._calls import Execution
from waypost.integrations.pydantic_ai._traces import Traces


def _is_record(kind: object) -> bool:
    return isinstance(kind, type) and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind))


def _as_data(value: Any) -> dict[str, Any]:
    """Raises `TypeError` or `ValueError` for a value that could not be built again."""
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return {"plain": value}
    if kind is list:
        return {"list": [_as_data(item) for item in value]}
    if kind is dict:
        return {"dict": [[_as_data(key), _as_data(item)] for key, item in value.items()]}
    if not _is_record(kind):
        raise TypeError(kind)
    fields = TypeAdapter(kind).dump_json(value, round_trip=True, by_alias=True).decode()
    return {"module": kind.__module__, "class": kind.__qualname__, "fields": fields}


def _from_data(data: dict[str, Any]) -> Any:
    """Only a model or dataclass that the program has loaded is built. Nothing is imported."""
    if "plain" in data:
        return data["plain"]
    if "list" in data:
        return [_from_data(item) for item in data["list"]]
    if "dict" in data:
        return {_from_data(key): _from_data(item) for key, item in data["dict"]}
    kind: Any = sys.modules.get(data["module"])
    for name in data["class"].split("."):
        kind = getattr(kind, name, None)
    if not _is_record(kind):
        raise TypeError(data["class"])
    return TypeAdapter(kind).validate_json(data["fields"])


class OutputRejected(exceptions.ModelRetry):
    """The function has returned, and then a validator or a hook has asked the model for another output."""


def _is_from_before_the_result(error: Exception) -> bool:
    """Only the function itself, or a hook that comes before it, can know that nothing happened."""
    functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    return not functions.isdisjoint({"execute_output_function", "execute_choice_action", "before_output_process"})


class OutputExecution(Execution):
    def __init__(self, ctx: RunContext[Any], traces: Traces, handler: Callable[[], Awaitable[Any]], name: str) -> None:
        super().__init__(ctx, traces, handler)
        self._name = name

    async def _execute(self) -> Any:
        try:
            return await self._handler()
        except (exceptions.ModelRetry, exceptions.ToolRetryError) as error:
            if _is_from_before_the_result(error):
                raise
            return OutputRejected(f"The call took effect, but its result was rejected: {error}")

    def answer(self, result: Result) -> Any:
        try:
            output = super().answer(result)
        except exceptions.ToolFailed as error:  # such as a denial, which only a retry can tell the model of
            raise exceptions.ModelRetry(str(error)) from error
        if isinstance(output, OutputRejected):
            raise output
        return output

    def _keep(self, value: Any) -> tuple[str, dict[str, Any]]:
        if isinstance(value, OutputRejected):
            return value.message, {"is_rejected": True}
        try:
            return str(value), {"output": json.dumps(_as_data(value))}
        except (TypeError, ValueError, RecursionError):  # the effect has happened, so it must still be recorded
            return str(value), {}

    def _rebuild(self, result: Result) -> Any:
        if result.native is None:
            return result.value
        if result.native.get("is_rejected"):
            return OutputRejected(result.text)
        try:
            return _from_data(json.loads(result.native["output"]))
        except (KeyError, TypeError, ValueError):
            raise UsageError(
                f"The output function {self._name} has run, and its result cannot be built again: {result.text:.200}. "
                "Have it return plain data, or a model or dataclass that a module defines. If it has no outside "
                f'effects, declare effects={{"{self._name}": "read"}}.'
            ) from None

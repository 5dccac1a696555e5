"""`Agent(output=...)`: the final answer as a validated value. The answer's text is all that is stored."""

from __future__ import annotations

from typing import Any

from waypost._base.errors import UsageError, describe
from waypost._base.text import clip
from waypost._runs.api.views import without_fence


class InvalidOutput(Exception):
    """The message is for the model."""


class OutputType:
    def __init__(self, kind: Any) -> None:
        from pydantic import PydanticUserError, TypeAdapter

        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            self.schema = self._adapter.json_schema()
        except (PydanticUserError, NameError, TypeError) as error:
            raise UsageError(
                f"output={kind!r:.60} gives no schema ({describe(error):.200}). Use a type that JSON can carry."
            ) from None

    def parse(self, answer: str) -> Any:
        from pydantic import ValidationError

        try:
            return self._adapter.validate_json(without_fence(answer))
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                place = ".".join(map(str, problem["loc"])) or "the answer"
                problems.append(f"{place}: {problem['msg']}")
            raise InvalidOutput(clip("; ".join(problems), 2000)) from None

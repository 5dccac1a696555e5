"""What a model is to the agent, and what the client of each dialect has in common."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

Json = dict[str, Any]
OnText = Callable[[str], None]


@runtime_checkable
class Model(Protocol):
    name: str
    dialect: str

    def reply(self, request: Json, on_text: OnText) -> Json:
        """The provider's whole response. `on_text` is called often, with any new text, and may raise to stop."""


class DialectClient(Protocol):
    """Streams a reply through one API, and joins it into the response that the API gives without streaming."""

    key_variables: tuple[str, ...]  # any one will do; the first is the usual one
    base_url_variable: str
    silence_seconds: float

    def sdk(self) -> ModuleType:
        """Imported on first use, because each SDK takes about a second."""

    def connect(self, key: str | None) -> Any:
        """The SDK's client, set up from the environment."""

    def reply(self, client: Any, request: Json, on_text: OnText) -> Json: ...


class Transient(Exception):
    """Worth asking again, after at least `after` seconds."""

    def __init__(self, reason: str, after: float = 0.0, *, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.after = after
        self.timed_out = timed_out


class BrokenStream(Transient):
    def __init__(self) -> None:
        super().__init__("the stream ended before the reply did")


class StreamError(Exception):
    """An error that came inside a response of status 200. Like the SDKs' errors, it has the error object as `body`."""

    def __init__(self, body: Any) -> None:
        self.body: Json = body if isinstance(body, dict) else {"message": body}
        super().__init__(self.body.get("message") or self.body)


def open_stream(create: Callable[..., Any], request: Json) -> Any:
    """Call an SDK's `create`. None leaves an option out, and options that the SDK does not know go in the body."""
    parameters = inspect.signature(create).parameters
    takes_anything = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments: Json = {}
    unknown: Json = {}
    for name, value in request.items():
        if value is None:
            continue
        if takes_anything or name in parameters:
            arguments[name] = value
        else:
            unknown[name] = value
    if unknown:
        arguments["extra_body"] = unknown | dict(arguments.get("extra_body", {}))
    return create(**arguments | {"stream": True})


def unstreamed_response(stream: Any) -> Json | None:
    """The whole response, if the server ignored `stream`. Some label a real stream as JSON, so the body decides."""
    response = stream.response
    if "json" not in response.headers.get("content-type", "") or not response.read().lstrip().startswith(b"{"):
        return None
    whole: Json = response.json()
    if whole.get("error") and "output" not in whole:
        raise StreamError(whole["error"])
    return whole


def without_nulls(fields: Json | None) -> Json:
    return {name: value for name, value in (fields or {}).items() if value is not None}

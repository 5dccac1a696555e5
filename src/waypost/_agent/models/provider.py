"""`Provider`: a model that is named as `PROVIDER:NAME`."""

from __future__ import annotations

import math
import os
import threading
from typing import Any

from waypost._agent.models.anthropic import AnthropicClient
from waypost._agent.models.base import DialectClient, Json, OnText, Transient
from waypost._agent.models.failures import refusal_of, transient_of
from waypost._agent.models.openai_chat import ChatClient
from waypost._agent.models.openai_responses import ResponsesClient
from waypost._base.errors import UsageError, WaypostError, describe
from waypost._base.secrets import SHORTEST_PROVIDER_KEY, Secrets

_CLIENTS: dict[str, DialectClient] = {
    "anthropic": AnthropicClient(),
    "openai": ChatClient(),
    "openai-responses": ResponsesClient(),
}


class Provider:
    """A provider's model. Nothing connects before the first reply.

    Args:
        name: `PROVIDER:NAME`.
        client: The SDK's sync client. By default, one is made from the environment.
        silence_seconds: How long the provider may send nothing before the attempt is given up. By default,
            `WAYPOST_SILENCE_SECONDS`, or else the dialect's own limit. A timeout that is set on `client` wins.
    """

    def __init__(self, name: str, client: Any = None, *, silence_seconds: float | None = None) -> None:
        self.dialect, _, self.model = name.partition(":")
        if self.dialect not in _CLIENTS or not self.model.strip():
            raise UsageError(
                f"{name!r:.80} is not a model. Write PROVIDER:NAME, with one of {', '.join(_CLIENTS)}, "
                "as in anthropic:claude-sonnet-5-5."
            )
        if type(client).__name__.startswith("Async"):
            raise UsageError("Give the SDK's sync client: an Agent calls it from a thread, also under arun().")
        self.name = name
        keys = {f"client {field}": getattr(client, field, None) for field in ("api_key", "auth_token")}
        self.secrets = {n: key for n, key in keys.items() if isinstance(key, str) and len(key) >= SHORTEST_PROVIDER_KEY}
        self._api = _CLIENTS[self.dialect]
        self._silence_seconds: float | None = _chosen_silence(silence_seconds) or self._api.silence_seconds
        self._given = client
        self._client: Any = None
        self._lock = threading.Lock()

    @property
    def base_url(self) -> str | None:
        """Where requests go: the given client's address, or the environment's. None is the SDK's default."""
        if self._given is not None:
            return str(getattr(self._given, "base_url", "")) or None
        return os.environ.get(self._api.base_url_variable) or None

    def check_key(self) -> None:
        names = self._api.key_variables
        if self._given is None and not any(os.environ.get(name) for name in names):
            raise WaypostError(f"{names[0]} is not set. Set it to your key, or to any word for a local server.")

    def reply(self, request: Json, on_text: OnText) -> Json:
        """The whole response as plain data. Raises `Transient` if asking again may help, or else a `WaypostError`."""
        client = self._connected()
        try:
            return self._api.reply(client, {"model": self.model, **request}, on_text)
        except (Transient, WaypostError):
            raise
        except Exception as error:
            said = self._say(error)
            if refusal := refusal_of(error, said, self.name, self._api.key_variables[0]):
                raise refusal from error
            raise transient_of(error, said, None if "timeout" in request else self._silence_seconds) from error

    def _connected(self) -> Any:
        with self._lock:
            if self._client is None:
                self.check_key()
                try:
                    self._client = self._connect()
                except Exception as error:
                    raise WaypostError(f"Cannot set up {self.name}: {self._say(error)}. Check its variables.") from None
            return self._client

    def _connect(self) -> Any:
        client = self._given
        if client is None:
            # A key that is read from a file with CRLF ends in a return, which no header may hold.
            client = self._api.connect(os.environ.get(self._api.key_variables[0], "").strip() or None)
        sdk = self._api.sdk()
        timeout = client.timeout
        if timeout == sdk.DEFAULT_TIMEOUT:
            timeout = sdk.Timeout(**timeout.as_dict() | {"read": self._silence_seconds})
        else:
            self._silence_seconds = None
        return client.with_options(timeout=timeout, max_retries=0)  # the agent retries, since a stream can break too

    def _say(self, error: BaseException) -> str:
        """The SDKs say only "Connection error.", and keep the reason in its cause."""
        said = [describe(e, Secrets(self.secrets).hide).rstrip(".") for e in (error, error.__cause__) if e]
        return f"{', from '.join(said if 'Connection' in type(error).__name__ else said[:1]):.600}"


def _chosen_silence(given: float | None) -> float | None:
    name = "silence_seconds"
    value: Any = given
    if given is None:
        name = "WAYPOST_SILENCE_SECONDS"
        value = os.environ.get(name) or None
    if value is None:
        return None
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise UsageError(f"{name} is {value!r:.60}. Give a number of seconds above 0.")
    return seconds

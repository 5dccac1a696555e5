"""What every dialect can do, and the registry of them. A *dialect* is one provider API's form of messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from msgspec import Struct

from waypost._base.media import InlineMedia, Part
from waypost._dialects.blocks import Json

ANTHROPIC = "anthropic"
CHAT = "openai"
RESPONSES = "openai-responses"

# Why a reply ended. `paused`: the provider means to go on. `broken`: it failed, or its reason is unknown.
Stop = Literal["finished", "calls", "cut", "refused", "paused", "broken"]


class ToolCall(Struct, gc=False):
    id: str  # ours: the reply's name and the call's place in it
    provider_id: Any
    tool: str
    args: Any  # a dict, unless the model sent something that is not a JSON object
    dialect: str


class Reply(Struct):
    """A provider's whole response, with the envelope taken off."""

    messages: list[Json]
    dialect: str
    model: str
    input_tokens: int  # the cached ones included
    output_tokens: int
    stop: Stop = "finished"
    explanation: str = ""  # the provider's own words for a refusal or a break
    priced_usage: dict[str, int] = {}  # the counts that have a price of their own, by genai-prices' names
    service_tier: str = ""
    container: str = ""  # the provider's sandbox, if the next request must name it
    context_edited: bool = False  # the provider says that it left part of the prompt out
    # The provider's own tools make it read the prompt several times, and `input_tokens` is then the sum.
    # This is the last reading alone, 0 if that is unknown, and None if there was only one.
    last_prompt_tokens: int | None = None
    billed_parts: list[Reply] = []  # if the counts are the sum of several pieces of work, each with its own model
    sampled: Json | None = None  # token ids and logprobs, if the server gave any

    @property
    def prompt_tokens(self) -> int:
        """The size of the context that was sent; 0 if the reply does not tell."""
        return self.input_tokens if self.last_prompt_tokens is None else self.last_prompt_tokens


class Schema(NamedTuple):
    name: str
    description: str
    parameters: Json


class Prompt(Struct, kw_only=True):
    """All that a request says, in no dialect yet but for its messages."""

    messages: list[Json]
    system: Any = None
    tools: Sequence[Json] = ()  # as `Dialect.tool` words them
    container: str = ""


class Sent(NamedTuple):
    """A message as the provider will take it."""

    source: int  # the index of the stored message that it was made from
    message: Json


class Dialect(Protocol):
    """The reading methods take any dict without failing, and find nothing in another dialect's."""

    name: str
    reply_limit_parameter: str

    def read_response(self, response: Json) -> Reply | None:
        """None unless this is a whole response of this dialect."""

    def claims(self, message: Json) -> bool:
        """Whether the message has a shape that no other dialect has."""

    def calls_in(self, message: Json) -> list[tuple[Any, Any, Any]]:
        """The provider's id, the tool's name and the arguments of each call that is ours to answer."""

    def results_in(self, message: Json) -> list[tuple[Any, str]]:
        """The provider's call id and the text of each tool result."""

    def unrunnable_call(self, messages: Sequence[Json]) -> str:
        """The kind of a call in this reply that awaits the client and is no function call; empty if there is none."""

    def inline_media(self, block: Json) -> InlineMedia | None:
        """Where a content block holds an image or a document as base64."""

    def user_message(self, parts: Sequence[Part]) -> Json: ...

    def result_message(self, call: ToolCall, content: str | Sequence[Part], *, failed: bool) -> Json: ...

    def join_results(self, earlier: Json, later: Json) -> Json | None:
        """One message for both, if this dialect wants a reply's results together."""

    def tool(self, schema: Schema) -> Json:
        """Raises `UsageError` for a schema that the provider would refuse and that cannot be mended."""

    def binds_reasoning(self, model: str) -> bool:
        """Whether the model refuses its earlier reasoning once the system prompt or the tools have changed."""

    def sendable(self, messages: Sequence[Json], reasoning_from: int) -> list[Sent]:
        """The history without what the provider would refuse. Bound reasoning before that index is left out."""

    def request(self, prompt: Prompt) -> Json:
        """Keyword arguments for the SDK's `create`."""


DIALECTS: dict[str, Dialect] = {}


def register(dialect: Dialect) -> None:
    DIALECTS[dialect.name] = dialect

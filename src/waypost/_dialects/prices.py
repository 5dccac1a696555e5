"""What a reply cost, from the table that the genai-prices package ships and keeps up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from waypost._dialects.base import Reply

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider


def _find(model: str, base_url: str | None) -> tuple[Provider, ModelInfo] | None:
    """A known host's own price for the model; behind any other address, that of the model's maker."""
    from genai_prices.data_snapshot import get_snapshot

    table = get_snapshot()
    try:
        host = table.find_provider(None, None, base_url)
    except LookupError:
        host = None
    if host is None and ":" in model:  # a local server's tag, as in deepseek-r1:8b, is not the maker's service
        return None
    try:
        return table.find_provider_model(model, host, None, None)
    except LookupError:
        return None


def has_price(model: str, base_url: str | None) -> bool:
    return _find(model, base_url) is not None


def cost_of(reply: Reply, asked_model: str, base_url: str | None) -> float | None:
    """US dollars, or None if the model has no known price or the reply has no usable counts."""
    costs = [_cost_of_part(part, asked_model, base_url) for part in reply.billed_parts or [reply]]
    return None if None in costs else sum(cost or 0.0 for cost in costs)


def _cost_of_part(reply: Reply, asked_model: str, base_url: str | None) -> float | None:
    from genai_prices import Usage

    found = _find(reply.model, base_url) or _find(asked_model, base_url)
    if found is None or not (reply.input_tokens or reply.output_tokens):
        return None
    provider, model = found
    counts = {name: count for name, count in reply.priced_usage.items() if count}
    context = {"service_tier": reply.service_tier} if reply.service_tier else None
    try:
        usage = Usage(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens, **counts)
        return float(model.calc_price(usage, provider, price_context=context).total_price)
    except ValueError:  # counts that contradict each other, such as more cached tokens than tokens
        return None

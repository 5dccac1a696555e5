"""Counting the tokens and the money that replies take."""

from __future__ import annotations

from waypost._dialects import Reply
from waypost._dialects.prices import cost_of
from waypost._journal.records import Progress


class Spending:
    """Prices are looked up at the commit, since loading their table must not block an event loop."""

    def __init__(self) -> None:
        self.asked_model = ""  # for a reply whose own name for its model has no price
        self.base_url: str | None = None
        self.unpriced_model: str | None = None  # that of the last reply, if it had no price
        self.to_price: list[Reply] = []

    def use_model(self, model: str, base_url: str | None) -> None:
        """`model` is an Agent's `PROVIDER:NAME`."""
        self.asked_model = model.partition(":")[2]
        self.base_url = base_url

    def count(self, progress: Progress, reply: Reply) -> None:
        has_tokens = progress.input_tokens or progress.output_tokens
        if has_tokens and not (progress.cost or self.to_price):
            progress.unpriced = True  # as for replies from before costs were recorded
        progress.input_tokens += reply.input_tokens
        progress.output_tokens += reply.output_tokens
        self.to_price.append(reply)

    def correct(self, progress: Progress, counted: Reply, now: Reply) -> None:
        progress.input_tokens += now.input_tokens - counted.input_tokens
        progress.output_tokens += now.output_tokens - counted.output_tokens
        progress.cost += (self._cost_of(now) or 0) - (self._cost_of(counted) or 0)

    def _cost_of(self, reply: Reply) -> float | None:
        if not (reply.model or self.asked_model):
            return None
        return cost_of(reply, self.asked_model, self.base_url)

    def count_unpriced(self, progress: Progress, model: str) -> None:
        progress.unpriced = True
        self.unpriced_model = model

    def price(self, progress: Progress) -> None:
        while self.to_price:
            reply = self.to_price.pop(0)
            cost = self._cost_of(reply)
            if cost is None:
                self.count_unpriced(progress, reply.model)
            else:
                progress.cost += cost
                self.unpriced_model = None

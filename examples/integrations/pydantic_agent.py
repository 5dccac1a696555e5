"""A Pydantic AI agent that survives a kill. Needs waypost[pydantic-ai] and OPENAI_API_KEY.

Stop it at any point and start it again, then look with `waypost log refund-pydantic`.
"""

from pathlib import Path

from pydantic_ai import Agent

import waypost
from waypost.integrations import current_call
from waypost.integrations.pydantic_ai import WaypostCapability


def refund(order: str) -> str:
    """Refund an order."""
    print(f"Refunding order {order} with the idempotency key {current_call().key}")
    return "Refunded."


def write_report(text: str) -> str:
    """Save a report."""
    Path("desk/report.txt").write_text(text)
    return "Saved."


agent = Agent("openai-responses:gpt-6.1-sol", tools=[refund, write_report])
with waypost.Store() as store:
    effects = {"refund": "idempotent", "write_report": "workspace"}
    durable = WaypostCapability(store, "refund-pydantic", effects=effects, workspace="desk")
    print(agent.run_sync("Refund order 7, then write a report.", capabilities=[durable]).output)

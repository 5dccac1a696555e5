"""An OpenAI Agents SDK agent that survives a kill. Needs waypost[openai-agents] and OPENAI_API_KEY.

Stop it at any point and start it again, then look with `waypost log refund-openai`.
"""

import asyncio
from pathlib import Path

from agents import Agent, function_tool

import waypost
from waypost.integrations import current_call
from waypost.integrations.openai_agents import WaypostSession, run


@function_tool
def refund(order: str) -> str:
    """Refund an order."""
    print(f"Refunding order {order} with the idempotency key {current_call().key}")
    return "Refunded."


@function_tool
def write_report(text: str) -> str:
    """Save a report."""
    Path("desk/report.txt").write_text(text)
    return "Saved."


agent = Agent(name="support", model="gpt-6.1-sol", tools=[refund, write_report])
with waypost.Store() as store:
    session = WaypostSession(store, "refund-openai", workspace="desk")
    effects = {"refund": "idempotent", "write_report": "workspace"}
    result = asyncio.run(run(agent, "Refund order 7, then write a report.", session=session, effects=effects))
    print(result.final_output)

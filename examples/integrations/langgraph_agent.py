"""A LangChain agent that survives a kill. Needs waypost[langgraph], langchain-openai and OPENAI_API_KEY.

Stop it at any point and start it again, then look with `waypost log refund-langgraph`.
"""

from pathlib import Path

from langchain.agents import create_agent

import waypost
from waypost.integrations import current_call
from waypost.integrations.langgraph import WaypostMiddleware, WaypostSaver


def refund(order: str) -> str:
    """Refund an order."""
    print(f"Refunding order {order} with the idempotency key {current_call().key}")
    return "Refunded."


def write_report(text: str) -> str:
    """Save a report."""
    Path("desk/report.txt").write_text(text)
    return "Saved."


with waypost.Store() as store, WaypostSaver(store, workspace="desk") as saver:
    ledger = WaypostMiddleware(effects={"refund": "idempotent", "write_report": "workspace"})
    agent = create_agent("openai:gpt-6.1-sol", [refund, write_report], checkpointer=saver, middleware=[ledger])
    config = {"configurable": {"thread_id": "refund-langgraph"}}
    task = {"messages": ["Refund order 7, then write a report."]}
    state = agent.invoke(None if agent.get_state(config).values else task, config)  # None resumes
    print(state["messages"][-1].text)

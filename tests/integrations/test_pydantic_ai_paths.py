"""Pydantic AI's hooks, MCP client and output functions, and what a replay must keep of its state."""

import asyncio
import dataclasses
import sys
from pathlib import Path

import pytest
from fastmcp.client.transports import StdioTransport
from pydantic import BaseModel
from pydantic_ai import Agent, AgentRunResult, ModelRetry, RunContext, TextOutput, UsageLimitExceeded, UsageLimits
from pydantic_ai.capabilities import AbstractCapability, ProcessHistory
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelResponse, TextPart

import waypost
from support.server import Failure
from waypost.integrations.pydantic_ai import WaypostCapability
from waypost.testing import Reply

MODEL = "openai-chat:m"
BANK = str(Path(__file__).with_name("bank_server.py"))


class Receipt(BaseModel):
    amount: int


def pay_once(prompt):
    return prompt.results[-1] if prompt.results else Reply("", [("pay", {"amount": 7})])


def payer(paid, error=None):
    def pay(amount: int) -> str:
        paid.append(amount)
        if error:
            raise error
        return "paid"

    return pay


class HideToolErrors(AbstractCapability):
    async def on_tool_execute_error(self, ctx, **details):
        return "It failed. Try again."


class RetryTools(AbstractCapability):
    async def wrap_tool_execute(self, ctx, *, args, handler, **details):
        for _ in range(3):
            try:
                return await handler(args)
            except Exception:
                continue
        return "It failed. Try again."


class HideRunErrors(AbstractCapability):
    async def on_run_error(self, ctx, *, error):
        return AgentRunResult("Sorry.")


class FallBack(AbstractCapability):
    async def wrap_model_request(self, ctx, *, request_context, handler):
        try:
            return await handler(request_context)
        except Exception:
            return ModelResponse([TextPart("Sorry.")])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("handler", [HideToolErrors, RetryTools, HideRunErrors, FallBack])
def test_a_doubt_and_a_pause_get_through_error_handlers_in_any_order(handler, order, serve, store):
    server = serve(pay_once)
    paid = []
    capabilities = [handler(), WaypostCapability(store, "doubt")][::order]
    with pytest.raises(waypost.RunWaiting):
        Agent(MODEL, tools=[payer(paid, ConnectionResetError())], capabilities=capabilities).run_sync("Pay.")
    assert (paid, len(server.requests), store.read("doubt").status) == ([7], 1, "waiting")
    capabilities = [handler(), WaypostCapability(store, "pause", budget=waypost.Budget(turns=1))][::order]
    with pytest.raises(waypost.RunPaused):
        Agent(MODEL, tools=[payer([])], capabilities=capabilities).run_sync("Pay.")
    assert store.read("pause").status == "paused"


def test_an_effect_whose_result_a_hook_rejects_is_not_said_to_have_failed(serve, store):
    class Reject(AbstractCapability):
        async def after_tool_execute(self, ctx, **details):
            raise ModelRetry("Unreadable.")

    serve(pay_once)
    agent = Agent(MODEL, tools=[payer([])], capabilities=[Reject(), WaypostCapability(store, "r")])
    assert agent.run_sync("Pay.").output == "The call took effect, but its result was rejected: Unreadable."


@pytest.mark.parametrize("behaviour", ["retry", "failed"])
def test_an_mcp_error_after_an_effect_is_a_doubt(behaviour, serve, store, tmp_path):
    serve(pay_once)
    transport = StdioTransport(sys.executable, [BANK, str(tmp_path / "ledger")], keep_alive=False)
    agent = Agent(MODEL, toolsets=[MCPToolset(transport, tool_error_behavior=behaviour, init_timeout=120)])
    with pytest.raises(waypost.RunWaiting, match="server's error"):
        agent.run_sync("Pay.", capabilities=[WaypostCapability(store, "r")])
    assert (tmp_path / "ledger").read_text() == "7\n"


def test_a_chat_whose_history_is_trimmed_pays_for_each_turn_once(serve, store):
    def chat(kept):
        def trim(messages):
            starts = [at for at, message in enumerate(messages) if message.parts[-1].part_kind == "user-prompt"]
            return messages[starts[-kept:][0] :]

        agent = Agent(MODEL, tools=[payer(paid)], capabilities=[ProcessHistory(trim), WaypostCapability(store, "r")])
        history = []
        for _ in range(4):
            history = agent.run_sync("Again.", message_history=history).all_messages()
        return len(history)

    serve(lambda prompt: "ok" if prompt.messages[-1]["role"] == "tool" else Reply("", [("pay", {"amount": 7})]))
    paid = []
    assert [chat(1), chat(1), chat(2)] == [4, 4, 8]
    assert len(paid) == 4


def test_a_replay_keeps_a_redaction_and_queued_messages(serve, store):
    def hide(part):
        return dataclasses.replace(part, content="card ****") if getattr(part, "content", "") == "card 1234" else part

    def redact(messages):
        return [dataclasses.replace(message, parts=list(map(hide, message.parts))) for message in messages]

    def pay(ctx: RunContext, amount: int) -> str:
        ctx.enqueue("Soon.")
        ctx.enqueue("Later.", priority="when_idle")
        return "paid"

    down = [True]
    server = serve(lambda prompt: Failure(400) if prompt.results and down else pay_once(prompt))
    agent = Agent(MODEL, tools=[pay], capabilities=[ProcessHistory(redact), WaypostCapability(store, "r")])
    with pytest.raises(Exception, match="400"):
        agent.run_sync("card 1234")
    down.clear()
    for _ in range(2):
        parts = [part for message in agent.run_sync("card 1234").all_messages() for part in message.parts]
        assert [part.content for part in parts if part.part_kind == "user-prompt"] == ["card ****", "Soon.", "Later."]
    assert (len(server.requests), server.requests[2]) == (4, server.requests[1])


def test_usage_limits_count_across_restarts(serve, store):
    serve(lambda _: Reply("", [("pay", {"amount": 7})]))
    agent = Agent(MODEL, tools=[payer(paid := [])], capabilities=[WaypostCapability(store, "r")])
    for limit in (2, 2, 3):
        with pytest.raises(UsageLimitExceeded):
            agent.run_sync("Pay.", usage_limits=UsageLimits(tool_calls_limit=limit))
        assert len(paid) == limit


def test_a_replay_counts_what_a_delegate_used(serve, store):
    async def pay(ctx: RunContext, amount: int) -> str:
        return (await Agent(MODEL).run("Help.", usage=ctx.usage)).output

    serve(lambda prompt: pay_once(prompt) if prompt.tools else "helped")
    agent = Agent(MODEL, tools=[pay], capabilities=[WaypostCapability(store, "r")])
    for _ in range(2):
        usage = agent.run_sync("Pay.").usage
        assert (usage.requests, usage.tool_calls, usage.output_tokens) == (3, 1, 30)


@pytest.mark.parametrize("as_text", [False, True])
def test_an_output_function_runs_once_and_an_exception_in_it_is_a_doubt(as_text, serve, store):
    def pay(amount: str) -> list[Receipt]:
        paid.append(amount)
        if len(paid) == 1:
            raise ConnectionResetError
        return [Receipt(amount=int(amount))]

    paid = []
    server = serve(lambda _: "7" if as_text else Reply("", [("final_result", {"amount": "7"})]))
    agent = Agent(MODEL, output_type=TextOutput(pay) if as_text else pay, capabilities=[WaypostCapability(store, "r")])
    for _ in range(2):
        with pytest.raises(waypost.RunWaiting) as waiting:
            agent.run_sync("Pay.")
    store.resolve("r", waiting.value.holds[0].id, retry=True)
    assert [agent.run_sync("Pay.").output for _ in range(2)] == [[Receipt(amount=7)]] * 2
    assert (paid, len(server.requests), store.read("r").status) == (["7", "7"], 1, "done")


def test_an_output_that_cannot_be_rebuilt_is_not_made_again(serve, store):
    def pay(text: str) -> object:
        paid.append(text)
        return object()

    paid = []
    serve(lambda _: "7")
    agent = Agent(MODEL, output_type=TextOutput(pay), capabilities=[WaypostCapability(store, "r")])
    agent.run_sync("Pay.")
    with pytest.raises(waypost.UsageError, match="pay has run"):
        agent.run_sync("Pay.")
    assert paid == ["7"]


def test_run_stream_takes_an_output_function_only_as_a_read(serve, store):
    def shout(text: str) -> str:
        return text.upper()

    async def stream(id, effects):
        capability = WaypostCapability(store, id, effects=effects)
        async with Agent(MODEL, output_type=TextOutput(shout)).run_stream("Go.", capabilities=[capability]) as result:
            return await result.get_output()

    serve(lambda _: "hi")
    with pytest.raises(waypost.UsageError, match="output function shout"):
        asyncio.run(stream("undeclared", {}))
    assert asyncio.run(stream("read", {"shout": "read"})) == "HI"

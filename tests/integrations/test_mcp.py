import asyncio
import base64
import os
import socket
import subprocess
import sys
from pathlib import Path

import mcp_types as types
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import MCPServer

import waypost
from support.replies import PDF, png
from support.tools import wait_until
from waypost.integrations.mcp import McpTools
from waypost.testing import Reply, ScriptedModel

PNG = png()


@pytest.fixture
def bank(tmp_path):
    return [sys.executable, Path(__file__).with_name("bank_server.py"), tmp_path / "payments"]


def test_an_agent_uses_a_servers_tools_and_a_lost_answer_is_in_doubt(store, bank):
    first = Reply("", [("account_balance", {}), ("pay", {"amount": 500}), ("pay", {"amount": 5})])
    model = ScriptedModel([first, Reply("", [("pay", {"amount": 13})]), "Paid."])
    with McpTools(bank, is_refusal=lambda tool, text: tool == "pay" and "Not enough" in text) as tools:
        assert {tool.name: tool.effect for tool in tools} == {"account_balance": "read", "pay": "external"}
        with pytest.raises(waypost.RunWaiting) as waiting:
            waypost.Agent(model, tools=tools, store=store).run("r", goal="Pay.")
    (hold,) = waiting.value.holds
    assert (hold.status, hold.args) == ("in_doubt", {"amount": 13})
    balance, refused, paid = (message["content"] for message in store.read("r").messages if message["role"] == "tool")
    assert (balance, paid) == ("100", "paid 5") and "Not enough money" in refused

    async def resume():
        async with McpTools(bank, effects={"account.balance": "external"}) as tools:
            assert {tool.effect for tool in tools} == {"external"}
            return await waypost.Agent(model, tools=tools, store=store).arun("r")

    store.resolve("r", hold.id, done="paid 13")
    assert asyncio.run(resume()).answer == "Paid."
    assert bank[-1].read_text() == "5\n13\n"


def test_an_error_result_is_in_doubt_but_bad_arguments_are_never_sent(store, bank):
    calls = [{"amount": "five"}, {"amount": 7}, {"amount": 7}]
    model = ScriptedModel([*(Reply("", [("pay", arguments)]) for arguments in calls), "Paid."])
    with McpTools(bank) as tools, pytest.raises(waypost.RunWaiting) as waiting:
        waypost.Agent(model, tools=tools, store=store).run("r", goal="Pay.")
    (hold,) = waiting.value.holds
    assert (hold.status, hold.args) == ("in_doubt", {"amount": 7}) and "Error executing tool pay" in hold.reason
    (refused,) = (message["content"] for message in store.read("r").messages if message["role"] == "tool")
    assert "nothing was sent. $.amount" in refused
    assert bank[-1].read_text() == "7\n"


def test_a_result_keeps_its_images_and_pdfs(store, serve):
    def blob(name, data, claimed):
        content = types.BlobResourceContents(uri=f"file:///{name}", blob=base64.encodebytes(data), mime_type=claimed)
        return types.EmbeddedResource(resource=content)

    def look():
        return [
            types.TextContent(text="The page:"),
            types.ImageContent(data=base64.b64encode(PNG).decode(), mime_type="image/jpeg"),
            blob("terms.pdf", PDF, None),
            blob("bell.wav", b"RIFF\0\0\0\0WAVE", "audio/wav"),
            types.ImageContent(data="not base64!", mime_type="image/png"),
        ]

    server = MCPServer("browser", log_level="CRITICAL")
    server.tool()(look)
    model = serve(lambda prompt: "Seen." if prompt.turn else Reply(calls=[("look", {})]))
    with McpTools(server) as tools:
        waypost.Agent("anthropic:scripted", tools=tools, store=store).run("r", goal="Look.")
    words, image, document, *others = model.requests[-1]["messages"][-1]["content"][0]["content"]
    assert words["text"] == "The page:"
    assert image["source"] == {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    assert base64.b64decode(document["source"]["data"]) == PDF
    assert "\n".join(block["text"] for block in others) == "[resource: file:///bell.wav]\n[image: image/png]"


def play(store, tools, id="r", name="pay", **arguments):
    """What the model hears of one call."""
    model = ScriptedModel([Reply("", [(name, arguments)]), "Over."])
    waypost.Agent(model, tools=tools, store=store).run(id, goal="Pay.")
    return store.read(id).messages[-2]["content"]


def low_level(call=None, pages=None):
    async def list_tools(context, params):
        names, cursor = (pages or {None: (["pay"], None)})[params.cursor if params else None]
        tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in names]
        return types.ListToolsResult(tools=tools, next_cursor=cursor)

    return Server("s", on_list_tools=list_tools, on_call_tool=call)


@pytest.mark.parametrize("code", [types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.INTERNAL_ERROR])
def test_no_error_code_proves_that_nothing_happened(code, store):
    async def call(context, params):
        raise MCPError(code=code, message="No such account.")

    with McpTools(low_level(call)) as tools, pytest.raises(waypost.RunWaiting, match="No such account"):
        play(store, tools)
    with McpTools(low_level(call), is_refusal=lambda tool, text: "account" in text) as tools:
        assert "No such account" in play(store, tools, "known")


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({None: (["a"], ""), "": (["b"], None)}, ["a", "b"]),
        ({None: (["a"], ""), "": (["a"], "")}, ["a"]),
        ({None: (["a"], "")}, ["a"]),
    ],
)
def test_a_listing_is_followed_to_its_end(pages, names):
    with McpTools(low_level(pages=pages)) as tools:
        assert [tool.name for tool in tools] == names


def test_names_that_collide_each_reach_their_own_tool(store):
    async def call(context, params):
        return types.CallToolResult(content=[types.TextContent(text=params.name)])

    names = ["user.get", "user_get", "x" * 64 + "a", "x" * 64 + "b"]
    with McpTools(low_level(call, {None: (names, None)})) as tools:
        shown = [tool.name for tool in tools]
        assert [play(store, tools, f"r{number}", name) for number, name in enumerate(shown)] == names
    with McpTools(low_level(call, {None: (names[::-1], None)})) as tools:
        assert [tool.name for tool in tools] == shown[::-1]
    assert shown[1] == "user_get"


@pytest.mark.parametrize(("text", "heard"), [("Found.", 'Found.\n{"id": 7}'), ('{ "id":7 }', '{ "id":7 }')])
def test_structured_content_reaches_the_model_once(text, heard, store):
    async def call(context, params):
        return types.CallToolResult(content=[types.TextContent(text=text)], structured_content={"id": 7})

    with McpTools(low_level(call)) as tools:
        assert play(store, tools) == heard


def test_a_command_that_died_is_started_again(store, bank):
    with McpTools(bank) as tools:
        with pytest.raises(waypost.RunWaiting):
            play(store, tools, amount=13)
        assert play(store, tools, "next", amount=5) == "paid 5"
    assert bank[-1].read_text() == "13\n5\n"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_server_that_restarts_is_connected_to_again(mode, store, bank):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    started = []

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def start():
        started.append(subprocess.Popen([*bank, str(port)]))
        wait_until(is_listening)

    def stop():
        started[-1].kill()
        started[-1].wait()

    try:
        start()
        with McpTools(Client(f"http://127.0.0.1:{port}/mcp", mode=mode)) as tools:
            stop()
            start()
            assert play(store, tools, "unnoticed", amount=1) == "paid 1"
            stop()
            assert "Nothing was sent" in play(store, tools, "down", amount=2)
            start()
            assert play(store, tools, "back", amount=3) == "paid 3"
            stop()
    finally:
        stop()
    assert bank[-1].read_text() == "1\n3\n"


def test_a_wrong_server_or_tool_name_is_one_line(bank):
    with pytest.raises(waypost.WaypostError, match="Cannot reach the MCP server"), McpTools(["no-such-program"]):
        pass
    with pytest.raises(waypost.UsageError, match="no tool 'pya'"), McpTools(bank, effects={"pya": "read"}):
        pass


def test_the_official_client_keeps_state_and_rewinds_through_waypost_mcp(look, store, workspace):
    server = StdioServerParameters(
        command=sys.executable, args=["-m", "waypost", "mcp"], cwd=workspace, env=dict(os.environ)
    )
    code = workspace / "parser.py"

    async def ask(client, tool, *, fails=False, **arguments):
        result = await client.call_tool(tool, arguments)
        assert result.is_error == fails, result.content
        return result.content[0].text

    async def work():
        async with Client(server) as client:
            hints = {tool.name: tool.annotations.read_only_hint for tool in (await client.list_tools()).tools}
            assert (hints["recall"], hints["rewind"]) == (True, False)
            await ask(client, "set_goal", goal="Fix the parser.")
            await ask(client, "update_working_state", plan=["read", "fix"], decision="Use a lexer", reason="nesting")
            code.write_text("good")
            await ask(client, "checkpoint", label="safe", summary="The lexer passes")
            await ask(client, "update_working_state", decision="Rewrite it all")
            code.write_text("bad")
        async with Client(server) as client:
            state = await ask(client, "read_state")
            assert all(text in state for text in ("Fix the parser.", "Use a lexer", "The lexer passes", "parser.py"))
            assert "nesting" in await ask(client, "recall", query="lexer nesting")
            assert "safe" in await ask(client, "list_checkpoints")
            assert "no checkpoint" in await ask(client, "rewind", to="nowhere", fails=True)
            assert "Bad arguments" in await ask(client, "rewind", fails=True)
            await ask(client, "update_working_state", plan=["other"], position=9, fails=True)
            assert store.read(store.runs()[0].id).working.plan == ["read", "fix"]
            undo = (await ask(client, "rewind", to="safe")).rstrip(".").split()[-1]
            assert code.read_text() == "good"
            assert "Rewrite it all" not in await ask(client, "read_state")
            await ask(client, "rewind", to=int(undo))
            assert code.read_text() == "bad"

    asyncio.run(work())
    id = store.runs()[0].id
    assert "safe" in look("log", id) and "+bad" in look("diff", f"{id}@safe", id)
    assert "Fix the parser." in look("show", id) and "Use a lexer" in look("state", id)


def test_the_home_folder_is_not_taken_for_a_project(cli, tmp_path):
    assert "--workspace" in cli("mcp", env={"HOME": str(tmp_path)}, code=2).stderr

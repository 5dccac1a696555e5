import asyncio

from claude_agent_sdk import ClaudeAgentOptions, query
from claude_agent_sdk.testing import run_session_store_conformance

import waypost
from waypost.integrations.claude_agent import WaypostSessionStore
from waypost.testing import Reply


def test_conformance(tmp_path_factory):
    made = []

    def fresh():
        made.append(WaypostSessionStore(waypost.Store(tmp_path_factory.mktemp("store"))))
        return made[-1]

    asyncio.run(run_session_store_conformance(fresh))
    for sessions in made:
        sessions.close()
        sessions._store.close()


def test_a_retried_batch_and_a_reply_in_parts_count_once(store):
    def part(uuid, text, tokens):
        content = [{"type": "text", "text": text}]
        message = {"id": "m", "role": "assistant", "content": content, "usage": {"output_tokens": tokens}}
        return {"type": "assistant", "uuid": uuid, "message": message}

    key, parts = {"project_key": "p", "session_id": "s"}, [part("a", "Hel", 1), part("b", "lo", 9)]
    for batch in (parts[:1], parts, parts):
        with WaypostSessionStore(store) as sessions:
            asyncio.run(sessions.append(key, batch))
    assert asyncio.run(sessions.load(key)) == parts
    view = store.read("s")
    assert (view.turn, view.answer, view.checkpoint.output_tokens) == (1, "Hello", 9)


def test_claude_code_has_its_shell_changes_snapshotted_and_resumes_from_the_store(
    claude_on_loopback, look, serve, store, workspace
):
    def script(prompt):
        if "Once more" in prompt.text:
            return f"I remember {prompt.turn} replies."
        return "Written." if prompt.results else Reply("Writing.", [("Bash", {"command": "echo new > notes.txt"})])

    async def ask(text, **more):
        options = ClaudeAgentOptions(tools=["Bash"], allowed_tools=["Bash"], setting_sources=[], **more)
        with WaypostSessionStore(store, workspace=workspace) as sessions:
            return [message async for message in query(prompt=text, options=sessions.attach(options))][-1]

    serve(script)
    (workspace / "notes.txt").write_text("old\n")
    id = asyncio.run(ask("Write the notes.")).session_id
    view = store.read(id)
    assert (view.status, view.turn, view.answer) == ("done", 2, "Written.")
    after = next(checkpoint for checkpoint in store.log(id) if checkpoint.reason == "after Bash")
    assert [store.read(id, seq).read_file("notes.txt") for seq in (1, after.seq)] == [b"old\n", b"new\n"]
    assert "Bash" in look("log", id) and "+new" in look("diff", f"{id}@1", id)
    assert "echo new" in look("show", id, "--messages")
    assert all(text in look("state", id) for text in ("Write the notes.", "notes.txt"))

    (workspace / "notes.txt").unlink()
    assert asyncio.run(ask("Once more.", resume=id)).result == "I remember 2 replies."
    assert (workspace / "notes.txt").read_text() == "new\n"
    assert store.read(id).turn == 3


def test_a_refusal_does_not_leave_the_run_done(store):
    statuses = []
    for stop in ("refusal", "end_turn"):
        message = {"id": stop, "role": "assistant", "content": [{"type": "text", "text": "No."}], "stop_reason": stop}
        entry = {"type": "assistant", "uuid": stop, "message": message}
        with WaypostSessionStore(store) as sessions:
            asyncio.run(sessions.append({"project_key": "p", "session_id": "s"}, [entry]))
        statuses.append(store.read("s").status)
    assert statuses == ["failed", "done"]

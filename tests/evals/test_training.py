"""A trainer's own loop, and the tokens that it needs."""

import asyncio
import json

import pytest

import waypost
from waypost._agent.models.openai_chat import _StreamedCompletion
from waypost._dialects import DIALECTS


def completion(command=None, token=7):
    message = {"role": "assistant", "content": "Done."}
    if command:
        function = {"name": "shell", "arguments": json.dumps({"command": command})}
        message = {"role": "assistant", "tool_calls": [{"id": f"c{token}", "type": "function", "function": function}]}
    logprobs = {"content": [{"token": "x", "logprob": -token / 10}]}
    choice = {"message": message, "finish_reason": "stop", "token_ids": [token], "logprobs": logprobs}
    usage = {"prompt_tokens": 1000 * token, "completion_tokens": 1}
    return {"model": "policy", "prompt_token_ids": [1, 2], "choices": [choice], "usage": usage}


def test_reset_step_fork_and_score(evaluate, store, tmp_path):
    evaluate.write({"name": "nop"}, turns=3)

    async def train():
        async with waypost.Environment(tmp_path / "suite.toml", store=store, system="Be brief.") as environment:
            attempt = await environment.reset(environment.tasks[0])
            assert [message["content"] for message in attempt.request["messages"]] == ["Be brief.", "Answer."]
            request = await attempt.step(completion("echo 41 > answer", 1))
            right, idle, endless = await attempt.fork(3)
            assert right.request == idle.request == request
            await right.step(completion("echo $(( $(cat answer) + 1 )) > answer", 2))
            assert await right.step(completion(token=3)) is None
            assert await idle.step(completion()) is None
            while not endless.done:
                await endless.step(completion("true"))
            with pytest.raises(waypost.UsageError, match="is done"):
                await endless.step(completion())
            return attempt.id, await asyncio.gather(right.score(), idle.score(), endless.score())

    parent, rows = asyncio.run(train())
    assert [(row["reward"], row["turns"]) for row in rows] == [(1, 2), (0, 1), (0, 2)]
    assert (rows[1]["stopped"], rows[2]["stopped"]) == ("finished", "turns")
    assert rows[0]["parent"].startswith(parent)
    (context,) = rows[0]["contexts"]
    samples = [
        (s["turn"], s["prompt_token_ids"], s["token_ids"], s["logprobs"][0]["logprob"]) for s in context["samples"]
    ]
    assert samples == [(2, [1, 2], [2], -0.2), (3, [1, 2], [3], -0.3)]
    assert {episode.state for episode in waypost.Episodes(store).list()} == {"finished", "stopped"}
    assert not any((tmp_path / "store/sandboxes").iterdir())


def test_a_bad_reply_gets_advice_that_fits_a_rollout(evaluate, store, tmp_path):
    evaluate.write({"name": "nop"})
    foreign = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "shell", "input": {}}]}
    whole = foreign | {"type": "message", "stop_reason": "tool_use", "usage": {"input_tokens": 1, "output_tokens": 1}}

    async def train():
        async with waypost.Environment(tmp_path / "suite.toml", store=store) as environment:
            attempt = await environment.reset("one")
            for reply in ("Done.", [completion()]):
                with pytest.raises(waypost.UsageError, match="step takes the model's whole response"):
                    await attempt.step(reply)
            for reply in (foreign, whole):
                with pytest.raises(waypost.UsageError, match="Environment with dialect='anthropic'"):
                    await attempt.step(reply)
            assert await attempt.step({"role": "assistant", "content": "Done."}) is None

    asyncio.run(train())


def test_a_stream_keeps_its_token_ids_and_logprobs():
    streamed = _StreamedCompletion()
    for token in (5, 6):
        choice = {"delta": {"content": "x"}, "token_ids": [token], "logprobs": {"content": [{"logprob": -token}]}}
        streamed.add({"choices": [choice], "prompt_token_ids": [1] if token == 5 else None})
    sampled = DIALECTS["openai"].read_response(streamed.whole()).sampled
    assert (sampled["prompt_token_ids"], sampled["token_ids"]) == ([1], [5, 6])
    assert sampled["logprobs"] == [{"logprob": -5}, {"logprob": -6}]

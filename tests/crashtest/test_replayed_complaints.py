"""Trials meet a provider's complaint where the clean run did, without asking the provider."""

import sys

import pytest

from support.server import Events, Failure
from waypost.testing import sweep

THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "S"}
CALL = {"type": "tool_use", "id": "t", "name": "write_file", "input": {"path": "a", "content": "b"}}
FIRST_REPLY = [
    {"type": "message_start", "message": {"usage": {"input_tokens": 900, "output_tokens": 5}}},
    {"type": "content_block_start", "index": 0, "content_block": THINKING},
    {"type": "content_block_start", "index": 1, "content_block": CALL},
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
    {"type": "message_stop"},
]


@pytest.mark.parametrize(
    "refusal",
    [Failure(413), Failure(400, "The block is bound to a different conversation."), Failure(400, "Unheard of.")],
    ids=["too_large", "bound_thinking", "history"],
)
def test_a_complaint_and_its_cure_are_replayed(serve, tmp_path, monkeypatch, refusal):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    answers = [Events(FIRST_REPLY), refusal, "Done."]
    server = serve(lambda _: answers.pop(0))
    command = [sys.executable, "-m", "waypost", "run", "Go.", "--id", "a", "--model", "anthropic:m"]
    report = sweep(command, at=["model.replied:2"])
    assert [trial.outcome for trial in report.trials] == ["same"], str(report)
    assert len(server.requests) == 3

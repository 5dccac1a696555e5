import asyncio

import pytest

from waypost import RunBusy, UsageError
from waypost._base.retry import await_while_busy, backoff, wait_while_busy


def test_a_backoff_doubles_up_to_its_limit():
    assert [backoff(failures, first=0.5, longest=3) for failures in (1, 2, 3, 4, 10_000)] == [0.5, 1, 2, 3, 3]
    jittered = {backoff(3, first=1, jitter=True) for _ in range(50)}
    assert len(jittered) > 1
    assert 2 <= min(jittered) <= max(jittered) <= 4


def wait_on_a_loop(attempt, seconds):
    return asyncio.run(await_while_busy(lambda: asyncio.to_thread(attempt), seconds))


@pytest.mark.parametrize("wait", [wait_while_busy, wait_on_a_loop])
def test_only_a_busy_attempt_is_repeated_and_only_in_time(wait):
    errors = [RunBusy("one"), UsageError("two"), RunBusy("three"), RunBusy("four")]

    def attempt():
        if errors:
            raise errors.pop(0)
        return "mine"

    with pytest.raises(UsageError):
        wait(attempt, 600)
    with pytest.raises(RunBusy, match="three"):
        wait(attempt, 0)
    assert wait(attempt, 600) == "mine"

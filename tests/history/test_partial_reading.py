"""Reading only the end of a branch gives what reading all of it would."""

import random

import pytest

from waypost._runs.access import journal_of, storage_of
from waypost._runs.history.ranges import named_turn
from waypost._runs.history.steps import Branch
from waypost._runs.history.turns import list_turns, list_turns_since


def described(step):
    stretches = [(stretch.old, stretch.new, stretch.noted) for stretch in step.stretches]
    return step.turn, step.before, step.last, step.calls, stretches


@pytest.mark.parametrize("seed", range(4))
def test_a_turn_and_the_new_rows_are_as_in_the_whole_branch(store, workspace, work, seed):
    chance = random.Random(seed)
    storage = storage_of(store)
    work("touch first")
    run = storage.catalog.find("r")
    moves = [
        lambda number: work(f"echo {number} > f{number % 3}", f"touch g{number}"),
        lambda number: work(f"echo {number} > f{number % 3}"),
        lambda number: store.handover("r"),
        lambda number: ((workspace / "theirs").write_text(str(number)), store.run("r", differences="keep").close()),
        lambda number: store.rewind("r", f"turn:{chance.randint(1, store.read('r').turn)}", only=chance.choice(only)),
    ]
    only = [None, "files", "conversation"]
    seen = journal_of(store).locate(run, None)
    for number in range(14):
        earlier = [turn for _, turn in list_turns(storage, seen, None, None, all=False)]
        chance.choices(moves, [3, 3, 3, 1, 1])[0](number)
        head = journal_of(store).locate(run, None)
        whole = [turn for _, turn in list_turns(storage, head, None, None, all=False)]
        since = [turn for _, turn in list_turns_since(storage, head, seen, None, all=False)]
        assert since == whole[len(whole) - len(since) :]
        assert [turn for turn in whole if turn not in earlier and turn not in since] == []
        seen = head
    for number in range(1, store.read("r").turn + 1):
        point = journal_of(store).locate(run, f"turn:{number}")
        assert described(named_turn(storage, run, f"turn:{number}")) == described(Branch(storage, point).turn(number))


def test_one_turn_is_read_from_the_handover_before_it(store, work, monkeypatch):
    for number in range(6):
        work(f"touch a{number}", f"touch b{number}")
        store.handover("r")
    read = []
    original = Branch._read
    monkeypatch.setattr(
        Branch, "_read", lambda self, point, record: read.append(point) or original(self, point, record)
    )
    assert [change.path for change in store.diff("r@turn:12").files] == ["b5"]
    assert 0 < len(read) < store.read("r").checkpoint.seq / 4

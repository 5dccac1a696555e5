"""Cost in money, and budgets of it."""

import pytest
from genai_prices import Usage, calc_price

import waypost
from support.replies import Canned, response
from waypost import Agent, Budget, RunPaused, UsageError

SONNET = "claude-sonnet-5-5"
SOL = "gpt-6.1-sol"


def price(model, **counts):
    return float(calc_price(Usage(**counts), model).total_price)


def working(model=SONNET):
    """A model that never finishes, and makes a new call each time."""
    canned = Canned("anthropic", None, model=model)
    canned.replies = [lambda _: response("anthropic", calls=[("recall", {"page": len(canned.requests)})], model=model)]
    return canned


@pytest.mark.parametrize(
    ("dialect", "model", "tokens", "usage"),
    [
        ("anthropic", SONNET, 1000, {"cache_read_input_tokens": 9000}),
        ("openai", SOL, 10_000, {"prompt_tokens_details": {"cached_tokens": 9000}}),
        ("openai-responses", SOL, 10_000, {"input_tokens_details": {"cached_tokens": 9000}}),
    ],
)
def test_cached_tokens_have_their_own_price(store, dialect, model, tokens, usage):
    with store.run("r", goal="Go.") as run:
        run.append(response(dialect, "Done.", model=model, tokens=(tokens, 500), usage=usage))
    expected = price(model, input_tokens=10_000, cache_read_tokens=9000, output_tokens=500)
    assert expected < price(model, input_tokens=10_000, output_tokens=500)
    assert store.read("r").cost == store.runs()[0].cost == store.log("r")[-1].cost == pytest.approx(expected)


@pytest.mark.parametrize("model", ["m", "deepseek-r1:8b"])
def test_a_model_with_no_price_shows_none_and_takes_no_cap(store, model):
    assert (
        Agent(Canned("openai", response("openai", "Done.", model=model)), store=store).run("r", goal="Go.").cost is None
    )
    with pytest.raises(UsageError, match="no known price"):
        Agent(working(model), store=store).run("capped", goal="Go.", budget=Budget(cost=1))
    assert [run.id for run in store.runs()] == ["r"]
    with pytest.raises(UsageError, match="no known price"), store.run("own", goal="Go.", budget=Budget(cost=1)) as run:
        run.append(response("openai", calls=[("look", {})], model=model))
        run.advance()
    assert store.read("own").turn == 1


def test_a_total_that_leaves_replies_out_is_not_shown(store):
    with store.run("r", goal="Go.") as run:
        run.append(response("anthropic", "One.", model="m"), response("anthropic", "Two.", model=SONNET))
    assert store.read("r").cost is None


def test_a_cap_pauses_the_run_and_a_rewind_refunds_nothing(store):
    each = price(SONNET, input_tokens=100, output_tokens=10)
    model = working()
    for _ in range(2):
        with pytest.raises(RunPaused, match=r"its budget of \$"):
            Agent(model, store=store).run("r", goal="Go.", budget=Budget(cost=2.5 * each))
        store.rewind("r", "turn:1")
    view = store.read("r")
    assert (len(model.requests), view.turn, view.checkpoint.input_tokens) == (3, 1, 300)
    assert view.cost == pytest.approx(3 * each) and view.checkpoint.budget_left == {"cost": 0}


def test_a_reply_that_an_exception_drops_is_still_paid_for(store):
    with pytest.raises(ZeroDivisionError), store.run("r", goal="Go.") as run:
        run.append(response("anthropic", "Done.", model=SONNET))
        raise ZeroDivisionError
    view = waypost.Store().read("r")
    assert view.turn == 0 and view.cost == pytest.approx(price(SONNET, input_tokens=100, output_tokens=10))

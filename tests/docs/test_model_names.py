"""Every model that the manual, the examples and the source name is one that its provider still serves."""

import re
import typing
from pathlib import Path

import anthropic.types
import genai_prices
import openai.types
import pytest
from anthropic.resources.messages.messages import DEPRECATED_MODELS
from pydantic_ai.providers._model_deprecations import ANTHROPIC_MODEL_DEPRECATIONS, OPENAI_MODEL_DEPRECATIONS

ROOT = Path(__file__).parents[2]
PLACES = ("README.md", "docs/**/*.md", "examples/**/*.py", "examples/**/*.md", "examples/**/*.toml", "src/**/*.py")
NAME = re.compile(r"\b(?:claude-(?:\d|opus|sonnet|haiku|instant|[a-z]+-\d)|gpt-\d|(?<=[\"':])o\d\b)(?:[\w.-]*\w)?")
NOT_MODELS = {"gpt-4o-airline"}  # a set of transcripts that a benchmark replays
RETIRING = {*DEPRECATED_MODELS, *ANTHROPIC_MODEL_DEPRECATIONS, *OPENAI_MODEL_DEPRECATIONS}


def literals(hint):
    if isinstance(hint, str):
        return {hint}
    return {name for part in typing.get_args(hint) for name in literals(part)}


def problem_with(name):
    if name in RETIRING:
        return "retired, or about to be"
    if name not in literals(anthropic.types.Model) | literals(openai.types.AllModels):
        return "unknown to the SDKs"
    try:
        genai_prices.calc_price(genai_prices.Usage(input_tokens=1), name)
    except LookupError:
        return "without a price"
    return None


def problems_in(text):
    names = set(NAME.findall(text)) - NOT_MODELS
    return {name: problem_with(name) for name in names if problem_with(name)}


@pytest.mark.parametrize("place", PLACES)
def test_only_current_models_are_named(place):
    found = {str(file.relative_to(ROOT)): problems_in(file.read_text()) for file in ROOT.glob(place)}
    assert {file: problems for file, problems in found.items() if problems} == {}


def test_a_retired_or_misspelled_name_is_noticed():
    text = 'Use anthropic:claude-sonnet-4-5, "gpt-6.1-sun" or claude-sonnet-5-5, with claude-agent-sdk.'
    assert problems_in(text) == {"claude-sonnet-4-5": "retired, or about to be", "gpt-6.1-sun": "unknown to the SDKs"}

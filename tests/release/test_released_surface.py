"""A program written against waypost 0.1.0 keeps working. Additions pass; removals and changes fail."""

import json
import shutil
import subprocess
import sys

import pytest

from release import program, readings, surface
from release.readings import changes, expected
from release.surface import Comparison
from support.tools import missing


def test_names_signatures_commands_and_flags():
    today = json.loads(subprocess.check_output([sys.executable, surface.__file__]))
    assert Comparison(expected("surface"), today).breaks() == []


@pytest.mark.parametrize("group", readings.COMMANDS)
def test_exit_codes_and_json_fields(tmp_path, serve, group):
    if group == "sandboxes" and not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    serve(program.model)
    assert list(changes(expected(f"commands-{group}"), readings.read_commands(tmp_path, group))) == []


def test_the_viewers_routes(tmp_path):
    assert list(changes(expected("viewer"), readings.read_viewer(tmp_path))) == []


def test_the_comparison_tells_an_addition_from_a_break():
    edited = expected("surface")
    store = edited["classes"]["waypost._runs.store.Store"]
    store["novelty"] = {"gives": []}
    store["log"]["parameters"]["before"] = {"default": "None"}
    assert Comparison(expected("surface"), edited).breaks() == []

    del edited["names"]["waypost ls"]["parameters"]["--status"]
    del edited["classes"]["waypost._runs.log.RunInfo"]["goal"]
    store["log"]["parameters"]["after"]["default"] = "1"
    store["read"]["parameters"]["at"]["position"] = 3
    store["runs"]["parameters"]["owner"] = {"default": "required"}
    assert Comparison(expected("surface"), edited).breaks() == [
        "RunInfo.goal is gone",
        "Store.log: the default of after was 0 and is 1",
        "Store.read: the position of at was 2 and is 3",
        "Store.runs now requires owner",
        "waypost ls no longer takes --status",
    ]
    assert list(changes({"a": [1], "b": 1}, {"a": [True], "c": 1})) == ["/a/0 was 1 and is True", "/b is gone"]

"""`--model scripted:FILE.py`, which the tutorial uses."""

import pytest

import waypost
from support.core import assert_one_line


def test_a_list_of_replies_is_found_again_from_another_folder(cli, tmp_path, workspace):
    (tmp_path / "model.py").write_text('script = ["One.", "Two."]')
    assert (
        cli("run", "Count.", "--id", "a", "--workspace", workspace, "--model", "scripted:model.py").stdout == "One.\n"
    )
    cli.folder = workspace
    assert cli("resume", "a", "--message", "Go on.").stdout == "Two.\n"


@pytest.mark.parametrize(
    ("file", "source", "cause"),
    [
        ("", "", "needs a file"),
        ("other.py", "", "Cannot read the model's script"),
        ("model.py", "replies = ['Hello.']", "has no script"),
        ("model.py", "script = 'Hello.'", "has no script"),
        ("model.py", "script = [{'text': 'Hello.'}]", "has no script"),
        ("model.py", "\nscript = [Reply()]", "at line 2: NameError"),
    ],
)
def test_a_bad_script_is_refused_before_a_run_is_made(cli, store, tmp_path, workspace, file, source, cause):
    (tmp_path / "model.py").write_text(source)
    assert_one_line(cli("run", "Count.", "--workspace", workspace, "--model", f"scripted:{file}", code=2).stderr, cause)
    assert store.runs() == []


def test_only_the_command_runs_a_script_by_its_name():
    """A worker makes its model from a name in the store."""
    with pytest.raises(waypost.UsageError, match="is not a model"):
        waypost.Agent("scripted:model.py")


def test_a_new_folder_and_a_run_that_leaves_its_own_are_announced(cli, tmp_path):
    (tmp_path / "model.py").write_text(
        "from waypost.testing import Reply\n"
        "script = [Reply(calls=[('write_file', {'path': 'a', 'content': 'x'})]), 'Done.']"
    )
    command = ["run", "Go.", "--id", "r", "--model", "scripted:model.py", "--workspace"]
    assert "There is no folder first yet" in cli(*command, "first").stderr
    assert "no folder" not in cli(*command, "first").stderr
    assert f"Run r leaves {tmp_path}/first, and goes on in {tmp_path}/second" in cli(*command, "second").stderr
    assert (tmp_path / "second/a").read_text() == "x"


def test_a_wrong_id_is_told_with_its_cause(cli, store):
    assert f"There is no run nihgt in the store {store.location}." in cli("log", "nihgt", code=2).stderr
    assert "it names a checkpoint" in cli("log", "night@turn:9", code=2).stderr

"""The file tools behave alike on the host and in a sandbox."""

import base64
import os
import signal
import subprocess

import pytest

import waypost
from support.core import calling, results
from support.replies import PDF, png
from waypost._context.facts import Facts
from waypost.testing import Reply, ScriptedModel

PNG = png()
CHANGED = "has changed since you last read or wrote it"
READ = ("read_file", {"path": "app.py"})


def write(content, path="app.py"):
    return "write_file", {"path": path, "content": content}


def edit(old, new):
    return "edit_file", {"path": "app.py", "old": old, "new": new}


@pytest.fixture(params=["host", "sandbox"])
def agent_source(request):
    """The text of a function from a model to an agent, which a program to be killed can use too."""
    if request.param == "host":
        return "waypost.Agent"
    return "lambda model: waypost.EpisodeAgent(model, baseline=waypost.Sandboxed())"


@pytest.fixture
def use(agent_source, store, workspace):
    """Have the model of one run make calls under a new owner, and return what it is told of the last.

    A function among them stands for a person, who acts while the model thinks.
    """

    def use(*steps):
        waiting = list(steps)

        def script(prompt):
            while waiting and callable(waiting[0]):
                waiting.pop(0)()
            return Reply(calls=[waiting.pop(0)]) if waiting else "Done."

        agent = eval(agent_source)(ScriptedModel(script))
        return results(agent.run("r", message="Go on.", workspace=workspace))[-1]

    return use


def git(folder, *words):
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "XDG_CONFIG_HOME": os.devnull}
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.invalid", *words]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def search(**args):
    return "search_files", args


def names(told):
    return sorted(line.partition(":")[0] for line in told.splitlines() if not line.startswith("("))


RULES = {
    ".gitignore": "*.log\n!keep.log\nbuild/\n/top\ndata/**\n!data/kept\nout/*\n!out/kept\n\\#odd\n[\ntrailing\\\n",
    "a/.gitignore": "!a.log\r\nlocal\r\n/b/deep\r\n",
    "build/.gitignore": "!*\n",
    "only/.gitignore": "*\n!*/\n!*.py\n",
}
TREE = "x.log keep.log a/a.log a/b.log build/x build/forced build/in/x a/build top a/top data/x data/kept out/x"
TREE += " out/kept #odd local a/local a/b/local a/b/deep b/deep only/x only/in/x only/in/x.py mine forced.log é"


class TestSearch:
    @pytest.mark.parametrize(("hash", "index"), [("sha1", "2"), ("sha256", "3"), ("sha1", "4")])
    def test_it_leaves_out_what_git_does(self, use, workspace, hash, index):
        git(workspace, "init", f"--object-format={hash}")
        make(workspace, RULES | dict.fromkeys(TREE.split(), "needle\n") | {".git/info/exclude": "mine\n"})
        git(workspace, "add", "-f", "build/forced", "a/top", "a/build", "forced.log")
        git(workspace, "update-index", "--index-version", index)
        if index == "3":
            git(workspace, "add", "--intent-to-add", "a/a.log")
        shown = sorted(git(workspace, "ls-files", "-coz", "--exclude-standard").split("\0")[:-1])
        assert names(use(search())) == shown
        assert names(use(search(path="a"))) == [name for name in shown if name.startswith("a/")]
        assert names(use(search(text="needle"))) == [name for name in shown if name not in RULES]
        assert names(use(search(text="needle", include_ignored=True))) == sorted(TREE.split())

    def test_it_says_what_it_left_out_and_searches_it_by_name(self, use, workspace):
        make(workspace, {".gitignore": ".venv\n", ".venv/.gitignore": "*\n", ".venv/lib/m.py": "needle\n"})
        told = use(search(text="needle"))
        assert told.startswith("No matches.") and "git-ignored: .venv/; set include_ignored" in told
        for path in (".venv", ".venv/lib", ".venv/lib/m.py"):
            assert names(use(search(text="needle", path=path))) == [".venv/lib/m.py"]

    def test_a_repository_inside_has_its_own_rules(self, use, workspace):
        make(workspace, {".gitignore": "*.log\n", "inner/x.log": "needle", "inner/forced": "needle"})
        git(workspace / "inner", "init")
        make(workspace, {"inner/.git/info/exclude": "forced\nmine\n"})
        git(workspace / "inner", "add", "-f", "forced")
        git(workspace / "inner", "commit", "-m", "first")
        git(workspace / "inner", "worktree", "add", "../tree")
        make(workspace, {"tree/.git": "gitdir: ../inner/.git/worktrees/tree\n", "tree/mine": "needle"})
        assert names(use(search(text="needle"))) == ["inner/forced", "inner/x.log", "tree/forced"]

    def test_a_regular_expression(self, use, workspace):
        make(workspace, {"a": "def load(x):\r\n", "b": "DEF  Löad\n", "c": "a" * 20_000 + "!\n"})
        os.link(workspace / "b", workspace / "d")
        assert names(use(search(text="load(x"))) == ["a"]
        assert names(use(search(text=r"^def\s+l\w+(\(x\):)?$", regex=True))) == ["a", "b", "d"]
        assert names(use(search(text="(?-i)def", regex=True))) == ["a"]
        assert "unclosed group" in use(search(text="load(x", regex=True))
        assert "size limit" in use(search(text="((a{1000}){1000}){1000}", regex=True))
        told = use(search(text="(a+)+b", regex=True))
        assert told == "No matches.\n(only the first 10000 characters of longer lines were searched)"


def test_the_rules_of_a_repository_around_the_workspace(store, tmp_path):
    git(tmp_path, "init")
    make(tmp_path, {".gitignore": "*.log\nscratch/\n", "scratch/.gitignore": "*.tmp\n"})
    make(tmp_path, dict.fromkeys(["part/x.log", "part/x.tmp", "scratch/x.log", "scratch/x.tmp"], "needle"))
    agent = waypost.Agent(calling(search(text="needle")), store=store)
    assert results(agent.run("a", goal="Go.", workspace=tmp_path / "part")) == ["x.tmp:1: needle"]
    assert results(agent.run("b", goal="Go.", workspace=tmp_path / "scratch")) == ["x.log:1: needle"]


def test_images_and_pdfs_are_read_as_such(agent_source, serve, workspace):
    files = {"shot": PNG, "terms.pdf": PDF, "big.png": PNG + bytes(4 << 20), "big.pdf": PDF + bytes(21 << 20)}
    files |= {"bell.wav": b"RIFF\0\0\0\0WAVE", "notes.png": b"GIF89a is a format.", "notes.pdf": b"%PDF is one too."}
    for name, data in files.items():
        (workspace / name).write_bytes(data)
    reads = Reply(calls=[("read_file", {"path": name}) for name in files])
    model = serve(lambda prompt: "Seen." if prompt.turn else reads)
    eval(agent_source)("anthropic:scripted").run("r", goal="Look.", workspace=workspace)
    blocks = model.requests[-1]["messages"][-1]["content"]
    (image,), (document,), big_image, big_document, sound, *texts = (block["content"] for block in blocks)
    assert (image["type"], base64.b64decode(image["source"]["data"])) == ("image", PNG)
    assert (document["type"], base64.b64decode(document["source"]["data"])) == ("document", PDF)
    assert "too large" in big_image and "smaller copy" in big_image
    assert "too large" in big_document and "extract its text" in big_document
    assert "binary data" in sound
    assert texts == ["GIF89a is a format.", "%PDF is one too."]


class TestChangedFiles:
    @pytest.fixture(autouse=True)
    def file(self, workspace):
        (workspace / "app.py").write_text("one\n")
        return workspace / "app.py"

    def test_a_write_is_refused_until_the_file_is_read_again(self, use, file):
        assert CHANGED in use(READ, lambda: file.write_text("one\ntheirs\n"), write("two\n", "./app.py"))
        assert CHANGED in use(edit("one", "two"))
        assert CHANGED in use(write("two\n"))
        assert file.read_text() == "one\ntheirs\n"
        assert use(READ, edit("one", "two")) == "Edited app.py."

    def test_the_models_own_changes_do_not_count(self, use, file, store):
        use(READ, write("two\n"), edit("two", "three"), file.touch, edit("three", "four"))
        assert use(write("five\n")) == "Wrote app.py."
        assert not any("Error" in told for told in results(store.read("r")))
        assert not Facts(store.read("r")._fold.notes).has_working_state
        assert CHANGED in use(lambda: file.write_text("theirs\n"), write("six\n"))

    def test_a_file_that_went_or_came(self, use, file):
        assert "deleted or moved" in use(READ, file.unlink, write("two\n"))
        assert use(write("two\n")) == "Wrote app.py."
        assert CHANGED in use(file.unlink, READ, lambda: file.write_text("theirs\n"), write("three\n"))

    def test_a_handover_keeps_what_was_seen(self, use, file, cli, store):
        use(READ)
        cli("handover", "r")
        cli("handover", "r")
        assert store.read("r")._fold.progress.context == 2
        assert CHANGED in use(lambda: file.write_text("theirs\n"), write("two\n"))

    def test_a_rewind_takes_it_back(self, use, file, cli, store):
        use(READ)
        first = store.read("r").seq
        use(write("two\n"))
        cli("rewind", f"r@{first}")
        assert use(edit("one", "three")) == "Edited app.py."
        use(lambda: file.write_text("theirs\n"), READ)
        cli("rewind", f"r@{first}")
        assert CHANGED in use(lambda: file.write_text("theirs\n"), write("four\n"))

    @pytest.mark.parametrize("ignored", ["", "app.py"])
    @pytest.mark.parametrize("call", [write("one more\n"), edit("one", "one more")], ids=["write", "edit"])
    def test_a_call_is_not_refused_for_its_own_first_attempt(self, agent_source, cli, store, file, call, ignored):
        file.with_name(".waypostignore").write_text(ignored)
        program = f"""
import waypost, waypost.testing as testing
calls = [testing.Reply(calls=[call]) for call in {[READ, call, edit("more", "last")]}]
({agent_source})(testing.ScriptedModel(calls)).run("r", goal="Go.", workspace="workspace")
"""
        cli.python(program, env={"WAYPOST_FAULT": "tool.returned:1"}, code=-signal.SIGKILL)
        assert file.read_text() == "one more\n"
        cli.python(program)
        assert not any("Error" in told for told in results(store.read("r")))
        assert file.read_text() == "one last\n"

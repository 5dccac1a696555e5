"""The file tools and the shell, as a model meets them."""

import asyncio
import os
import re
import signal

import psutil
import pytest

import waypost
from support.core import calling, results
from support.tools import folder_content, wait_until
from waypost import Agent, RunWaiting
from waypost._agent import shell
from waypost._effects.results import SHOWN_CHARACTERS
from waypost._runtimes.host import HostRuntime
from waypost.testing import Reply, ScriptedModel


@pytest.fixture
def use(store, workspace):
    """Have a model make one call in a run of its own, and return what it is told."""

    def use(name, /, **args):
        agent = Agent(calling((name, args)), store=store, shell="allow")
        (result,) = results(agent.run(f"r{len(store.runs())}", goal="Go.", workspace=workspace))
        return result

    return use


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pid_in(file):
    return int(wait_until(lambda: file.exists() and file.read_text()))


class TestFiles:
    def test_write_read_edit_search(self, use, workspace):
        assert use("write_file", path="new/a.py", content="one\nTwo é\none\n") == "Wrote new/a.py."
        assert use("read_file", path=str(workspace / "new/a.py"), start_line=2, lines=1) == "Two é\n"
        assert "occurs 2 times" in use("edit_file", path="new/a.py", old="one", new="1")
        assert "occurs 0 times" in use("edit_file", path="new/a.py", old="", new="1")
        use("edit_file", path="new/a.py", old="one", new="1", replace_all=True)
        assert use("search_files", text="two", glob="**/*.py") == "new/a.py:2: Two é"
        assert use("search_files") == "new/a.py" and (workspace / "new/a.py").read_text() == "1\nTwo é\n1\n"

    def test_an_edit_keeps_the_mode_the_line_endings_and_odd_bytes(self, use, workspace):
        (file := workspace / "run.sh").write_bytes(b"\xef\xbb\xbfa\r\nb\r\ncaf\xe9\r\n")
        file.chmod(0o750)
        use("edit_file", path="run.sh", old="a\nb", new="a\nx\nb")
        assert file.read_bytes() == b"\xef\xbb\xbfa\r\nx\r\nb\r\ncaf\xe9\r\n" and file.stat().st_mode & 0o777 == 0o750

    @pytest.mark.parametrize("path", ["../outside/f", "folder-link/f", "file-link", "sub/../../outside/f", "{}/f"])
    def test_nothing_outside_the_workspace_is_reached(self, use, workspace, tmp_path, path):
        (outside := tmp_path / "outside").mkdir()
        (outside / "f").write_text("private")
        (workspace / "folder-link").symlink_to(outside)
        (workspace / "file-link").symlink_to(outside / "f")
        before, path = folder_content(outside), path.format(outside)
        assert "outside the workspace" in use("read_file", path=path)
        assert "outside the workspace" in use("write_file", path=path, content="x")
        assert "outside the workspace" in use("edit_file", path=path, old="private", new="x")
        assert "outside the workspace" in use("search_files", path=path, text="private")
        assert use("search_files", text="private") == "No matches." and folder_content(outside) == before

    def test_nor_is_a_store_inside_it(self, workspace):
        model = calling(("write_file", {"path": ".store/waypost.db", "content": ""}), ("search_files", {}))
        with waypost.Store(workspace / ".store") as store:
            refused, listed = results(Agent(model, store=store).run("r", goal="Go.", workspace=workspace))
        assert "outside the workspace" in refused and listed == "No matches."

    @pytest.mark.parametrize("path", ["absent/..//pipe", ".", "a\0b", "x" * 300, "pipe/x", "loop"], ids=lambda p: p[:9])
    def test_a_bad_path_is_an_error_for_the_model(self, use, workspace, path):
        os.mkfifo(workspace / "pipe")
        (workspace / "loop").symlink_to("loop")
        assert use("read_file", path=path).startswith("Error: ")
        assert use("edit_file", path=path, old="a", new="b").startswith("Error: ")

    def test_an_ignored_file_is_not_edited_twice_after_a_kill(self, cli, store, workspace):
        (workspace / ".waypostignore").write_text("notes")
        (workspace / "notes").write_text("a")
        edit = ("edit_file", {"path": "notes", "old": "a", "new": "ab"})
        program = f"""
import waypost, waypost.testing as testing
waypost.Agent(testing.ScriptedModel([testing.Reply(calls=[{edit}])])).run("r", goal="Go.", workspace="workspace")
"""
        cli.python(program, env={"WAYPOST_FAULT": "tool.returned:1"}, code=-signal.SIGKILL)
        assert results(Agent(calling(edit), store=store).run("r")) == ["Edited notes."]
        assert (workspace / "notes").read_text() == "ab"


class TestLargeOutput:
    def test_huge_text_is_stored_whole_and_can_be_paged(self, store):
        whole = "".join(f"line {n} é\n" for n in range(100_000))

        def script(prompt):
            if prompt.turn == 1:
                ref = re.search(r"output:\w+", prompt.results[0])[0]
                return Reply(calls=[("read_output", {"ref": ref, "start": 500_000})])
            return "Done." if prompt.turn else Reply(calls=[("dump", {})])

        dump = waypost.tool(effect="read", name="dump")(lambda: whole)
        view = Agent(ScriptedModel(script), tools=[dump], store=store).run("r", goal="Go.")
        shown, page = results(view)
        assert len(shown) <= SHOWN_CHARACTERS and shown.startswith("line 0 é") and shown.endswith("line 99999 é\n")
        assert view.read_output(re.search(r"output:\w+", shown)[0]).decode() == whole
        assert whole[500_000:501_000] in page

    def test_binary_is_stored_whole_and_described(self, use, store, workspace):
        (workspace / "picture").write_bytes(data := bytes(range(256)) * 10)
        for told in (use("read_file", path="picture"), use("shell", command="cat picture")):
            assert "2560 bytes of binary data" in told
            assert store.read("r0").read_output(re.search(r"output:\w+", told)[0]) == data


class TestShell:
    def test_output_exit_code_and_files(self, use, store, workspace):
        told = use("shell", command="pwd; cat; echo oops >&2; echo x > made; exit 3")
        assert told == f"[exit code 3]\n{workspace}\noops\n" and store.read("r0").files() == ["made"]

    def test_a_command_over_its_time_limit_ends_with_its_children(self, use, workspace):
        told = use("shell", command="sleep 600 & echo $! > pid; echo so far; wait", timeout=2)
        assert "time limit of 2 s" in told and "so far" in told and is_gone(pid_in(workspace / "pid"))

    def test_it_needs_approval_and_says_so_at_the_start(self, store, workspace):
        agent = Agent(calling(("shell", {"command": "touch made"})), store=store)
        events = list(agent.stream("r", goal="Go.", workspace=workspace))
        assert events[1].kind == "notice" and "approval" in events[1].text
        with pytest.raises(RunWaiting):
            agent.run("r")
        assert not (workspace / "made").exists()
        store.approve("r", events[-1].call.id)
        assert "notice" not in [event.kind for event in agent.stream("r")]
        assert store.read("r").files() == ["made"]

    def test_a_background_process_lasts_for_the_run_and_is_reported_gone(self, store, workspace):
        model = calling(
            ("shell", {"command": "echo $$ > pid; exec sleep 600", "background": True}),
            ("shell", {"command": "until [ -s pid ]; do sleep 0.1; done; kill -0 $(cat pid) && echo alive"}),
        )
        agent = Agent(model, store=store, shell="allow")
        started, checked = results(agent.run("r", goal="Go.", workspace=workspace))
        assert "in the background" in started and checked == "alive\n" and is_gone(pid_in(workspace / "pid"))
        view = agent.run("r", message="Still there?")
        (notice,) = (m["content"] for m, origin in zip(view.messages, view.origins, strict=True) if origin == "waypost")
        assert "background processes ended" in notice and "sleep 600" in notice

    def test_a_pause_ends_a_long_command_and_keeps_its_output(self, store, workspace, monkeypatch):
        monkeypatch.setattr(shell, "_STOP_GRACE_SECONDS", 0)
        agent = Agent(
            calling(("shell", {"command": "echo so far; echo $$ > pid; sleep 600"})), store=store, shell="allow"
        )

        async def cancel_it():
            task = asyncio.create_task(agent.arun("r", goal="Go.", workspace=workspace))
            pid = await asyncio.to_thread(pid_in, workspace / "pid")
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() and is_gone(pid)

        asyncio.run(cancel_it())
        assert results(store.read("r")) == ["[interrupted: the run was stopping]\nso far\n"]

    def test_a_kill_ends_the_command_and_it_is_not_run_again(self, cli, store, workspace):
        command = ("shell", {"command": "echo x >> ran; (sleep 600 & echo $! > pid); sleep 600"})
        program = f"""
import waypost, waypost.testing as testing
model = testing.ScriptedModel([testing.Reply(calls=[{command}])])
waypost.Agent(model, shell="allow").run("r", goal="Go.", workspace="workspace")
"""
        child = cli.start(program=("-c", program))
        orphan = pid_in(workspace / "pid")
        child.kill()
        child.wait()
        wait_until(lambda: is_gone(orphan), "the command's processes to end with their owner")
        (told,) = results(Agent(calling(command), store=store, shell="allow").run("r"))
        assert "interrupted" in told and "pid, ran" in told and (workspace / "ran").read_text() == "x\n"


def test_background_commands_end_before_files_are_put_back(store, workspace):
    @waypost.tool(effect="idempotent")
    def charge():
        if not (marker := workspace.parent / "tried").exists():
            marker.touch()
            (workspace / "half").touch()
            raise ConnectionResetError
        return is_gone(pid_in(workspace / "pid"))

    model = calling(("shell", {"command": "sleep 600 & echo $! > pid"}), ("charge", {}))
    view = Agent(model, tools=[charge], store=store, shell="allow").run("r", goal="Go.", workspace=workspace)
    assert results(view)[-1] == "true" and "ended before files were put back" in str(view.messages)


def test_a_fenced_owner_leaves_its_successors_commands_alone(store, workspace):
    runtimes = []
    for _ in range(2):
        with store.run("r", workspace=workspace) as run:
            runtimes.append(HostRuntime(workspace, run._session.owner_tag))
    old, new = runtimes
    old.run("true", give_up=lambda: False)
    new.start("echo $$ > pid; exec sleep 600", seconds=0)
    pid = pid_in(workspace / "pid")
    old.close()
    survived = not is_gone(pid)
    new.close()
    assert survived and is_gone(pid)

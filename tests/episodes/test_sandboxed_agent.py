import os
import re
import socket
import time

import pytest

import waypost
from support.episodes import processes_with, unique_nap
from support.history import git, repository
from support.tools import reply, wait_until
from waypost.testing import Reply, ScriptedModel


def in_turn(*calls):
    return lambda prompt: Reply(calls=[calls[prompt.turn]]) if prompt.turn < len(calls) else "Done."


def shell(command):
    return "shell", {"command": command}


def test_a_killed_command_runs_exactly_once(build, cli, serve, store, tmp_path):
    (gate := tmp_path / "gate").mkdir()
    build('mounts = [{ source = "gate", target = "/gate" }]')
    nap = unique_nap()
    stuck = f"echo two >> log; [ -e /gate/open ] || sleep {nap}"
    server = serve(in_turn(shell("echo one >> log"), shell(stuck), shell("cat log")))
    command = ["run", "Log.", "--id", "boxed", "--model", "openai:scripted", "--baseline", "demo"]
    child = cli.start(*command)
    wait_until(lambda: processes_with(f"sleep\0{nap}"))
    child.kill()
    child.wait()
    wait_until(lambda: not processes_with(f"sleep\0{nap}"), "the runtime to die with its owner")
    (gate / "open").touch()
    assert cli(*command).stdout == "Done.\n"
    assert server.prompts[-1].results[-1] == "one\ntwo\n"
    assert server.prompts[-1].text.count("The sandbox was restarted. All processes are gone") == 1
    assert store.read("boxed").status == "done" and waypost.Episodes(store).inspect("boxed").state == "stopped"


def test_every_built_in_tool_works_inside_and_none_reaches_the_host(build, store, tmp_path):
    build()
    (host := tmp_path / "host.txt").write_text("of the host\n")
    steps = [
        (shell(f"ln -s {host} link; printf 'a\\r\\nb\\r\\n' > dos.txt"), "no output"),
        (("read_file", {"path": "link"}), "Cannot read link: it does not exist"),
        (("write_file", {"path": "link", "content": "x"}), "Cannot write link"),
        (("read_file", {"path": "/opt/demo/config"}), "^v1\n$"),
        (("write_file", {"path": "-a b/$(x).py", "content": "one\nTwo\n"}), "Wrote"),
        (("edit_file", {"path": "-a b/$(x).py", "old": "one", "new": "é"}), "Edited"),
        (("edit_file", {"path": "dos.txt", "old": "a\nb", "new": "c\nd"}), "Edited"),
        (("edit_file", {"path": "dos.txt", "old": "zzz", "new": ""}), "occurs 0 times"),
        (("read_file", {"path": "-a b/$(x).py", "start_line": 2}), "^Two\n$"),
        (("read_file", {"path": "/dev/zero"}), "not a regular file"),
        (("search_files", {"text": "two", "glob": "*.py"}), r"^-a b/\$\(x\).py:2:Two$"),
        (("search_files", {"glob": "*.txt"}), "^dos.txt\ninput.txt$"),
        (("search_files", {"text": "of the host"}), "No matches"),
    ]
    model = ScriptedModel(in_turn(*(call for call, _ in steps)))
    view = waypost.EpisodeAgent(model, baseline="demo", store=store).run("a", goal="Go.")
    results = [message["content"] for message in view.messages if message["role"] == "tool"]
    for (call, wanted), result in zip(steps, results, strict=True):
        assert re.search(wanted, result), (call, result)
    assert (view.read_file("-a b/$(x).py"), view.read_file("dos.txt")) == ("é\nTwo\n".encode(), b"c\r\nd\r\n")
    assert host.read_text() == "of the host\n"
    with pytest.raises(waypost.UsageError, match="must not run on the host"):
        waypost.Agent(model, store=store, shell="allow").run("a", message="More.")


def test_a_pause_stops_the_episode_and_keeps_installed_files(build, store, episodes):
    build('persist = ["/"]')
    model = ScriptedModel(in_turn(shell("echo installed > /usr/local/bin/tool"), shell("cat /usr/local/bin/tool")))
    agent = waypost.EpisodeAgent(model, baseline="demo", store=store)
    with pytest.raises(waypost.RunPaused):
        agent.run("a", goal="Go.", budget=waypost.Budget(turns=1))
    assert (episodes.inspect("a").state, episodes.inspect("a").status) == ("stopped", "paused")
    assert agent.run("a").messages[-2]["content"] == "installed\n"


def test_your_own_loop(build, episodes):
    build()
    with episodes.create("a", baseline="demo", goal="Go.", dialect="openai") as episode:
        episode.run.append(reply(shell("cat /opt/demo/config")))
        assert episode.run.advance(episode.tools())
        assert episode.run.messages[-1]["content"] == "v1\n"


def test_a_sandbox_over_your_own_folder(cli, serve, workspace, tmp_path):
    (tmp_path / "do:cs").mkdir()
    (tmp_path / "do:cs/note").write_text("mounted\n")
    (tmp_path / "private").write_text("private\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        probe = shell(f"""exec 2>/dev/null; echo x >> mine; cat /docs/note {tmp_path}/private; ls store
            touch /docs/new store/new; : </dev/tcp/127.0.0.1/{listener.getsockname()[1]} && echo online; true""")
        server = serve(lambda prompt: "Done." if prompt.turn % 2 else Reply(calls=[probe]))
        store = ["--store", workspace / "store"]
        sandbox = ["--sandbox", "--workspace", workspace, "--mount", "do:cs:/docs"]
        cli("run", "Go.", "--id", "a", "--model", "openai:x", *sandbox, *store)
        cli("resume", "a", "--message", "Again.", "--network", *store)
    assert server.prompts[-1].results == ["mounted\n", "mounted\nonline\n"]
    assert not (tmp_path / "do:cs/new").exists() and not (workspace / "store/new").exists()
    assert "your own folder" in cli("episode", "reset", "a", *store, code=2).stderr
    cli("episode", "delete", "a", "--yes", *store)
    assert (workspace / "mine").read_text() == "x\nx\n"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--baseline demo --sandbox", "Choose one"),
        ("--network", "goes with --sandbox"),
        ("--baseline demo --workspace .", "workspace of its own"),
    ],
)
def test_options_that_do_not_go_together(build, cli, serve, store, flags, said):
    build()
    serve(in_turn())
    assert said in cli("run", "Go.", "--model", "openai:x", *flags.split(), code=2).stderr
    assert store.runs() == []


def test_a_bare_sandbox_needs_a_folder(store):
    agent = waypost.EpisodeAgent(ScriptedModel(["Done."]), baseline=waypost.Sandboxed(), store=store)
    with pytest.raises(waypost.UsageError, match="Name it as the workspace"):
        agent.run("a", goal="Work.")
    assert store.runs() == []
    with pytest.raises(waypost.UsageError, match="True or False"):
        waypost.EpisodeAgent(ScriptedModel(["Done."]), baseline=waypost.Sandboxed(network="no"), store=store)


def test_a_command_that_outlives_its_killed_owner_is_still_rolled_back(build, cli, serve, episodes):
    with episodes.create("a", baseline=build(), goal="Go.", keep_running=True) as episode:
        pass
    late = "touch begun; until [ -e go ]; do sleep 0.02; done; touch -d '+1 hour' late"
    serve(in_turn(shell(f"if [ -e /tmp/first ]; then {late}; fi")))
    with episodes.open("a") as again:
        again.exec("touch /tmp/first")
    child = cli.start("resume", "a", "--model", "openai:scripted")
    wait_until((episode.workspace / "begun").exists)
    child.kill()
    child.wait()
    (episode.workspace / "go").touch()
    wait_until(lambda: (late := episode.workspace / "late").exists() and late.stat().st_mtime > time.time())
    assert cli("resume", "a").stdout == "Done.\n"
    assert os.listdir(episode.workspace) == ["input.txt"]


def test_git_works_in_a_linked_worktree_whose_settings_stay_read_only(store, tmp_path):
    main = repository(tmp_path / "main")
    work = tmp_path / "work"
    git(main, "worktree", "add", "-q", work)
    git(main, "gc", "-q")
    guarded = [".git", *(f"{main}/.git/{name}" for name in ("config", "hooks/pre-commit", "HEAD"))]
    guarded += [f"{main}/.git/worktrees/work/{name}" for name in ("commondir", "config.worktree", "modules/config")]
    model = ScriptedModel(
        in_turn(
            shell("echo b > b.txt && git add b.txt && git -c user.name=a -c user.email=a@example.com commit -qm boxed"),
            shell(f"for file in {' '.join(guarded)}; do touch $file 2>/dev/null && echo $file; done > written"),
            shell(f"ln -s elsewhere {main}/.git/worktrees/work/link"),
        )
    )
    waypost.EpisodeAgent(model, baseline=waypost.Sandboxed(), store=store).run("a", goal="Go.", workspace=work)
    assert git(work, "log", "--format=%s") == "boxed\nfirst"
    assert (work / "written").read_text() == ""
    assert not (main / ".git/worktrees/work/link").is_symlink()
    store.rewind("a", 1)
    assert (git(work, "log", "--format=%s"), git(work, "status", "--porcelain")) == ("first", "")

"""`log`, `diff` and `search`."""

import json
import os
import pty
import subprocess
import sys
import threading

import pytest

import waypost
from support.history import call, git, user
from support.replies import DIALECTS, response


def rows(store, id="r", **options):
    return [(turn.kind, turn.turn, turn.files) for turn in store.turns(id, **options)]


def paths(diff):
    return [change.path for change in diff.files]


def test_each_turn_has_its_own_files_and_nobody_elses(store, project, work):
    work("echo a > a", "mkdir vendor; cd vendor; touch $(seq 150); git add ../a", "true")
    (project / "mine").write_text("between owners\n")
    work("rm a; echo b > b")
    assert rows(store) == [
        *(("turn", 1, ["a"]), ("turn", 2, []), ("turn", 3, [])),
        *(("outside", 3, ["mine"]), ("turn", 4, ["a", "b"])),
    ]
    assert [(turn.calls, turn.hidden) for turn in store.turns("r")][1:3] == [
        (["shell mkdir vendor; cd vendor; touch $(seq 150); git add ../a"], 150),
        (["shell true"], 0),
    ]
    assert {"vendor/7", ".git/index"} <= set(store.turns("r", all=True)[1].files)
    assert rows(store, paths=["./a"]) == [("turn", 1, ["a"]), ("turn", 4, ["a"])]
    assert rows(store, paths=[project / "a"], last=1) == [("turn", 4, ["a"])]
    assert [paths(store.diff(f"r@turn:{turn}")) for turn in (1, 3, 4)] == [["a"], [], ["a", "b"]]
    assert paths(store.diff(f"r@{store.turns('r')[3].seq}")) == ["mine"]
    whole = store.diff("r", all=False)
    assert paths(whole) == ["b", "mine"] and whole.hidden > 150
    store.prune("r", keep_last=1)
    assert rows(store)[0] == ("turn", 1, ["a"]) and store.diff("r@turn:1").files is None


def test_an_edit_made_while_a_call_waited_is_not_the_turns(store, project):
    @waypost.tool(effect="workspace")
    def edit(old: str) -> str:
        """Edit a line."""
        (project / "n").write_text((project / "n").read_text().replace(f"\n{old}\n", "\nagent\n"))
        return "ok"

    @waypost.tool(effect="workspace", approve=True)
    def ask(old: str) -> str:
        """Edit a line, with leave."""
        return edit(old)

    with pytest.raises(waypost.RunWaiting) as held, store.run("r", workspace=project) as run:
        run.append(response("openai", calls=[("edit", {"old": "2"}), ("ask", {"old": "30"})]))
        run.advance([edit, ask])
    (project / "n").write_text((project / "n").read_text().replace("\n15\n", "\nperson\n"))
    store.approve("r", held.value.holds[0].id)
    with store.run("r") as run:
        run.advance([edit, ask])
    (change,) = store.diff("r@turn:1").files
    assert (change.lines_added, change.lines_removed) == (2, 2) and "+person" not in change.patch
    store.revert("r", "turn:1")
    assert [line for line in (project / "n").read_text().split() if not line.isdigit()] == ["person"]


def test_rows_follow_forks_rewinds_and_handovers(store, project, work, tmp_path):
    work("touch a", "touch b")
    store.rewind("r", "turn:1")
    store.handover("r")
    work("touch c")
    store.fork("r", new_id="f", workspace=tmp_path / "f")
    work("touch d", id="f", folder=tmp_path / "f")
    assert [(turn.run, turn.kind, turn.turn, turn.files) for turn in store.turns("f")] == [
        *(("r", "turn", 1, ["a"]), ("r", "rewind", 1, []), ("r", "turn", 2, ["c"])),
        *(("f", "fork", 2, []), ("f", "turn", 3, ["d"])),
    ]
    assert paths(store.diff("f@turn:2")) == ["c"] and paths(store.diff("f@turn:3")) == ["d"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_turns_that_share_a_checkpoint_each_get_a_row(store, dialect):
    with store.run("r", goal="Go.") as run:
        for number in (1, 2):
            run.append(response(dialect, f"Reply {number}."))
            run.append(user("More."))
        run.checkpoint()
        run.append(response(dialect, "Look.", [("read", {"path": "a.py"}), ("pay", {"cents": 5})], model="gpt-4o"))
    assert [(turn.turn, turn.text, turn.calls) for turn in store.turns("r")] == [
        *((1, "Reply 1.", []), (2, "Reply 2.", [])),
        (3, "Look.", ["read a.py", 'pay {"cents": 5}']),
    ]


def test_a_call_that_is_no_function_call_is_spelled_out(store):
    items = [
        {"type": "custom_tool_call", "call_id": "1", "name": "exec", "input": 'run("make")'},
        {"type": "local_shell_call", "call_id": "2", "action": {"type": "exec", "command": ["ls", "-l"]}},
        {"type": "apply_patch_call", "call_id": "3", "operation": {"type": "delete_file", "path": "a.py"}},
    ]
    with store.run("r", goal="Go.") as run:
        for item in items:
            run.append(item)
    (turn,) = store.turns("r")
    assert turn.calls == ['exec run("make")', "local_shell ls -l", "apply_patch a.py"]


def test_the_costs_of_the_turns_add_up(store):
    with store.run("r", goal="Go.") as run:
        for tokens in (1000, 3000):
            run.append(response("openai", "Hm.", model="gpt-4o", tokens=(tokens, 0)))
            run.send("More.")
    first, second = (turn.cost for turn in store.turns("r"))
    assert second == pytest.approx(3 * first) and first + second == pytest.approx(store.read("r").cost)


def test_the_logs_total_tells_what_the_rewound_turns_cost(store, cli):
    with store.run("r", goal="Go.") as run:
        for tokens in (100_000, 100_000, 400_000):
            run.append(response("openai", "Hm.", model="gpt-4o", tokens=(tokens, 0)))
            run.send("More.")
    assert cli("log", "r").stdout.endswith("These 3 turns cost $1.50.\n")
    store.rewind("r", "turn:2")
    assert cli("log", "r").stdout.endswith("These 2 turns cost $0.5000, and those that were rewound $1.00.\n")


def test_the_commands(cli, store, project, work):
    work("sed -i 's/^2$/two/' n; touch x.o", "mv n m; printf '\\0' > bin; echo '\x1b[2J' > esc")
    log = cli("log", "r", "-p", "-n", "1", "--", "esc").stdout
    assert "+\\x1b[2J" in log and "\x1b" not in log and "two" not in log and "rename" not in log
    assert [turn["files"] for turn in cli.json("log", "r", "--turns")] == [["n"], ["bin", "esc", "m", "n"]]
    stat = cli("diff", "r", "--stat").stdout
    assert "n -> m |     2 +-" in stat and "Bin" in stat and "1 more file(s)" in stat and "x.o" not in stat
    only = cli("diff", "r@turn:1", "--all", "--", "x.o").stdout
    assert "+ x.o" in only and "two" not in only
    as_json = cli.json("diff", "r@1", "r")["files"]
    assert {file["path"]: file["change"] for file in as_json if file["path"] in ("n", "m", "x.o")} == {
        "n": "removed",
        "m": "added",
        "x.o": "added",
    }
    assert "not a path in the workspace" in cli("diff", "r", "--", "../x", code=2).stderr


def test_a_terminal_gets_colour_and_a_pager(project, work, tmp_path):
    work("seq 500 > n")
    ours, theirs = pty.openpty()
    env = os.environ | {"PAGER": f"cat > {tmp_path}/paged", "TERM": "xterm", "NO_COLOR": ""}
    subprocess.run([sys.executable, "-m", "waypost", "diff", "r"], stdin=theirs, stdout=theirs, env=env, timeout=100)
    os.close(ours)
    os.close(theirs)
    assert "\x1b[32m+500\x1b[0m\n" in (tmp_path / "paged").read_text()


def test_following_prints_each_turn_once_when_it_has_ended(cli, store, workspace):
    has_printed = threading.Event()

    @waypost.tool(effect="workspace")
    def write(path: str) -> str:
        """Write a file."""
        if path == "b":
            assert json.loads(follower.stdout.readline())["files"] == ["a"]
            has_printed.set()
        (workspace / path).write_text("x")
        return "ok"

    with store.run("r", workspace=workspace) as run:
        call(run, write, path="a")
        follower = cli.start("log", "r", "-f", "--turns", "--json")
        call(run, write, path="b")
    assert has_printed.is_set() and [json.loads(line)["files"] for line in follower.stdout] == [["b"]]


def test_a_patch_leaves_out_what_a_clone_lacks(store, project, work, tmp_path):
    (project / "a.o").write_bytes(b"\0old")
    git(tmp_path, "clone", "-q", project, "clone")
    work("printf '\\0new' > a.o; printf '\\0' > logo; git add logo")
    (tmp_path / "patch").write_bytes(store.patch("r"))
    git(tmp_path / "clone", "apply", tmp_path / "patch")
    assert git(tmp_path / "clone", "status", "--porcelain", "--ignored") == "?? logo"
    assert b"a.o" in store.patch("r", all=True) and b".git/" not in store.patch("r", all=True)


def test_search_puts_exact_matches_first_and_lists_shared_history_once(cli, store):
    for id, text in (("near", "A ticket, and a ticket."), ("apart", "ZX81 is the ticket"), ("hit", "Ticket  ZX81!")):
        with store.run(id, goal=text):
            pass
    store.handover("hit")
    store.fork("hit", new_id="twin")
    assert [(hit["run"], hit["exact"]) for hit in cli.json("search", "ticket zx81")] == [
        ("hit", True),
        ("apart", False),
    ]
    assert {hit.run for hit in store.search("ticket QL99")} == {"near", "apart", "hit"}
    store.delete("hit")
    assert [hit.run for hit in store.search("ticket zx81", limit=1)] == ["twin"]
    with pytest.raises(waypost.UsageError, match="nothing to search"):
        store.search(" ")

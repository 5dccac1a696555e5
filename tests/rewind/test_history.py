import os
import subprocess
import sys

from support.history import git, noise, save, user
from support.tools import folder_content


def test_log_draws_the_branches(cli, store):
    with store.run("r", goal="Go.") as run:
        for step in ("one", "two", 2, "three", "four", 5, "\x1b[2Jfive"):
            if isinstance(step, int):
                run.rewind(step)
            else:
                run.append(user(step))
                run.checkpoint(step if step == "one" else None)
    store.fork("r", 3, new_id="twin")
    lines = cli("log", "r", "--checkpoints").stdout.splitlines()[1:]
    assert [" ".join(line[:10].split()[: 3 if "|" in line else 2]) for line in lines] == [
        *("* 1", "* 2", "+-.", "| o 3", "* 4", "* 5", "+-.", "| o 6", "* 7", "* 8")
    ]
    assert "[one]" in lines[1] and "forked as twin" in lines[3] and "\\x1b[2Jfive" in lines[-1]
    facts = [(c.parent, c.current, c.forks) for c in store.log("r")]
    assert facts == [(entry["parent"], entry["current"], entry["forks"]) for entry in cli.json("log", "r")]
    assert [parent for parent, _, _ in facts] == [None, 1, 2, 2, 4, 5, 5, 7]
    assert [(c.seq, c.forks) for c in store.log("r") if not c.current] == [(3, ["twin"]), (6, [])]
    assert store.read("r", 3).checkpoint == store.log("r", after=2)[0]
    assert cli.json("log", "twin")[0]["source"] == "r@3"


def test_diff_across_runs(cli, store, workspace, tmp_path):
    with store.run("a", goal="Go.", workspace=workspace) as run:
        (workspace / "f").write_text("same\nold\n")
        run.state.update(kept=1, gone=1, deep={"list": [1, 2]})
    store.fork("a", new_id="b", workspace=tmp_path / "b")
    with store.run("a") as run:
        run.append(user("only in a"))
    with store.run("b") as run:
        (tmp_path / "b/f").write_text("same\nnew\n")
        (tmp_path / "b/image").write_bytes(b"\0\1")
        run.state = {"kept": 1, "deep": {"list": [1.0, 2, 3]}}
        run.append(user("only in b"))
    diff = store.diff("a", "b")
    assert [(m.change, m.index, m.message["content"]) for m in diff.messages] == [
        ("removed", 1, "only in a"),
        ("added", 1, "only in b"),
    ]
    assert [(change.change, change.path) for change in diff.state] == [
        ("removed", ["gone"]),
        ("changed", ["deep", "list", 0]),
        ("added", ["deep", "list", 2]),
    ]
    text = cli("diff", "a", "b").stdout
    assert "@@ -1,2 +1,2 @@\n same\n-old\n+new\n" in text and "Binary files /dev/null and b/image differ" in text
    assert "~ state['deep']['list'][0]: 1 -> 1.0" in text
    assert [change["path"] for change in cli.json("diff", "a", "b")["files"]] == ["f", "image"]
    assert "No differences." in cli("diff", "a@2", "b@1").stdout
    store.prune("a", keep_last=1)
    assert store.diff("a@1", "a").files is None
    assert "pruned" in cli("diff", "a@1", "a", "--patch", code=2).stderr


def test_git_applies_the_patch(store, workspace, tmp_path):
    odd = os.fsdecode(b'caf\xe9 "x"')
    files = {"a b": "1\n", odd: "1", "crlf": "1\r\n2\r\n", "gone": "x\n", "run": "x\n", "swap": "x\n", "ff": "a\fb\n"}
    seq = save(store, "r", workspace, files)
    store.fork("r", workspace=tmp_path / "copy")
    (workspace / "run").chmod(0o755)
    (workspace / "swap").unlink()
    (workspace / "swap").symlink_to("run")
    changed = {"a b": "2\n", odd: "2\n", "crlf": "1\r\n3", "gone": None, "d/é": "n\n", "empty": "", "ff": "a\fc\n"}
    save(store, "r", workspace, changed)
    with open(tmp_path / "patch", "wb") as file:
        subprocess.run([sys.executable, "-m", "waypost", "diff", f"r@{seq}", "r", "--patch"], stdout=file, check=True)
    git(tmp_path / "copy", "apply", tmp_path / "patch")
    assert folder_content(tmp_path / "copy") == folder_content(workspace)


def test_cat_gives_the_exact_bytes(cli, store, workspace):
    seq = save(store, "r", workspace, {"d/f": (content := noise(1, 900_000))})
    save(store, "r", workspace, {"d/f": None})
    assert subprocess.check_output([sys.executable, "-m", "waypost", "cat", f"r@{seq}", "./d/f"]) == content
    assert "does not exist" in cli("cat", "r", "d/f", code=2).stderr
    assert "does not exist" in cli("cat", f"r@{seq}", "../store/waypost.db", code=2).stderr

"""The tutorial, the README's starts and the ways to install, each as its page has it, outside the checkout."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import urllib.request

import pytest

from support.core import PROJECT, assert_one_line
from support.installs import install, make_repository
from support.tools import examples, missing
from support.wrapped import OWN_NETWORK, Lab, Steps

README = (PROJECT / "README.md").read_text()
INSTALLS = re.findall(r"`((?:uv tool|pipx) install '.*?')`", (PROJECT / "docs/install.md").read_text())


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def readme_shell(start):
    (block,) = [block for block in blocks(README, "sh") if block.startswith(start)]
    return block


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return make_repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def installed(repository, tmp_path_factory):
    """The folder with the command, after the README's own line."""
    (line,) = re.findall(r"^uv tool install .*", readme_shell("uv run"), re.M)
    return install(line, cwd=repository, home=tmp_path_factory.mktemp("home"))


@pytest.fixture
def start(installed, tmp_path):
    """`start(script)` is a user's shell, with both of its output streams as one."""
    env = os.environ | {"PATH": f"{installed}{os.pathsep}{os.environ['PATH']}", "HOME": str(tmp_path)}
    children = []

    def start(script):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        children.append(subprocess.Popen(["bash", "-ec", script], cwd=tmp_path, env=env, text=True, **streams))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


# What differs from one reader to the next. The reader copies the first two into later commands.
COPIED = r"\b[0-9a-f]{8}\.\d+\b|(?<=kill -9 )\d+"
VARIES = rf"{COPIED}|\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d|(?<=127\.0\.0\.1:)\d+/\?token=[\w-]+"


def test_the_tutorial_prints_what_its_page_shows(start, tmp_path):
    transcript = "".join(blocks((PROJECT / "docs/tutorial.md").read_text(), "console"))
    steps = [step.split("\n", 1) for step in re.split(r"^\$ ", transcript, flags=re.M)[1:]]
    (shop,) = examples("docs/tutorial.md")
    setup = ""
    copied = {}
    left_running = []
    for command, shown in steps:
        if command.startswith(("cd ", "export ")):
            setup += command + "\n"
            (tmp_path / "waypost-tutorial/shop.py").write_text(shop)
            continue
        child = start(setup + "exec " + re.sub(COPIED, lambda match: copied[match[0]], command))
        if command.startswith(("waypost run ", "waypost ui ")):
            printed = "".join(child.stdout.readline() for _ in shown.splitlines())
            left_running.append(child)
        else:
            printed = child.communicate()[0]
            assert child.returncode == (3 if "waits for a person" in shown else 0), printed
        assert re.sub(VARIES, "...", printed) == re.sub(VARIES, "...", shown), command
        copied.update(zip(re.findall(COPIED, shown), re.findall(COPIED, printed), strict=True))
        if command.startswith("kill "):
            assert left_running.pop().wait() == -signal.SIGKILL
    (viewer,) = left_running
    with urllib.request.urlopen(printed.split()[0]) as page:
        assert b"<title>" in page.read()
    viewer.send_signal(signal.SIGINT)
    assert viewer.wait() == 0
    assert (tmp_path / "waypost-tutorial/bank.txt").read_text() == "paid 40 euros for order 7\n"


def test_the_readme_wraps_claude_code(installed, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode:
        missing("no network namespace can be made here")
    lab = Lab(tmp_path, Steps(2))
    notes = []
    try:
        lab.needs("claude")
        for line in readme_shell("waypost wrap").splitlines():
            lab(*shlex.split(line, comments=True)[1:], program=[installed / "waypost"])
            notes.append(lab.notes())
    finally:
        lab.close()
    assert notes == ["12", "12", "1", "12"]
    assert "without the cache" in lab.turns[-1].text


def test_the_readme_makes_a_loop_durable(installed, serve, store, tmp_path):
    from waypost.testing import Reply

    server = serve(lambda prompt: prompt.results[0] if prompt.results else Reply(calls=[("refund", {"order": "7"})]))
    (source,) = examples("README.md")
    python = (installed / "waypost").resolve().with_name("python")
    for _ in range(2):
        done = subprocess.run([python, "-c", source], cwd=tmp_path, capture_output=True, text=True)
        assert done.stdout == "Refunded order 7.\n", done.stderr
    assert len(server.requests) == 2 and store.read("ticket-42").status == "done"


def test_the_readme_runs_an_evaluation(start, tmp_path):
    if not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    child = start(readme_shell("echo"))
    printed = child.communicate()[0]
    assert child.returncode == 0, printed
    rows = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [row["status"] for row in rows] == ["passed", "passed"]


def test_the_advice_for_a_missing_extra_works(repository, tmp_path):
    source = f"git+{repository.as_uri()}"
    waypost = install(f"uv tool install {source}", cwd=tmp_path, home=tmp_path) / "waypost"
    refused = subprocess.run([waypost, "ui"], capture_output=True, text=True)
    assert_one_line(refused.stderr, "`uv tool install`")
    advised = re.search(r"'waypost.*?'", refused.stderr)[0].replace("SOURCE", source)
    install(f"uv tool install {advised}", cwd=tmp_path, home=tmp_path)
    assert_has_the_viewer(waypost)


def assert_has_the_viewer(waypost):
    with subprocess.Popen([waypost, "ui"], stdout=subprocess.PIPE, text=True) as viewer:
        url = viewer.stdout.readline()
        viewer.kill()
    assert url.startswith("http://127.0.0.1:")


@pytest.mark.soak
@pytest.mark.parametrize("line", INSTALLS)
def test_each_way_to_install_gives_the_command_and_the_viewer(line, repository, tmp_path):
    if ".whl" in line:
        install(f"uv build --wheel --out-dir . {repository}", cwd=tmp_path, home=tmp_path)
    line = line.replace("GIT_URL", repository.as_uri()).replace("pipx", "uv tool run pipx", line.startswith("pipx"))
    waypost = install(line, cwd=repository if "'.[" in line else tmp_path, home=tmp_path) / "waypost"
    subprocess.run([waypost, "demo"], cwd=tmp_path, check=True, capture_output=True)
    assert_has_the_viewer(waypost)

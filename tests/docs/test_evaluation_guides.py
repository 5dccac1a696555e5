"""The guides to sandboxes, evaluations, wrapping and fleets: their files are written out, and their commands typed."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.agent_model import Say
from support.named_blocks import Guides, block, printed, text_of
from support.tools import missing, wait_until
from support.wrapped import OWN_NETWORK, Lab, Steps, shell
from waypost._fleet.servers import PROGRAMS, Servers, find_program
from waypost._runtimes import sandboxes
from waypost.testing import Reply

GUIDES = Guides("wrap", "episodes", "evaluations", "verifiers", "harbor", "training", "inspect", "fleet", "capacity")
EPISODES = GUIDES.take("episodes", "baseline.toml", "site.toml", "episode.py")
SUITE = GUIDES.take("evaluations", "suite.toml", "baseline.toml", "solve.sh", "agent.py", "score.py")
GRADED = GUIDES.take("verifiers", "suite.toml", "baseline.toml", "hidden/grade.py")
TRAINING = GUIDES.take("training", "train.py")
INSPECT = GUIDES.take("inspect", "task.py")
FLEET = GUIDES.take("fleet", "worker.py", "submit.py")
FIX = "sed -i 's/ - / + /; s|//|/|' calc.py"


class Reader:
    """Somebody who follows a guide, in an empty folder."""

    def __init__(self, folder):
        self.folder, self.shells = folder, []
        folder.mkdir()

    def saves(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_text(text)

    def starts(self, lines):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.shells.append(subprocess.Popen(["bash", "-ec", lines], cwd=self.folder, text=True, **pipes))
        return self.shells[-1]

    def types(self, lines):
        out, errors = (child := self.starts(lines)).communicate(timeout=240)
        assert child.returncode == 0, out + errors
        return out

    def rewards(self, name):
        return rewards(self.folder / name)


def rewards(file):
    return [json.loads(line)["reward"] for line in file.read_text().splitlines()]


@pytest.fixture(autouse=True)
def installed(isolated, monkeypatch):
    if not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def reader(tmp_path):
    yield (made := Reader(tmp_path / "project"))
    for child in reversed(made.shells):
        child.terminate()
        child.wait()
    sandboxes.end(tmp_path / "store/sandboxes")


@pytest.fixture
def no_provider(monkeypatch):
    """As for a reader with no key. It also spares each attempt the gateway's start."""
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.delenv("ANTHROPIC_BASE_URL")


def one_call(name, **arguments):
    """A model that makes this call, and answers with its result."""
    return lambda prompt: prompt.results[-1] or "Done." if prompt.results else Reply(calls=[(name, arguments)])


def test_no_python_block_goes_unrun():
    assert GUIDES.python_left() == []


def test_the_guide_to_episodes(reader, store):
    reader.saves(EPISODES)
    said = reader.types(first := block("episodes", "episode reset a")).splitlines()
    assert [line for line in said if line in ("v1", "hello")] == re.findall(r"# prints (.*)", first) == ["v1", "hello"]
    assert store.runs() == []

    assert reader.types("python episode.py") == "It is v1.\n"


@pytest.mark.soak
def test_the_rest_of_the_guide_to_episodes(reader, serve):
    reader.saves(EPISODES | {"fixture/notes": "hello"})
    reader.types("waypost baseline build baseline.toml")
    assert reader.types(block("episodes", "baseline build site.toml")).endswith("b'changed\\n'\n")
    assert reader.types("waypost baseline check demo") == printed("episodes", "waypost baseline check demo")

    serve(one_call("shell", command="cat /opt/demo/config; pwd; ls"))
    assert "v1\n/workspace\nnotes" in reader.types(block("episodes", "--id b"))
    assert "/workspace\nbaseline.toml" in reader.types(block("episodes", "--id night"))


def test_the_guide_to_evaluations(reader, no_provider):
    def without_seconds(table):
        return [line.split()[:-1] for line in table.splitlines()]

    reader.saves(SUITE)
    first = "waypost eval suite.toml --out results.jsonl"
    assert without_seconds(reader.types(first)) == without_seconds(printed("evaluations", first))

    reader.types(block("evaluations", "--agent oracle"))
    assert (reader.rewards("oracle.jsonl"), reader.rewards("nop.jsonl")) == ([1] * 4, [0] * 4)
    report = reader.types(block("evaluations", "waypost report"))
    assert "AssertionError" in report and "Better on 1: half" in report
    assert reader.types("python score.py").endswith("{'1': 0.5} []\n")

    reader.saves({"suite.toml": SUITE["suite.toml"].replace("== 2.5", "== 2")})
    reader.types(block("evaluations", "--rescore"))
    assert (reader.rewards("results.jsonl"), reader.rewards("rescored.jsonl")) == ([1, 1, 0, 0], [1] * 4)


def test_a_loop_of_your_own_is_evaluated(reader, serve):
    serve(one_call("shell", command=f"test -e calc.py.before && {FIX}"))
    (agent,) = re.findall(r"`(agent = .*?)`", text_of("evaluations"))
    reader.saves(SUITE | {"suite.toml": re.sub("agent = .*", agent, SUITE["suite.toml"])})
    reader.types("waypost eval suite.toml --out results.jsonl --attempts 1")
    assert reader.rewards("results.jsonl") == [1, 1]


def test_the_guide_to_verifiers(reader, no_provider):
    reader.saves(GRADED)
    reader.types(block("verifiers", "right.jsonl"))
    assert [reader.rewards(f"{name}.jsonl") for name in ("right", "exits", "forges")] == [[1], [0], [0]]

    reader.types(block("verifiers", "episode finish"))
    assert json.loads((reader.folder / "delivery/verdict.json").read_text())["status"] == "passed"
    assert "a + b" in (reader.folder / "delivery/artifacts/calc.py").read_text()

    reader.saves({"suite.toml": re.sub("verify = .*", block("verifiers", "WAYPOST_SCORE"), GRADED["suite.toml"])})
    reader.types("waypost eval suite.toml --agent nop --out part.jsonl")
    assert reader.rewards("part.jsonl") == [0.5]


def test_the_training_loop(reader, serve):
    server = serve(one_call("shell", command=FIX))
    reader.saves(SUITE | TRAINING)
    assert (reader.types("python train.py"), len(server.requests)) == ("[1.0, 1.0, 1.0, 1.0]\n", 8)


def test_the_guide_to_inspect(reader, serve, store, monkeypatch, tmp_path):
    for name in ("HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    serve(one_call("bash", command="sort names.txt | tee sorted.txt | wc -l"))
    reader.saves(INSPECT)
    said = reader.types(block("inspect", "inspect eval"))
    (run,) = store.runs()
    assert re.search(r"accuracy +1.000", said) and run.id.startswith("inspect.count.") and run.id in said
    assert store.read(run.id).read_file("sorted.txt") == b"apple\nfig\npear\n"


@pytest.fixture
def servers_folder(monkeypatch, tmp_path):
    if not all(map(find_program, PROGRAMS)):
        missing("the fleet's servers are not installed: see .ci/setup.d/fleet.sh")
    for name in [name for name in os.environ if name.startswith(("AWS_", "PG", "TEMPORAL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "no-temporal.toml"))
    monkeypatch.setenv("WAYPOST_LOCAL_FOLDER", str(tmp_path / "local"))
    folder = Path(tempfile.mkdtemp(prefix="waypost-servers-"))
    folder.chmod(0o711)  # PostgreSQL runs as another user if the tests run as root
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def fleet_without_a_bucket(servers_folder, monkeypatch):
    """The S3 server is the slowest to start."""
    servers = Servers(servers_folder)
    monkeypatch.setenv("WAYPOST_STORE", servers.database_url)
    monkeypatch.setenv("TEMPORAL_ADDRESS", servers.environment["TEMPORAL_ADDRESS"])
    try:
        servers.start("postgres", "temporal")
        yield
    finally:
        servers.stop(crash=True)


def test_a_fleet_from_python(fleet_without_a_bucket, reader):
    reader.saves(FLEET)
    worker = reader.starts("exec python worker.py")  # with `exec`, a signal reaches the program and not its shell
    assert reader.types("python submit.py") == "Order 7 is refunded.\n"
    worker.terminate()
    assert (worker.communicate()[0].count("Refunding order 7"), worker.returncode) == (1, 0)


@pytest.mark.soak
def test_a_fleet_in_three_shells(servers_folder, reader, serve):
    def lines(word):
        return block("fleet", word).replace("/var/tmp/waypost-dev", str(servers_folder))

    serve(one_call("write_file", path="hello.txt", content="Good day."))
    reader.starts("exec " + lines("waypost servers"))
    wait_until((servers_folder / "env").exists, "the servers")
    reader.starts(lines("waypost worker").replace("\nwaypost worker", "\nexec waypost worker"))
    assert reader.types(lines("waypost submit")).endswith("Good day.")
    assert list((reader.folder / "project").iterdir()) == []


@pytest.fixture
def lab(tmp_path):
    """Real agents, with a home of their own, a made-up key and no network but loopback."""
    if not shutil.which("unshare") or subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode:
        missing("no network namespace can be made here")
    yield (made := Lab(tmp_path, Steps()))
    made.close()


def in_lab(lab, lines):
    out, errors = (child := lab.start(lines, program=["bash", "-ec"])).communicate(timeout=240)
    assert child.returncode == 0, out + errors
    return out


@pytest.mark.parametrize("agent", ["claude", pytest.param("codex", marks=pytest.mark.soak)])
def test_the_guide_to_wrapping(agent, lab, store):
    lab.needs(agent)
    wrap, *looks, resume = block("wrap", "waypost log notes").splitlines()
    wrap = wrap if agent == "claude" else block("wrap", "-- codex exec")
    said = in_lab(lab, "\n".join([wrap, *looks]))
    assert "\n+2\n" in said and said.endswith("\n1\n") and lab.notes() == "1"

    lab.model.asked.clear()
    in_lab(lab, resume)
    assert "Go on with letters instead." in lab.turns[0].text and "[step 2 ok]" not in lab.turns[0].text
    assert (lab.notes(), store.read("notes").status) == ("123", "done")


@pytest.mark.soak
def test_the_rest_of_the_guide_to_wrapping(lab, store):
    lab.needs("claude")
    in_lab(lab, block("wrap", "waypost log notes").splitlines()[0] + "\n" + block("wrap", "waypost fork"))
    assert (lab.notes(), lab.notes(lab.folder / "other")) == ("123", "123")
    in_lab(lab, block("wrap", "--id night"))
    assert (lab.notes(), store.read("night").status) == ("123123", "done")


@pytest.mark.soak
def test_real_agents_are_evaluated(lab):
    def fix(asked):
        if not asked.tools or "[step 1 ok]" in asked.text:
            return Say("Done.")
        command = f'{FIX}; echo "[step $((1)) ok]"'
        return Say("", [("shell", {"command": command}) if "shell" in asked.tools else shell(asked, command)])

    lab.needs("claude")
    lab.needs("codex")
    lab.model.script = fix
    for name, text in SUITE.items():
        (lab.workspace / name).write_text(text)
    in_lab(lab, block("evaluations", "--agent codex"))
    assert [rewards(lab.workspace / f"{name}.jsonl") for name in ("model", "claude", "codex")] == [[1] * 4] * 3

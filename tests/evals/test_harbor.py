"""Harbor tasks in real containers."""

import asyncio
import json
import re
import shutil
import subprocess

import pytest

import waypost
from support.harbor import BASE, reward_if, write_task
from support.named_blocks import text_of
from support.tools import missing
from waypost.testing import Reply

pytestmark = pytest.mark.usefixtures("podman")

SERVE = "mkdir www; echo up > www/index.html; httpd -p 8080 -h www"
IS_SERVED = "wget -qO- http://127.0.0.1:8080 | grep -q up"
OWN = "mkdir /data; chown 12:34 /data; chmod 2770 /data; rm /bin/yes; echo mine > out"
IS_OWNED = '[ "$(stat -c %u:%g:%a /data)" = 12:34:2770 ] && [ ! -e /bin/yes ] && grep -q mine /app/out'


@pytest.fixture
def harbor(cli, tmp_path):
    def run(*words, out="out.jsonl", **options):
        run.done = cli("eval", "tasks", "--out", out, "--retries", 0, *words, **options)
        path = tmp_path / out
        return {row["task"]: row for row in map(json.loads, path.read_text().splitlines())}

    return run


def test_a_task_has_its_images_users_entry_point_and_files_and_keeps_its_server(harbor, tmp_path, store):
    steps = """
RUN chown ann /app && echo kept > /tmp/from-image
RUN touch /etc/marked && chown 12:34 /etc/marked && chmod 4750 /etc/marked
ENTRYPOINT ["/bin/sh", "-c", "echo $MODE > /tmp/entered; exec \\"$@\\"", "sh"]
"""
    config = """artifacts = ["who"]
[agent]
user = "ann"
[verifier.env]
WANTED = "${WANTED}"
[environment]
network_mode = "no-network"
memory_mb = 256
env = { MODE = "test" }
healthcheck = { command = "test -e /tmp/entered" }
"""
    seen = "$(cat who /tmp/entered /tmp/from-image) $(whoami) $(stat -c %u:%a /etc/marked) $(ls /sys/class/net) $WANTED"
    test = f"echo {seen}; {reward_if(IS_SERVED)}; exit 3"
    solve = f"[ -e /tests ] || echo $(whoami) $HOME > who; {SERVE}"
    write_task(tmp_path / "tasks/all", steps=steps, config=config, solve=solve, test=test)
    (tmp_path / "env").write_text("WANTED=a-value-of-the-users")
    row = harbor("--agent", "oracle", "--env-file", "env", "--artifacts", "kept")["all"]
    assert (row["status"], row["reward"], row["rewards"]) == ("passed", 1, {"reward": 1})
    assert row["log"] == "ann /home test kept root 12:4750 lo [secret:WANTED]\n"
    assert (tmp_path / "kept" / row["run"] / "artifacts/collected/app/who").read_text() == "ann /home\n"
    assert "changed/app/www/index.html" in store.read(row["run"]).files()
    again = harbor("--rescore", "out.jsonl", "--env-file", "env", out="again.jsonl", code=1)["all"]
    assert again["status"] == "error" and "had processes running (httpd)" in again["reason"]


@pytest.mark.soak
def test_a_missing_reward_is_an_error_and_mended_tests_judge_the_saved_container(harbor, tmp_path):
    task = write_task(tmp_path / "tasks/owners", solve=f"{OWN}; echo 1 > /logs/verifier/reward.txt", test="echo oops")
    write_task(tmp_path / "tasks/unbuilt", steps="RUN exit 7", test="true")
    rows = harbor("--agent", "oracle", code=1)
    assert [(row["status"], row["reward"]) for row in rows.values()] == [("error", None)] * 2
    assert "wrote neither" in rows["owners"]["reason"] and rows["owners"]["log"] == "oops\n"
    assert "build` failed" in rows["unbuilt"]["reason"]
    (task / "tests/test.sh").write_text(reward_if(IS_OWNED))
    (row,) = harbor("--rescore", "out.jsonl", out="again.jsonl").values()
    assert (row["status"], row["rescored"]) == ("passed", rows["owners"]["run"])


@pytest.mark.soak
def test_rewards_as_harbor_reads_them(harbor, tmp_path):
    as_json = "echo 1 > /logs/verifier/reward.txt; echo '{}' > /logs/verifier/reward.json"
    cases = {
        "named": (as_json.format('{"reward": 0.5, "style": 1}'), "failed", 0.5),
        "several": (as_json.format('{"a": 1, "b": 1}'), "passed", 1),
        "text": (as_json.format('{"reward": "1"}'), "error", None),
        "nan": ("echo nan > /logs/verifier/reward.txt", "error", None),
        "slow": ("echo 1 > /logs/verifier/reward.txt; sleep 99", "failed", 0),
        "unsolved": (reward_if("[ -e /solution ]"), "failed", 0),
    }
    for name, (test, _, _) in cases.items():
        write_task(tmp_path / "tasks" / name, test=test, steps="ENV CASES=1", config="[verifier]\ntimeout_sec = 9")
    rows = harbor("--agent", "nop", code=1)
    assert {name: (row["status"], row["reward"]) for name, row in rows.items()} == {n: c[1:] for n, c in cases.items()}
    assert harbor.done.stderr.count("Building the image") == 1
    harbor("--agent", "nop", "--task", "unsolved", out="second.jsonl")
    assert "Building" not in harbor.done.stderr


@pytest.mark.soak
@pytest.mark.parametrize("point", ["attempt.ended", "verifier.returned"])
def test_a_killed_attempt_starts_over_only_if_it_had_processes(harbor, tmp_path, point):
    write_task(tmp_path / "tasks/server", solve=SERVE, test=reward_if(IS_SERVED))
    write_task(tmp_path / "tasks/owners", solve=OWN, test=reward_if(IS_OWNED))
    harbor("--agent", "oracle", env={"WAYPOST_FAULT": f"{point}:1"}, code=1)
    rows = harbor("--agent", "oracle")
    assert {name: (row["reward"], row["restarts"]) for name, row in rows.items()} == {
        "owners": (1, 0),
        "server": (1, 1),
    }
    assert not subprocess.check_output(["podman", "ps", "--all", "--quiet"])


@pytest.mark.soak
def test_every_kind_of_agent_works_in_the_container(harbor, tmp_path, serve):
    write_task(tmp_path / "tasks/one", test=reward_if(f"{IS_SERVED} && [ -e note ]"))
    calls = [("shell", {"command": SERVE}), ("write_file", {"path": "note", "content": "x"})]
    server = serve(lambda prompt: "Done." if prompt.results else Reply(calls=calls))
    (tmp_path / "agent.py").write_text(f"def solve(run, attempt): attempt.exec('touch note; {SERVE}')")
    (tmp_path / "solve.sh").write_text(f"touch note; {SERVE}")
    for kind, agent in (("model", "anthropic:scripted"), ("function", "agent.py:solve"), ("command", "sh solve.sh")):
        assert harbor(f"--{kind}", agent, out=f"{kind}.jsonl")["one"]["reward"] == 1
    assert "canary" not in json.dumps(server.requests) and "Do it." in json.dumps(server.requests)
    row = harbor("--command", "absent-agent", code=1)["one"]
    assert row["status"] == "error" and "could not start" in row["reason"]


@pytest.mark.soak
def test_a_fork_of_a_rollout_has_its_parents_owners(tmp_path, store):
    task = write_task(tmp_path / "one", test=reward_if(IS_OWNED))
    call = {"id": "1", "type": "function", "function": {"name": "shell", "arguments": json.dumps({"command": OWN})}}

    async def train():
        async with waypost.Environment(task, store=store) as environment:
            attempt = await environment.reset("one")
            (early,) = await attempt.fork(1)
            await attempt.step({"role": "assistant", "tool_calls": [call]})
            (late,) = await attempt.fork(1)
            return [(await one.score())["reward"] for one in (early, late, attempt)]

    assert asyncio.run(train()) == [0, 1, 1]


@pytest.mark.soak
def test_the_manuals_task(harbor, tmp_path):
    for path, text in re.findall(r"^`(tasks/\S+)`:\n\n```\w+\n(.*?)^```", text_of("harbor"), re.S | re.M):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    subprocess.run(["podman", "tag", BASE, "docker.io/library/busybox:1.36"], check=True)
    rows = [harbor("--agent", agent, out=f"{agent}.jsonl")["serve-a-page"] for agent in ("oracle", "nop")]
    assert [row["reward"] for row in rows] == [1, 0]


@pytest.mark.soak
def test_containers_with_the_network_are_on_no_common_bridge(harbor, tmp_path):
    if not shutil.which("slirp4netns"):
        missing("slirp4netns is not installed")
    write_task(
        tmp_path / "tasks/one", test=reward_if('[ "$(echo $(ls /sys/class/net))" = "lo tap0" ]'), config="[environment]"
    )
    assert harbor("--agent", "nop")["one"]["reward"] == 1

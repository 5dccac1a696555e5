"""An episode's life on Runloop, with the real client: what is asked for, what is refused, and what goes wrong."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

import waypost
from support.episodes import sh
from support.runloop import KEY, HangUp, Refusal
from support.tools import wait_until
from waypost.testing import Reply, ScriptedModel

SECRET = "hunter2-hunter2"


def fail(error):
    def hook(*_):
        raise error

    return hook


def anywhere_in(folder, text):
    return subprocess.run(["grep", "-rlaF", "-D", "skip", text, folder], capture_output=True, text=True).stdout.split()


def test_the_resume_reset_and_deletion_proofs_pass(runloop, build, store):
    more = 'setup = ["echo v1 > /etc/demo; mkdir /var/db; echo seed > /var/db/row"]\npersist = ["/var/db", "~"]\n'
    baseline = build(more + '[services.nap]\ncommand = "sleep 600"\nready = "grep v1 /etc/demo /var/db/row"')
    findings = waypost.Baselines(store).check(baseline)
    assert [(found.test, found.residue) for found in findings] == [("resume", []), ("reset", []), ("deletion", [])]
    assert runloop.count("snapshot") == 1


def test_each_step_of_an_episode_maps_to_a_devbox_s(runloop, build, episodes, store, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", SECRET)
    baseline = build('base = "image:python:3.12"\nworkdir = "/testbed"\nsecrets = ["TOKEN"]\nlimits = {memory = "8G"}')
    id = "an-id-that-is-longer-than-the-forty-characters-of-a-label"
    contract = waypost.Contract(verify="grep edited code && [ ! -e /tmp/unsaved ]")
    with episodes.open(id, baseline=baseline, contract=contract) as episode:
        (first,) = runloop.running()
        assert first.labels["waypost_episode"] == id
        assert first.launch["lifecycle"] == {"after_idle": {"idle_time_seconds": 900, "on_idle": "shutdown"}}
        assert (first.launch["custom_gb_memory"], first.launch["custom_cpu_cores"]) == (8, 1)
        assert not any(runloop.policies[first.launch["network_policy_id"]].egress.to_dict().values())
        assert sh(episode, "cat /etc/image code input.txt; echo $TOKEN > leak").split("\n") == [
            "python:3.12",
            "from the image",
            "fixture",
        ]
        assert (episode.workspace / "leak").read_text() == f"{SECRET}\n"
        assert KEY not in sh(episode, "rm leak; env; cat /dev/waypost/env /proc/[0-9]*/environ 2>&1; true")
        episode.reset()
        (second,) = runloop.running()
        assert second is not first and second.asked["snapshot_id"] in runloop.snapshots
        sh(episode, "echo edited > code; touch /tmp/unsaved")
        episode.stop()
        assert not runloop.running()
    made = len(runloop.devboxes)
    assert episodes.finish(id).status == "passed" and len(runloop.devboxes) == made + 1
    assert (runloop.count("snapshot"), runloop.count("create_blueprint"), runloop.count("create_policy")) == (1, 1, 1)
    (snapshot,) = runloop.snapshots.values()
    assert anywhere_in(snapshot["layers"][-1], "fixture") and not anywhere_in(snapshot["layers"][-1], SECRET)
    assert not [
        request for request in runloop.requests if request.name != "upload_file" and SECRET in str(request.body)
    ]
    assert not anywhere_in(runloop.folder, KEY) and not anywhere_in(tmp_path / "store", KEY)

    store.gc()
    assert len(runloop.snapshots) == 1 and [one.state for one in runloop.blueprints.values()] == ["created"]
    episodes.delete(id)
    waypost.Baselines(store).delete("demo")
    store.gc()
    assert not runloop.snapshots and [one.state for one in runloop.blueprints.values()] == ["deleted"]


def test_the_network_is_as_the_baseline_says_whatever_became_of_the_policy(runloop, build, episodes):
    for name in ("waypost-no-network", "waypost-no-network", "waypost-no-network-of-theirs"):
        runloop.create_policy({"name": name, "allowed_hostnames": ["example.com"]}, {})
    for id, more in (("closed", ""), ("open", "network = true")):
        with episodes.open(id, baseline=build(more)):
            egress = runloop.policies[runloop.running()[0].launch["network_policy_id"]].egress
            assert (egress.allow_all, egress.allowed_hostnames) == (bool(more), [])


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ("limits = {pids = 100}", "the pids limit"),
        ('limits = {memory = "512M"}', "the memory limit 0.5G"),
        ("limits = {cpus = 3}", "the cpus limit 3"),
        ('limits = {cpus = 8, memory = "2G"}', "2G to 8G for each CPU"),
        ("user = 1000", "the user 1000"),
        ('base = "rootfs:fixture"', "a root file system"),
        ('base = "image:a\\nRUN b"', "not the name of an image"),
        ('mounts = [{source = "fixture", target = "/data", writable = true}]', "the writable mount at /data"),
        ('secrets = ["RUNLOOP_API_KEY"]', "put RUNLOOP_API_KEY into a sandbox"),
        (f'env = {{A = "{KEY}"}}', "holds a secret"),
    ],
)
def test_what_runloop_cannot_give_is_refused_by_name_before_any_request(runloop, build, more, named):
    with pytest.raises(waypost.WaypostError, match=named):
        build(f'setup = ["true"]\n{more}')
    assert runloop.requests == []


@pytest.mark.parametrize(("image", "said"), [("absent", "could not build the image absent"), ("bare", "GNU find, tar")])
def test_an_image_that_cannot_serve_is_named(build, image, said):
    with pytest.raises(waypost.RuntimeUnavailable, match=said):
        build(f'base = "image:{image}"\nsetup = ["true"]')


def test_a_missing_key_client_or_setting_names_the_next_step(runloop, build, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(waypost.RuntimeUnavailable, match=r"waypost\[runloop\] @"):
        patch.setitem(sys.modules, "runloop_api_client", None)
        build()
    with monkeypatch.context() as patch, pytest.raises(waypost.UsageError, match="WAYPOST_IDLE_SECONDS is '1h'"):
        patch.setenv("WAYPOST_IDLE_SECONDS", "1h")
        build()
    for key, said in (
        ("", "RUNLOOP_API_KEY is not set"),
        ("a key", "holds a space"),
        ("ak_wrong_key", "refused the key"),
    ):
        monkeypatch.setenv("RUNLOOP_API_KEY", key)
        with pytest.raises(waypost.RuntimeUnavailable, match=said) as caught:
            build('setup = ["true"]')
        assert not key or key not in str(caught.value)


def test_the_key_is_refused_as_input_and_hidden_in_errors_and_checkpoints(runloop, episode, caplog):
    for options in ({"stdin": KEY}, {"env": {"K": KEY}}):
        with pytest.raises(waypost.UsageError, match="RUNLOOP_API_KEY into a sandbox"):
            episode.exec("cat", **options)
    runloop.before["execute"] = [fail(Refusal(403, f"Bearer {KEY} may not"))]
    with pytest.raises(waypost.SandboxLost, match=r"Bearer \[secret:RUNLOOP_API_KEY\] may not") as caught:
        episode.exec("true")
    assert caught.value.__cause__ is None and not anywhere_in(runloop.folder, KEY)
    (episode.workspace / "key").write_text(KEY)
    episode.run.checkpoint()
    assert "Left out of snapshots (holds a secret): key" in caplog.text


def test_doctor_rents_a_devbox_only_if_asked_and_says_what_is_untested(runloop, cli, tmp_path):
    caveat = "has not been run against the live service"
    report = cli("doctor", env={"PATH": str(tmp_path)}, code=1).stdout  # with no local runtime, as before
    assert "not tried" in report and caveat in report and runloop.requests == []
    (probe,) = cli.json("doctor", "runloop")
    assert (probe["works"], probe["tried"], probe["limits"]) == (True, True, ["memory", "cpus"])
    assert caveat in probe["caveat"] and len(runloop.devboxes) == 1
    runloop.before["list_policies"] = [fail(Refusal(401, "No"))]
    (probe,) = waypost.Episodes.doctor("runloop")
    assert (probe.works, probe.fix) == (False, "Set it to a valid one.") and caveat in probe.caveat


def test_rate_limits_lost_replies_and_a_slow_start_cost_no_second_devbox_or_command(runloop, build, episodes):
    slow_down = fail(Refusal(429, "Slow down", {"retry-after": "0.02"}))
    for name in ("create", "execute", "upload_file", "download_file", "shutdown"):
        runloop.before[name] = [slow_down] * 8  # more than the client's own retries
    runloop.after = {"create": [fail(HangUp())], "snapshot": [fail(Refusal(504, "Timed out"))]}
    runloop.boot_seconds = 0.7
    with episodes.open("a", baseline=build()) as episode:
        runloop.after["execute"] = [fail(HangUp())]
        assert sh(episode, "echo once >> log; cat log") == "once"
    assert (len(runloop.devboxes), len(runloop.snapshots)) == (1, 1) and not any(runloop.before.values())


def test_an_order_that_lands_late_is_shut_down(runloop, build, episodes):
    def land_the_first_too(request):
        runloop.create(request.body, {})

    runloop.before["create"] = [fail(HangUp()), land_the_first_too]
    with episodes.open("a", baseline=build()):
        assert (len(runloop.devboxes), len(runloop.running())) == (2, 1)


def test_an_owner_keeps_its_devbox_from_idling_and_one_left_alone_ends(runloop, build, episodes, monkeypatch):
    monkeypatch.setenv("WAYPOST_IDLE_SECONDS", "1")
    with episodes.open("a", baseline=build(), keep_running=True) as episode:
        sh(episode, "echo kept > file; touch /tmp/same")
        time.sleep(1.5)
        sh(episode, "[ -e /tmp/same ]")
    (devbox,) = runloop.devboxes.values()
    wait_until(lambda: devbox.reason == "idle", "the idle limit")
    monkeypatch.delenv("WAYPOST_IDLE_SECONDS")
    assert episodes.inspect("a").state == "stopped"
    with episodes.open("a") as episode:
        assert sh(episode, "cat file") == "kept"


def evict_at(runloop, word):
    """The devbox is destroyed once the next command with that word has run, before its files have come home."""

    def arm(request):
        if word.encode() not in request.body["file"]:
            return runloop.AGAIN
        runloop.before["download_file"] = [lambda _: runloop.evict()]
        return None

    runloop.before.setdefault("upload_file", []).append(arm)


def shells(*commands):
    return ScriptedModel([*(Reply(calls=[("shell", {"command": command})]) for command in commands), "Done."])


def test_after_an_eviction_a_sealed_command_runs_again_and_the_model_is_told(runloop, build, store):
    evict_at(runloop, "two")
    waypost.EpisodeAgent(shells("echo one >> log", "echo two >> log"), baseline=build(), store=store).run(
        "a", goal="Go."
    )
    view = store.read("a")
    assert (view.workspace / "log").read_text() == "one\ntwo\n" and len(runloop.devboxes) == 2
    assert "so it was run again" in str(view.messages) and "The sandbox was restarted" in str(view.messages)


def test_after_an_eviction_a_command_with_the_network_is_not_run_again(runloop, build, store):
    evict_at(runloop, "two")
    model = shells("echo one >> log", "echo two >> log", "echo three >> log")
    waypost.EpisodeAgent(model, baseline=build("network = true"), store=store).run("a", goal="Go.")
    view = store.read("a")
    assert (view.workspace / "log").read_text() == "one\nthree\n"
    assert "It was not run again, and may have taken effect" in str(view.messages)


@pytest.mark.parametrize("call", [("shell", {"command": "cat input.txt"}), ("read_file", {"path": "input.txt"})])
def test_an_outage_halts_the_run_and_is_no_tool_s_failure(runloop, build, store, call):
    evict_at(runloop, "input.txt")
    runloop.before["create"] = [lambda _: None, fail(Refusal(402, "Out of credit"))]
    agent = waypost.EpisodeAgent(ScriptedModel([Reply(calls=[call]), "Done."]), baseline=build(), store=store)
    with pytest.raises(waypost.SandboxLost, match="Out of credit"):
        agent.run("a", goal="Go.")
    assert agent.run("a").answer == "Done."
    said = str(store.read("a").messages)
    assert "fixture" in said and "credit" not in said


@pytest.mark.soak
def test_the_opt_in_test_works_when_pointed_at_the_stand_in(runloop, cli):
    file = Path(__file__).parents[1] / "live/runloop_live.py"
    done = cli(file, "-k", "proofs", "-pno:cacheprovider", "--basetemp=live", program=("-m", "pytest"))
    assert "1 passed" in done.stdout and runloop.count("delete_snapshot") == runloop.count("delete_blueprint") == 1

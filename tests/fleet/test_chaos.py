"""100 runs on three workers, while workers are killed and frozen and both storage servers crash."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import waypost
from support.tools import wait_until

RUNS = [f"r{number}" for number in range(100)]
SLOTS, LEASE_SECONDS = 4, 5


@pytest.mark.timeout(900)
@pytest.mark.soak
def test_a_hundred_runs_outlast_their_workers_and_servers(bucket, need, servers, tmp_path, workspace):
    need("temporal")
    store = waypost.Store(lease_seconds=LEASE_SECONDS)
    fleet, workers = waypost.Fleet(store), []

    def lines(name):
        return (tmp_path / name).read_text().splitlines() if (tmp_path / name).exists() else []

    def start():
        name = f"worker-{len(workers)}"
        env = {"WAYPOST_LOCAL_FOLDER": str(tmp_path / name), "WAYPOST_LEASE_SECONDS": str(LEASE_SECONDS)}
        with open(tmp_path / f"{name}.log", "w") as log:
            command = [sys.executable, Path(__file__).with_name("chaos_worker.py"), str(SLOTS)]
            workers.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | env, stdout=log, stderr=log))
        return workers[-1]

    def finish(ids):
        """Play the person who settles doubts, by looking at the world."""

        def done():
            time.sleep(0.1)
            statuses = {info.id: info.status for info in store.runs()}
            assert "failed" not in statuses.values(), [store.read(i).checkpoint.reason for i in statuses]
            for id in (id for id, status in statuses.items() if status == "waiting"):
                for call in store.read(id).open_calls:
                    assert call.status == "in_doubt", call
                    # No machine can prove another's worker dead, so reconcile's "not yet" leaves a doubt too.
                    assert call.tool == "send_email" or "may still be running it" in call.reason, call
                    verdict = {"done": "ok"} if id in lines(call.tool) else {"retry": True}
                    store.resolve(id, call.id, wait=120, **verdict)
            return all(statuses[id] == "done" for id in ids)

        wait_until(done, "the runs", 400)

    def submit(ids):
        for id in ids:
            fleet.submit(id, goal=id, workspace=workspace)

    def standing(worker):
        wait_until(lambda: len(lines(f"standing-{worker.pid}")) == SLOTS, "a worker to stand still", 120)
        return lines(f"standing-{worker.pid}")

    (workspace / "seed").write_text("seed")
    try:
        submit(RUNS[:60])
        frozen, aimed_at = start(), start()
        wait_until(lambda: len(lines("send_email")) >= 6, "the first runs", 120)
        for worker in (frozen, aimed_at):
            (tmp_path / f"still-{worker.pid}").touch()
        stranded = standing(frozen)
        frozen.send_signal(signal.SIGSTOP)
        standing(aimed_at)
        aimed_at.kill()
        struck, second = start(), start()
        finish(RUNS[:60])

        heads = {id: store.read(id).seq for id in stranded}
        (tmp_path / f"still-{frozen.pid}").unlink()
        frozen.send_signal(signal.SIGCONT)
        refused = [f"Another owner has taken over run {id} " for id in stranded]
        wait_until(lambda: all(words in (tmp_path / "worker-0.log").read_text() for words in refused), "refusals", 120)
        assert {id: store.read(id).seq for id in stranded} == heads

        for first, upset in zip(range(60, 100, 10), (struck, "postgres", second, "weed"), strict=True):
            before = len(lines("charge"))
            for worker in workers:
                (tmp_path / f"still-{worker.pid}").touch()
            submit(RUNS[first : first + 10])
            for worker in workers:
                (tmp_path / f"still-{worker.pid}").unlink()
            wait_until(lambda: len(lines("charge")) > before, "work to be under way", 120)  # noqa: B023
            if isinstance(upset, str):
                servers.stop(upset, crash=True)
                servers.start(upset)
            else:
                upset.kill()
                start()
        finish(RUNS)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()

    for kind in ("open_pr", "send_email"):
        assert sorted(lines(kind)) == sorted(RUNS)
    assert sorted(line.split()[0] for line in set(lines("charge"))) == sorted(RUNS)
    store._storage.blobs.packs.forget()
    for id in RUNS:
        view = store.read(id)
        files = {name: view.read_file(name).decode() for name in view.files()}
        assert files == {"seed": "seed", "notes": f"{id} 0\n{id} 2\n{id} 5\n"}
    store.close()

import os
import threading
from pathlib import Path

import psutil
import pytest

from support.episodes import bytes_under, processes_with, sh, unique_nap
from support.tools import wait_until


@pytest.mark.soak
def test_200_episodes_leave_no_process_mount_or_disk_growth(build, episodes, store):
    build()
    nap, root = unique_nap(), Path(store.location)

    def live(number):
        with episodes.create(f"e{number}", baseline="demo", keep_running=True) as episode:
            script = f"ls /tmp; head -c 100000 /dev/urandom | tee /tmp/big > big; sleep {nap} >/dev/null 2>&1 &"
            assert sh(episode, script) == ""
        episodes.delete(f"e{number}")

    def footprint():
        store.gc()
        store.close()
        wait_until(lambda: not any(thread.name == "waypost-sandbox" for thread in threading.enumerate()))
        mounts = [line for line in Path("/proc/self/mountinfo").read_text().splitlines() if str(root) in line]
        paths = sum(len(names) + len(folders) for _, folders, names in os.walk(root))
        return mounts, paths, len(os.listdir("/proc/self/fd")), psutil.Process().children(recursive=True)

    live(0)
    before, size = footprint(), bytes_under(root)
    for number in range(1, 201):
        live(number)
    after = footprint()
    assert after[:2] == before[:2] and after[2] <= before[2] and set(after[3]) <= set(before[3])
    assert bytes_under(root) < size + 100_000  # less than one episode wrote
    assert processes_with(nap) == processes_with(str(root)) == []

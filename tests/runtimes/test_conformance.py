"""The shipped conformance tests on the local runtimes. Those on hosted ones are in tests/hosted."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.ordinary import run_as_ordinary_user
from support.tools import folder_content, missing
from waypost._runtimes import sandboxes
from waypost.testing import RuntimeConformance


class Local(RuntimeConformance):
    """On a BusyBox root, since no registry can be asked for an image."""

    @pytest.fixture(scope="class")
    @classmethod
    def _specs(cls, machine, rootfs):
        before = folder_content(rootfs)
        yield functools.partial(machine, cls.runtime)
        assert folder_content(rootfs) == before

    def test_a_change_to_the_base_s_own_files_is_kept_and_is_no_neighbour_s(self, _specs, _shared, tmp_path):
        assert _shared.box.exec(["sh", "-c", "echo changed > /etc/config"]).code == 0
        change = "cat /etc/config && rm -r /etc/old /etc/remade && mkdir /etc/remade && echo new > /etc/remade/other"
        with sandboxes.start(_specs(persist={"/": tmp_path / "built"})) as box:
            assert box.exec(["sh", "-c", change]).stdout == b"base\n"
            box.flush()
        with sandboxes.start(_specs(layer=tmp_path / "built")) as box:
            assert box.exec(["sh", "-c", "echo /etc/old* /etc/remade/*"]).stdout == b"/etc/old* /etc/remade/other\n"


class InAnEngine(Local):
    def test_a_secret_is_not_in_the_engine_s_records(self, _shared):
        records = subprocess.check_output([self.runtime, "inspect", f"waypost-{_shared.box.id}"])
        assert _shared.spec.env["TOKEN"].encode() not in records


class TestBubblewrap(Local):
    runtime = "bubblewrap"


class TestPodman(InAnEngine):
    runtime = "podman"


class TestDocker(InAnEngine):
    runtime = "docker"


class TestGVisor(Local):
    runtime = "gvisor"


class TestMicroVM(Local):
    runtime = "microvm"


def test_as_an_ordinary_user():
    if os.getuid():
        pytest.skip("these tests are running as an ordinary user already")
    if not all(map(shutil.which, ["bwrap", "busybox"])):
        missing("bubblewrap or busybox is not installed")
    files = [__file__, Path(__file__).with_name("test_bubblewrap.py")]
    done = run_as_ordinary_user(sys.executable, "-m", "pytest", *files, "-k", "bubblewrap", "-pno:cacheprovider")
    assert done.returncode == 0, done.stdout + done.stderr

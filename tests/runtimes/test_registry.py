"""A runtime from another package, which is installed by being on the path."""

import json
import shutil

import pytest

from support.tools import missing

PLUGIN = """
from waypost._runtimes.bubblewrap import Bubblewrap

class Walled(Bubblewrap):
    @property
    def isolation(self):
        return "a wall"
"""
ENTRY_POINTS = """[waypost.runtimes]
walled = walls:Walled
bubblewrap = walls:Walled
absent = no_such_module:Walled
mistaken = json:loads
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    if not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    metadata = tmp_path / "site/walls-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: walls\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "site/walls.py").write_text(PLUGIN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))


def test_doctor_tries_added_runtimes_and_none_replaces_a_built_in(cli):
    found = cli.json("doctor", "walled", "bubblewrap", "absent", "mistaken", code=1)
    probes = {probe["runtime"]: probe for probe in found}
    assert [name for name, probe in probes.items() if probe["works"]] == ["bubblewrap", "walled"]
    assert probes["walled"]["detail"] == "a wall"
    assert "bubblewrap" in probes["bubblewrap"]["detail"]
    assert "No module named 'no_such_module'" in probes["absent"]["detail"]
    assert "not a Sandbox class" in probes["mistaken"]["detail"]
    assert "microvm, runloop, absent, mistaken, walled" in cli("doctor", "nothing", code=2).stderr


def test_an_episode_lives_on_an_added_runtime_across_processes(cli, tmp_path):
    (tmp_path / "baseline.toml").write_text('name = "demo"\nruntime = "walled"\nsetup = ["echo v1 > /etc/demo"]\n')
    cli("baseline", "build", "baseline.toml")
    cli("episode", "create", "a", "--baseline", "demo")
    try:
        assert cli("episode", "exec", "a", "--", "cat", "/etc/demo").stdout == "v1\n"
        (record,) = (tmp_path / "store").glob("sandboxes/*/sandbox.json")
        assert json.loads(record.read_text())["runtime"] == "walled"
    finally:
        cli("episode", "delete", "a", "--yes")
    assert not record.exists()

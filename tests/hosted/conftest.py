import shutil

import pytest

import waypost
from support.runloop import StandIn
from support.tools import missing


@pytest.fixture(scope="session", autouse=True)
def programs():
    if not (shutil.which("bwrap") and shutil.which("nsenter")):
        missing("bubblewrap or nsenter is not installed")


@pytest.fixture
def runloop(isolated, monkeypatch):
    """The stand-in, at which Runloop's client is pointed. A test must leave no devbox running on it."""
    service = StandIn()
    for name, value in service.env.items():
        monkeypatch.setenv(name, value)
    yield service
    left = [devbox.labels for devbox in service.running() if "waypost_owner" in devbox.labels]
    service.close()
    assert (service.rejections, left) == ([], [])


@pytest.fixture
def recipe(tmp_path):
    """Writes a baseline's file for Runloop, with more lines."""
    (tmp_path / "fixture").mkdir()
    (tmp_path / "fixture/input.txt").write_text("fixture\n")

    def write(more=""):
        (tmp_path / "baseline.toml").write_text(f'name = "demo"\nruntime = "runloop"\nworkspace = "fixture"\n{more}')
        return tmp_path / "baseline.toml"

    return write


@pytest.fixture
def build(runloop, store, recipe):
    return lambda more="": waypost.Baselines(store).build(recipe(more))


@pytest.fixture
def episodes(store):
    return waypost.Episodes(store)


@pytest.fixture
def episode(build, episodes):
    with episodes.open("a", baseline=build()) as opened:
        yield opened

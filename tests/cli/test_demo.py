"""`waypost demo`: from the checkout, and from both kinds of install."""

import json
import subprocess
import sys

import pytest

import waypost
from support.core import assert_one_line, kinds
from support.installs import OWN_ENVIRONMENT, make_repository
from waypost._cli import demo


def test_the_demo_is_really_killed_and_its_checks_can_fail(cli, tmp_path):
    done = cli("demo", "--folder", "kept")
    assert "scripted" in done.stdout and "SIGKILL in turn 23" in done.stdout and done.stdout.count("\nok  ") == 6
    assert "resuming after turn 23" in done.stderr and not (tmp_path / "store").exists()
    with waypost.Store(tmp_path / "kept/store") as store:
        assert store.read("demo").turn == 40
        assert store.read("demo", kinds(store, "demo").index("found") + 1).read_file("books.csv").endswith(b"\n108,")
    (tmp_path / "kept/bank/again").write_text("108,896\n")
    assert list(demo._check(tmp_path / "kept", 23).values()).count(False) == 1
    assert_one_line(cli("demo", "--folder", "kept", code=2).stderr, "not an empty folder")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return make_repository(tmp_path_factory.mktemp("repository"))


def uv(*words, cwd):
    done = subprocess.run(["uv", *words], cwd=cwd, env=OWN_ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo_outside_the_checkout(repository, tmp_path, source):
    package = f"git+{repository.as_uri()}"
    if source == "wheel":
        uv("build", "--out-dir", tmp_path / "dist", repository, cwd=tmp_path)  # by way of the source distribution
        (package,) = (tmp_path / "dist").glob("*.whl")
    uv("venv", "--python", sys.executable, "venv", cwd=tmp_path)
    uv("pip", "install", "--python", "venv", package, cwd=tmp_path)
    command = [tmp_path / "venv/bin/waypost", "demo", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env={"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(json.loads(done.stdout)["checks"].values()) == {True}
    assert list(tmp_path.glob("venv/lib/*/site-packages/waypost/py.typed"))

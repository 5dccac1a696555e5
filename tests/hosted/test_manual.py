"""The Python blocks of the pages on runtimes, run as they stand."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.engines import private_engines
from support.tools import examples

PROGRAMS = "sh cat chmod comm cp cut env find grep gzip head ln mkdir mv rm seq setsid sha256sum sleep sort stat tail"
PROGRAMS += " tar touch tr true xargs"


def import_debian(scratch):
    """No registry can be asked, so the image is made of a few of this machine's programs."""
    programs = [shutil.which(name, path="/usr/bin:/bin") for name in PROGRAMS.split()]
    libraries = set(re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True)))
    places = {f"bin/{Path(program).name}": program for program in programs} | {path[1:]: path for path in libraries}
    for place, source in places.items():
        (scratch / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, scratch / place)
    for folder in ("etc", "root", "tmp", "var/tmp"):
        (scratch / folder).mkdir(parents=True)
    (scratch / "etc/issue").write_text("Debian\n")
    archive = subprocess.check_output(["tar", "-C", scratch, "-c", "."])
    subprocess.run(
        ["podman", "import", "-", "docker.io/library/debian:12"], input=archive, check=True, capture_output=True
    )


def test_the_runloop_guide(runloop, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = examples("docs/runloop.md")
    exec(example, {})
    assert capsys.readouterr().out == "v1\n\n"
    assert "has not been run against the live service" in (Path(__file__).parents[2] / "docs/runloop.md").read_text()
    assert not any(examples(f"docs/{page}.md") for page in ("runtimes", "details/runtimes", "details/runloop"))


@pytest.mark.parametrize(
    ("chosen", "passed"), [("finds_and_ends", 1), pytest.param("test", 16, marks=pytest.mark.soak)]
)
def test_the_runtime_in_the_guide_passes_conformance_tests(cli, tmp_path, monkeypatch, chosen, passed):
    runtime, test = examples("docs/adding-a-runtime.md")
    (tmp_path / "boxes-1.dist-info").mkdir()
    (tmp_path / "boxes-1.dist-info/METADATA").write_text("Name: boxes\nVersion: 1\n")
    (tmp_path / "boxes-1.dist-info/entry_points.txt").write_text("[waypost.runtimes]\nboxes = boxes:Boxes\n")
    (tmp_path / "boxes.py").write_text(runtime)
    (tmp_path / "test_boxes.py").write_text(test)
    (tmp_path / "containers.conf").write_text('[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]')
    monkeypatch.setenv("CONTAINERS_CONF", str(tmp_path / "containers.conf"))  # podman's own may be over the host's
    with private_engines() as engines:
        monkeypatch.setenv("PATH", str(engines), prepend=os.pathsep)
        import_debian(tmp_path / "root")
        done = cli(
            "test_boxes.py",
            "-k",
            chosen,
            "--basetemp=tests",
            program=("-m", "pytest"),
            code=None,
        )
    assert f"{passed} passed" in done.stdout, done.stdout

"""Limits, images and the host base, under podman and docker."""

import json
import os
import shutil
import subprocess
import tarfile
from io import BytesIO

import pytest
from msgspec.structs import replace

import waypost
from waypost._base.errors import RuntimeUnavailable, UsageError
from waypost._runtimes import layers, sandboxes
from waypost._runtimes.spec import Base, Limits

IMAGE = "localhost/tests:small"


def images(engine):
    return set(subprocess.check_output([engine, "images", "--quiet"]).split())


@pytest.fixture(scope="module")
def image(machine, rootfs, tmp_path_factory):
    machine("podman")
    with open(archive := tmp_path_factory.mktemp("image") / "root.tar", "wb") as file:
        layers.pack(rootfs, file)
    changes = ["--change", "ENV FROM_IMAGE=yes", "--change", "ENTRYPOINT /bin/false", "--change", "USER 1234"]
    subprocess.run(["podman", "import", "--quiet", *changes, archive, IMAGE], check=True, capture_output=True)
    return Base("image", sandboxes.fingerprint(Base("image", IMAGE)))


@pytest.mark.parametrize("engine", ["podman", "docker"])
def test_memory_and_pid_limits_are_enforced(machine, engine):
    with sandboxes.start(machine(engine, limits=Limits(memory=64 << 20, pids=40, cpus=1))) as box:
        hog = ["dd", "if=/dev/zero", "of=/dev/null", "count=1"]
        assert (box.exec([*hog, "bs=16M"]).code, box.exec([*hog, "bs=200M"]).code) == (0, 137)
        result = box.exec(["sh", "-c", "for i in $(seq 60); do sleep 7000 & echo $i; done"])
        assert b"fork" in result.stderr and 10 < int(result.stdout.split()[-1]) < 40


def test_a_command_that_cannot_be_ended_takes_the_sandbox_with_it(machine, tmp_path, caplog):
    with sandboxes.start(machine("podman", limits=Limits(pids=30), workspace=tmp_path)) as box:
        box.run("(while :; do sleep 7000 & done); : > full; wait; exec sleep 7000", give_up=(tmp_path / "full").exists)
        assert not box.alive() and "could not be ended" in caplog.text


def test_a_limit_that_the_engine_drops_is_an_error(machine, tmp_path, monkeypatch):
    spec = machine("podman", limits=Limits(memory=64 << 20))
    forgetful = (
        f'for w; do shift; case $w in --memory*) ;; *) set -- "$@" "$w"; esac; done; exec {shutil.which("podman")} "$@"'
    )
    (tmp_path / "podman").write_text(f"#!/bin/sh\n{forgetful}\n")
    (tmp_path / "podman").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(RuntimeUnavailable, match="cannot enforce the memory limit"):
        sandboxes.start(spec)
    assert not subprocess.check_output(["podman", "ps", "--all", "--quiet"])


def test_gvisor_has_its_own_kernel_and_refuses_a_pid_limit(machine):
    with sandboxes.start(machine("gvisor")) as box:
        assert b"gVisor" in box.exec(["dmesg"]).stdout
    with pytest.raises(RuntimeUnavailable, match="pid limit"):
        sandboxes.start(machine("gvisor", limits=Limits(pids=10)))


@pytest.mark.parametrize("runtime", ["podman", "bubblewrap"])
def test_an_image_gives_its_files_and_variables(machine, image, runtime, tmp_path):
    (tmp_path / "layer/testbed").mkdir(parents=True)
    (tmp_path / "layer/testbed/added").write_text("layer\n")
    before, spec = images("podman"), machine(runtime, base=image, layer=tmp_path / "layer")
    sandboxes.start(replace(spec, persist={"/testbed": tmp_path / "workspace"})).stop()
    assert sorted(os.listdir(tmp_path / "workspace")) == ["added", "code"]
    with sandboxes.start(spec) as box:
        assert box.exec(["sh", "-c", "echo $FROM_IMAGE $(id -u)"]).stdout == b"yes 0\n"
    sandboxes.forget(spec.cache)
    assert images("podman") == before and not spec.cache.exists()


def test_a_name_that_would_be_an_option_is_refused(machine):
    machine("podman")
    with pytest.raises(UsageError, match="not the name of an image"):
        sandboxes.fingerprint(Base("image", "--help"))


def test_a_layer_that_the_host_s_folders_would_hide_is_refused(machine, tmp_path):
    (tmp_path / "usr/local").mkdir(parents=True)
    with pytest.raises(RuntimeUnavailable, match="/usr cannot be changed"):
        sandboxes.start(machine("podman", base=Base(), layer=tmp_path))


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (inside := tmp_path / "inside").mkdir()
    with tarfile.open(fileobj=(stream := BytesIO()), mode="w") as archive:
        link = tarfile.TarInfo("door")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        for member in (link, tarfile.TarInfo("door/planted"), tarfile.TarInfo("../outside/climbed")):
            archive.addfile(member)
    layers.unpack(BytesIO(stream.getvalue()), inside)
    assert not os.listdir(outside) and (inside / "door/planted").exists()


def test_doctor_runs_each_runtime_and_lists_its_limits(machine, cli):
    machine("podman")
    found = json.loads(cli("doctor", "bubblewrap", "podman", "--json").stdout)
    assert [(one["runtime"], one["works"], one["limits"]) for one in found] == [
        ("bubblewrap", True, []),
        ("podman", True, ["memory", "pids", "cpus"]),
    ]


def test_doctor_says_how_to_install_what_is_missing(cli, tmp_path):
    report = cli("doctor", env={"PATH": str(tmp_path)}, code=1).stdout
    assert "works" not in report and "apt-get install bubblewrap" in report and "apt-get install podman" in report
    with pytest.raises(UsageError, match="no runtime 'chroot'"):
        waypost.Episodes.doctor("chroot")

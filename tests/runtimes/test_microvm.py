import os
import socket
import sys

import pytest

from support.ordinary import run_as_ordinary_user
from waypost._base.errors import RuntimeUnavailable
from waypost._runtimes import microvm, sandboxes
from waypost._runtimes.guest import Kernel
from waypost._runtimes.spec import Base, Limits


def test_the_guest_has_its_own_kernel_memory_and_root_disk(machine):
    spec = machine("microvm", base=Base(), limits=Limits(memory=256 << 20), network=True)
    with socket.create_server(("127.0.0.1", 0)) as listener, sandboxes.start(spec) as box:
        script = f"""uname -r; grep MemTotal /proc/meminfo; head -c 20000000 /dev/zero > /usr/local/big; sync
            bash -c ': > /dev/tcp/10.0.2.2/{listener.getsockname()[1]}' && echo connected"""
        release, _, memory, _, network = box.exec(["sh", "-c", script]).stdout.decode().split()
        assert Kernel().image.name == f"vmlinuz-{release}" and 150_000 < int(memory) < 256 * 1024
        assert (spec.home / box.id / "vm/disk").stat().st_blocks * 512 > 20_000_000
        assert network == "connected" and "by emulation" in box.isolation


@pytest.mark.parametrize(("guest", "works"), [("echo guest-42", True), ("exit 0", False), ("exec sleep 100", False)])
def test_kvm_is_used_only_if_a_guest_boots_on_it(machine, tmp_path, monkeypatch, guest, works):
    machine("microvm")
    monkeypatch.setenv("WAYPOST_VM_ACCEL", "auto")
    monkeypatch.setattr(os, "access", lambda *_: True)
    monkeypatch.setattr(microvm, "_PROBE_SECONDS", 60 if works else 0.2)
    (qemu := tmp_path / "qemu").write_text(f"#!/bin/sh\n{guest}\n")
    qemu.chmod(0o755)
    verdict = microvm._why_not_kvm(str(qemu), Kernel(), tmp_path)
    assert (verdict == "") is works
    qemu.unlink()
    assert microvm._why_not_kvm(str(qemu), Kernel(), tmp_path) == verdict  # it is remembered


def test_what_a_microvm_lacks_is_named(machine, tmp_path, monkeypatch):
    spec = machine("microvm")
    with pytest.raises(RuntimeUnavailable, match="no pid limit"):
        sandboxes.start(machine("microvm", limits=Limits(pids=10)))
    monkeypatch.setenv("WAYPOST_VM_KERNEL", str(tmp_path))
    with pytest.raises(RuntimeUnavailable, match="no readable guest kernel"):
        sandboxes.start(spec)


def test_an_ordinary_user_can_boot_the_host_base(machine):
    machine("microvm")
    done = run_as_ordinary_user(sys.executable, "-m", "waypost", "doctor", "microvm")
    assert done.returncode == 0 and "its own kernel" in done.stdout, done

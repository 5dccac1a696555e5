import contextlib
import os
import shutil
import subprocess

import pytest

from support.engines import private_engines
from support.tools import missing
from waypost._base.errors import RuntimeUnavailable
from waypost._runtimes import sandboxes
from waypost._runtimes.bubblewrap import find_bwrap
from waypost._runtimes.guest import Kernel
from waypost._runtimes.spec import Base, Spec

PROGRAMS = {"podman": [], "docker": [], "gvisor": ["runsc"], "bubblewrap": ["bwrap"]}
PROGRAMS["microvm"] = ["bwrap", "qemu-system-x86_64"]


@pytest.fixture(scope="session")
def rootfs(tmp_path_factory):
    """A small root file system that owes nothing to the host's libraries."""
    if not (busybox := shutil.which("busybox")):
        missing("busybox-static is not installed")
    root = tmp_path_factory.mktemp("rootfs")
    root.chmod(0o755)
    for folder in ("bin", "etc/old", "etc/remade", "testbed"):
        (root / folder).mkdir(parents=True)
    shutil.copy(busybox, root / "bin")
    for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    for name in ("etc/config", "etc/doomed", "etc/issue", "etc/old/file", "etc/remade/file", "testbed/code"):
        (root / name).write_text("base\n")
    return root


@pytest.fixture(scope="session")
def engines():
    with private_engines(docker=True) as folder:
        yield folder


@pytest.fixture(scope="module")
def machine(request, rootfs, tmp_path_factory):
    """`machine(runtime, **changes)` is a spec on that runtime, whose sandboxes are ended with the module."""
    home, caches = tmp_path_factory.mktemp("home"), {}

    def spec(runtime, **changes):
        for program in PROGRAMS[runtime]:
            if not shutil.which(program):
                missing(f"{program} is not installed")
        try:
            if runtime in ("bubblewrap", "microvm"):
                find_bwrap()
            if runtime == "microvm":
                Kernel()
        except RuntimeUnavailable as error:
            missing(str(error))
        changes = {"base": Base("rootfs", str(rootfs))} | changes
        if runtime not in ("bubblewrap", "microvm") or changes["base"].kind == "image":
            patch.setenv("PATH", str(request.getfixturevalue("engines")), prepend=os.pathsep)
        cache = caches.setdefault((changes["base"], changes.get("layer")), home / f"cache, é {len(caches)}")
        return Spec(**{"home": home / "sandboxes é", "cache": cache, "runtime": runtime} | changes)

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("WAYPOST_VM_ACCEL", "emulation")  # the probe for KVM has tests of its own
        yield spec
        stack.callback(lambda: [sandboxes.forget(cache) for cache in caches.values()])
        sandboxes.end(home / "sandboxes é")

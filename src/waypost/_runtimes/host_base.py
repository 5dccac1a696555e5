"""The `host` base: this machine's programs, and none of its homes, data or credentials."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import stat
import sys
from pathlib import Path

from blake3 import blake3

from waypost._base.errors import RuntimeUnavailable, UsageError
from waypost._runtimes.folders import once
from waypost._runtimes.spec import Base

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_PRIVATE = ("/usr/local/etc", "/usr/src", "/usr/home")  # within those, but holding settings, projects and homes
_PACKAGES = ("/var/lib/dpkg", "/var/lib/rpm", "/var/lib/pacman")
# Only what is named here is copied from /etc, where any other file might hold a password.
_SETTINGS = """
    ImageMagick-* R alternatives apt/apt.conf.d apt/keyrings apt/preferences.d apt/sources.list apt/sources.list.d
    apt/trusted.gpg.d bash.bashrc ca-certificates ca-certificates.conf chromium chromium.d crypto-policies
    debconf.conf debian_version dpkg fonts gai.conf host.conf inputrc java* ld.so.cache ld.so.conf ld.so.conf.d
    locale.alias localtime login.defs lsb-release magic maven/m2.conf maven/logging mime.types mtab networks
    nsswitch.conf os-release pam.d perl php pki/ca-trust pki/tls/cert.pem pki/tls/certs pki/tls/openssl.cnf profile
    protocols python3* services shells ssl/cert.pem ssl/certs ssl/openssl.cnf terminfo timezone ucf.conf xml
""".split()  # noqa: SIM905
_CREDENTIAL = re.compile(rb"://[^/\s]+@|PRIVATE KEY")
_EMPTY = ("home", "mnt", "opt", "run", "srv", "etc/apt/apt.conf.d", "var/cache/apt/archives/partial", "var/log/apt",
          "var/cache/debconf", "var/cache/man", "var/lib/apt/lists/partial")  # fmt: skip
_WATCHED = ("/usr/*", "/usr/local/*", "/usr/local/lib/python*/*-packages", "/etc/ld.so.cache", "/etc/alternatives",
            "/etc/ssl/certs", "/var/lib/dpkg/status", "/var/lib/rpm/*.sqlite", "/var/lib/pacman/local")  # fmt: skip


def shared_folders() -> list[str]:
    """The host's folders that a sandbox sees as they are."""
    return [path for path in (*_SYSTEM, *_PACKAGES) if os.path.isdir(path) and not os.path.islink(path)]


def shared_with(base: Base) -> list[str]:
    """The host's folders that are part of that base."""
    return shared_folders() if base.kind == "host" else []


def private_folders() -> list[str]:
    return [path for path in _PRIVATE if os.path.isdir(path) and os.path.realpath(path) == path]


def check_hidden(folder: Path) -> None:
    real = folder.resolve()
    if any(map(real.is_relative_to, shared_folders())) and not any(map(real.is_relative_to, private_folders())):
        raise UsageError(f"{folder} is in a system folder, which a sandbox on the host base can read. Move the store.")


def system_links() -> dict[str, str]:
    return {path: os.readlink(path) for path in _SYSTEM if os.path.islink(path)}


def fingerprint() -> str:
    """Changes when a package or a program is installed or removed. A file edited in place goes unseen."""
    if sys.platform != "linux":
        raise RuntimeUnavailable('The "host" base needs Linux. Name an OCI image as the base.')
    digest = blake3()
    for path in sorted(path for pattern in _WATCHED for path in glob.glob(pattern)):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            digest.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}\n"))
    return digest.hexdigest(16)


def skeleton(cache: Path) -> Path:
    """The root around the shared folders."""
    return once(cache / f"host-{fingerprint()}", _fill)


def _fill(root: Path) -> None:
    for path, target in system_links().items():
        (root / path[1:]).symlink_to(target)
    for path in (*_EMPTY, *(path[1:] for path in shared_folders())):
        (root / path).mkdir(parents=True, exist_ok=True)
    (root / "var/run").symlink_to("../run")
    # A folder takes its owner from the topmost layer, so these let an ordinary user install under /usr/local.
    for pattern in ("/usr/local/*/", "/usr/local/lib/python*/*-packages/"):
        for path in glob.glob(pattern):
            if os.path.realpath(path) == path.rstrip("/") and path.rstrip("/") not in _PRIVATE:
                (root / path[1:]).mkdir(parents=True, exist_ok=True)
    for path in private_folders():
        (root / path[1:]).parent.mkdir(exist_ok=True)
        with contextlib.suppress(OSError):  # overlayfs's mark of a deletion; without it the folder is mounted over
            os.mknod(root / path[1:], stat.S_IFCHR, 0)
    for pattern in _SETTINGS:
        for path in glob.glob(f"/etc/{pattern}"):
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            copy_public(Path(path), root / path[1:])
    (root / "etc/passwd").write_text(_system_accounts("passwd") + "user:x:1000:1000::/root:/bin/sh\n")
    (root / "etc/group").write_text(_system_accounts("group") + "user:x:1000:\n")


def copy_public(source: Path, target: Path) -> None:
    """Copy what anyone on this machine may read, unless it looks like a credential."""
    mode = source.lstat().st_mode
    if stat.S_ISLNK(mode):
        target.symlink_to(os.readlink(source))
    elif stat.S_ISDIR(mode) and mode & 0o005 == 0o005:
        target.mkdir(exist_ok=True)
        for child in source.iterdir():
            copy_public(child, target / child.name)
    elif stat.S_ISREG(mode) and mode & 0o004:
        content = source.read_bytes()
        if not _CREDENTIAL.search(content):
            target.write_bytes(content)
            target.chmod(mode & 0o777)


def _system_accounts(name: str) -> str:
    rows = [line.split(":") for line in Path("/etc", name).read_text(errors="replace").splitlines()]
    system = [row for row in rows if len(row) > 3 and row[2].isdecimal() and not 1000 <= int(row[2]) < 65534]
    lines = []
    for account, _password, number, *rest in system:
        if name == "group":
            rest = [""]  # its members would name the host's users
        lines.append(":".join([account, "x", number, *rest]) + "\n")
    return "".join(lines)

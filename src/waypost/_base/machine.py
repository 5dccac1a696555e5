"""Facts about this machine and process."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import sys
from functools import cache

_NETWORK_FILE_SYSTEMS = re.compile(
    r"nfs4?|cifs|smb.*|afs|afpfs|ceph|lustre|gpfs|beegfs|davfs|webdav"
    r"|fuse\.(sshfs|glusterfs|s3fs|gcsfuse|rclone|ceph.*|juicefs|mountpoint-s3)"
)
_GET_GENERATION = 0x80087601  # Linux's FS_IOC_GETVERSION


def host_name() -> str:
    return os.uname().nodename


def user_name() -> str:
    import getpass

    try:
        return f"{getpass.getuser()}@{host_name()}"
    except (KeyError, OSError):  # a container's uid often has no name
        return f"{os.getuid()}@{host_name()}"


@cache
def boot_id() -> str:
    """Differs between machines, and after a restart, which may have lost unsynced files."""
    if sys.platform == "linux":
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    import subprocess

    return subprocess.check_output(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"], text=True).strip()


def _mounts() -> list[tuple[str, str]]:
    if sys.platform == "linux":
        with open("/proc/self/mounts", errors="surrogateescape") as file:
            fields = [line.split() for line in file]
        return [(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), f[1]), f[2]) for f in fields]
    import psutil

    return [(mount.mountpoint, mount.fstype) for mount in psutil.disk_partitions(all=True)]


def network_file_system(path: str) -> str | None:
    """The type of the file system that holds the real path `path`, if it is a network one."""
    above = [mount for mount in _mounts() if (path + "/").startswith(mount[0].rstrip("/") + "/")]
    _, kind = max(reversed(above), key=lambda mount: len(mount[0]), default=("", ""))
    return kind if _NETWORK_FILE_SYSTEMS.fullmatch(kind) else None


def sync(descriptor: int) -> None:
    """Flush a file or folder to the medium. On macOS a plain fsync stops at the drive's cache."""
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def sync_folder(path: str | os.PathLike[str]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def private_opener(path: str, flags: int) -> int:
    """For `open(..., opener=)`: a new file is readable by its owner alone."""
    return os.open(path, flags, 0o600)


def own_output_files() -> set[bytes]:
    """The real paths of the files that standard output and standard error are redirected to."""
    found = set()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if sys.platform == "darwin":
                found.add(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
            else:
                found.add(os.readlink(b"/proc/self/fd/%d" % descriptor))
    return found


def folder_identity(path: str | os.PathLike[str]) -> tuple[int, int]:
    """Its inode and, where the file system tells, the inode's generation: ext4 reuses an inode at once."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    generation = 0
    try:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                generation = int.from_bytes(fcntl.ioctl(descriptor, _GET_GENERATION, bytes(8))[:4])
        return os.fstat(descriptor).st_ino, generation
    finally:
        os.close(descriptor)

"""What a microVM boots: a distribution's kernel, and an initial RAM disk made of its modules and BusyBox."""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from waypost._base.errors import RuntimeUnavailable

_KERNEL_ROOTS = ("/usr/local/lib/waypost/kernel", "/")
_MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_console",
    "virtio_net",
    "virtiofs",
    "overlay",
    "ext4",
    "crc32c_generic",
)


class Kernel:
    def __init__(self) -> None:
        chosen = os.environ.get("WAYPOST_VM_KERNEL")
        roots = [chosen] if chosen else _KERNEL_ROOTS
        for root in roots:
            for image in sorted(Path(root).glob("boot/vmlinuz-*"), reverse=True):
                for prefix in ("lib", "usr/lib"):
                    modules = Path(root, prefix, "modules", image.name.removeprefix("vmlinuz-"))
                    if os.access(image, os.R_OK) and modules.is_dir():
                        self.image = image.absolute()
                        self._modules = modules
                        return
        raise RuntimeUnavailable(
            f"There is no readable guest kernel under {' or '.join(roots)}. "
            "Unpack a linux-image package with `dpkg -x` and set WAYPOST_VM_KERNEL to its folder."
        )

    def modules(self) -> list[bytes]:
        """Each after those that it needs. One that has no file is built in."""
        files = {path.name.partition(".")[0].replace("-", "_"): path for path in self._modules.rglob("*.ko*")}

        def load(name: str) -> Iterator[bytes]:
            if path := files.pop(name.replace("-", "_"), None):
                content = _decompressed(path)
                for needed in re.findall(rb"\0depends=([\w,-]*)\0", content)[:1]:
                    for other in needed.decode().split(","):
                        yield from load(other)
                yield content

        return [content for name in _MODULES for content in load(name)]


def _decompressed(path: Path) -> bytes:
    import gzip
    import lzma

    import zstandard

    if path.suffix == ".zst":
        return zstandard.ZstdDecompressor().decompressobj().decompress(path.read_bytes())
    if path.suffix == ".xz":
        return lzma.decompress(path.read_bytes())
    if path.suffix == ".gz":
        return gzip.decompress(path.read_bytes())
    return path.read_bytes()


def _busybox() -> bytes:
    program = shutil.which("busybox")
    content = Path(program).read_bytes() if program else b""
    if not content or b"/ld-" in content[:4096]:  # the name of a dynamic loader
        raise RuntimeUnavailable("A static BusyBox is not installed. Install it: `apt-get install busybox-static`.")
    return content


def ram_disk(kernel: Kernel, script: str, files: dict[str, str] | None = None) -> bytes:
    """A cpio archive whose first process loads the modules and then runs `script`."""
    init = """#!/busybox sh
/busybox mkdir -p /bin /proc /sys /dev; /busybox mount -t proc proc /proc; /busybox --install -s /bin
export PATH=/bin
mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
for module in /*.ko; do insmod $module; done
set -e
"""
    content = {"busybox": _busybox()} | {f"{n:02}.ko": module for n, module in enumerate(kernel.modules())}
    content |= {name: os.fsencode(text) for name, text in {"init": init + script, **(files or {})}.items()}
    archive = bytearray()
    for inode, (name, data) in enumerate([*content.items(), ("TRAILER!!!", b"")], 1):
        fields = (inode, stat.S_IFREG | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        header = b"070701" + b"".join(b"%08x" % field for field in fields) + name.encode() + b"\0"
        for part in (header, data):
            archive += part + bytes(-len(part) % 4)
    return bytes(archive)

"""Calls to a `Runtime`. Whatever fails there becomes one of our errors, without the service's key."""

from __future__ import annotations

import contextlib
import io
import os
import shlex
from collections.abc import Iterator
from typing import IO

from waypost._base.errors import SandboxLost, WaypostError, describe
from waypost._base.secrets import SHORTEST, Secrets
from waypost._runtimes.hosted.protocol import Runtime
from waypost._runtimes.interface import last_words

INSIDE = "/.waypost"  # waypost's own folder in the sandbox
_SAID = f"{INSIDE}/said"
_MOST_SAID_BYTES = 1 << 20


def keys_of(runtime: Runtime) -> dict[str, str]:
    """The service's keys that are set now, by the names of their variables."""
    values = {name: os.environ.get(name, "").strip() for name in runtime.credentials}
    return {name: value for name, value in values.items() if len(value) >= SHORTEST}


@contextlib.contextmanager
def failing_as(kind: type[WaypostError], runtime: Runtime, what: str, next_step: str) -> Iterator[None]:
    """The original error is dropped, since a client's may quote the request."""
    try:
        yield
    except Exception as error:
        said = describe(error, Secrets(keys_of(runtime)).hide).rstrip(".")
        if isinstance(error, WaypostError):
            raise kind(f"{said}.") from None
        raise kind(f"{what}: {said:.400}. {next_step}") from None


class Bounded(io.BytesIO):
    """Takes a download whose size the sandbox must not be free to choose."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def write(self, data: object) -> int:
        written = super().write(data)  # type: ignore[arg-type]
        if self.tell() > self._most:
            raise ValueError(f"its reply is over {self._most:,} bytes")
        return written


class Link:
    """The way to one sandbox. Every failure is a `SandboxLost`."""

    def __init__(self, runtime: Runtime, handle: str) -> None:
        self._runtime = runtime
        self._handle = handle

    def losing(self, doing: str) -> contextlib.AbstractContextManager[None]:
        what = f"The sandbox {self._handle} was lost while waypost tried to {doing}"
        return failing_as(SandboxLost, self._runtime, what, "Carry on from the last checkpoint.")

    def run(self, command: str) -> int:
        with self.losing("run a command"):
            code = self._runtime.run(self._handle, command)
        return 128 - code if code < 0 else code  # a death by a signal, as a shell gives it

    def upload(self, path: str, content: IO[bytes] | bytes) -> None:
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        file.seek(0)
        with self.losing("send a file"):
            self._runtime.upload(self._handle, path, file)

    def download(self, path: str, content: IO[bytes]) -> None:
        with self.losing("fetch a file"):
            self._runtime.download(self._handle, path, content)
        content.seek(0)

    def must(self, doing: str, *steps: str, also: int = 0) -> int:
        """Run the steps in turn. Their exit code must be 0, or `also`."""
        code = self.run(f"{{ {' && '.join(steps)}; }} 2>{_SAID}")
        if code in (0, also):
            return code
        said = Bounded(_MOST_SAID_BYTES)
        with contextlib.suppress(SandboxLost):
            self.download(_SAID, said)
        why = last_words(said.getvalue()) or f"exit code {code}, as when a command has removed {INSIDE} or a program"
        with self.losing(doing):
            raise OSError(why)


def verb(*words: object) -> str:
    """The shell line that calls a function of `inside.sh`."""
    return shlex.join(["/bin/sh", f"{INSIDE}/inside.sh", *map(str, words)])

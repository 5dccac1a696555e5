"""What a package implements to add a runtime. These names are public."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import IO, Protocol, runtime_checkable

from msgspec import Struct


class SandboxRequest(Struct, frozen=True, kw_only=True):
    """The sandbox that waypost asks a `Runtime` for. It holds no secret.

    Attributes:
        owner: Stands for the store that asks. It is also the label `waypost_owner`.
        labels: To keep with the sandbox, for `Runtime.find`. One of them is unique to this request.
        image: The OCI image to start from, or None for the service's default one.
        snapshot: An id from a `SnapshotRuntime`, to start from in place of `image`.
        network: Whether commands may reach the network. No other sandbox may reach this one either way.
        memory: The limit in bytes, or None for the service's default. Set only if `Runtime.limits` names it.
        cpus: The limit in CPUs, likewise.
        pids: The limit in processes, likewise.
        idle_seconds: The service is to end the sandbox by itself once nobody has used it for so long.
    """

    owner: str
    labels: dict[str, str]
    image: str | None = None
    snapshot: str | None = None
    network: bool = False
    memory: int | None = None
    cpus: float | None = None
    pids: int | None = None
    idle_seconds: int = 900


@runtime_checkable
class Runtime(Protocol):
    """A service that rents out sandboxes, in which it can run a command and move a file.

    Name your class in the entry point group `waypost.runtimes`. waypost makes it without arguments in each process,
    and calls it from several threads. It does the rest itself: output, input, time limits, secrets, the workspace
    and cleaning up. `waypost.testing.RuntimeConformance` tests the result.

    A method that cannot do its work raises any exception, once it has waited out what can be waited out, such as a
    rate limit. waypost then gives that sandbox up, and carries on from the last checkpoint in another.
    """

    @property
    def isolation(self) -> str:
        """What keeps a sandbox apart from others, in a few words. `doctor` and every verdict show it."""

    @property
    def limits(self) -> Sequence[str]:
        """Which of `memory`, `cpus` and `pids` it can enforce. waypost refuses the others."""

    @property
    def credentials(self) -> Sequence[str]:
        """The environment variables that hold the service's keys. Their values never enter a sandbox or an error."""

    def check(self, request: SandboxRequest) -> None:
        """Raise `RuntimeUnavailable`, naming the cause, if `create` could not give exactly that. Use no network."""

    def create(self, request: SandboxRequest) -> str:
        """Make one sandbox, wait until it takes commands, and return its id.

        If this raises, or the process is killed, waypost looks for the sandbox with `find` and destroys it.
        """

    def find(self, labels: Mapping[str, str]) -> Mapping[str, Mapping[str, str]]:
        """The sandboxes that have all these labels and have not ended, starting ones too: each id with its labels."""

    def is_running(self, sandbox: str) -> bool:
        """Whether the sandbox with that id takes commands."""

    def keep_alive(self, sandbox: str) -> None:
        """Start the sandbox's idle time afresh."""

    def run(self, sandbox: str, command: str) -> int:
        """Run a shell line at most once, as root and with the image's variables, and return its exit code.

        Wait for as long as it takes. Its output is not needed. A process that it leaves in a session of its own must
        live on. The line holds no secret, so it may be logged. It must start with no signal ignored, since a shell
        cannot undo that. If the signal N kills it, return 128 + N, or -N.
        """

    def upload(self, sandbox: str, path: str, content: IO[bytes]) -> None:
        """Write a file at an absolute `path`, whose folder exists. `content` is at its start, and can be large."""

    def download(self, sandbox: str, path: str, content: IO[bytes]) -> None:
        """Copy the file at an absolute `path` into `content`, which is empty and can seek."""

    def destroy(self, sandbox: str) -> None:
        """End the sandbox for good, in whatever state it is. It is no error if it has ended already."""


@runtime_checkable
class SnapshotRuntime(Runtime, Protocol):
    """A `Runtime` that can save a sandbox's disk. A baseline's files are then sent once, and not to each sandbox."""

    def snapshot(self, sandbox: str, owner: str, name: str) -> None:
        """Save the sandbox's disk under that `owner` and `name`, and wait until it is saved. The sandbox runs on."""

    def find_snapshot(self, owner: str, name: str) -> str | None:
        """The id of a whole snapshot with that `owner` and `name`, for `SandboxRequest.snapshot`. None if none."""

    def prune(self, owner: str, is_needed: Callable[[str], bool]) -> None:
        """Delete what is kept for `owner` and no longer needed.

        Args:
            owner: Whose snapshots and images to look at. Leave all others alone.
            is_needed: Takes a snapshot's name, or the `SandboxRequest.image` for which something was prepared.
        """

"""The sandbox `waypost` for Inspect AI, which loads this module by its entry point. Each sample is an episode."""

from __future__ import annotations

import errno
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from waypost._base.errors import SandboxGone, UsageError
from waypost._episodes.opening import open_episode
from waypost._episodes.owned import OwnedEpisode
from waypost._episodes.recipe import Recipe, read_recipe
from waypost._evals.harbor_images import Builder
from waypost._evals.planning import baseline_for
from waypost._evals.suite import HarborImage
from waypost._runs.api.store import Store
from waypost._runtimes import sandbox as runtimes
from waypost._runtimes.spec import WholeImage

__all__ = ["WaypostSandbox"]

T = TypeVar("T")

_BUILD_SECONDS = 3600
_FILE_SECONDS = 600
_CANNOT_EXECUTE = 126
_READ = 'cat -- "$0"'
_WRITE = 'mkdir -p -- "$(dirname -- "$0")" && cat >"$0"'
_FILE_ERRORS = {
    "permission denied": errno.EACCES,
    "read-only file system": errno.EACCES,
    "is a directory": errno.EISDIR,
    "no such file": errno.ENOENT,
    "not a directory": errno.ENOENT,
}
_building = threading.Lock()
_baselines: dict[str | None, str] = {}  # by config, from `task_init` to `task_cleanup`


async def _on_thread(work: Callable[[], T], *, abandon_on_cancel: bool = False) -> T:
    """With a limiter of its own: a sample's long command must not make other samples wait for a thread."""
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=abandon_on_cancel, limiter=anyio.CapacityLimiter(1))


def _build(config: str | None) -> str:
    """The name of the baseline that a config stands for."""
    if config is None:
        recipe = Recipe(name="inspect")
    elif config.lower().endswith(".toml"):
        recipe = read_recipe(config)
    elif config.startswith("image:") or Path(config).name == "Dockerfile":
        is_built = config.startswith("image:")
        image = HarborImage(
            context=None if is_built else Path(config).absolute().parent,
            prebuilt=config.removeprefix("image:") if is_built else "",
            build_seconds=_BUILD_SECONDS,
            recipe=Recipe(name="inspect", runtime="oci", workdir="", whole_image=WholeImage()),
        )
        recipe = Builder(str).recipe_for(image)
    elif config.endswith((".yaml", ".yml")):
        raise UsageError(f"waypost runs one sandbox for a sample, and reads no Compose file such as {config}.")
    else:
        return config
    with Store() as store:
        return str(baseline_for(store, recipe))


def _baseline(config: SandboxEnvironmentConfigType | None) -> str:
    if not isinstance(config, str | None):
        raise UsageError("The sandbox's config is not text. Name a baseline, its file, a Dockerfile or image:NAME.")
    with _building:
        if config not in _baselines:
            _baselines[config] = _build(config)
        return _baselines[config]


@sandboxenv(name="waypost")
class WaypostSandbox(SandboxEnvironment):
    """Name it in a task, as `sandbox="waypost"` or `sandbox=("waypost", CONFIG)`.

    Attributes:
        id: The id of the sample's episode, for `waypost log`.
    """

    def __init__(self, store: Store, episode: OwnedEpisode) -> None:
        super().__init__()
        self.id = episode.id
        self._store = store
        self._episode = episode

    @classmethod
    def config_files(cls) -> list[str]:
        """Those that Inspect looks for beside a task that names none."""
        return ["baseline.toml", "Dockerfile"]

    @classmethod
    def default_concurrency(cls) -> int:
        """Two samples for each core."""
        cores = os.cpu_count() or 1
        return 2 * cores

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Build the baseline of `config`, before any sample of `task_name` has its time counted."""
        await _on_thread(lambda: _baseline(config))

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        """Have a later run of `task_name` read `config` anew. Whatever `cleanup` is, sandboxes end with the process."""
        _baselines.clear()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Start an episode, named after `task_name`, on the baseline of `config`. `metadata` is not used."""

        def start() -> WaypostSandbox:
            baseline = _baseline(config)
            id = f"inspect.{re.sub(r'[^A-Za-z0-9_.-]', '-', task_name)[:64]}.{os.urandom(4).hex()}"
            store = Store()
            episode = open_episode(store, id, {}, baseline, start=False)
            sandbox = cls(store, episode)
            try:
                episode.own_network = True
                episode.start()
            except BaseException:
                sandbox._end()
                raise
            return sandbox

        return {"default": await _on_thread(start)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        """End the `environments`, whatever `task_name`, `config` and `interrupted` are. Their checkpoints stay."""
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await _on_thread(environment.as_type(cls)._end)  # noqa: SLF001 - an instance of this class

    def _end(self) -> None:
        with self._store, self._episode:
            self._episode.stop()
            self._episode.drop_files()

    async def _run(self, argv: list[str], **options: Any) -> runtimes.ExecResult:
        cancelled = threading.Event()
        try:
            result = await _on_thread(
                lambda: self._episode.exec(argv, give_up=cancelled.is_set, **options), abandon_on_cancel=True
            )
        except runtimes.NoSuchUser as error:
            raise SandboxUserUnsupportedError(str(error)) from None
        except SandboxGone as error:
            raise SandboxUnavailableError(str(error)) from None
        finally:
            cancelled.set()
        if result.code is None:
            raise TimeoutError(f"{argv[0]} was ended after {options['timeout']} s.")
        return result

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run `cmd` with `input`, `cwd`, `env`, `user` and `timeout` as Inspect means them, then checkpoint.

        Output over Inspect's limit loses its start. `timeout_retry` and `concurrency` have no effect.
        """
        result = await self._run(cmd, stdin=input or b"", cwd=cwd, env=env, user=user, timeout=timeout or None)
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        stdout = result.stdout[-most:].decode(errors="replace")
        stderr = result.stderr[-most:].decode(errors="replace")
        if result.code == _CANNOT_EXECUTE and f"{cmd[0]}: permission denied".lower() in stderr.lower():
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        assert result.code is not None
        return ExecResult(success=result.code == 0, returncode=result.code, stdout=stdout, stderr=stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        """Write `contents` to `file` as `user`, and make the folders above it."""
        _check(await self._run(_script(_WRITE, file), stdin=contents, user=user, timeout=_FILE_SECONDS), file)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        """Read `file` as `user`: as UTF-8 if `text`, and otherwise as bytes."""
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
        content = bytearray()

        def keep(data: bytes) -> None:
            content.extend(data)
            if len(content) > most:
                raise OutputLimitExceededError(limit, None)

        _check(await self._run(_script(_READ, file), on_stdout=keep, user=user, timeout=_FILE_SECONDS), file)
        return content.decode() if text else bytes(content)


def _script(script: str, file: str) -> list[str]:
    """With the system's own programs, whatever the image's PATH is, and their messages in English."""
    return ["/bin/sh", "-c", f"export LC_ALL=C PATH=/usr/bin:/bin; {script}", file]


def _check(result: runtimes.ExecResult, file: str) -> None:
    if result.code == 0:
        return
    said = result.stderr.decode(errors="replace").strip()
    for words, number in _FILE_ERRORS.items():
        if words in said.rpartition(": ")[2].lower():
            raise OSError(number, os.strerror(number), file)
    raise OSError(f"{file}: {said}")

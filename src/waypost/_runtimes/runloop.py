"""Runloop's devboxes, as a `Runtime`, through the official client.

The client's README says that it repeats a POST only after a 429. Its source repeats one after a timeout, a broken
connection or a 5xx too, and only `execute` has an id that makes that safe. So whatever costs money is ordered with the
client's retries off, and looked for by its labels before it is ordered again.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any, Literal, TypeVar

from waypost._base.errors import RuntimeUnavailable, install_advice
from waypost._base.retry import backoff
from waypost._runtimes.hosted.protocol import SandboxRequest
from waypost._runtimes.outages import outages

if TYPE_CHECKING:
    import httpx
    import runloop_api_client as sdk
    from runloop_api_client.types import BlueprintView, DevboxAsyncExecutionDetailView, DevboxSnapshotView
    from runloop_api_client.types.shared_params import LaunchParameters

T = TypeVar("T")
_Status = Literal[
    "scheduled", "queued", "provisioning", "initializing", "running", "suspending", "suspended", "resuming"
]

KEY = "RUNLOOP_API_KEY"
CAVEAT = "waypost has been tested against a stand-in for Runloop, and has not been run against the live service."
_OWNER = "waypost_owner"
_NAME = "waypost_name"
_STARTING: tuple[_Status, ...] = ("scheduled", "queued", "provisioning", "initializing")
# In the order of a devbox's life, so that one which moves on between two listings is still seen.
_NOT_ENDED: tuple[_Status, ...] = (*_STARTING, "running", "suspending", "suspended", "resuming")
_GIB = 1 << 30
_CPUS = (0.5, 1, *range(2, 17, 2))
_GIBS = (1, *range(2, 65, 2))
_PAGE = 1000
_HOLD_SECONDS = 25  # the longest that the service holds a request for a command
_RATE_LIMIT_SECONDS = 600
_START_SECONDS = 1800
_BUILD_SECONDS = 3600
_ORDERS = 4


class Runloop:
    """A `SnapshotRuntime`. Its methods are documented there."""

    isolation = "a Runloop devbox (microVM)"
    limits = ("memory", "cpus")
    credentials = (KEY,)
    caveat = CAVEAT

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clients: dict[tuple[str, str | None], tuple[sdk.Runloop, sdk.Runloop]] = {}

    def _both_clients(self) -> tuple[sdk.Runloop, sdk.Runloop]:
        key = _checked_key()
        import runloop_api_client as sdk

        url = os.environ.get("RUNLOOP_BASE_URL")
        with self._lock:
            if (key, url) not in self._clients:
                # The shared pools would be shared with forked processes too, and ignore the proxy variables.
                http = _noting_outages()
                client = sdk.Runloop(bearer_token=key, base_url=url, http_client=http)
                self._clients[key, url] = (client, client.with_options(max_retries=0, http_client=http))
            return self._clients[key, url]

    @property
    def _api(self) -> sdk.Runloop:
        return self._both_clients()[0]

    @property
    def _once(self) -> sdk.Runloop:
        """A client that repeats no request."""
        return self._both_clients()[1]

    def check(self, request: SandboxRequest) -> None:
        _size(request)
        if request.image and not re.fullmatch(r"[\w][\w./:@-]*", request.image, re.ASCII):
            raise RuntimeUnavailable(f"{request.image!r:.80} is not the name of an image. Correct `base`.")
        _checked_key()

    def create(self, request: SandboxRequest) -> str:
        from runloop_api_client import omit

        policy = self._policy(request.network)
        blueprint = self._blueprint(request.owner, request.image) if request.image and not request.snapshot else None
        launch: LaunchParameters = {
            "user_parameters": {"username": "root", "uid": 0},
            "network_policy_id": policy,
            "lifecycle": {"after_idle": {"idle_time_seconds": request.idle_seconds, "on_idle": "shutdown"}},
            **_size(request),
        }

        def order() -> str:
            return self._once.devboxes.create(
                name=f"waypost-{request.labels.get('waypost_run', 'sandbox')}",
                metadata=request.labels,
                launch_parameters=launch,
                blueprint_id=blueprint or omit,
                snapshot_id=request.snapshot or omit,
            ).id

        id, was_doubtful = _order(order, lambda: next(iter(self.find(request.labels)), None))
        try:
            self._wait_until_running(id, policy)
        finally:
            if was_doubtful:  # an earlier order may have landed late
                for twin in self.find(request.labels).keys() - {id}:
                    self.destroy(twin)
        return id

    def _wait_until_running(self, id: str, policy: str) -> None:
        for _ in _looks(_START_SECONDS, f"The devbox {id} did not start"):
            devbox = _patiently(lambda: self._api.devboxes.retrieve(id))
            if devbox.status not in _STARTING:
                break
        if devbox.status != "running":
            why = devbox.failure_reason or devbox.shutdown_reason or "no reason given"
            raise RuntimeUnavailable(f"The devbox {id} did not start: {devbox.status}, {why}. See Runloop's dashboard.")
        if devbox.launch_parameters.network_policy_id != policy:
            raise RuntimeUnavailable(f"The devbox {id} did not get its network policy. Ask Runloop why.")

    def _policy(self, network: bool) -> str:
        """One of two that all stores of an account share. Anyone there can edit one, so its rules are checked."""
        name = "waypost-network" if network else "waypost-no-network"

        def look() -> str | None:
            for policy in _patiently(lambda: list(self._api.network_policies.list(name=name, limit=_PAGE))):
                rules = policy.egress.to_dict()
                is_right = rules.get("allow_all") if network else "allow_all" in rules and not any(rules.values())
                if policy.name == name and is_right:
                    return policy.id
            return None

        return look() or _order(lambda: self._once.network_policies.create(name=name, allow_all=network).id, look)[0]

    def _blueprint(self, owner: str, image: str) -> str:
        def look() -> str | None:
            usable = [found for found in self._blueprints(owner) if found.status != "failed"]
            return next((found.id for found in usable if (found.metadata or {}).get(_NAME) == image), None)

        def order() -> str:
            labels = {_OWNER: owner, _NAME: image}
            return self._once.blueprints.create(
                name=f"waypost-{owner}", dockerfile=f"FROM {image}\n", metadata=labels
            ).id

        id = look() or _order(order, look)[0]
        for _ in _looks(_BUILD_SECONDS, f"The blueprint {id} was not built"):
            blueprint = _patiently(lambda: self._api.blueprints.retrieve(id))
            if blueprint.status == "build_complete":
                break
            if blueprint.status == "failed":
                raise RuntimeUnavailable(
                    f"Runloop could not build the image {image}: {blueprint.failure_reason}. "
                    f"Check that it is public, and read the logs of the blueprint {id}."
                )
        return id

    def _blueprints(self, owner: str) -> list[BlueprintView]:
        found = _patiently(lambda: list(self._api.blueprints.list(name=f"waypost-{owner}", limit=_PAGE)))
        return [one for one in found if one.state == "created" and (one.metadata or {}).get(_OWNER) == owner]

    def find(self, labels: Mapping[str, str]) -> dict[str, dict[str, str]]:
        """The service filters by status alone. Without that it would list every devbox that the account ever had."""
        found = {}
        for status in _NOT_ENDED:
            pages = self._api.devboxes.list
            for devbox in _patiently(lambda: list(pages(status=status, limit=_PAGE, include_total_count=False))):  # noqa: B023
                if labels.items() <= (devbox.metadata or {}).items():
                    found[devbox.id] = devbox.metadata
        return found

    def _status(self, id: str) -> str:
        client = self._api
        from runloop_api_client import NotFoundError

        try:
            return _patiently(lambda: client.devboxes.retrieve(id)).status
        except NotFoundError:
            return "shutdown"

    def is_running(self, sandbox: str) -> bool:
        return self._status(sandbox) == "running"

    def keep_alive(self, sandbox: str) -> None:
        self._api.devboxes.keep_alive(sandbox)

    def run(self, sandbox: str, command: str) -> int:
        devboxes = self._api.devboxes
        from uuid_utils import uuid7

        id = str(uuid7())  # the same for every try, so the command runs once
        execution = _patiently(
            lambda: devboxes.execute(sandbox, command=command, command_id=id, last_n="1", timeout=2 * _HOLD_SECONDS)
        )
        while execution.status != "completed":
            execution = self._wait_for(execution)
        if execution.exit_status is None:
            raise OSError("a command ended without an exit status")
        return execution.exit_status

    def _wait_for(self, execution: DevboxAsyncExecutionDetailView) -> DevboxAsyncExecutionDetailView:
        """The client's own way of waiting gives up after two minutes."""
        from runloop_api_client import APIConnectionError, APIStatusError

        try:
            return _patiently(
                lambda: self._once.devboxes.wait_for_command(
                    execution.execution_id,
                    devbox_id=execution.devbox_id,
                    statuses=["completed"],
                    last_n="1",
                    timeout_seconds=_HOLD_SECONDS,
                    timeout=2 * _HOLD_SECONDS,
                )
            )
        except APIStatusError as error:
            if error.status_code != 408 and error.status_code < 500:  # 408: it is still running
                raise
        except APIConnectionError:
            pass
        if not self.is_running(execution.devbox_id):
            raise OSError("the devbox has ended")
        executions = self._api.devboxes.executions
        return _patiently(
            lambda: executions.retrieve(execution.execution_id, devbox_id=execution.devbox_id, last_n="1")
        )

    def upload(self, sandbox: str, path: str, content: IO[bytes]) -> None:
        def send() -> None:
            content.seek(0)
            self._api.devboxes.upload_file(sandbox, path=path, file=(os.path.basename(path), content))

        _patiently(send)

    def download(self, sandbox: str, path: str, content: IO[bytes]) -> None:
        """The client does not repeat a reply that breaks off in its body."""
        devboxes = self._api.devboxes.with_streaming_response
        from httpx import TransportError

        def fetch() -> None:
            content.seek(0)
            content.truncate()
            with devboxes.download_file(sandbox, path=path) as response:
                for block in response.iter_bytes():
                    content.write(block)

        for _ in range(2):
            with contextlib.suppress(TransportError):
                return _patiently(fetch)
        return _patiently(fetch)

    def destroy(self, sandbox: str) -> None:
        client = self._api
        from runloop_api_client import APIStatusError

        try:
            _patiently(lambda: client.devboxes.shutdown(sandbox, force="true"))  # even while a snapshot is being made
        except APIStatusError:
            if self._status(sandbox) not in ("shutdown", "failure"):
                raise

    def snapshot(self, sandbox: str, owner: str, name: str) -> None:
        def order() -> str:
            labels = {_OWNER: owner, _NAME: name}
            return self._once.devboxes.snapshot_disk_async(sandbox, name=f"waypost-{name}", metadata=labels).id

        def look() -> str | None:
            return next((found.id for found in self._snapshots(owner) if found.source_devbox_id == sandbox), None)

        if problem := self._why_unusable(_order(order, look)[0]):
            raise RuntimeUnavailable(f"Runloop could not save the baseline: {problem}. Try again.")

    def _why_unusable(self, snapshot: str) -> str:
        """Waits for a snapshot that is being made. Empty if it is whole."""
        for _ in _looks(_BUILD_SECONDS, f"The snapshot {snapshot} was not made"):
            made = _patiently(lambda: self._api.devboxes.disk_snapshots.query_status(snapshot))
            if made.status != "in_progress":
                break
        return "" if made.status == "complete" else made.error_message or made.status

    def _snapshots(self, owner: str) -> list[DevboxSnapshotView]:
        """The client has no way to name the key of its `metadata[key]` filter."""
        pages = self._api.devboxes.disk_snapshots.list
        found = _patiently(lambda: list(pages(limit=_PAGE, extra_query={f"metadata[{_OWNER}]": owner})))
        return [snapshot for snapshot in found if (snapshot.metadata or {}).get(_OWNER) == owner]

    def find_snapshot(self, owner: str, name: str) -> str | None:
        named = [snapshot.id for snapshot in self._snapshots(owner) if snapshot.metadata.get(_NAME) == name]
        return next((id for id in named if not self._why_unusable(id)), None)

    def prune(self, owner: str, is_needed: Callable[[str], bool]) -> None:
        """Snapshots go first, since a blueprint that has one cannot be deleted."""
        for snapshot in self._snapshots(owner):
            if not is_needed(snapshot.metadata.get(_NAME, "")):
                _delete(self._api.devboxes.disk_snapshots.delete, snapshot.id)
        for blueprint in self._blueprints(owner):
            if blueprint.status == "failed" or not is_needed((blueprint.metadata or {}).get(_NAME, "")):
                _delete(self._api.blueprints.delete, blueprint.id)


def _noting_outages() -> httpx.Client:
    """An outage lasts from a request that fails or is put off until one that gets through."""
    import httpx
    from runloop_api_client import DefaultHttpxClient

    class Client(DefaultHttpxClient):
        def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
            began = time.monotonic()
            try:
                response = super().send(request, **options)
            except httpx.TransportError as error:
                outages.begin(self, began if isinstance(error, httpx.TimeoutException) else None)
                raise
            if response.status_code == 429 or response.status_code >= 500:
                outages.begin(self)
            else:
                outages.end(self)
            return response

    return Client()


def _checked_key() -> str:
    try:
        import runloop_api_client  # noqa: F401
    except ImportError:
        raise RuntimeUnavailable(f"The runtime runloop needs Runloop's client. {install_advice('runloop')}") from None
    key = os.environ.get(KEY, "").strip()
    if not key:
        raise RuntimeUnavailable(f"{KEY} is not set. Make a key in Runloop's dashboard, and set that variable to it.")
    if not re.fullmatch(r"[!-~]+", key):
        raise RuntimeUnavailable(f"{KEY} holds a space or a character that no key has. Set it to the key alone.")
    return key


def _size(request: SandboxRequest) -> LaunchParameters:
    """A limit is met exactly or refused. One that is not set is the least that goes with the other."""
    if request.memory is None and request.cpus is None:
        return {}
    for gibs, cpus in itertools.product(_GIBS, _CPUS):
        if request.memory in (None, gibs * _GIB) and request.cpus in (None, cpus) and 2 <= gibs / cpus <= 8:
            return {"resource_size_request": "CUSTOM_SIZE", "custom_cpu_cores": cpus, "custom_gb_memory": gibs}
    asked = [] if request.memory is None else [f"the memory limit {request.memory / _GIB:g}G"]
    asked += [] if request.cpus is None else [f"the cpus limit {request.cpus:g}"]
    raise RuntimeUnavailable(
        f"Runloop has no devbox with {' and '.join(asked)}. Choose cpus of 0.5, 1 or an even number up to 16, and "
        "memory of 1G or an even number up to 64G, with 2G to 8G for each CPU."
    )


def _looks(seconds: float, failure: str) -> Iterator[None]:
    """For a loop that polls, less and less often."""
    deadline = time.monotonic() + seconds
    for count in itertools.count(1):
        yield
        if time.monotonic() > deadline:
            raise RuntimeUnavailable(f"{failure} in {seconds:g} s. See Runloop's dashboard.")
        time.sleep(backoff(count, first=0.1, longest=3, jitter=True))


def _patiently(call: Callable[[], T]) -> T:
    """Wait out a rate limit that outlasts the client's five retries. A request that got a 429 was not acted on."""
    from runloop_api_client import AuthenticationError, RateLimitError

    deadline = time.monotonic() + _RATE_LIMIT_SECONDS
    refusals = 0
    while True:
        try:
            return call()
        except AuthenticationError:
            raise RuntimeUnavailable(f"Runloop refused the key in {KEY}. Set it to a valid one.") from None
        except RateLimitError as error:
            refusals += 1
            pause = backoff(refusals, first=1, longest=60, jitter=True)
            with contextlib.suppress(ValueError):
                pause = max(0.01, float(error.response.headers.get("retry-after", "")))
            if time.monotonic() + pause > deadline:
                raise
            time.sleep(pause)


def _order(order: Callable[[], str], look: Callable[[], str | None]) -> tuple[str, bool]:
    """The id of what was ordered, and whether an order's outcome was unknown on the way."""
    from runloop_api_client import APIConnectionError, APIStatusError

    tries = 0
    while True:
        tries += 1
        try:
            return _patiently(order), tries > 1
        except (APIConnectionError, APIStatusError) as error:
            is_refused = isinstance(error, APIStatusError) and error.status_code < 500 and error.status_code != 408
            if is_refused or tries == _ORDERS:
                raise
        time.sleep(backoff(tries, first=0.5, jitter=True))
        if landed := look():
            return landed, True


def _delete(delete: Callable[[str], object], id: str) -> None:
    from runloop_api_client import NotFoundError

    with contextlib.suppress(NotFoundError):  # another `gc` was quicker
        _patiently(lambda: delete(id))

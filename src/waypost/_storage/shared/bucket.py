"""S3-compatible storage. The endpoint, region and credentials come from the usual `AWS_` variables."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from obstore import exceptions
from obstore.store import S3Store

from waypost._base.errors import WaypostError
from waypost._storage.shared.outage import Outage

T = TypeVar("T")

_OPTIONS = {
    "AWS_ENDPOINT_URL": "endpoint",
    "AWS_ENDPOINT_URL_S3": "endpoint",
    "AWS_ACCESS_KEY_ID": "access_key_id",
    "AWS_SECRET_ACCESS_KEY": "secret_access_key",
}
_REFUSED = re.compile(r"status code: (?!408|429)([34]\d\d|501)\b")
# Worth another try whatever their status: what AWS's SDKs count as transient or as throttling, and S3's conflicts.
_TRANSIENT_CODES = {
    "BadDigest",
    "BandwidthLimitExceeded",
    "ConditionalRequestConflict",
    "IDPCommunicationError",
    "InternalError",
    "LimitExceededException",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
}


class Bucket:
    """Its keys begin with the store's identity, so that `gc` never meets another store's packs."""

    def __init__(self, url: str, identity: str, patience: float, variables: Mapping[str, str] = os.environ) -> None:
        self._url = url
        self._identity = identity
        self._variables = variables
        self._outage = Outage(f"the bucket {url}", patience)
        self._client: S3Store | None = None

    def _connect(self) -> S3Store:
        given = self._variables
        config: Any = {option: given[name] for name, option in _OPTIONS.items() if given.get(name)}
        # The retries are ours, because a wait inside the client cannot be interrupted.
        return S3Store.from_url(
            f"{self._url}/{self._identity}",
            config=config,
            client_options={"allow_http": True} if config.get("endpoint", "").startswith("http://") else {},
            retry_config={"max_retries": 0},
        )

    def _ask(self, request: Callable[[S3Store], T]) -> T:
        """Every request can be made twice."""
        while True:
            began = time.monotonic()
            try:
                self._client = self._client or self._connect()
                answer = request(self._client)
            except (exceptions.BaseError, OSError, ValueError) as error:
                text = str(error)
                code = _error_code(text)
                is_refusal = not isinstance(error, exceptions.GenericError) or _REFUSED.search(text)
                if is_refusal and code not in _TRANSIENT_CODES:
                    raise WaypostError(
                        f"The bucket {self._url} refused: {code or _gist(text)}. "
                        "Check that it exists, and the AWS_ variables."
                    ) from None
                self._outage.wait(f"{_gist(text)} ({code})" if code else _gist(text), began)
            else:
                self._outage.end()
                return answer

    def check(self) -> None:
        """Raise unless an object can be written and deleted."""
        name = f"check-{os.urandom(8).hex()}"
        self.put(name, b"waypost")
        self.delete(name)

    def put(self, name: str, data: bytes) -> None:
        """Write an object whole."""
        self._ask(lambda client: client.put(name, data, use_multipart=False))

    def get(self, name: str) -> bytes | None:
        """A whole object, or None if there is none of that name."""

        def fetch(client: S3Store) -> bytes | None:
            try:
                return bytes(client.get(name).bytes())
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):  # more likely the wrong endpoint than damage
                    raise
                return None

        return self._ask(fetch)

    def delete(self, name: str) -> None:
        """Remove an object, if it exists."""

        def remove(client: S3Store) -> None:
            with contextlib.suppress(FileNotFoundError):
                client.delete(name)

        self._ask(remove)

    def sizes(self) -> dict[str, int]:
        """The size of each of this store's objects, by name."""
        return self._ask(lambda client: {found["path"]: found["size"] for page in client.list() for found in page})


def _error_code(text: str) -> str:
    """From the response's body or, for a deletion, from the entry for its key."""
    found = re.search(r"<Code>(\w+)</Code>|\(code: (\w+)\)", text)
    return (found[1] or found[2]) if found else ""


def _gist(text: str) -> str:
    """The client's first line, without the endpoint's password or any response body, which can quote credentials."""
    line = re.sub(r"(?<=://)\S*@", "", text.strip().partition("\n")[0])
    return line.partition("<")[0].rstrip(":. ")[:300]

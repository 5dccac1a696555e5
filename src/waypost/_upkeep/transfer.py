"""The files of `export` and `import`."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from waypost._base.errors import UsageError, warn
from waypost._base.machine import private_opener, sync, sync_folder
from waypost._base.secrets import Secrets
from waypost._base.text import decode_typed, name_some
from waypost._storage import Storage
from waypost._storage.blobs import Batch
from waypost._upkeep import archive, json_checkpoint, lock
from waypost._upkeep.run_import import MALFORMED, Refused, install


class NotOurs(UsageError):
    """The file is neither an archive nor a checkpoint in JSON. It may be another program's transcript."""


@contextlib.contextmanager
def new_file(path: str | os.PathLike[str], *, overwrite: bool) -> Iterator[BinaryIO]:
    """A private file that appears under its name only once it is whole."""
    target = Path(os.path.realpath(path))
    if target.exists() and not (overwrite and target.is_file()):
        step = "Choose another name, or overwrite it (--force)" if target.is_file() else "Name a file"
        raise UsageError(f"{path} already exists. {step}.")
    partial = target.with_name(f".waypost-{os.urandom(4).hex()}.partial")
    try:
        with open(partial, "xb", opener=private_opener) as file:
            yield file
            file.flush()
            sync(file.fileno())
        os.rename(partial, target)
        sync_folder(target.parent)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def import_run(
    storage: Storage, secrets: Secrets, path: str | os.PathLike[str], name: Callable[[str], str], max_bytes: int | None
) -> str:
    """`name` is given the id that the file suggests, and returns the one to use."""
    batch = Batch(storage.blobs)
    limit = max_bytes or archive.MAX_BYTES
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            size = status.st_size if stat.S_ISREG(status.st_mode) else 0
            start = file.read(len(archive.MAGIC))
            if start != archive.MAGIC:
                suggested, arrivals = json_checkpoint.read(_read_json(file, path, start, size, limit), secrets)
                id = name(suggested)
                install(storage, id, arrivals, batch)
                return id
            if size > limit:
                raise archive.too_large("is", limit)
            reader = archive.Reader(file, limit)
            id = name(reader.id)
            with lock.alone(storage):
                install(storage, id, reader.read(batch), batch)
            if reader.disarmed:
                warn(f"Switched off what could run code by itself, in {name_some(reader.disarmed)}.")
            return id
    except Refused as refusal:
        batch.discard()
        if isinstance(refusal, archive.TooLarge):
            step = "Pass a larger --max-size if you trust it"
        else:
            step = "Correct it, or export the run again"
        raise UsageError(f"{path} {refusal}, so nothing was imported. {step}.") from None
    except UsageError:
        batch.discard()
        raise
    except OSError as error:
        batch.discard()
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _read_json(file: BinaryIO, path: str | os.PathLike[str], start: bytes, size: int, limit: int) -> Any:
    limit = min(limit, json_checkpoint.MAX_BYTES)
    data = start + file.read(limit) if size <= limit else b""
    if max(size, len(data)) > limit:
        raise UsageError(f"{path} is not a waypost archive, and is over the limit of {limit} bytes for JSON. Check it.")
    try:
        found = json.loads(decode_typed(data), object_hook=json_checkpoint.from_json)
    except MALFORMED as error:
        problem = f"{error.msg} at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else "unreadable"
        raise NotOurs(f"{path} is neither a waypost archive nor JSON ({problem}). Export the run again.") from None
    if not json_checkpoint.is_document(found):
        raise NotOurs(f"{path} is JSON, but has no conversation_history. Give a file from `waypost export`.")
    return found

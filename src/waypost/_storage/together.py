"""Committing several runs' checkpoints with one sync."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from waypost._storage import Storage


class Write(Struct, eq=False):
    """The statements of one commit, and afterwards why it failed, if it did."""

    statements: Callable[[], None]
    error: BaseException | None = None


def commit_together(storage: Storage, writes: list[Write], before_sync: Callable[[], None]) -> None:
    """Each write ends up on disk, or else has its `error`. One that is refused does not take the others with it.

    `before_sync` is called as late as possible before each wait for the disk.
    """

    def run_all() -> None:
        for write in left:
            try:
                write.statements()
            except BaseException as error:
                write.error = error
                raise

    def fill_transaction() -> None:
        run_all()
        before_sync()

    left = writes
    while left:
        try:
            if len(left) == 1:  # it commits by itself
                before_sync()
                run_all()
            else:
                storage.transaction(fill_transaction)
            return
        except BaseException as error:
            if not any(write.error for write in left):  # the transaction itself could not begin or commit
                for write in left:
                    write.error = error
            left = [write for write in left if not write.error]

"""The statements of everyday calls are compiled once."""

import apsw

from waypost._runs.access import storage_of


def test_sqlite_compiles_no_statement_again(store):
    with store.run("r", goal="Go.") as run:
        first = run.checkpoint()

        def everyday(number):
            store.fork("r", at=first, new_id=f"fork-{number}")
            storage_of(store).inbox.waiting(number)

        compiled = []
        connection = storage_of(store).catalog.db._connection
        connection.authorizer = lambda *what: compiled.append(what) or apsw.SQLITE_OK  # asked only while compiling
        everyday(1)
        assert compiled
        compiled.clear()
        everyday(2)
        assert compiled == []

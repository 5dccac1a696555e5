import tempfile
from pathlib import Path

import pytest

from support.tools import missing
from waypost._fleet.servers import Servers, find_program


@pytest.fixture(scope="module")
def postgres_server():
    """The URL of a PostgreSQL server on loopback."""
    if not find_program("postgres"):
        missing("postgres is not installed: see .ci/setup.d/fleet.sh")
    with tempfile.TemporaryDirectory(prefix="waypost-servers-") as folder:
        Path(folder).chmod(0o711)  # PostgreSQL runs as another user if the tests run as root
        servers = Servers(Path(folder))
        try:
            servers.start("postgres")
            yield servers.database_url
        finally:
            servers.stop(crash=True)

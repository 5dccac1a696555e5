"""The limits that a hosted PostgreSQL sets on a role, and the errors that S3 gives under load."""

import os
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pytest

import waypost
from support.tools import wait_until
from waypost._storage.shared.bucket import Bucket
from waypost.testing import Reply, ScriptedModel


@pytest.fixture
def admin(postgres, servers):
    with psycopg.connect(servers.database_url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def role(admin):
    name = f"role_{os.urandom(6).hex()}"
    admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'password'")
    admin.execute(f"GRANT CREATE ON DATABASE {admin.info.dbname} TO {name}")
    return name


def url_of(admin, role):
    return f"postgresql://{role}:password@127.0.0.1:{admin.info.port}/{admin.info.dbname}"


@waypost.tool
def pay() -> str:
    """Pay."""
    return "paid"


def play(store, id):
    model = ScriptedModel([Reply("", [("pay", {})])] * 4 + ["over"])
    return waypost.Agent(model, tools=[pay], store=store).run(id, goal="Pay.").answer


def test_many_runs_take_turns_with_one_connection(admin, role):
    admin.execute(f"ALTER ROLE {role} CONNECTION LIMIT 1")
    with waypost.Store(f"{url_of(admin, role)}?schema={role}&patience=10") as store, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda number: play(store, f"r{number}"), range(8))) == ["over"] * 8


def test_the_first_connection_waits_for_room(admin, role, monkeypatch):
    admin.execute(f"ALTER ROLE {role} CONNECTION LIMIT 1")
    other = psycopg.connect(url_of(admin, role))
    with pytest.raises(waypost.WaypostError, match="too many connections"):
        waypost.Store(f"{url_of(admin, role)}?schema={role}&patience=0.1")
    connect = psycopg.connect

    def connect_then_make_room(**options):
        try:
            return connect(**options)
        finally:
            other.close()

    monkeypatch.setattr(psycopg, "connect", connect_then_make_room)
    with waypost.Store(f"{url_of(admin, role)}?schema={role}") as store:
        assert play(store, "r") == "over"


def test_a_wait_outlasts_a_statement_timeout_and_a_cancellation(admin, role):
    admin.execute(f"ALTER ROLE {role} SET statement_timeout = '200ms'")
    gate = f"{zlib.crc32(role.encode()) >> 1}, 0"
    cancel = (
        f"SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE usename = '{role}' "
        "AND wait_event_type = 'Lock' AND clock_timestamp() - query_start > '400ms'"
    )
    with waypost.Store(f"{url_of(admin, role)}?schema={role}") as store, ThreadPoolExecutor(1) as pool:
        admin.execute(f"SELECT pg_advisory_lock({gate})")
        answer = pool.submit(play, store, "r")
        try:
            wait_until(lambda: admin.execute(cancel).fetchall())
        finally:
            admin.execute(f"SELECT pg_advisory_unlock({gate})")
        assert answer.result() == "over"


@pytest.fixture
def failing_once():
    """`failing_once(status, code)` gives a bucket whose first upload gets that error, and the list of its uploads."""
    errors = []
    uploads = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["content-length"])))
            status, body = errors.pop() if errors else (200, b"")
            self.send_response(status)
            self.send_header("etag", '"1"')
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def bucket(status, code):
        errors.append((status, f"<Error><Code>{code}</Code></Error>".encode()))
        variables = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "placeholder")
        variables["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
        return Bucket("s3://bucket", "id", 30, variables), uploads

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield bucket
        server.shutdown()


@pytest.mark.parametrize(
    "error",
    [(400, "RequestTimeout"), (403, "RequestThrottled"), (409, "OperationAborted"), (429, "Busy"), (503, "SlowDown")],
    ids=str,
)
def test_a_transient_error_of_the_bucket_is_retried(error, failing_once):
    bucket, uploads = failing_once(*error)
    bucket.put("pack", b"data")
    assert uploads == [b"data"] * 2


@pytest.mark.parametrize(
    "error",
    [(400, "InvalidArgument"), (403, "AccessDenied"), (405, "MethodNotAllowed"), (501, "NotImplemented")],
    ids=str,
)
def test_a_refusal_of_the_bucket_is_not(error, failing_once):
    bucket, uploads = failing_once(*error)
    with pytest.raises(waypost.WaypostError, match=f"refused: {error[1]}"):
        bucket.put("pack", b"data")
    assert len(uploads) == 1

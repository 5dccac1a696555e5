"""PostgreSQL, an S3 server and Temporal's development server on loopback, for development and tests."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import pwd
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from waypost._base.errors import UsageError, WaypostError, describe
from waypost._base.machine import private_opener
from waypost._storage.shared.bucket import Bucket

LOOPBACK = "127.0.0.1"
PROGRAMS = {"postgres": "postgresql", "weed": "seaweedfs", "temporal": "temporalio-cli"}  # with conda-forge's names
_WEED_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
_START_SECONDS = 180


def find_program(name: str) -> str | None:
    """The path of a server's program, or None if it is not installed."""
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    folders = [os.environ.get("WAYPOST_SERVERS_PATH"), os.environ.get("PATH"), *debian]
    return shutil.which(name, path=os.pathsep.join(filter(None, folders)))


def _program(name: str) -> str:
    if found := find_program(name):
        return os.path.realpath(found)
    raise UsageError(
        f"The program {name} is not installed. Install {PROGRAMS[name]} (conda-forge has it), "
        "and put its folder in PATH or WAYPOST_SERVERS_PATH."
    )


def _free_ports(count: int) -> list[int]:
    """Below the range that outgoing connections use, so that none takes a port while its server restarts."""
    ports: set[int] = set()
    while len(ports) < count:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((LOOPBACK, 10_000 + int.from_bytes(os.urandom(2)) % 20_000))
            ports.add(probe.getsockname()[1])
    return list(ports)


class Servers:
    """Their data, ports and random password stay in `folder`, so a second start finds the same store."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.folder.mkdir(0o711, parents=True, exist_ok=True)
        file = self.folder / "servers.json"
        if not file.exists():
            if any(self.folder.iterdir()):
                raise UsageError(f"{folder} is not empty. Name a new folder for the servers' data.")
            names = ["postgres", "temporal", *_WEED_PORTS]
            ports = dict(zip(names, _free_ports(len(names)), strict=True))
            self.write_private(file.name, json.dumps({"password": os.urandom(16).hex(), "ports": ports}))
        try:
            settings = json.loads(file.read_bytes())
            self.password = str(settings["password"])
            self.ports = dict(settings["ports"])
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{file} is not as waypost wrote it. Name another folder.") from None

    def write_private(self, name: str, text: str) -> Path:
        """Write a file in the folder that only this user can read."""
        with open(self.folder / name, "w", opener=private_opener) as file:
            file.write(text)
        return self.folder / name

    @property
    def database_url(self) -> str:
        """PostgreSQL's URL, with its password."""
        return f"postgresql://waypost:{self.password}@{LOOPBACK}:{self.ports['postgres']}/postgres"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point waypost at these servers."""
        return {
            "WAYPOST_STORE": f"{self.database_url}?bucket=s3://waypost",
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "waypost",
            "AWS_SECRET_ACCESS_KEY": self.password,
            "AWS_REGION": "us-east-1",
            "TEMPORAL_ADDRESS": f"{LOOPBACK}:{self.ports['temporal']}",
        }

    def start(self, *names: str) -> None:
        """Start the named `PROGRAMS`, and return once they answer."""
        programs = {name: _program(name) for name in names}
        launchers = {"postgres": self._postgres, "weed": self._weed, "temporal": self._temporal}
        for name in names:
            port = self.ports["s3.port" if name == "weed" else name]
            with socket.socket() as probe:
                if not probe.connect_ex((LOOPBACK, port)):
                    raise UsageError(f"Port {port} is in use. Stop the servers of {self.folder}, or name a new folder.")
        checks = {name: launchers[name](program) for name, program in programs.items()}
        for name, check in checks.items():
            self._await(name, check)

    def stop(self, *names: str, crash: bool = False) -> None:
        """Stop the named servers, or all. With `crash` they get no time to tidy up."""
        stopping = {name: self.processes.pop(name) for name in names or list(self.processes)}
        for name, process in stopping.items():
            abrupt = signal.SIGQUIT if name == "postgres" else signal.SIGKILL
            # SeaweedFS takes over half a minute to stop, and has written whatever it acknowledged.
            process.send_signal(abrupt if crash or name == "weed" else signal.SIGINT)
        for process in stopping.values():
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        if "weed" in stopping:
            for part in ("master", "volume", "filer", "s3"):  # it has no option to move these
                with contextlib.suppress(OSError):
                    os.unlink(f"/tmp/seaweedfs-{part}-grpc-{self.ports[f'{part}.port.grpc']}.sock")

    def _launch(self, name: str, *words: object, **options: Any) -> subprocess.Popen[bytes]:
        with open(self.folder / f"{name}.log", "ab", opener=private_opener) as log:
            process = subprocess.Popen(
                list(map(str, words)),
                cwd=self.folder,
                env={"PATH": os.environ.get("PATH", ""), "HOME": str(self.folder), "LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
        self.processes[name] = process
        return process

    def failure(self, name: str, what: str = "has stopped") -> WaypostError:
        """The error to show for a server, which names its log."""
        return WaypostError(f"The server {name} {what}. Read {self.folder / name}.log.")

    def _await(self, name: str, check: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.processes[name].poll() is None:
            try:
                check()
                return
            except Exception as error:
                if time.monotonic() > deadline:
                    raise self.failure(name, f"does not answer ({describe(error)})") from None
                time.sleep(0.2)
        raise self.failure(name)

    def _postgres(self, program: str) -> Callable[[], object]:
        import psycopg

        data = self.folder / "postgres"
        user = self._postgres_user()
        if not (data / "PG_VERSION").exists():
            data.mkdir(0o700, exist_ok=True)
            secret = self.write_private("password", self.password)
            if user:
                for path in (data, secret):
                    os.chown(path, user["user"], user["group"])
            options = ["-D", data, "-U", "waypost", "-E", "UTF8", "-A", "scram-sha-256", "--pwfile", secret]
            failed = self._launch("postgres", Path(program).with_name("initdb"), *options, **user).wait()
            secret.unlink()
            if failed:
                raise self.failure("postgres", "could not make its database")
        port = self.ports["postgres"]
        self._launch("postgres", program, "-D", data, "-h", LOOPBACK, "-p", port, "-k", "", **user)
        return lambda: psycopg.connect(self.database_url, connect_timeout=5).close()

    def _postgres_user(self) -> dict[str, Any]:
        """PostgreSQL does not run as root."""
        if os.geteuid():
            return {}
        if closed := [path for path in (self.folder, *self.folder.parents) if not path.stat().st_mode & 0o001]:
            raise UsageError(
                f"PostgreSQL does not run as root, and other users cannot enter {closed[0]}. Name another folder."
            )
        nobody = pwd.getpwnam("nobody")
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def _weed(self, program: str) -> Callable[[], object]:
        data = self.folder / "weed"
        data.mkdir(0o700, exist_ok=True)
        keys = {"accessKey": "waypost", "secretKey": self.password}
        identity = {"name": "waypost", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
        config = self.write_private("s3.json", json.dumps({"identities": [identity]}))
        self._launch(
            *("weed", program, "server", "-s3", f"-dir={data}", f"-s3.config={config}", "-master.telemetry=false"),
            *(f"-{option}={LOOPBACK}" for option in ("ip", "ip.bind", "s3.ip.bind")),
            *(f"-{name}={self.ports[name]}" for name in _WEED_PORTS),
            *("-s3.port.iceberg=0", "-filer.localSocket=weed/filer.sock", "-s3.localSocket=weed/s3.sock"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=100", "-volume.preStopSeconds=0"),
            *("-master.peers=none", "-volume.minFreeSpace=100MiB"),
        )
        return Bucket("s3://waypost", "servers", 0, self.environment).check  # an admin's first write makes the bucket

    def _temporal(self, program: str) -> Callable[[], object]:
        data = self.folder / "temporal"
        data.mkdir(0o700, exist_ok=True)
        port = self.ports["temporal"]
        options = ["--headless", "--ip", LOOPBACK, "--port", port, "--db-filename", data / "temporal.db"]
        self._launch("temporal", program, "server", "start-dev", *options)

        def check() -> None:
            import asyncio

            from temporalio.client import Client

            async def ask() -> None:
                await (await Client.connect(f"{LOOPBACK}:{port}")).count_workflows()

            socket.create_connection((LOOPBACK, port), 5).close()
            asyncio.run(ask())

        return check

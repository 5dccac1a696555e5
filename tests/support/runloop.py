"""A stand-in for Runloop's API on loopback, for the real client. Its devboxes are bubblewrap machines.

Requests are checked against the client's parameter types, and replies are built from its models. Where the service's
documents leave room, it takes the awkward reading: pages are short, output is cut, nothing is ready at once, the user
is not root unless asked for, and a repeated order makes a second devbox.
"""

import collections.abc
import email.parser
import email.policy
import json
import re
import secrets
import socket
import subprocess
import tempfile
import threading
import time
import typing
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import typing_extensions
from runloop_api_client import types
from runloop_api_client.types import devboxes as devbox_types

from support import machines

KEY = "ak_stand_in_0123456789abcdef"
PAGE = 2  # whatever `limit` asks for
HOLD_SECONDS = 1.0  # for a command, where the service holds a request for up to 25
OUTPUT_BYTES = 200
STARTING = ("provisioning", "initializing")
ENDED = ("shutdown", "failure")


class Refusal(Exception):
    def __init__(self, status, message, headers=None):
        self.status, self.message, self.headers = status, message, headers or {}


class HangUp(Exception):
    """The connection is closed with no reply."""


def check(value, kind, where="the request"):
    """Raises unless `value` is what the client's type `kind` describes, with no key that it lacks."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        fields = typing_extensions.get_type_hints(kind, include_extras=True)
        required = {name for name, hint in fields.items() if typing.get_origin(hint) is typing.Required}
        if not isinstance(value, dict) or not required <= value.keys() <= fields.keys():
            raise Refusal(400, f"{where} has the wrong keys: {value}")
        for name, item in value.items():
            check(item, fields[name], name)
    elif origin in (typing.Required, typing.Annotated):
        check(value, arguments[0], where)
    elif origin is typing.Union:
        if value is not None:
            check(value, arguments[0], where)
    elif origin is dict:
        for item in value.values():
            check(item, arguments[1], where)
    elif origin in (list, collections.abc.Sequence):
        for item in value:
            check(item, arguments[0], where)
    elif value not in arguments if origin is typing.Literal else type(value) not in (kind, {float: int}.get(kind)):
        raise Refusal(400, f"{where} is {value!r}, which is no {kind}")


def check_size(launch):
    if launch.get("resource_size_request") == "CUSTOM_SIZE":
        cpus, memory = launch["custom_cpu_cores"], launch["custom_gb_memory"]
        are_sizes = (cpus in (0.5, 1) or cpus % 2 == 0) and (memory == 1 or memory % 2 == 0)
        if not (are_sizes and cpus <= 16 and memory <= 64 and 2 <= memory / cpus <= 8):
            raise Refusal(400, "There is no such size")
    elif "custom_cpu_cores" in launch or "custom_gb_memory" in launch:
        raise Refusal(400, "A custom size needs CUSTOM_SIZE")


def now_ms():
    return int(time.time() * 1000)


@dataclass
class Devbox:
    id: str
    asked: dict
    layers: list
    folder: object
    blueprint: str | None
    status: str = "provisioning"
    reason: str | None = None
    pid: int = 0
    used: float = field(default_factory=time.monotonic)
    commands: dict = field(default_factory=dict)
    lock: object = field(default_factory=threading.Lock)

    @property
    def labels(self):
        return self.asked.get("metadata", {})

    @property
    def launch(self):
        return self.asked.get("launch_parameters", {})

    @property
    def is_root(self):
        return self.launch.get("user_parameters") == {"username": "root", "uid": 0}

    def start(self, *words, **options):
        home = "/root" if self.is_root else "/home/user"
        try:
            return machines.enter(self.folder, self.pid, words, home=home, **options)
        except ProcessLookupError:
            raise Refusal(400, "The devbox is not running") from None


@dataclass
class Request:
    """One that was served. `size` counts both directions, headers too."""

    name: str
    body: dict
    size: int = 0


class StandIn:
    """`before[name]` and `after[name]` are lists of functions, each used once, that interfere with a kind of request.

    One that returns `AGAIN` stays for the next request. One in `after` may return another reply.
    """

    AGAIN = object()

    def __init__(self):
        # In memory, since an overlay on a disk syncs each file that it copies up, and the whole disk at its end.
        self.folder = Path(tempfile.mkdtemp(prefix="stand-in-", dir="/dev/shm"))
        self.image = machines.make_image(self.folder / "image")
        self.devboxes, self.snapshots, self.blueprints, self.policies = {}, {}, {}, {}
        self.requests, self.rejections = [], []
        self.before, self.after = {}, {}
        self.boot_seconds = 0.0
        self._booter = ThreadPoolExecutor(1)  # a machine dies with the thread that started it
        self._closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (Handler,), {"service": self}))
        self._server.handle_error = lambda *_: None  # clients are killed on purpose
        self.env = {"RUNLOOP_BASE_URL": f"http://127.0.0.1:{self._server.server_port}", "RUNLOOP_API_KEY": KEY}
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        threading.Thread(target=self._end_the_idle, daemon=True).start()

    def close(self):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        for devbox in self.running():
            self.end(devbox)
        self._booter.shutdown()
        machines.remove(self.folder)

    def running(self):
        """The devboxes that cost money."""
        return [devbox for devbox in list(self.devboxes.values()) if devbox.status not in ENDED]

    def count(self, name):
        return sum(request.name == name for request in self.requests)

    def end(self, devbox, reason="api_shutdown"):
        with devbox.lock:
            if devbox.status not in ENDED:
                devbox.status, devbox.reason = "shutdown", reason
                if devbox.pid:
                    machines.halt(devbox.folder, devbox.pid)

    def evict(self):
        for devbox in self.running():
            self.end(devbox, "ttl_expired")

    def _end_the_idle(self):
        while not self._closing.wait(0.1):
            for devbox in self.running():
                idle = devbox.launch.get("lifecycle", {}).get("after_idle")
                if idle and devbox.status == "running" and time.monotonic() > devbox.used + idle["idle_time_seconds"]:
                    self.end(devbox, "idle")

    def _boot(self, devbox):
        with devbox.lock:
            if devbox.status not in ENDED:
                devbox.status = "initializing"
                devbox.pid = machines.boot(devbox.folder, devbox.layers, is_root=devbox.is_root)
                devbox.status, devbox.used = "running", time.monotonic()

    def interfere(self, hooks, name, *arguments):
        """The first hook's answer, if there is one."""
        if waiting := hooks.get(name):
            hook = waiting.pop(0)
            answer = hook(*arguments)
            if answer is not self.AGAIN:
                return answer
            waiting.insert(0, hook)
        return None

    def _found(self, table, id):
        if id not in table:
            raise Refusal(404, f"There is no {id}")
        return table[id]

    def _in_use(self, id):
        devbox = self._found(self.devboxes, id)
        if devbox.status != "running":
            raise Refusal(400, f"The devbox is {devbox.status}")
        devbox.used = time.monotonic()
        return devbox

    def _page(self, items, query, kind):
        """`items` are all, each with whether it passes the filters."""
        numbers = {key: json.loads(query[key]) for key in ("limit", "include_total_count") if key in query}
        check({key: value for key, value in query.items() if not key.startswith("metadata[")} | numbers, kind)
        if numbers.get("limit", 20) > 5000:
            raise Refusal(400, "The limit is 5000")
        ids = [item.id for item, _ in items]
        start = ids.index(query["starting_after"]) + 1 if "starting_after" in query else 0
        rest = [item for item, passes in items[start:] if passes]
        return rest[:PAGE], len(rest) > PAGE

    # Devboxes

    def _view(self, devbox):
        return types.DevboxView(
            id=devbox.id,
            name=devbox.asked.get("name"),
            capabilities=[],
            create_time_ms=now_ms(),
            launch_parameters=devbox.launch,
            metadata=devbox.labels,
            state_transitions=[],
            status=devbox.status,
            shutdown_reason=devbox.reason,
        )

    def create(self, body, query):
        check(body, types.DevboxCreateParams)
        launch = body.get("launch_parameters", {})
        check_size(launch)
        if len(body.keys() & {"snapshot_id", "blueprint_id", "blueprint_name"}) > 1:
            raise Refusal(400, "Give only one source")
        if "network_policy_id" in launch:
            self._found(self.policies, launch["network_policy_id"])
        layers, blueprint = [self.image], body.get("blueprint_id")
        if "snapshot_id" in body:
            snapshot = self._found(self.snapshots, body["snapshot_id"])
            if snapshot["status"] != "complete":
                raise Refusal(400, "The snapshot is not complete")
            layers, blueprint = snapshot["layers"], snapshot["view"].source_blueprint_id
        elif blueprint:
            if self._found(self.blueprints, blueprint).status != "build_complete":
                raise Refusal(400, "The blueprint is not built")
            layers = [self.image, self.folder / blueprint]
        id = f"dbx_{secrets.token_hex(8)}"
        devbox = self.devboxes[id] = Devbox(id, body, layers, self.folder / id, blueprint)
        view = self._view(devbox)
        timer = threading.Timer(self.boot_seconds, self._booter.submit, (self._boot, devbox))
        timer.daemon = True
        timer.start()
        return view

    def retrieve(self, body, query, id):
        return self._view(self._found(self.devboxes, id))

    def list_devboxes(self, body, query):
        views = [self._view(devbox) for devbox in list(self.devboxes.values())]
        items = [(view, query.get("status") in (None, view.status)) for view in views]
        page, has_more = self._page(items, query, types.DevboxListParams)
        return types.DevboxListView(devboxes=page, has_more=has_more)

    def keep_alive(self, body, query, id):
        self._in_use(id)
        return {}

    def shutdown(self, body, query, id):
        check(query, types.DevboxShutdownParams)
        devbox = self._found(self.devboxes, id)
        if devbox.status in ENDED:
            raise Refusal(400, "The devbox has ended already")
        unfinished = [one["view"] for one in self.snapshots.values() if one["status"] == "in_progress"]
        if query.get("force") != "true" and any(view.source_devbox_id == id for view in unfinished):
            raise Refusal(409, "A snapshot is in progress")
        self.end(devbox)
        return self._view(devbox)

    # Commands and files

    def execute(self, body, query, id):
        check(body | query, types.DevboxExecuteParams)
        if uuid.UUID(body["command_id"]).version != 7 or len(body["command"]) > 131_000:
            raise Refusal(400, "The id is no UUIDv7, or the command is too long")
        devbox = self._in_use(id)
        execution = body["command_id"]
        with devbox.lock:
            if execution not in devbox.commands:
                # Pipes, as a service would have: a background process that keeps one open keeps the command running.
                process = devbox.start("/bin/sh", "-c", body["command"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
                done = devbox.commands[execution] = {"over": threading.Event()}
                threading.Thread(target=self._collect, args=(process, done), daemon=True).start()
        return self._execution(devbox, execution, HOLD_SECONDS)

    def _collect(self, process, done):
        done["stdout"], done["stderr"] = process.communicate()
        done["code"] = machines.exit_status(process)
        done["over"].set()

    def _execution(self, devbox, execution, seconds):
        done = self._found(devbox.commands, execution)
        is_over = done["over"].wait(seconds)
        if devbox.status != "running":
            raise Refusal(400, f"The devbox is {devbox.status}")
        view = types.DevboxAsyncExecutionDetailView(devbox_id=devbox.id, execution_id=execution, status="running")
        if not is_over:
            return view
        ending = {"status": "completed", "exit_status": done["code"]}
        for stream in ("stdout", "stderr"):
            ending[stream] = done[stream][-OUTPUT_BYTES:].decode(errors="replace")
            ending[f"{stream}_truncated"] = len(done[stream]) > OUTPUT_BYTES
        return view.model_copy(update=ending)

    def wait_for_command(self, body, query, id, execution):
        check(body | query | {"devbox_id": id}, types.DevboxWaitForCommandParams)
        if body.get("timeout_seconds", 25) > 25:
            raise Refusal(400, "The longest wait is 25 seconds")
        view = self._execution(self._in_use(id), execution, HOLD_SECONDS)
        if view.status not in body["statuses"]:
            raise Refusal(408, "It is still running")
        return view

    def retrieve_execution(self, body, query, id, execution):
        check(query | {"devbox_id": id}, devbox_types.ExecutionRetrieveParams)
        return self._execution(self._in_use(id), execution, 0)

    def upload_file(self, body, query, id):
        if body.keys() != {"path", "file"}:
            raise Refusal(400, "Give a path and a file")
        process = self._in_use(id).start("/bin/sh", "-c", 'cat >"$0"', body["path"].decode(), stdin=subprocess.PIPE)
        process.communicate(body["file"])
        if process.returncode:
            raise Refusal(400, "The file cannot be written")
        return {}

    def download_file(self, body, query, id):
        check(body, types.DevboxDownloadFileParams)
        process = self._in_use(id).start("cat", body["path"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        content = process.communicate()[0]
        if process.returncode:
            raise Refusal(404, "There is no such file")
        return content

    # Snapshots, blueprints and network policies

    def snapshot(self, body, query, id):
        check(body, types.DevboxSnapshotDiskAsyncParams)
        devbox = self._in_use(id)
        view = types.DevboxSnapshotView(
            id=f"snp_{secrets.token_hex(8)}",
            create_time_ms=now_ms(),
            metadata=body.get("metadata", {}),
            source_devbox_id=id,
            source_blueprint_id=devbox.blueprint,
        )
        layers = [*devbox.layers, self.folder / view.id]
        self.snapshots[view.id] = {"view": view, "status": "in_progress", "layers": layers, "looks": 0}
        return view

    def snapshot_status(self, body, query, id):
        """The disk is read only at the second look, so a client that does not wait gets later writes in it."""
        snapshot = self._found(self.snapshots, id)
        snapshot["looks"] += 1
        if snapshot["status"] == "in_progress" and snapshot["looks"] > 1:
            devbox = self.devboxes[snapshot["view"].source_devbox_id]
            if devbox.status == "running":
                with tempfile.TemporaryDirectory(dir=self.folder) as draft:
                    subprocess.run(["cp", "-a", devbox.folder / "upper", draft], check=True)
                    subprocess.run(["mv", "-nT", f"{draft}/upper", snapshot["layers"][-1]])
            snapshot["status"] = "complete" if devbox.status == "running" else "error"
        return devbox_types.DevboxSnapshotAsyncStatusView(status=snapshot["status"])

    def list_snapshots(self, body, query):
        """It ignores the filter on metadata, whose spelling the client's types leave open."""
        items = [(snapshot["view"], True) for snapshot in list(self.snapshots.values())]
        page, has_more = self._page(items, query, devbox_types.DiskSnapshotListParams)
        return types.DevboxSnapshotListView(snapshots=page, has_more=has_more)

    def delete_snapshot(self, body, query, id):
        self._found(self.snapshots, id)
        del self.snapshots[id]
        return {}

    def create_blueprint(self, body, query):
        check(body, types.BlueprintCreateParams)
        id = f"bpt_{secrets.token_hex(8)}"
        parameters = types.BlueprintBuildParameters(name=body["name"], dockerfile=body["dockerfile"])
        fixed = {"id": id, "create_time_ms": now_ms(), "name": body["name"], "metadata": body.get("metadata")}
        self.blueprints[id] = types.BlueprintView(**fixed, parameters=parameters, state="created", status="queued")
        return self.blueprints[id]

    def retrieve_blueprint(self, body, query, id):
        """Every image is the default one with its name in /etc/image, but for those called `absent` or `bare`."""
        blueprint = self._found(self.blueprints, id)
        image = re.fullmatch(r"FROM (\S+)\n", blueprint.parameters.dockerfile)[1]
        if blueprint.status == "queued":
            blueprint.status = "building"
        elif blueprint.status == "building" and image == "absent":
            blueprint.status, blueprint.failure_reason = "failed", "build_failed"
        elif blueprint.status == "building":
            for folder in ("etc", "usr/local/bin", "testbed"):
                (self.folder / id / folder).mkdir(parents=True)
            (self.folder / id / "etc/image").write_text(f"{image}\n")
            (self.folder / id / "testbed/code").write_text("from the image\n")
            if image == "bare":
                (self.folder / id / "usr/local/bin/tar").symlink_to("/usr/bin/false")
            blueprint.status = "build_complete"
        return blueprint

    def list_blueprints(self, body, query):
        items = [(one, query.get("name", "") in one.name) for one in list(self.blueprints.values())]
        page, has_more = self._page(items, query, types.BlueprintListParams)
        return types.BlueprintListView(blueprints=page, has_more=has_more)

    def delete_blueprint(self, body, query, id):
        if any(snapshot["view"].source_blueprint_id == id for snapshot in self.snapshots.values()):
            raise Refusal(400, "The blueprint has snapshots")
        self._found(self.blueprints, id).state = "deleted"
        return {}

    def create_policy(self, body, query):
        check(body, types.NetworkPolicyCreateParams)
        flags = ("allow_all", "allow_agent_gateway", "allow_devbox_to_devbox", "allow_mcp_gateway")
        egress = {flag: body.get(flag, False) for flag in (*flags, "allow_runloop_mirrors")}
        egress |= {"allowed_cidrs": [], "allowed_hostnames": body.get("allowed_hostnames", [])}
        id = f"np_{secrets.token_hex(8)}"
        times = {"create_time_ms": now_ms(), "update_time_ms": now_ms()}
        self.policies[id] = types.NetworkPolicyView(id=id, name=body["name"], egress=egress, **times)
        return self.policies[id]

    def list_policies(self, body, query):
        items = [(policy, query.get("name", "") in policy.name) for policy in list(self.policies.values())]
        page, has_more = self._page(items, query, types.NetworkPolicyListParams)
        return types.NetworkPolicyListView(network_policies=page, has_more=has_more)


ROUTES = {
    "POST /v1/devboxes": "create",
    "GET /v1/devboxes": "list_devboxes",
    "GET /v1/devboxes/disk_snapshots": "list_snapshots",
    "GET /v1/devboxes/disk_snapshots/ID/status": "snapshot_status",
    "POST /v1/devboxes/disk_snapshots/ID/delete": "delete_snapshot",
    "GET /v1/devboxes/ID": "retrieve",
    "POST /v1/devboxes/ID/keep_alive": "keep_alive",
    "POST /v1/devboxes/ID/shutdown": "shutdown",
    "POST /v1/devboxes/ID/execute": "execute",
    "POST /v1/devboxes/ID/executions/ID/wait_for_status": "wait_for_command",
    "GET /v1/devboxes/ID/executions/ID": "retrieve_execution",
    "POST /v1/devboxes/ID/upload_file": "upload_file",
    "POST /v1/devboxes/ID/download_file": "download_file",
    "POST /v1/devboxes/ID/snapshot_disk_async": "snapshot",
    "POST /v1/blueprints": "create_blueprint",
    "GET /v1/blueprints": "list_blueprints",
    "GET /v1/blueprints/ID": "retrieve_blueprint",
    "POST /v1/blueprints/ID/delete": "delete_blueprint",
    "POST /v1/network-policies": "create_policy",
    "GET /v1/network-policies": "list_policies",
}


@dataclass
class Cut:
    """A reply whose connection breaks after half of `content`."""

    content: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        service = self.service
        length = int(self.headers.get("content-length", 0))
        raw = self.rfile.read(length)
        if len(raw) < length:
            self.close_connection = True
            return
        request = Request("", self._parsed(raw), len(self.raw_requestline) + len(self.headers.as_bytes()) + length)
        try:
            self._reply(request, 200, self._answer(request))
        except Refusal as refusal:
            self._reply(request, refusal.status, {"message": refusal.message}, refusal.headers)
        except HangUp:
            self.close_connection = True
        except ConnectionError:
            raise
        except Exception as error:
            service.rejections.append(f"The stand-in failed at {self.path}: {error!r}")
            self._reply(request, 500, {"message": repr(error)}, {"x-should-retry": "false"})

    do_POST = do_GET

    def _parsed(self, raw):
        kind = self.headers.get("content-type", "")
        if not kind.startswith("multipart/form-data"):
            return json.loads(raw or b"{}")
        parts = raw.split(b"--" + kind.partition("boundary=")[2].encode())[1:-1]
        fields = {}
        for head, _, content in (part.partition(b"\r\n\r\n") for part in parts):
            headers = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(head.lstrip())
            fields[headers["content-disposition"].params["name"]] = content.removesuffix(b"\r\n")
        return fields

    def _answer(self, request):
        service = self.service
        url = urlsplit(self.path)
        for route, name in ROUTES.items():
            if found := re.fullmatch(route.replace("ID", r"([\w-]+)"), f"{self.command} {url.path}"):
                request.name = name
                break
        service.requests.append(request)
        if not found:
            service.rejections.append(f"{self.command} {self.path} is no route")
            raise Refusal(404, "There is no such route")
        if self.headers.get("authorization") != f"Bearer {KEY}":
            raise Refusal(401, f"Bad credentials: {self.headers.get('authorization')}")
        service.interfere(service.before, "*", request)
        service.interfere(service.before, name, request)
        try:
            answer = getattr(service, name)(request.body, dict(parse_qsl(url.query)), *found.groups())
        except Refusal as refusal:
            if refusal.status == 400 and not refusal.message.startswith(("The devbox", "The file")):
                service.rejections.append(f"{name}: {refusal.message}")
            raise
        return service.interfere(service.after, name, request, answer) or answer

    def _reply(self, request, status, answer, headers=None):
        content = answer.content if isinstance(answer, Cut) else answer
        kind = "application/octet-stream"
        if not isinstance(content, bytes):
            kind = "application/json"
            content = (json.dumps(answer) if isinstance(answer, dict) else answer.to_json(indent=None)).encode()
        self.send_response(status)
        for name, value in {"content-type": kind, "content-length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        request.size += sum(map(len, self._headers_buffer)) + len(content)
        self.end_headers()
        if isinstance(answer, Cut):
            self.wfile.write(content[: len(content) // 2])
            self.connection.shutdown(socket.SHUT_RDWR)
            self.close_connection = True
        else:
            self.wfile.write(content)

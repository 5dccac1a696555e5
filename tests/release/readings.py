"""What a user can see of a store, through the library, the command and the viewer.

The release ran these functions to make the expected values, so they use only what is public in it.
"""

import contextlib
import hashlib
import http.client
import json
import os
import shutil
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

import waypost

FIXTURES = Path(__file__).parents[1] / "fixtures/release-0.1.0"
VIEW_FIELDS = "id seq status turn goal system dialect metadata workspace answer state messages origins open_calls"


def expected(name):
    return json.loads((FIXTURES / f"expected/{name}.json").read_text())


def plain(value):
    """`value` as JSON's types."""
    if isinstance(value, msgspec.Struct):
        return {name: plain(getattr(value, name)) for name in value.__struct_fields__ if not name.startswith("_")}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes | Path | date | timedelta):
        return str(value)
    return value


def changes(old, new, where=""):
    """Where `new` lacks or contradicts `old`. It may have more fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in new:
                yield from changes(old[key], new[key], f"{where}/{key}")
            else:
                yield f"{where}/{key} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, item in enumerate(old):
            yield from changes(item, new[index], f"{where}/{index}")
    elif type(old) is not type(new) or old != new:
        yield f"{where} was {old!r:.300} and is {new!r:.300}"


def read_files(view):
    return {path: hashlib.sha256(view.read_file(path)).hexdigest()[:12] for path in view.files()}


def digest(value):
    """For the user's own data, to which nothing may be added."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def read_run(store, id):
    view = store.read(id)
    reading = {name: getattr(view, name) for name in VIEW_FIELDS.split()}
    reading["state_data"] = view.state_data()
    reading["recall"] = view.recall("ann")
    reading["log"] = store.log(id)
    reading["contents"] = []
    for checkpoint in reading["log"]:
        then = store.read(id, checkpoint.seq)
        reading["contents"].append(f"{digest(then.messages)} {digest(then.state)} {digest(read_files(then))}")
    return plain(reading)


def read_store(store):
    runs = {info.id: read_run(store, info.id) | {"listed": plain(info)} for info in store.runs()}
    episodes = waypost.Episodes(store)
    return {
        "runs": runs,
        "baselines": {str(baseline): plain(baseline.settings) for baseline in waypost.Baselines(store).list()},
        "contracts": {info.id: plain(info.contract) for info in episodes.list()},
        "verdict": plain(episodes.verdict("episode-judged")),
    }


def read_import(store, name):
    """An import has times of its own, so only the content counts."""
    store.import_run(FIXTURES / name)
    (info,) = store.runs()
    view = store.read(info.id)
    names = set(VIEW_FIELDS.split()) - {"workspace"}
    return plain({name: getattr(view, name) for name in sorted(names)} | {"files": read_files(view)})


def fields(value, where=""):
    """Every path in a JSON value, with the type found there. A null fits any type, so it gives its path alone."""
    found = {where}
    if isinstance(value, dict):
        for key, item in value.items():
            name = "OWNER" if "@" in key else key  # a clock's keys name this user and host
            found |= fields(item, f"{where}.{name}")
    elif isinstance(value, list):
        for item in value:
            found |= fields(item, f"{where}[]")
    elif isinstance(value, bool | str):
        found.add(f"{where}: {type(value).__name__}")
    elif value is not None:
        found.add(f"{where}: number")
    return found


def copy_fixtures(folder):
    """Put the store and the files beside it in `folder`, where they can be changed."""
    shutil.copytree(FIXTURES, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("expected", "*.gz"))
    shutil.copy(Path(__file__).with_name("program.py"), folder / "tools.py")


def start(folder, words):
    environment = os.environ | {"WAYPOST_STORE": str(folder / "store"), "OUTBOX": str(folder / "outbox")}
    return subprocess.Popen(
        [sys.executable, "-m", "waypost", *words],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


def open_call(folder, id):
    with waypost.Store(folder / "store") as store:
        return store.read(id).open_calls[0].id


# Each group runs in order, on its own copy. CALL stands for the run's open call, and HELD holds the run meanwhile.
COMMANDS = {
    "reading": """
        ls --json
        show approval-openai --messages --json
        log rewound-openai --json
        diff finished-openai@midway finished-openai --patch --json
        cat finished-openai notes
        state handed-over-openai --json
        recall handed-over-openai ann --json
        size --json
        size finished-openai --json
        verify --json
        baseline list --json
        baseline inspect demo --json
        episode list --json
        episode inspect episode-judged --json
        episode verdict episode-judged --json
        show absent
        ls --no-such-flag
    """,
    "changing": """
        resolve killed-external-openai CALL --done sent --json
        approve approval-openai CALL --json
        deny approval-anthropic CALL --reason no --json
        HELD handover finished-openai --json
        HELD rewind finished-openai@midway
        handover forked-openai --json
        fork finished-openai@midway --id again --workspace again --json
        rewind again@1 --dry-run --json
        rewind again@1 --json
        export finished-openai --out out.waypost
        export finished-openai --json
        import out.waypost --id imported --json
        import suite.toml
        prune finished-anthropic --keep-last 1 --json
        delete imported
        delete imported --yes
        gc --json
        copy store --store second --json
    """,
    "running": """
        resume command --workspace command --tools tools.py --json
        resolve command CALL --done sent
        resume command --tools tools.py --json
        run Go. --id new --model openai:scripted --workspace new --tools tools.py --max-turns 1 --json
    """,
    "sandboxes": """
        doctor bubblewrap --json
        baseline build baseline.toml --json
        episode create new --baseline demo --verify true --json
        episode exec new -- false
        episode stop new --json
        episode reset new --json
        episode finish new --json
        eval suite.toml --out new.jsonl --json
    """,
}


def read_commands(folder, group):
    """The exit code of each command, and the fields that it prints."""
    copy_fixtures(folder)
    readings = {}
    for line in map(str.strip, COMMANDS[group].strip().splitlines()):
        words = line.removeprefix("HELD ").split()
        if "CALL" in words:
            words[words.index("CALL")] = open_call(folder, words[1])
        with contextlib.ExitStack() as stack:
            if line.startswith("HELD "):
                store = stack.enter_context(waypost.Store(folder / "store"))
                stack.enter_context(store.run(words[1].partition("@")[0], workspace=folder / "held"))
            child = start(folder, words)
            output, _ = child.communicate(timeout=240)
        printed = []
        if "--json" in words:
            printed = json.loads(output)
        readings[line] = {"code": child.returncode, "fields": dict.fromkeys(sorted(fields(printed)), True)}
    return readings


REQUESTS = [
    ("runs", None),
    ("results", None),
    ("timeline?run=approval-openai&after=1", None),
    ("checkpoint?run=finished-openai&at=midway", None),
    ("messages?run=finished-openai&skip=1", None),
    ("state?run=finished-openai", None),
    ("state_md?run=handed-over-openai", None),
    ("effects?run=rewound-openai", None),
    ("files?run=finished-openai", None),
    ("file?run=finished-openai&text=notes", None),
    ("search?run=finished-openai&text=ann", None),
    ("changes?old=finished-openai@midway&new=finished-openai", None),
    ("compare?old=forked-openai&new=finished-openai", None),
    ("timeline?run=absent", None),
    ("timeline", None),
    ("fork", {"run": "finished-openai", "at": 2, "id": "again"}),
    ("preview", {"run": "finished-openai", "to": 2, "only": "conversation"}),
    ("rewind", {"run": "again", "to": 1, "force": False, "only": "conversation"}),
    ("decide", {"run": "approval-openai", "call": "CALL", "verdict": "approve"}),
    ("decide", {"run": "question-openai", "call": "CALL", "verdict": "answer", "text": "Yes."}),
]


def read_viewer(folder):
    """The status of each route's answer, and its fields."""
    copy_fixtures(folder)
    readings = {}
    with start(folder, ["ui", "--results", "results.jsonl"]) as viewer:
        try:
            url = urlsplit(viewer.stdout.readline().strip())
            for route, body in REQUESTS:
                text = json.dumps(body)
                name = f"{route} {text}"
                if "CALL" in text:
                    text = text.replace("CALL", open_call(folder, body["run"]))
                readings[name] = ask(url, route, text if body else None)
        finally:
            viewer.kill()
    return readings


def ask(url, route, body):
    with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
        headers = {"X-Waypost-Token": url.query.removeprefix("token=")}
        connection.request("POST" if body else "GET", f"/api/{route}", body, headers)
        response = connection.getresponse()
        return {"status": response.status, "fields": dict.fromkeys(sorted(fields(json.load(response))), True)}

"""What has been promised so far, and the checks that it still holds."""

from collections import Counter, defaultdict

from waypost._base.errors import RunNotFound
from waypost._runs.due import outlook
from waypost._runs.session.marks import mark_for
from waypost._storage.catalog import Point


class Model:
    def __init__(self, machine):
        self._machine = machine
        self.broken = []  # noted, not raised: waypost would catch an exception from a tool or a watcher
        self.heads = {}  # by run: its last acknowledged SEQ, with that record's time and kind
        self.files = {}  # by run: a SEQ, and the files that its folder had then
        self.signals = set()
        self.submitted = set()
        self.exports = {}
        self.licences = Counter()  # how often a person has said to run an action again
        self.done = defaultdict(list)  # the outside world: by action, the key of each time that it was done
        self.undone = defaultdict(list)
        self._owners = {}

    def expect(self, condition, promise):
        if not condition and not self._machine.is_off:
            self.broken.append(promise)

    def hear(self, event, session, record):
        """A commit that has returned is acknowledged."""
        id = session.run.id
        if event == "open":
            self._owners[id] = session
        if event != "commit" or self._machine.is_off:
            return
        self.expect(self._owners[id] is session, f"{id}@{record.seq} was committed by an owner that had lost the run")
        self.heads[id] = (record.seq, record.time, record.kind)
        if record.kind == "outcome" and session.workspace and self._machine.struck != "lapsed lease":
            self.files[id] = (record.seq, files_in(session.workspace.path))

    def forget(self, id):
        """The run may be deleted from now on, with its children."""
        for known in (self.heads, self.files):
            for name in [name for name in known if name.partition(".")[0] == id]:
                del known[name]
        self.signals = {signal for signal in self.signals if signal[0].partition(".")[0] != id}
        self.submitted.discard(id)

    def act(self, action, key, *, honours_keys):
        if not (honours_keys and key in self.done[action]):
            self.done[action].append(key)
        standing = len(self.done[action]) - len(self.undone[action])
        self.expect(standing <= 1 + self.licences[action], f"{action} was repeated in silence")

    def take_back(self, action, key):
        if key not in self.undone[action]:
            self.undone[action].append(key)
        self.expect(len(self.undone[action]) <= len(self.done[action]), f"{action} was undone twice")

    def check(self, store):
        verdict = store.verify()
        self.expect(verdict.ok, f"verify found {verdict.damage}")
        try:
            self._check_checkpoints(store)
            self._check_wake_ups(store._storage)
        except RunNotFound as error:
            self.broken.append(f"an acknowledged run is lost: {error}")
        for path, content in self.exports.items():
            self.expect(path.exists() and path.read_bytes() == content, f"the export {path.name} is lost")

    def check_restart(self, store):
        """No owner has outlived the power, so none may keep its run until the lease lapses."""
        storage = store._storage
        for run in store.runs():
            is_owned = storage.leases.is_owned(storage.catalog.find(run.id).number)
            self.expect(not is_owned, f"{run.id} is kept by an owner from before the power cut")

    def _check_checkpoints(self, store):
        catalog = store._storage.catalog
        for id, (seq, time, kind) in self.heads.items():
            run = catalog.find(id).number
            record = store._journal.record(Point(run, seq)) if catalog.head(run) >= seq else None
            self.expect(record and (record.time, record.kind) == (time, kind), f"{id}@{seq} was acknowledged, and lost")
        for id, (seq, files) in self.files.items():
            if not self.broken and not catalog.dropped(catalog.find(id).number, seq, seq):
                view = store.read(id, seq)
                stored = {name: view.read_file(name) for name in view.files()}
                self.expect(stored == files, f"the files of {id}@{seq} are not those that its folder had")

    def _check_wake_ups(self, storage):
        for id, name in self.signals:
            run = storage.catalog.find(id)
            mark = mark_for("signal", [name, "key"])
            is_kept = storage.inbox.has_mark(run.number, mark) or storage.catalog.marked(run, mark)
            self.expect(is_kept, f"the signal {name} for {id} was acknowledged, and lost")
        for id in self.submitted:
            run = storage.catalog.find(id).number
            entry = storage.catalog.schedule.entry(run)
            seen = outlook(storage, run)
            self.expect(entry, f"the submission of {id} was acknowledged, and lost")
            if entry and (seen.is_due or seen.wake_at):
                self.expect(entry.due is not None, f"no worker would ever wake {id}")


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}

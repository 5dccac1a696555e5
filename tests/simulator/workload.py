"""What the simulated users do: runs with effects, files, waits and children; and rewinds, forks and upkeep."""

import contextlib
import json

import apsw
from machine import PowerCut
from model import files_in

import waypost
from waypost._runs.lifecycle import borrowed
from waypost._runs.worker.tries import Tries
from waypost._runs.worker_stint import Stint

LEASE_SECONDS = 30
MOST_RUNS = 3
_CALLS = ["write", "write", "pay", "mail", "child"]
_OF_WORKFLOWS = ["step", "sleep", "signal", "timed signal", "undo"]


class Workload:
    def __init__(self, machine, model):
        self._machine = machine
        self._model = model
        self._chance = machine.chance
        self._root = machine.disk.root
        self._count = 0
        self._store = None
        self._tools = self._make_tools()
        for name in ("home", "work", "exports"):
            (self._root / name).mkdir()
        machine.disk.sync_all()

    @property
    def store(self):
        self._store = self._store or self._open()
        return self._store

    def _open(self):
        return waypost.Store(self._root / "home/data/store", lease_seconds=LEASE_SECONDS)

    def close(self):
        if self._store:
            with contextlib.suppress(apsw.Error):  # SQLite passes over a failure here, but apsw reports a VFS's own
                self._store.close()
        self._store = None

    def _make_tools(self):
        def outside(act):
            self._machine.reach("in a tool")
            act()
            self._machine.reach("in a tool")

        def refund(call: waypost.Call, action: str) -> None:
            outside(lambda: self._model.take_back(action, call.key))

        @waypost.tool(effect="idempotent", undo=refund)
        def pay(call: waypost.Call, action: str) -> None:
            """Pay."""
            outside(lambda: self._model.act(action, call.key, honours_keys=True))

        @waypost.tool
        def mail(call: waypost.Call, action: str) -> None:
            """Mail."""
            outside(lambda: self._model.act(action, call.key, honours_keys=False))

        @waypost.tool(effect="workspace")
        def write(call: waypost.Call, action: str) -> None:
            """Write."""
            for name in ("first", "second"):
                with open(call.workspace / name, "ab") as file:
                    file.write(_line(action, name))
                self._machine.reach("between two files")

        @waypost.tool(effect="delegate")
        def child(call: waypost.Call, action: str) -> None:
            """Delegate."""
            with call.child() as run:
                run.perform("mail", mail, action=action)
                run.finish(run.wait_for("word"))

        return {tool.name: tool for tool in (pay, mail, write, child)}

    # The handler.

    def _handle(self, store, id):
        with self._opened(store, id) as run:
            plan = run.metadata["plan"]
            if run.goal:
                self._converse(run, plan)
            else:
                self._follow(run, plan)
            writes = [action for kind, action in plan if kind == "write"]
            expected = {name: b"".join(_line(action, name) for action in writes) for name in ("first", "second")}
            self._model.expect(files_in(run.workspace) == expected, f"{id} ended with the wrong files")
            for kind, action in plan:
                self._model.expect(
                    kind not in ("pay", "mail", "child") or self._model.done[action], f"{action} was dropped"
                )

    def _opened(self, store, id):
        try:
            return store.run(id, linger=0)
        except waypost.WaypostError as error:
            if "--differences" not in str(error):  # it asks so after a restart has lost some of the folder
                raise
            return store.run(id, linger=0, differences="restore")

    def _converse(self, run, plan):
        while run.advance(self._tools.values()):
            message = {"role": "assistant", "content": "Done."}
            if run.turn < len(plan):
                kind, action = plan[run.turn]
                function = {"name": kind, "arguments": json.dumps({"action": action})}
                message["tool_calls"] = [{"id": action, "type": "function", "function": function}]
            run.append(message)

    def _follow(self, run, plan):
        for kind, action in plan:
            if kind in self._tools:
                run.perform(action, self._tools[kind], action=action)
            elif kind == "step":
                run.step(action, int)
            elif kind == "sleep":
                run.sleep(action, 100)
            elif kind == "undo":
                run.undo(action, [self._tools["pay"]])
            else:
                with contextlib.suppress(TimeoutError):
                    run.wait_for(action, timeout=None if kind == "signal" else 100)
            run.state["steps"] = run.state.get("steps", 0) + 1
        run.finish()
        self._model.expect(run.state == {"steps": len(plan)}, f"{run.id} ended with the state {run.state}")

    # The operations.

    def operate(self):
        """One operation. An error of waypost's is no broken promise, but it is returned."""
        weights = {self.work: 12, self.answer: 6, self.submit: 3, self.wait: 2, self.rewind: 1.5, self.fork: 1}
        weights |= {self.clear_out: 1.5, self.export: 0.4, self.reopen: 1, self._machine.disk.sync_all: 0.5}
        (operation,) = self._chance.choices(list(weights), list(weights.values()))
        try:
            operation()
        except (waypost.WaypostError, PowerCut) as error:
            return operation.__name__, error
        return operation.__name__, None

    def _runs(self):
        return sorted((run for run in self.store.runs() if not run.parent_run), key=lambda run: run.id)

    def _some_run(self):
        runs = self._runs()
        return self._chance.choice(runs).id if runs else None

    def _new_id(self):
        self._count += 1
        return f"r{self._count}"

    def _acknowledged(self):
        return not self._machine.is_off

    def _submit(self, id, **options):
        self.store.submit(id, **options)
        if self._acknowledged():
            self._model.submitted.add(id)

    def submit(self):
        if len(self._runs()) >= MOST_RUNS:
            self._delete()
            return
        id = self._new_id()
        goal = self._chance.choice(["Go.", None])
        kinds = [
            "write",
            *self._chance.choices(_CALLS if goal else _CALLS + _OF_WORKFLOWS, k=self._chance.randrange(6)),
        ]
        plan = [[kind, f"{id}-{number}"] for number, kind in enumerate(kinds)]
        self._submit(id, goal=goal, metadata={"plan": plan}, workspace=self._root / "work" / id, dialect="openai")

    def work(self):
        self._machine.while_frozen = self._rival
        try:
            self._work_with(self.store)
        finally:
            self._machine.while_frozen = None

    def _work_with(self, store):
        tries = Tries(store, lambda id: self._handle(store, id), None)
        for entry in list(store._storage.catalog.schedule.due("default")):
            if tries.is_free(entry) and (claim := tries.claim(entry.run)):
                tries.serve(claim, Stint())

    def _rival(self):
        self._machine.pass_time(LEASE_SECONDS + 1)
        with self._open() as store:
            if self._chance.random() < 0.5:
                self._work_with(store)
                return
            for run in self._runs():  # a new owner who has yet to commit anything
                with contextlib.suppress(waypost.RunBusy), borrowed(store, run.id, "journal"):
                    pass

    def answer(self):
        """Send what the runs wait for, settle their holds by looking at the world, and submit those that are stuck."""
        for run in self._runs():
            if run.status == "failed" or run.id not in self._model.submitted:
                self._submit(run.id)
            for hold in self.store.read(run.id).open_calls if run.status in ("sleeping", "waiting") else ():
                if hold.status == "signal":
                    self._signal(hold.run or run.id, hold.args["signal"])
                elif hold.needs_person:
                    self._settle(run.id, hold)

    def _signal(self, id, name):
        self.store.signal(id, name, key="key")
        if self._acknowledged():
            self._model.signals.add((id, name))

    def _settle(self, id, hold):
        self._model.expect(hold.tool != "write", f"the files of {id} were not put back: {hold.reason}")
        action = hold.args["action"]
        if hold.status == "needs_approval":  # another branch has undone a payment
            self.store.approve(id, hold.id)
            return
        if self._model.done[action]:
            self.store.resolve(id, hold.id, done="seen")
        else:
            self._model.licences[action] += self._acknowledged()
            self.store.resolve(id, hold.id, retry=True)

    def wait(self):
        self._machine.pass_time(self._chance.choice([3, 40, 200]))

    def _some_checkpoint(self):
        id = self._some_run()
        log = self.store.log(id) if id else []
        seqs = [
            checkpoint.seq for checkpoint in log if checkpoint.restorable and checkpoint.kind in ("create", "outcome")
        ]
        return (id, self._chance.choice(seqs)) if seqs else None

    def rewind(self):
        if point := self._some_checkpoint():
            self._opened(self.store, point[0]).close()
            self.store.rewind(*point)

    def fork(self):
        if len(self._runs()) < MOST_RUNS and (point := self._some_checkpoint()):
            self._submit(self.store.fork(*point, new_id=self._new_id()))

    def _delete(self):
        finished = [run.id for run in self._runs() if run.status == "done"]
        if finished:
            self._model.forget(finished[0])
            self.store.delete(finished[0])

    def clear_out(self):
        if self._chance.random() < 0.5:
            self.store.prune(keep_last=3)
        self.store.gc()

    def export(self):
        if id := self._some_run():
            path = self._root / "exports" / self._new_id()
            self.store.export(id, path)
            if self._acknowledged():
                self._model.exports = {path: path.read_bytes()}

    def reopen(self):
        self.close()
        self._runs()

    def finish(self):
        """With no more faults, every run has to get to its end."""
        for _ in range(40):
            if all(run.status == "done" for run in self._runs()):
                return
            self._machine.pass_time(4000)
            self.work()
            self.answer()
        stuck = [self.store.read(run.id) for run in self._runs() if run.status != "done"]
        self._model.broken += [
            f"{view.id} never ended: it is {view.status}, {view.checkpoint.reason}" for view in stuck
        ]


def _line(action, name):
    return f"{action} {name}\n".encode() * 60

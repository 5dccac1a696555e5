"""The shipped conformance tests on hosted runtimes: Runloop's client on the stand-in, and another package's."""

import ast
import os
from pathlib import Path

import pytest

import waypost
from support.runloop import StandIn
from waypost.testing import Reply, RuntimeConformance, ScriptedModel

PACKAGE = Path(__file__).parents[1] / "fixtures/shoebox"


class TestRunloop(RuntimeConformance):
    runtime = "runloop"

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def service(cls):
        service = StandIn()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in service.env.items():
                patch.setenv(name, value)
            yield service
        left = service.running()
        service.close()
        assert (service.rejections, left) == ([], [])

    @pytest.fixture(autouse=True)
    def pointed_at_it(self, isolated, service, monkeypatch):
        for name, value in service.env.items():
            monkeypatch.setenv(name, value)


class TestAnotherPackage(RuntimeConformance):
    runtime = "shoebox"

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def installed(cls, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(PACKAGE)
            patch.setenv("PYTHONPATH", os.pathsep.join(map(str, [PACKAGE, PACKAGE.parents[1]])))
            patch.setenv("SHOEBOX", str(tmp_path_factory.mktemp("shoebox")))
            yield
            import shoebox

            left = shoebox.Shoebox().find({})
            for sandbox in left:
                shoebox.Shoebox().destroy(sandbox)
            assert not left

    def test_it_needs_only_public_names(self):
        import shoebox

        imports = [node for node in ast.walk(ast.parse(Path(shoebox.__file__).read_text())) if hasattr(node, "module")]
        (ours,) = [node for node in imports if node.module.startswith("waypost")]
        assert ours.module == "waypost" and {alias.name for alias in ours.names} <= set(waypost.__all__)
        assert isinstance(shoebox.Shoebox(), waypost.Runtime)
        assert not isinstance(shoebox.Shoebox(), waypost.SnapshotRuntime)

    def test_it_runs_an_episode(self, store, tmp_path):
        (tmp_path / "b.toml").write_text('name = "b"\nruntime = "shoebox"\nsetup = ["echo v1 > /etc/demo; touch seed"]')
        baseline = waypost.Baselines(store).build(tmp_path / "b.toml")
        model = ScriptedModel([Reply(calls=[("shell", {"command": "mv seed out; cat /etc/demo > out"})]), "Done."])
        contract = waypost.Contract(verify="grep v1 out && [ ! -e seed ]")
        waypost.EpisodeAgent(model, baseline=baseline, contract=contract, store=store).run("a", goal="Copy it.")
        verdict = waypost.Episodes(store).finish("a")
        assert (verdict.status, verdict.telemetry["isolation"]) == ("passed", "a shoebox")
        store.gc()

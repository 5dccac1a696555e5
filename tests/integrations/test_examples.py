import importlib
import pkgutil
from pathlib import Path

from waypost import integrations

EXAMPLES = Path(__file__).parents[2] / "examples" / "integrations"


def test_the_example_of_importing(cli):
    assert "R-981" in cli(program=(EXAMPLES / "transcript.py",)).stdout


def test_the_public_names_are_these_and_no_more():
    def own(thing):
        inherited = {name for base in getattr(thing, "__mro__", ())[1:] for name in dir(base)}
        return sorted(name for name in vars(thing) if name[0] != "_" and name not in inherited)

    names = [f".{module.name}" for module in pkgutil.iter_modules(integrations.__path__) if module.name[0] != "_"]
    modules = [importlib.import_module(name, "waypost.integrations") for name in [".", *names]]
    assert {name: " ".join(own(getattr(module, name))) for module in modules for name in module.__all__} == {
        "ImportedFile": "format id path reason status warnings",
        "WaypostSandbox": "",
        "import_transcripts": "",
        "current_call": "",
        "WaypostSessionStore": "append attach close delete list_session_summaries list_sessions list_subkeys load",
        "WaypostMiddleware": "",
        "WaypostSaver": "close",
        "McpTools": "",
        "StreamedRun": "cancel is_complete stream_events",
        "WaypostSession": "add_items clear_session get_items pop_item session_settings",
        "run": "",
        "run_streamed": "",
        "instrument": "",
        "WaypostCapability": "",
        "export_transcript": "",
        "import_transcript": "",
    }

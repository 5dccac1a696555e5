"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import re
from pathlib import Path

import pytest

import waypost
from support.tools import examples
from waypost._cli import _COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The examples on the other pages run below, or with the tests of their subject.
SELF_CONTAINED = ("README", "agent", "effects", "handover", "replies", "runs")
EXAMPLES = [
    pytest.param(source, id=f"{page.stem}-{number}")
    for page in PAGES
    if page.stem in SELF_CONTAINED
    for number, source in enumerate(examples(page), 1)
]


@pytest.mark.parametrize("source", EXAMPLES)
def test_an_example_runs(source, cli, serve, store):
    serve(lambda prompt: '{"is_safe": true, "reason": "Done."}' if "output=Verdict" in source else "Done.")
    cli.python(source)
    assert store.runs()


def test_the_crash_test_example_passes(cli, tmp_path):
    (source,) = examples("docs/crashtest.md")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/test_example.py").write_text(source)
    assert "1 passed" in cli("-q", "project", program=("-m", "pytest")).stdout


def test_the_example_of_effect_classes_is_accepted():
    from waypost.integrations._calls import declared

    (source,) = examples("docs/integrations.md")
    exec(source, names := {})
    assert declared(names["effects"])["refund"]["effect"] == "idempotent"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_reference_has_every_public_name_and_command(cli):
    reference = (ROOT / "docs/reference.md").read_text()
    commands = re.findall(r"^  (\S+)  ", cli("--help").stdout.partition("Commands:")[2], re.M)
    assert len(commands) > 10
    assert [name for name in [*waypost.__all__, *commands] if not re.search(rf"`{name}\b", reference)] == []
    assert all(getattr(waypost, name) for name in waypost.__all__)


def test_a_command_loaded_alone_is_whole(cli):
    listed = re.findall(r"^  (\S+)  ", cli("--help").stdout.partition("Commands:")[2], re.M)
    assert set(listed) == set(" ".join(_COMMANDS.values()).split())
    for group in ("baseline", "episode"):
        assert cli(group, "--help").stdout == cli("--", group, "--help").stdout

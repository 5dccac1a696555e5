"""The manual's links lead somewhere, every page can be found, and its reference is up to date."""

import re
import shutil
import tomllib
from pathlib import Path

import pytest
import yaml

import waypost
from waypost._cli import _COMMANDS

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]


def prose(page):
    return re.sub(r"^(```+).*?^\1$", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", prose(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in links(page):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def patterns_in(entry):
    if isinstance(entry, str):
        return [entry]
    inner = entry.values() if isinstance(entry, dict) else entry
    return [pattern for each in inner for pattern in patterns_in(each)]


def test_the_navigation_has_every_page():
    """The site's strict build does not notice a page that is left out."""
    patterns = patterns_in(yaml.safe_load((DOCS / ".nav.yml").read_text()))
    listed = [page for pattern in patterns for page in DOCS.glob(pattern)]
    assert sorted(listed) == sorted(DOCS.rglob("*.md")), "List each page once in docs/.nav.yml."


def test_the_index_has_every_page():
    indexes = [DOCS / "index.md", DOCS / "reference/api.md"]
    listed = {index.parent / path for index in indexes for path, _ in links(index)}
    assert set(DOCS.rglob("*.md")) - listed == {DOCS / "index.md"}, "Link each page from docs/index.md."


def test_the_site_loads_nothing_from_other_hosts(cli, tmp_path):
    shutil.copytree(DOCS, tmp_path / "docs")
    shutil.copy(ROOT / "zensical.toml", tmp_path)
    cli("build", program=("-m", "zensical"))
    html = "".join(page.read_text() for page in (tmp_path / "site").rglob("*.html"))
    loaded = set(re.findall(r'<(?:link|script|img|iframe)\b[^>]* (?:href|src)="([^"]*)"', html))
    assert any(address.endswith(".css") for address in loaded)
    assert [address for address in loaded if re.match("(https?:)?//", address)] == []


def test_the_reference_is_up_to_date(cli, tmp_path):
    cli(tmp_path / "fresh", program=[ROOT / "scripts/make_reference.py"], env={"COLUMNS": "40", "FORCE_COLOR": "1"})
    fresh = {page.name: page.read_text() for page in (tmp_path / "fresh").iterdir()}
    kept = {page.name: page.read_text() for page in (DOCS / "reference").iterdir()}
    stale = sorted(name for name in fresh | kept if fresh.get(name) != kept.get(name))
    assert stale == [], "Run `uv run scripts/make_reference.py`, and commit docs/reference/."


def test_the_reference_has_every_public_name_and_method():
    """The pages come from reading the source. This asks the running package."""
    text = "".join(page.read_text() for page in (DOCS / "reference").glob("api-*.md"))
    sections = dict(re.findall(r"^## `waypost\.(\w+)`$(.*?)(?=^## |\Z)", text, re.S | re.M))
    assert sorted(sections) == sorted(waypost.__all__)
    absent = []
    for name, section in sections.items():
        owners = getattr(getattr(waypost, name), "__mro__", ())
        members = [member for owner in owners if owner.__module__.startswith("waypost") for member in vars(owner)]
        absent += [f"{name}.{member}" for member in members if member[0] != "_" and member not in section]
    assert absent == []


def test_the_reference_has_every_command():
    commands = " ".join(_COMMANDS.values()).split()
    assert {f"waypost-{command}" for command in commands} <= anchors(DOCS / "reference/commands.md")


def test_every_extra_is_explained():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert sorted(re.findall(r"^\| `([a-z-]+)` \|", (DOCS / "install.md").read_text(), re.M)) == sorted(extras)


def test_a_command_loaded_alone_is_whole(cli):
    listed = re.findall(r"^  ([a-z]+)  ", cli("--help").stdout, re.M)
    assert set(listed) == set(" ".join(_COMMANDS.values()).split())
    for group in ("baseline", "episode"):
        assert cli(group, "--help").stdout == cli("--", group, "--help").stdout

"""`waypost baseline`."""

from __future__ import annotations

import codecs
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from waypost._base.errors import WaypostError
from waypost._cli import completion
from waypost._cli.app import (
    JsonOption,
    StoreOption,
    YesOption,
    app,
    complain,
    confirm,
    jsonable,
    local_time,
    open_store,
    say,
    say_json,
    say_table,
)
from waypost._cli.help import Commands, Group

if TYPE_CHECKING:
    from waypost._episodes.baseline import Baseline
    from waypost._episodes.collections import Baselines

_ABOUT = """Build and check baselines, which episodes start from.

A baseline is a starting point for sandboxes that is built once and never changes: programs, files and services.

Examples:
    waypost baseline build baseline.toml
    waypost baseline list
"""
baseline_app = Commands(cls=Group, no_args_is_help=True, rich_markup_mode=None, help=_ABOUT)
app.add_typer(baseline_app, name="baseline")

Name = Annotated[
    str,
    typer.Argument(
        metavar="NAME[@DIGEST]",
        help="The baseline. Without a digest, it is that name's latest build.",
        autocompletion=completion.baselines,
    ),
]


@contextlib.contextmanager
def _baselines(location: str | None) -> Iterator[Baselines]:
    from waypost._episodes.collections import Baselines

    with open_store(location) as store:
        yield Baselines(store)


def _about(baseline: Baseline) -> dict[str, Any]:
    facts = {"id": str(baseline), "name": baseline.name, "digest": baseline.digest, "built": baseline.built}
    return facts | {"drifted": baseline.drifted()} | baseline.settings


def say_fields(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        say_json(fields)
        return
    for name, value in jsonable(fields).items():
        if value is not None:
            say(f"{name + ':':<15}{value if isinstance(value, str) else msgspec.json.encode(value).decode()}")


@baseline_app.command()
def build(
    file: Annotated[str, typer.Argument(metavar="FILE.toml", help="The file that describes the baseline.")],
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Build a baseline, and print its NAME@DIGEST.

    It runs the file's set-up once, and stores the result. Earlier builds stay.

    Examples:
        waypost baseline build baseline.toml
    """
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    with _baselines(store) as baselines:
        built = baselines.build(file, on_output=lambda data: say(decode(data), error=True, end=""))
    if json:
        say_json(_about(built))
    else:
        say(str(built))


@baseline_app.command("ls", hidden=True)
@baseline_app.command("list")
def list_baselines(store: StoreOption = None, json: JsonOption = False) -> None:
    """List the baselines, the latest build first.

    Examples:
        waypost baseline list
    """
    with _baselines(store) as baselines:
        found = baselines.list()
    if json:
        say_json([_about(baseline) for baseline in found])
    elif not found:
        say("No baselines.", error=True)
    else:
        say_table(["BASELINE", "BUILT", "RUNTIME", "BASE"], [_row(baseline) for baseline in found])


def _row(baseline: Baseline) -> list[str]:
    base = baseline.settings["base"]
    if baseline.drifted():
        base += " (drifted)"
    return [str(baseline), local_time(baseline.built), baseline.settings["runtime"], base]


@baseline_app.command("inspect")
def inspect_baseline(name: Name, store: StoreOption = None, json: JsonOption = False) -> None:
    """Show a baseline's settings.

    It also says whether the host's system folders have changed since the build.

    Examples:
        waypost baseline inspect demo
    """
    with _baselines(store) as baselines:
        say_fields(_about(baselines.get(name)), json)


@baseline_app.command("delete")
def delete_baseline(name: Name, yes: YesOption = False, store: StoreOption = None) -> None:
    """Delete one build, or every build of a name.

    This is refused while an episode uses the build. `waypost gc` then frees the space.

    Examples:
        waypost baseline delete demo --yes
    """
    with _baselines(store) as baselines:
        found = baselines.get(name)
        confirm(f"Delete {found if '@' in name else f'every build of {name}'}?", yes)
        for deleted in baselines.delete(name):
            say(f"Deleted {deleted}.")


@baseline_app.command()
def check(name: Name, store: StoreOption = None, json: JsonOption = False) -> None:
    """Check that a baseline's episodes leave nothing behind.

    It tests resume, reset and deletion on throw-away episodes, and names whatever is left.

    Examples:
        waypost baseline check demo
    """
    with _baselines(store) as baselines:
        baseline = baselines.get(name)
        findings = baselines.check(baseline)
    if json:
        say_json(findings)
    else:
        for finding in findings:
            say("\n    ".join([f"{finding.test}: {'ok' if finding.passed else 'FAILED'}", *finding.residue]))
    if baseline.settings["network"]:
        complain("This baseline has the network. What an episode leaves there is seen only by `outside.check`.")
    failed = [finding.test for finding in findings if not finding.passed]
    if failed:
        raise WaypostError(f"{baseline} fails at {' and '.join(failed)}. Remove what its episodes share.")

"""What features record in `Setup.options`: each has a key, and a shape that grows only by optional fields."""

from __future__ import annotations

import pkgutil
from typing import Any, Generic, Literal, TypedDict, TypeVar

from waypost._base.directions import Carrier
from waypost._journal.records import Setup

T = TypeVar("T")
Role = Literal["folder_policy", "loop_policy", "before_gc"]


class Extension(Generic[T]):
    """One feature's place in a run's setup.

    Args:
        is_local: It names files, folders or rights on the machine that recorded it, so no export carries it.
        plugs_in: For each role, the `module:name` of what the core is to use for a run that has this extension.
            It is a name because the core cannot import a feature, yet any command may open that feature's run.
    """

    def __init__(self, key: str, *, is_local: bool = False, plugs_in: dict[Role, str] | None = None) -> None:
        self.key = key
        self.is_local = is_local
        self.plugs_in = plugs_in or {}
        _ALL.append(self)

    def of(self, setup: Setup) -> T | None:
        value: T | None = setup.options.get(self.key)
        return value

    def entry(self, value: T) -> dict[str, Any]:
        """For the `_recorded` option of a run that is being opened."""
        return {self.key: value}


_ALL: list[Extension[Any]] = []


class CommandSettings(TypedDict, total=False):
    """The flags of `waypost run` and `submit`, which are reused unless given again."""

    model: str
    tools: list[str]
    allow_shell: bool
    max_turns: int
    max_tokens: int
    max_cost: float
    deadline: float
    reply_tokens: int
    tool_timeout: float
    checkpoint: str
    env_file: str
    secret: list[str]
    context_window: int
    handover_turns: int
    archive: str
    delegate: bool


class WrapSettings(TypedDict, total=False):
    """The command that `waypost wrap` was given, and its flags, which are reused unless given again."""

    command: list[str]
    folder: str  # the workspace when it was given
    prompt: str  # the start of what the agent first sent as its user's words
    profile: str
    sandbox: bool
    mount: list[str]
    env: list[str]
    env_file: str
    secret: list[str]
    max_turns: int
    max_tokens: int
    max_cost: float
    deadline: float


class StoredEpisode(TypedDict, total=False):
    """The fields of `EpisodeFacts` that are read without it."""

    baseline: str
    recipe: dict[str, Any] | None
    secrets: list[str]
    state: str
    trace: str


class VerdictBrief(TypedDict):
    status: str
    score: float | None
    ref: str  # of the whole verdict, in hex


class AttemptIdentity(TypedDict):
    id: str  # the evaluation's
    task: str
    attempt: int


class AttemptEnding(TypedDict, total=False):
    """How and when an attempt's agent stopped."""

    stopped: str
    agent_exit_code: int | None
    agent_log: str
    error: str
    seconds: float
    retries: int
    trace: str  # of the run that this is about: a fork has another


class AttemptTries(TypedDict):
    """For an attempt with a shared verifier, which has to start over if its runtime is lost."""

    has_begun: bool  # whether the agent has had this try's runtime
    restarts: int
    lost_input_tokens: int  # of the earlier tries
    lost_output_tokens: int
    lost_cost: float


class SavedRoot(TypedDict):
    """What a container had changed in its image."""

    archive: str  # the ref of a tar file, in hex; empty if it could not be saved
    deleted: str  # the ref of a list of paths, in hex
    turn: int  # the run's, at that time
    lacks: str  # why a container that is given these is not the same; empty if it is


class ImportedFrom(TypedDict, total=False):
    """The first release recorded only `format` and `file`. The rest let a later import know the session again."""

    format: str
    file: str
    source: str  # a hash of the file's bytes
    size: int  # and their number
    session: str  # a hash that stays the same as the session grows
    extent: list[int]  # its turns, and the last turn's other messages and private fields
    conversations: list[str]  # a hash of what had been said, at each import
    settled: str  # and of all but the last turn, which may have been under way
    seq: int  # the last checkpoint that an import wrote


class Submission(TypedDict, total=False):
    """What `Store.submit` was given. The limits are the fields of `Budget`."""

    is_unopened: bool  # its first opening is still to come, and counts as its creation
    limits: dict[str, Any]


class Result(TypedDict):
    value: Any


SUBMITTED = Extension[Submission]("submitted")
RESULT = Extension[Result]("result")  # what `finish` was given
CHILD = Extension[str]("child")  # the key of the call that made the run, which sets its effects' names apart
COMMAND = Extension[CommandSettings]("command", is_local=True)
# The name of the framework whose loop drives the run.
FRAMEWORK = Extension[str]("framework", plugs_in={"loop_policy": "waypost.integrations._loop_policy:FrameworkLoop"})
WRAPPED = Extension[WrapSettings](
    "wrapped", is_local=True, plugs_in={"loop_policy": "waypost._wrap.loop_policy:WrappedLoop"}
)
EPISODE = Extension[StoredEpisode](
    "episode",
    is_local=True,
    plugs_in={
        "folder_policy": "waypost._episodes.folder_policy:EpisodeFolder",
        "before_gc": "waypost._episodes.rentals:before_gc",
    },
)
EPISODE_VERDICT = Extension[VerdictBrief]("episode_verdict")
EVALUATION = Extension[AttemptIdentity]("evaluation")
ATTEMPT_ENDED = Extension[AttemptEnding]("attempt_ended")
OUTAGE_SECONDS = Extension[float]("outage_seconds")  # that an attempt's agent has lost to a hosted runtime
ATTEMPT_TRIES = Extension[AttemptTries]("attempt_tries")
SAVED_ROOT = Extension[SavedRoot | None]("saved_root", is_local=True)
IMPORTED = Extension[ImportedFrom]("imported")
WINDOW = Extension[int]("window")  # in tokens, as last known: it sizes STATE.md for an owner that is given none
TAKEN_NAMES = Extension[list[str]]("taken_names")  # those of our handover tools that a user's tool has had
THREAD_ID = Extension[str]("thread_id")  # LangGraph's, where that cannot be a run's id
CLAUDE_SESSION = Extension[list[str]]("claude")  # the SDK's project key and session id


def carrier_of(setup: Setup, turn: int) -> Carrier:
    """Who carries on a run that is in no queue, as far as its extensions tell."""
    settings = COMMAND.of(setup)
    if FRAMEWORK.of(setup):
        return "program"
    if WRAPPED.of(setup) or (settings and "model" in settings):
        return "command"
    if settings is not None or SUBMITTED.of(setup) is not None:
        return "workers"
    if EVALUATION.of(setup):
        return "evaluation"
    if "model" in setup.versions:
        return "program"
    if IMPORTED.of(setup) is not None:
        return "nobody"
    return "person" if EPISODE.of(setup) is not None and not turn else "program"


def with_entries(setup: Setup, entries: dict[str, Any]) -> dict[str, Any]:
    return setup.options | entries


def portable(setup: Setup) -> dict[str, Any]:
    """The options without those that hold only on the machine that recorded them."""
    local = {extension.key for extension in _ALL if extension.is_local}
    return {key: value for key, value in setup.options.items() if key not in local}


def plugged_in(role: Role, setup: Setup | None = None) -> list[Any]:
    """What the run's extensions give for the role; with no `setup`, what any extension gives."""
    extensions = [extension for extension in _ALL if setup is None or extension.key in setup.options]
    return [pkgutil.resolve_name(extension.plugs_in[role]) for extension in extensions if role in extension.plugs_in]

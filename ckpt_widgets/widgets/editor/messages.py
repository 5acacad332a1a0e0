"""What the editor's two halves send each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from ckpt_widgets.analysis.overlap import Prefix
from ckpt_widgets.assist.editing.completion import Completion
from ckpt_widgets.assist.editing.listing import PlanLine, UnmatchedLine
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.rules.proposal import Proposal
from ckpt_widgets.widgets.base import Page


class Wanted(TypedDict):
    status: str
    search: str
    line: int


class Span(TypedDict):
    """The part of a list that is in view, and the lines that the user has opened or closed."""

    toggled: list[str]
    start: int
    stop: int


class Outlook(TypedDict):
    """What the user has chosen to look at."""

    wanted: Wanted
    preview: str  # rule lines to try below the typed ones
    plan: Span
    source: Span
    target: Span


@dataclass
class Side:
    """One checkpoint before any rule."""

    name: str
    keys: int
    shared: int  # the keys that the other side has by name
    prefixes: list[Prefix]


@dataclass
class Mistake:
    line: int
    column: int
    end_column: int
    cause: str


@dataclass
class PlanNotice:
    kind: str
    message: str
    line: int
    level: str
    offer: Proposal | None


@dataclass
class Guess:
    line: int
    why: str
    state: Literal["fits", "proven", "misfit"]
    confirmation: Proposal  # the line without its mark


@dataclass
class FileState:
    path: str
    is_saved: bool


@dataclass
class Proof:
    # "stale": the run was of other rules. "outdated": a model has changed. "offered": Port's rules are not written yet.
    state: Literal["none", "proven", "failed", "stale", "outdated", "offered"]
    can_run: bool  # whether there are two live models and inputs
    notes: Sequence[str] = ()  # the verdict, then its causes and limits
    offer: str = ""  # a whole rule text that the run came up with
    proven: int = 0  # the target keys that it covers
    first_divergence: int = 0  # its place among the layers


class LayerRow(TypedDict):
    layer: str
    error: float
    status: str
    rules: list[int]


@dataclass
class Screen:
    editor: str  # tells this editor from any other, also after a restart
    version: int  # of the text
    edition: int  # of the plan, which also changes with the hooks and the sides
    text: str | None  # rules that were set elsewhere
    displaced: str | None  # rules that were set elsewhere, and that the typed text has just replaced
    source: Side
    target: Side | None
    mistakes: list[Mistake]
    matches: list[tuple[int, int]]  # a line, and its number of keys
    notices: list[PlanNotice]
    more_notices: int
    guesses: list[Guess]
    counts: dict[str, int]
    coverage: tuple[int, int]
    pending: int
    lacks_numbers: bool  # they come with the next screen that carries no typing
    page: Page[PlanLine]
    unexpected: Page[UnmatchedLine]
    missing: Page[UnmatchedLine]
    file: FileState | None
    proof: Proof


@dataclass
class Proposals:
    base: str  # the text that they were worked out for
    proposals: Sequence[Proposal]


@dataclass
class Step:
    """One stop on a key's way through the rules. Line 0 is the source, and -1 a hook."""

    line: int
    rule: str
    keys: Sequence[str]
    key_count: int
    shape: Shape
    dtype: str


@dataclass
class Detail:
    row: PlanLine
    traceback: str
    way: list[Step]
    fixes: Proposals


@dataclass
class Completions:
    word: str
    options: list[Completion]


@dataclass
class Exported:
    """How the last export ended."""

    exists: str = ""  # the path, where it was taken
    error: str = ""
    report: str = ""
    needs_a_look: bool = False
    asks_about_missing: bool = False  # the source lacks keys of its own, which the plan does not count

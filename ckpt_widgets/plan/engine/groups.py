"""Groups: keys that share a template, a shape and a history. Each points to the groups that it was made from."""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from ckpt_widgets.core.strides import Shape
from ckpt_widgets.plan.engine.columns import Column, Numbers, Rows, numbered, rows_by_id, take
from ckpt_widgets.plan.hooks import Fault
from ckpt_widgets.rules.ops.base import Op, Spec
from ckpt_widgets.rules.patterns import SLOT

_Outcome = TypeVar("_Outcome", bound=Hashable)

HOOK_LINE = -1
_SLOT = re.compile(SLOT)


class Role(NamedTuple):
    """What a source tensor is beyond its shape."""

    scheme: str = ""  # of a quantized weight
    dense_shape: Shape | None = None
    helper_roles: tuple[str, ...] = ()
    is_helper: bool = False
    is_implied: bool = False  # a tie that only the metadata or the config states; it goes if nothing wants it


PLAIN = Role()


class Origin(msgspec.Struct, frozen=True, eq=False, gc=False):
    inputs: tuple["Group", ...]
    rows: np.ndarray | None = None  # [row, input]: the row of that input; None where the rows are the same
    op: Op | None = None  # None where only the name changes
    line: int = 0  # set on the last step of a line
    part: Column = 0  # of a cut
    parts: int = 1

    def rows_of(self, position: int, rows: Rows) -> Rows:
        return rows if self.rows is None else self.rows[rows, position]


class Group(msgspec.Struct, frozen=True, eq=False, gc=False):
    template: str
    numbers: tuple[Column, ...]
    spec: Spec
    order: np.ndarray  # for each row, the position of its first source key
    role: Role = PLAIN
    origin: Origin | None = None
    lines: tuple[int, ...] = ()
    ops: tuple[tuple[int, Op], ...] = ()  # with their lines; only those that changed something
    depth: int = 0
    fault: Fault | None = None
    is_dropped: bool = False
    is_pending: bool = False  # a hook needs values before the shape is known

    @property
    def count(self) -> int:
        return len(self.order)

    def take(self, rows: Rows) -> "Group":
        origin = self.origin
        if origin is not None:
            picked = rows[:, None] if origin.rows is None else origin.rows[rows]
            origin = replace(origin, rows=picked, part=take(origin.part, rows))
        numbers = tuple(take(column, rows) for column in self.numbers)
        return replace(self, numbers=numbers, order=self.order[rows], origin=origin)

    def only(self, rows: Rows) -> "Group":
        """As `take`, for rows that are in order and distinct."""
        return self if len(rows) == self.count else self.take(rows)

    def by_outcome(
        self, outcomes: Sequence[_Outcome], ids: np.ndarray | None = None
    ) -> Iterator[tuple["Group", _Outcome]]:
        """The group in parts, one for each distinct outcome. Row r has `outcomes[ids[r]]`, or else `outcomes[r]`."""
        if len(set(outcomes)) == 1:
            yield self, outcomes[0]
            return
        outcome_ids, distinct = numbered(outcomes)
        for rows, outcome in zip(rows_by_id(outcome_ids if ids is None else outcome_ids[ids]), distinct, strict=True):
            yield self.take(rows), outcome

    def after(self, op: Op, spec: Spec, line: int, *, part: int = 0, parts: int = 1, changes: bool = True) -> "Group":
        ops = (*self.ops, (line, op)) if changes else self.ops
        return replace(self, spec=spec, origin=Origin((self,), None, op, 0, part, parts), ops=ops, depth=self.depth + 1)

    def named(self, template: str, numbers: tuple[Column, ...], line: int) -> "Group":
        """The group as a line, or the key hook, leaves it."""
        lines = self.lines if line == HOOK_LINE else (*self.lines, line)
        origin = Origin((self,), line=line)
        return replace(self, template=template, numbers=numbers, origin=origin, lines=lines, depth=self.depth + 1)

    def failing(self, fault: Fault) -> "Group":
        return replace(self, fault=self.fault or fault)

    def key(self, codes: Numbers, row: int = 0) -> str:
        return codes.key(self.template, self.numbers[: self.template.count(SLOT)], row)

    def keys(self, codes: Numbers) -> list[str]:
        return codes.spell(self.template, self.numbers[: self.template.count(SLOT)], self.count)

    def label(self, codes: Numbers) -> str:
        """The template as users see it: `#` for a numbered segment, and for any other number that varies."""
        columns = iter(self.numbers)

        def spell(slot: re.Match[str]) -> str:
            column = next(columns)
            is_segment = not self.template[max(slot.start() - 1, 0) : slot.end() + 1].replace(SLOT, "", 1).strip(".")
            return codes.at(column, 0) if isinstance(column, int) and not is_segment else "#"

        return _SLOT.sub(spell, self.template)

    def sources(self, rows: Rows) -> np.ndarray:
        """[row, n]: the positions of the source keys that each of these rows is made from."""
        group = self
        while (origin := group.origin) is not None and len(origin.inputs) == 1:
            group, rows = origin.inputs[0], origin.rows_of(0, rows)
        if origin is None:
            return group.order[rows][:, None]
        by_input: dict[Group, list[int]] = {}
        for position, member in enumerate(origin.inputs):
            by_input.setdefault(member, []).append(position)
        assert origin.rows is not None
        if len(by_input) == 1:  # a stack of hundreds of experts, in one step
            return origin.inputs[0].sources(origin.rows[rows].reshape(-1)).reshape(len(rows), -1)
        columns: dict[int, np.ndarray] = {}
        for member, positions in by_input.items():
            found = member.sources(origin.rows[rows][:, positions].reshape(-1)).reshape(len(rows), len(positions), -1)
            columns.update(zip(positions, found.swapaxes(0, 1), strict=True))
        return np.hstack([columns[position] for position in range(len(origin.inputs))])

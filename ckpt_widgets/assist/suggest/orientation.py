"""Whether a square weight is transposed. Its shape cannot say, so its non-square siblings do."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ckpt_widgets.assist.suggest.fitting import fits
from ckpt_widgets.assist.suggest.names import shared_length
from ckpt_widgets.assist.suggest.review import Reviewed
from ckpt_widgets.assist.suggest.scoring import Side
from ckpt_widgets.assist.suggest.series import Series
from ckpt_widgets.assist.suggest.units import BIAS

INPUTS_FIRST, OUTPUTS_FIRST = "inputs-first", "outputs-first"  # words in the kind of a called layer
_MOST_VOTES = 400


@dataclass(frozen=True)
class _Vote:
    block: str
    segments: list[str]
    style: tuple[object, ...]
    flips: bool


class Orientation:
    def __init__(self, source: Side, target: Side, matches: Sequence[Reviewed], turned: Collection[str]) -> None:
        """`turned` holds the keys that the typed rules have transposed already."""
        self._sides, self._turned = (source, target), turned
        self._votes: list[_Vote] = []
        for match in matches:
            ours, theirs = match.source, match.target
            ways = {fit.flips for fit in fits(ours.shapes(0), ours.depth, theirs.shapes(0), theirs.depth)}
            is_matrix = sum(size > 1 for size in ours.first.shape) >= 2 and len(ours.first.shape) <= 3
            if len(ways) == 1 and is_matrix and not self._is_lookup(ours, theirs):
                flips = ways.pop() != self._is_turned(ours)
                self._votes.append(_Vote(ours.block, ours.first.path.split("."), _style(ours, theirs), flips))
        del self._votes[_MOST_VOTES:]

    def of(self, source: Series, target: Series) -> tuple[bool, str]:
        """Whether to transpose, and what leaves that in doubt."""
        if self._is_turned(source) or self._is_lookup(source, target):
            return False, ""
        if None not in (stated := (self._stated(0, source), self._stated(1, target))):
            return stated[0] != stated[1], ""
        style = _style(source, target)
        votes = [vote for vote in self._votes if vote.style == style]
        if not votes:
            return self._without_siblings(source, target)
        segments = source.first.path.split(".")
        near = [vote for vote in votes if vote.block == source.block]
        if not near:
            shared = [shared_length([segments, vote.segments]) for vote in votes]
            near = [vote for vote, length in zip(votes, shared, strict=True) if length == max(shared)]
        flips = 2 * sum(vote.flips for vote in near) > len(near)
        is_in_block = near[0].block == source.block and bool(source.free)
        if any(vote.flips != flips for vote in (near if is_in_block else votes)):
            return flips, "square, and only some of its siblings are transposed"
        if flips and not is_in_block and BIAS not in source.first.keys:
            return flips, "square; transposed like its siblings, which is wrong for an embedding"
        return flips, ""

    def _without_siblings(self, source: Series, target: Series) -> tuple[bool, str]:
        if len(source.first.shape) > 2 and source.first.leaf == target.first.leaf:
            return False, ""
        habits = self._habit(0, source), self._habit(1, target)
        if habits[0] != habits[1]:
            return True, "square; transposed because the two frameworks store a linear layer differently"
        if bool(source.first.leaf) != bool(target.first.leaf) or any(vote.flips for vote in self._votes):
            return False, "square, and no sibling shows whether it needs transpose"
        return False, ""

    def _stated(self, side: int, series: Series) -> bool | None:
        call = self._sides[side].calls.get(series.first.path)
        kind = call.kind.split() if call and series.first.leaf else []
        return True if INPUTS_FIRST in kind else False if OUTPUTS_FIRST in kind else None

    def _habit(self, side: int, series: Series) -> bool:
        record = self._sides[side].records[next(iter(series.first.keys.values()))]
        return series.first.leaf in ("kernel", "w") or record.backend == "paddle"

    def _is_lookup(self, source: Series, target: Series) -> bool:
        for side, series in zip(self._sides, (source, target), strict=True):
            call, name = (
                side.calls.get(series.first.path),
                side.records[next(iter(series.first.keys.values()))].native_name,
            )
            if call or name.startswith(("linear_", "embedding_")):
                return "embedding" in call.kind if call else name.startswith("embedding_")
        ideas = source.meaning.ideas | target.meaning.ideas
        is_layer = BIAS in source.first.keys or any("linear" in s.meaning.ideas for s in (source, target))
        return bool(ideas & {"embed", "token", "position"}) and not is_layer

    def _is_turned(self, series: Series) -> bool:
        return any(key in self._turned for key in series.first.keys.values())


def _style(source: Series, target: Series) -> tuple[object, ...]:
    """Only layers stored alike can speak for each other: a bare parameter follows no rule of its neighbours'."""
    return tuple((bool(s.first.leaf), len(s.first.shape) + bool(s.depth)) for s in (source, target))

"""Which way round a weight goes where its shape fits several. Its siblings that fit only one way tell."""

from collections import defaultdict
from collections.abc import Sequence

from ckpt_widgets.assist.shapes.solver import Fit, squeezed
from ckpt_widgets.assist.suggest.structure.review import Reviewed
from ckpt_widgets.assist.suggest.structure.series import Series, ways_between
from ckpt_widgets.assist.suggest.structure.sides import Problem, Side
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.names.words import BIAS
from ckpt_widgets.model.orientation import Siblings, is_linear_by_native_name


class Orientation:
    def __init__(self, problem: Problem, matches: Sequence[Reviewed]) -> None:
        self._problem = problem
        self._siblings, self._is_any_transposed = Siblings(), False
        self._kernel_orders: dict[object, list[set[Shape]]] = defaultdict(list)  # those that fit each layer
        for source, target, _, may_be_crossed in matches:
            ways = ways_between(source, target)
            if len(squeezed(source.first.shape)) < 2 or self._is_lookup(source, target):
                continue
            if len(source.first.shape) > 2:
                self._kernel_orders[_style(source, target)].append({way.order for way in ways})
            if len({way.flips for way in ways}) == 1 and len(source.first.shape) <= 3:
                flips = ways[0].flips != self._is_turned(source)
                self._is_any_transposed |= flips
                if not may_be_crossed:
                    self._siblings.add(_place(source), flips, _style(source, target))

    def choose(self, source: Series, target: Series, ways: Sequence[Fit]) -> tuple[Fit, str]:
        """One of the ways, and what leaves it in doubt."""
        plain = [way for way in ways if not way.order]
        if len(plain) < len(ways) > 1 and (chosen := self._kernel(source, target, ways)):
            return chosen
        if len({way.flips for way in plain}) < 2:
            return (plain or ways)[0], ""
        flips, doubt = self._is_transposed(source, target)
        return next(way for way in plain if way.flips == flips), doubt

    def _kernel(self, source: Series, target: Series, ways: Sequence[Fit]) -> tuple[Fit, str] | None:
        """The order for a kernel that has axes of one size. None where it is taken as a matrix, or stays as it is."""
        siblings = self._kernel_orders[_style(source, target)]
        common = [way for way in ways if all(way.order in orders for orders in siblings)]
        if len(common) == 1:
            return (Fit(common[0].ops), "") if common[0].order else None
        if voted := [way for way in ways if {way.order} in siblings]:
            doubt = "has axes of one size, and its siblings are permuted in several ways"
            return (Fit(voted[0].ops), doubt) if voted[0].order else None
        ways = common or ways
        if ways[0].order or (source.first.leaf != target.first.leaf and self._frameworks_differ(source, target)):
            return next(
                (way for way in ways if way.order), ways[0]
            ), "has axes of one size, and no sibling shows their order"
        return None

    def _is_transposed(self, source: Series, target: Series) -> tuple[bool, str]:
        if self._is_turned(source) or self._is_lookup(source, target):
            return False, ""
        ours, theirs = _has_inputs_first(self._problem.source, source), _has_inputs_first(self._problem.target, target)
        if ours is not None and theirs is not None:
            return ours != theirs, ""
        style = _style(source, target)
        near = self._siblings.nearest(_place(source), style)
        if not (near.transposed or near.plain):
            return self._without_siblings(source, target)
        flips = near.transposed > near.plain
        is_in_block = bool(source.free) and near.depth > source.block.count(".")
        if (near if is_in_block else self._siblings.overall(style)).is_split:
            return flips, "square, and only some of its siblings are transposed"
        if flips and not is_in_block and BIAS not in source.first.keys:
            return flips, "square; transposed like its siblings, which is wrong for an embedding"
        return flips, ""

    def _without_siblings(self, source: Series, target: Series) -> tuple[bool, str]:
        if len(source.first.shape) > 2 and source.first.leaf == target.first.leaf:
            return False, ""
        if self._frameworks_differ(source, target):
            return True, "square; transposed because the two frameworks store a linear layer differently"
        if bool(source.first.leaf) != bool(target.first.leaf) or self._is_any_transposed:
            return False, "square, and no sibling shows whether it needs transpose"
        return False, ""

    def _frameworks_differ(self, source: Series, target: Series) -> bool:
        return self._problem.source.habit(source.first.key) != self._problem.target.habit(target.first.key)

    def _is_lookup(self, source: Series, target: Series) -> bool:
        for side, series in ((self._problem.source, source), (self._problem.target, target)):
            if call := side.calls.get(series.first.key):
                return "embedding" in call.kinds
            if (is_linear := is_linear_by_native_name(side.records[series.first.key])) is not None:
                return not is_linear
        ideas = source.meaning.ideas | target.meaning.ideas
        return bool(ideas & {"embed", "token", "position"}) and BIAS not in source.first.keys and "linear" not in ideas

    def _is_turned(self, series: Series) -> bool:
        return any(key in self._problem.turned for key in series.first.keys.values())


def _has_inputs_first(side: Side, series: Series) -> bool | None:
    call = side.calls.get(series.first.key)
    return call.has_inputs_first if call and series.first.leaf else None


def _place(series: Series) -> str:
    """All layers of one block are equally near each other."""
    return f"{series.block}.layer" if series.free else series.first.path


def _style(source: Series, target: Series) -> tuple[object, ...]:
    """Only layers stored alike can speak for each other: a bare parameter follows no rule of its neighbours'."""
    return tuple((bool(each.first.leaf), len(each.first.shape) + bool(each.depth)) for each in (source, target))

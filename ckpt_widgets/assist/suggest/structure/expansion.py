"""A match of two series as a link for each tensor, with the ops and the doubts that shapes hide."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ckpt_widgets.assist.links import Grounds, Keys, Link, reordered
from ckpt_widgets.assist.shapes.solver import Fit, Ops, fits, interleaved, with_groups
from ckpt_widgets.assist.suggest.structure.orientation import Orientation
from ckpt_widgets.assist.suggest.structure.review import Reviewed
from ckpt_widgets.assist.suggest.structure.series import Series
from ckpt_widgets.assist.suggest.structure.sides import Problem, Side
from ckpt_widgets.assist.suggest.structure.units import Unit
from ckpt_widgets.model import fused
from ckpt_widgets.model.names.words import WEIGHT
from ckpt_widgets.rules.ops.layout import Transpose
from ckpt_widgets.rules.ops.parts import Concat, Split

_LOST_TO_DOUBT = 0.25  # of confidence
_MOST_DOUBTS = 2

_Cell = list[list[Unit]]


class _Recipe(NamedTuple):
    our_role: str
    their_role: str
    ops: Ops
    grounds: Grounds


class Expansion:
    def __init__(self, problem: Problem, match: Reviewed, orientation: Orientation) -> None:
        self._problem, self._orientation, self._grounds = problem, orientation, match.grounds
        self._source = _in_stored_order(match.source, match.target)
        self._target = _in_stored_order(match.target, match.source)

    def links(self) -> Iterator[Link]:
        source, target = self._source, self._target
        recipes: dict[object, list[_Recipe]] = {}
        may_swap_halves = not (source.parts or target.parts) and fused.halves_are_swapped(source.label, target.label)
        for repeat in range(source.count):
            ours, theirs = source.cell(repeat), target.cell(repeat)
            form = (*(part[0].shape for part in ours + theirs), *ours[0][0].keys, None, *theirs[0][0].keys)
            if form not in recipes:
                recipes[form] = list(self._recipes(ours, theirs))
            shape = ours[0][0].shape
            for our_role, their_role, ops, grounds in recipes[form]:
                sources, targets = _keys(ours, our_role), _keys(theirs, their_role)
                if not (sources and targets):
                    continue
                if may_swap_halves and not ops and len(shape) == 2 and shape[0] == 2 * shape[1]:
                    doubted = _doubted(grounds, "assumes that shift and scale change places")
                    cut = Split(0, (shape[1], shape[1]))
                    yield from reordered(sources[0][0], targets[0][0], (cut,), [1, 0], (Concat(0),), doubted)
                else:
                    yield Link(sources, targets, ops, grounds)

    def _recipes(self, ours: _Cell, theirs: _Cell) -> Iterator[_Recipe]:
        """The ops for each pair of leaves. The weight decides for the rest."""
        our_roles, their_roles = list(ours[0][0].keys), list(theirs[0][0].keys)
        pairs = [(role, role) for role in sorted(our_roles, key=WEIGHT.__ne__) if role in their_roles]
        lead, grounds = None, self._grounds
        for our_role, their_role in pairs or [(our_roles[0], their_roles[0])]:
            shapes = tuple(self._problem.source.records[part[0]].shape for part in _keys(ours, our_role))
            wanted = tuple(self._problem.target.records[part[0]].shape for part in _keys(theirs, their_role))
            if not (shapes and wanted and (ways := fits(shapes, self._source.depth, wanted, self._target.depth))):
                continue
            if lead is None:
                lead, grounds = self._chosen(ways)
                ops = lead
            elif len(shapes[0]) == 1 and ways[0].ops and _suits_vectors(lead) and _suits_vectors(ways[0].ops):
                ops = lead  # so that one line serves the weight and the bias
            else:
                ops = self._laid_out(ways[0].ops)[0]
            yield _Recipe(our_role, their_role, ops, grounds)

    def _chosen(self, ways: tuple[Fit, ...]) -> tuple[Ops, Grounds]:
        grounds = self._grounds
        fit, turn_doubt = self._orientation.choose(self._source, self._target, ways)
        if fit.flips and not all(way.flips for way in ways):
            reason = f"{grounds.reason} Layers like it are transposed."
            grounds = Grounds(grounds.evidence, reason, grounds.confidence, grounds.check)
        ops, fusion_doubt = self._laid_out(fit.ops)
        hidden = "" if fusion_doubt else self._hidden_layout()
        doubts = [doubt for doubt in (fusion_doubt, grounds.check, turn_doubt, hidden, fit.doubt) if doubt]
        return ops, _doubted(grounds, "; ".join(doubts[:_MOST_DOUBTS]))

    def _laid_out(self, ops: Ops) -> tuple[Ops, str]:
        """The ops of a join or a cut for the layout that such a fusion usually has, and what they assume."""
        if self._source.parts:
            return _fused(ops, self._source, self._target, self._problem.target)
        if self._target.parts:
            return _fused(ops, self._target, self._source, self._problem.source)
        return ops, ""

    def _hidden_layout(self) -> str:
        """Why two layers of one shape may still store their rows differently."""
        source, target = self._source, self._target
        ideas, is_respelled = source.meaning.ideas & target.meaning.ideas, source.name != target.name
        if len(source.first.shape) < 2 or not (is_respelled or source.first.shape != target.first.shape):
            return ""
        if ideas >= {*fused.QKV} and not all("qkv" in series.label.lower() for series in (source, target)):
            return "both are fused, but one may store its rows head by head"
        if is_respelled and any(series.meaning.ideas >= {*fused.GATE_UP} for series in (source, target)):
            return "gate and up are fused, and one side may interleave them or have them in the other order"
        is_gguf_rotary = self._problem.is_across_gguf and ideas & {"query", "key"} and "value" not in ideas
        if is_gguf_rotary or fused.rotary_orders_differ(source.label, target.label):
            return "rotary rows may need rope_to_halves or rope_to_pairs"
        return ""


def _fused(ops: Ops, fusion: Series, whole: Series, side: Side) -> tuple[Ops, str]:
    """`side` is the one that has the whole."""
    axis = next(op.axis for op in ops if isinstance(op, Split | Concat))
    rows = [part.first.shape[axis] for part in fusion.parts]
    layout = fused.fused_layout(whole.label, side.config, rows, side.records)
    order = f"assumes the order {', '.join(part.name for part in fusion.parts)}"
    if layout.order == fused.INTERLEAVED and len(set(rows)) == 1:
        return interleaved(ops), f"{order}, row by row in turn"
    if layout.order == fused.BY_HEAD and layout.groups is None:
        return with_groups(
            ops, 1
        ), "takes whole blocks, but this name usually goes head by head: set groups= to the heads"
    if layout.order == fused.BY_HEAD and layout.is_stated:
        return with_groups(ops, layout.groups), f"assumes rows stored head by head, in {layout.groups} groups"
    if layout.order == fused.BY_HEAD:
        doubt = "assumes rows stored head by head, and guesses their number: set groups= to the model's heads"
        return with_groups(ops, layout.groups), doubt
    if (joined := side.joined.get(side.records[whole.first.key])) and _is_along(ops, fusion, whole, joined.axis):
        return with_groups(ops, joined.pieces), f"{order} within each of the {joined.pieces} ranks"
    if fusion.meaning.ideas >= {"key", "value"}:
        return ops, f"{order}; rows stored head by head need groups="
    return ops, f"{order}, and that they are not interleaved"


def _is_along(ops: Ops, fusion: Series, whole: Series, stored_axis: int) -> bool:
    """Whether the ops cut the whole along that axis of the stored tensor."""
    axes = list(range(len(whole.first.shape)))
    if Transpose() in ops:
        axes[-2:] = axes[-2:][::-1]
    return any(isinstance(op, Split) and axes[-len(fusion.first.shape) :][op.axis] == stored_axis for op in ops)


def _in_stored_order(fusion: Series, whole: Series) -> Series:
    """The parts in the order that the fused name spells, as in `up_gate_proj`; else in the usual one."""
    if not fusion.parts:
        return fusion
    spelled = fused.spelled_order(whole.label.rpartition(".")[2])
    common = frozenset.intersection(*(part.meaning.ideas for part in fusion.parts))
    places = [
        min((spelled.index(idea) for idea in part.meaning.ideas - common if idea in spelled), default=-1)
        for part in fusion.parts
    ]
    if -1 in places or len(set(places)) < len(places):
        return fusion
    return replace(fusion, parts=tuple(fusion.parts[places.index(place)] for place in sorted(places)))


def _suits_vectors(ops: Ops) -> bool:
    return all(isinstance(op, Transpose | Split | Concat) for op in ops)


def _doubted(grounds: Grounds, check: str) -> Grounds:
    confidence = grounds.confidence - _LOST_TO_DOUBT if check and not grounds.check else grounds.confidence
    return Grounds(grounds.evidence, grounds.reason, round(confidence, 2), check)


def _keys(cell: _Cell, role: str) -> Keys:
    """Empty unless every unit has the role."""
    try:
        return tuple([tuple([unit.keys[role] for unit in part]) for part in cell])
    except KeyError:
        return ()

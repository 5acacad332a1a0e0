"""Links from names and shapes alone, and from the order of calls where that is known."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import msgspec

from ckpt_widgets.assist.suggest import conventions
from ckpt_widgets.assist.suggest.alignment import Alignment
from ckpt_widgets.assist.suggest.fitting import TRANSPOSE, Fit, fits, with_groups
from ckpt_widgets.assist.suggest.links import PREPARE, Grounds, Keys, Link, reordered
from ckpt_widgets.assist.suggest.orientation import Orientation
from ckpt_widgets.assist.suggest.review import Reviewed, reviewed
from ckpt_widgets.assist.suggest.scoring import Anchor, Side
from ckpt_widgets.assist.suggest.units import WEIGHT, Unit, families_of

_MOST_ANCHORS = 600


@dataclass
class Problem:
    """The source as the typed rules leave it, and the target."""

    source: Side
    target: Side
    config: Mapping[str, object] = field(default_factory=dict)
    typed: Collection[str] = ()  # the keys that typed rules have touched
    turned: Collection[str] = ()  # those that they have transposed
    is_across_gguf: bool = False


def structural_links(problem: Problem, known: list[Link]) -> list[Link]:
    """Links for the keys that `known` leaves. A second round takes what was left of layers matched in part."""
    links: list[Link] = []
    for _ in range(2):
        found = _round(problem, known + links)
        links += found
        if not found:
            break
    return links


def _round(problem: Problem, known: list[Link]) -> list[Link]:
    sides = problem.source, problem.target
    used = [{key for link in known for part in getattr(link, end) for key in part} for end in ("sources", "targets")]
    left = [[key for key in side.records if key not in keys] for side, keys in zip(sides, used, strict=True)]
    if not all(left):
        return []
    families = families_of(left[0], problem.source.records), families_of(left[1], problem.target.records)
    alignment = Alignment(*sides, families, _anchors(known))
    pinned = alignment.take_typed(problem.typed)
    alignment.run()
    matches = reviewed(alignment, pinned)
    orientation = Orientation(*sides, matches, problem.turned)
    return [link for match in matches for link in _Expansion(problem, match, orientation).links()]


def _anchors(known: list[Link]) -> list[Anchor]:
    def stand_in(key: str) -> Unit:
        return Unit(key.rpartition(".")[0], (), {}, (), "", 0)

    chosen = known[:: max(len(known) // _MOST_ANCHORS, 1)]
    return [(stand_in(link.sources[0][0]), stand_in(link.targets[0][0])) for link in chosen if link.stage != PREPARE]


class _Expansion:
    """A match of two series as a link for each repeat and each leaf."""

    def __init__(self, problem: Problem, match: Reviewed, orientation: Orientation) -> None:
        self._problem, self._orientation, self._grounds = problem, orientation, match.grounds
        source, target = match.source, match.target
        self._source = conventions.in_stored_order(source, target) if source.parts else source
        self._target = conventions.in_stored_order(target, source) if target.parts else target
        self._recipes: dict[object, dict[str, tuple[tuple[str, ...], Grounds]]] = {}

    def links(self) -> Iterator[Link]:
        source, target = self._source, self._target
        for repeat in range(source.count):
            ours, theirs = source.cell(repeat), target.cell(repeat)
            form = (*(unit[0].shape for unit in ours + theirs), *ours[0][0].keys, None, *theirs[0][0].keys)
            if form not in self._recipes:
                self._recipes[form] = self._recipe(ours, theirs)
            for roles, (ops, grounds) in self._recipes[form].items():
                our_role, _, their_role = roles.partition(" ")
                sources, targets = _keys(ours, our_role), _keys(theirs, their_role)
                if sources and targets and not ops and conventions.swaps_halves(source, target, ours[0][0].shape):
                    half = ours[0][0].shape[0] // 2
                    doubted = _doubted(grounds, "assumes that shift and scale change places")
                    cut = (f"split 0 {half} {half}",)
                    yield from reordered(sources[0][0], targets[0][0], cut, [1, 0], ("concat 0",), doubted)
                elif sources and targets:
                    yield Link(sources, targets, ops, grounds)

    def _recipe(self, ours: list[list[Unit]], theirs: list[list[Unit]]) -> dict[str, tuple[tuple[str, ...], Grounds]]:
        """The ops and grounds for each pair of leaves. The weight decides for the rest."""
        our_roles, their_roles = list(ours[0][0].keys), list(theirs[0][0].keys)
        pairs = [(role, role) for role in sorted(our_roles, key=WEIGHT.__ne__) if role in their_roles]
        recipe: dict[str, tuple[tuple[str, ...], Grounds]] = {}
        lead: Fit | None = None
        grounds = self._grounds
        for our_role, their_role in pairs or [(our_roles[0], their_roles[0])]:
            if not (ways := self._ways(_keys(ours, our_role), _keys(theirs, their_role))):
                continue
            if lead is None:
                lead, grounds = self._chosen(ways)
                fit = lead
            elif ways[0].ops and all(op.startswith((TRANSPOSE, "split", "concat")) for op in lead.ops + ways[0].ops):
                fit = lead if len(self._problem.source.records[ours[0][0].keys[our_role]].shape) == 1 else ways[0]
            else:
                fit = ways[0]
            recipe[f"{our_role} {their_role}"] = fit.ops, grounds
        return recipe

    def _ways(self, sources: Keys, targets: Keys) -> tuple[Fit, ...]:
        if not (sources and targets):
            return ()
        ours = tuple(self._problem.source.records[part[0]].shape for part in sources)
        theirs = tuple(self._problem.target.records[part[0]].shape for part in targets)
        return fits(ours, self._source.depth, theirs, self._target.depth)

    def _chosen(self, ways: tuple[Fit, ...]) -> tuple[Fit, Grounds]:
        source, target, grounds = self._source, self._target, self._grounds
        fit, doubts = ways[0], [grounds.check]
        if len({way.flips for way in ways}) > 1:
            flips, doubt = self._orientation.of(source, target)
            fit = next(way for way in ways if way.flips == flips)
            doubts.append(doubt)
            if flips:
                grounds = msgspec.structs.replace(grounds, reason=f"{grounds.reason} Layers like it are transposed.")
        if source.parts or target.parts:
            fusion, whole = (source, target) if source.parts else (target, source)
            groups, doubt = conventions.usual_groups(fusion, whole, self._problem.config)
            fit = replace(fit, ops=with_groups(fit.ops, groups))
            doubts.insert(0, doubt)
        else:
            doubts.append(conventions.hidden_layout(source, target, from_other_format=self._problem.is_across_gguf))
        return fit, _doubted(grounds, "; ".join([*filter(None, [*doubts, fit.doubt])][:2]))


def _doubted(grounds: Grounds, check: str) -> Grounds:
    confidence = round(grounds.confidence - 0.25 * bool(check and not grounds.check), 2)
    return Grounds(grounds.evidence, grounds.reason, confidence, check)


def _keys(cell: list[list[Unit]], role: str) -> Keys:
    try:
        return tuple([tuple([unit.keys[role] for unit in part]) for part in cell])
    except KeyError:
        return ()

"""Links from names and shapes alone, and from the order of calls where that is known.

Keys are gathered into layers (`units`), and layers into `series` over their repeats. `alignment` pairs the series by
their `scoring`, `review` looks at all pairs together, and `expansion` makes a link for each tensor.
"""

from ckpt_widgets.assist.links import PREPARE, Link
from ckpt_widgets.assist.suggest.structure.alignment import Alignment
from ckpt_widgets.assist.suggest.structure.batches import in_batches
from ckpt_widgets.assist.suggest.structure.expansion import Expansion
from ckpt_widgets.assist.suggest.structure.orientation import Orientation
from ckpt_widgets.assist.suggest.structure.review import reviewed
from ckpt_widgets.assist.suggest.structure.scoring import MOST_ANCHORS, Anchor
from ckpt_widgets.assist.suggest.structure.sides import Problem, Side
from ckpt_widgets.assist.suggest.structure.units import Unit, families_of
from ckpt_widgets.model.names.words import WEIGHT


def structural_links(problem: Problem, known: list[Link]) -> list[Link]:
    """Links for the keys that `known` leaves. A second round takes what was left of layers matched in part."""
    links = _round(problem, known)
    if not links:
        return []
    return links + _kept_together(problem, _round(problem, known + links), known + links)


def _round(problem: Problem, known: list[Link]) -> list[Link]:
    source, target = problem.source, problem.target
    used = {key for link in known for key in link.source_keys}
    filled = {key for link in known for key in link.target_keys}
    ours = families_of([key for key in source.records if key not in used], source.records, source.aliases)
    theirs = families_of([key for key in target.records if key not in filled], target.records, target.aliases)
    matches = []
    for families in filter(all, in_batches(ours, theirs)):
        alignment = Alignment(source, target, families, _anchors(known))
        pinned = alignment.take_typed(problem.typed)
        alignment.run()
        matches += reviewed(alignment, pinned)
    orientation = Orientation(problem, matches)
    return [link for match in matches for link in Expansion(problem, match, orientation).links()]


def _kept_together(problem: Problem, links: list[Link], earlier: list[Link]) -> list[Link]:
    """A layer's tensors move together: no bias goes from one layer to another unless their weights do."""
    if not links:
        return []
    ours, theirs = _weights(problem.source), _weights(problem.target)
    paired = {(key, link.targets[0][0]) for link in earlier + links for key in link.source_keys}
    return [
        link
        for link in links
        if None in (pair := (ours.get(link.sources[0][0]), theirs.get(link.targets[0][0]))) or pair in paired
    ]


def _weights(side: Side) -> dict[str, str | None]:
    """For each key, the weight of its layer."""
    units = (unit for units in families_of(side.records, side.records, side.aliases).values() for unit in units)
    return {key: unit.keys.get(WEIGHT) for unit in units for key in unit.keys.values() if unit.leaf}


def _anchors(known: list[Link]) -> list[Anchor]:
    def stand_in(key: str) -> Unit:
        return Unit(key.rpartition(".")[0], (), {}, (), "", 0)

    chosen = known[:: max(len(known) // MOST_ANCHORS, 1)]
    return [(stand_in(link.sources[0][0]), stand_in(link.targets[0][0])) for link in chosen if link.stage != PREPARE]

"""Sibling rules on one line: `mlp.{gate,up}_proj -> ffn_{gate,up}`."""

from ckpt_widgets.assist.writing.drafts import Segments, formulas_in
from ckpt_widgets.assist.writing.names import is_bundled, shared_ends
from ckpt_widgets.assist.writing.passes import Line
from ckpt_widgets.assist.writing.trees import rule_of
from ckpt_widgets.rules import Choices, Name, Pattern, print_rule

_MOST_ITEMS, _MOST_ITEMS_IF_EAGER = 6, 12
_LONGEST_LINE = 100


def merged(lines: list[Line], *, eagerly: bool = False, width: float = _LONGEST_LINE) -> list[Line]:
    """Each line joins an earlier one that is much like it, where moving it up changes nothing."""
    kept: list[Line] = []
    places: list[int] = []
    for line in lines:
        needs = {places[at] for at in line.needs}
        place = len(kept)
        for at in reversed(range(max(needs, default=-1) + 1, len(kept))):
            if _can_share(kept[at], line, eagerly, width):
                place = at
                break
            if any(draft.matches(name) for draft in kept[at].drafts for name in line.results):
                break
        if place == len(kept):
            kept.append(Line([], line.ops, line.check))
        places.append(place)
        kept[place].drafts += line.drafts
        kept[place].grounds += line.grounds
        kept[place].results += line.results
        kept[place].needs |= needs
    return kept


def _can_share(host: Line, line: Line, eagerly: bool, width: float) -> bool:
    drafts = host.drafts + line.drafts
    if len(drafts) > (_MOST_ITEMS_IF_EAGER if eagerly else _MOST_ITEMS):
        return False
    if host.check != line.check or host.ops != line.ops:
        return False
    if len({(draft.at_start, draft.at_end, draft.limits, draft.captures) for draft in drafts}) > 1:
        return False
    if any(draft.swaps or draft.arithmetic or is_bundled(draft.pattern + draft.template) for draft in drafts):
        return False
    sides = [draft.pattern for draft in drafts], [draft.template for draft in drafts]
    if any(len(set(side)) < len(drafts) for side in sides):
        return False
    differences = [each for side in sides for each in _differences(side)]
    if any(formulas_in(each) or not each for each in differences):
        return False
    if not eagerly and any(len(each) > 1 for each in differences):
        return False
    rule = rule_of(drafts, host.ops)
    assert isinstance(rule.pattern, Pattern)
    has_stem = not all(map(_is_bare_list, (rule.pattern.name, rule.template))) or rule.pattern.at_end
    return len(print_rule(rule)) <= width and (eagerly or has_stem or bool(host.check or host.ops))


def _is_bare_list(name: Name | None) -> bool:
    return name is None or (len(name.parts) == 1 and isinstance(name.parts[0], Choices))


def _differences(sides: list[Segments]) -> list[Segments]:
    start, end = shared_ends(sides)
    return [side[start : len(side) - end] for side in sides]

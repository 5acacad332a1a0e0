"""Sibling rules on one line: `mlp.{gate,up}_proj -> ffn_{gate,up}`."""

from ckpt_widgets.assist.suggest.drafts import MARK, Draft, Segments, rule_text
from ckpt_widgets.assist.suggest.names import SEVERAL
from ckpt_widgets.assist.suggest.writer import Line

_MOST_ITEMS = 6
_LONGEST_LINE = 100


def merged(lines: list[Line], *, eagerly: bool) -> list[Line]:
    """Each line joins an earlier one that is much like it, where moving it up changes nothing."""
    kept: list[Line] = []
    places: list[int] = []
    for line in lines:
        needs = {places[at] for at in line.needs}
        host = None
        for at in reversed(range(max(needs, default=-1) + 1, len(kept))):
            if _can_share(kept[at], line, eagerly):
                host = at
                break
            if any(draft.needle in name and draft.apply(name) for draft in kept[at].drafts for name in line.results):
                break
        if host is None:
            host = len(kept)
            kept.append(Line([], line.ops, line.check, [], []))
        places.append(host)
        kept[host].drafts += line.drafts
        kept[host].grounds += line.grounds
        kept[host].results += line.results
        kept[host].needs |= needs
    return kept


def _can_share(host: Line, line: Line, eagerly: bool) -> bool:
    drafts = host.drafts + line.drafts
    if (host.ops, host.check) != (line.ops, line.check) or len(drafts) > _MOST_ITEMS * (1 + eagerly):
        return False
    if len({(draft.at_start, draft.at_end, draft.where(), tuple(draft.captures)) for draft in drafts}) > 1:
        return False
    if not all(map(_is_plain, drafts)) or len({draft.pattern for draft in drafts}) < len(drafts):
        return False
    if len({draft.template for draft in drafts}) < len(drafts):
        return False
    differences = [_difference([draft.pattern for draft in drafts]), _difference([draft.template for draft in drafts])]
    if any(MARK.search("".join(each)) or not each for side in differences for each in side):
        return False
    if eagerly:
        return True
    text = rule_text(drafts, host.ops)
    is_terse = all(len(each) == 1 for side in differences for each in side)
    has_stem = any(
        not (side.startswith(("{", "^{")) and side.endswith("}")) for side in text.split(" | ")[0].split(" -> ")
    )
    return is_terse and len(text) <= _LONGEST_LINE and (has_stem or bool(host.check or host.ops))


def _is_plain(draft: Draft) -> bool:
    has_arithmetic = any(mark >= "\ue200" for mark in MARK.findall("".join(draft.template)))
    return not (draft.swaps or has_arithmetic or SEVERAL in "".join(draft.pattern + draft.template))


def _difference(sides: list[Segments]) -> list[Segments]:
    """What is left of each once the segments that all begin and end with are taken off."""
    while all(len(side) > 1 and side[0] == sides[0][0] for side in sides):
        sides = [side[1:] for side in sides]
    while all(len(side) > 1 and side[-1] == sides[0][-1] for side in sides):
        sides = [side[:-1] for side in sides]
    return sides

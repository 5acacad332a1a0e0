"""Drafts as syntax trees."""

import re
from collections.abc import Mapping, Sequence

from ckpt_widgets.assist.shapes.solver import STACKED, Ops
from ckpt_widgets.assist.writing.drafts import Draft, Segment
from ckpt_widgets.assist.writing.names import Bundle, shared_ends
from ckpt_widgets.rules.tree import Capture, Choices, Name, Part, Pattern, Rule, number_captures

_SEPARATORS = (".", "_", "/")
_WORD_EDGE = re.compile(r"(?<=[._/])|(?=[._/])")


def rule_of(drafts: Sequence[Draft], ops: Ops = (), check: str = "") -> Rule:
    """One rule for drafts that have the same anchors, captures and limits."""
    first = drafts[0]
    captures = dict(zip(first.captures, number_captures(), strict=False))
    lefts = [Name.dotted(_segment(each, captures) for each in draft.pattern) for draft in drafts]
    rights = [Name.dotted(_segment(each, captures) for each in draft.template) for draft in drafts]
    if first.swaps:
        lefts, rights = lefts + rights, rights + lefts
    pattern = Pattern(listed(lefts), first.at_start, first.at_end)
    where = [condition for limit in first.limits for condition in limit.tree(captures)]
    return Rule(pattern, None if ops and lefts == rights else listed(rights), ops, where, check, bool(check))


def listed(names: Sequence[Name]) -> Name:
    """`q_proj` and `k_proj` become `{q,k}_proj`. It cuts between words only."""
    if len(set(names)) == 1:
        return names[0]
    words = [_words(name) for name in names]
    start = shared_ends(words)[0]
    while start and words[0][start - 1] not in _SEPARATORS:
        start -= 1
    end = shared_ends([each[start:][::-1] for each in words])[0]
    while end and words[0][-end] not in _SEPARATORS:
        end -= 1
    items = tuple(Name(*each[start : len(each) - end]) for each in words)
    return Name(*words[0][:start], Choices(items), *words[0][len(words[0]) - end :])


def _words(name: Name) -> list[Part]:
    pieces = (_WORD_EDGE.split(part) if isinstance(part, str) else [part] for part in name.parts)
    return [word for piece in pieces for word in piece if word]


def _segment(segment: Segment, captures: Mapping[int, Capture]) -> Name:
    if isinstance(segment, str):
        return Name.key(segment)
    if isinstance(segment, Bundle):
        return listed([_bundled_part(texts) for texts in segment.parts])
    values = [formula.tree(captures) for formula in segment.formulas]
    return Name(segment.texts[0], *(part for pair in zip(values, segment.texts[1:], strict=True) for part in pair))


def _bundled_part(texts: tuple[str, ...]) -> Name:
    if len(texts) == 1:
        return Name.key(texts[0])
    return Name(texts[0], *(part for text in texts[1:] for part in (Capture(STACKED), text)))

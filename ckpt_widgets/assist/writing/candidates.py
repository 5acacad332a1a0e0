"""The rules worth trying for a group of like keys, from the most general to the most particular."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations_with_replacement, product
from typing import NamedTuple

from rapidfuzz.distance import Indel

from ckpt_widgets.assist import formulas
from ckpt_widgets.assist.formulas import Limit
from ckpt_widgets.assist.links import DROP
from ckpt_widgets.assist.writing.drafts import (
    Draft,
    Numbered,
    Segment,
    Segments,
    columns_in,
    is_bare_number,
    with_formulas,
)
from ckpt_widgets.assist.writing.names import is_bundled, numbers_of
from ckpt_widgets.assist.writing.specs import traits_of
from ckpt_widgets.assist.writing.tasks import Task

Ladder = Iterator[Draft]  # ever narrower rules, of which only the first that does no harm is of interest

_LONGEST_PREFIX = 3


class _Span(NamedTuple):
    """The segments to replace, and those of the goal that replace them."""

    start: int
    stop: int
    goal_start: int
    goal_stop: int

    def through(self, last: "_Span") -> "_Span":
        return _Span(self.start, last.stop, self.goal_start, last.goal_stop)


class Candidates:
    def __init__(self, group: list[Task]) -> None:
        """`group` holds tasks of one template. It serves the largest piece of them that has one formula."""
        sources, targets = numbers_of([task.name for task in group]), numbers_of([task.goal for task in group])
        rows = max(formulas.pieces(sources, targets), key=len)
        self._task, self._numbers = group[rows[0]], sources[rows]
        self._source = with_formulas(self._task.name, formulas.captured(self._numbers))
        self._goal = with_formulas(self._task.goal, formulas.fit(self._numbers, targets[rows]) or [])

    def renames(self, *, with_where: bool, in_one_step: bool) -> Iterator[Ladder]:
        if not (in_one_step or with_where):
            yield from (iter([draft]) for draft in self.prefix_rules())
        for span in self._spans(in_one_step):
            room = len(self._source) - span.stop
            contexts = {0, room, room + 1} if with_where else {0, min(1, room), min(2, room), room, room + 1}
            for after in sorted(contexts):
                yield self._ladder(span, self._goal[span.goal_start : span.goal_stop], after, with_where)

    def in_place(self, *, with_where: bool) -> Iterator[Ladder]:
        """Rules that rename nothing, to carry an op or a mark."""
        size, traits = len(self._source), traits_of(self._task.spec)
        for extra in [(), *((Limit(name, (("=", value),), (value,)),) for name, value in traits.items())]:
            if self._task.ops not in ((), DROP):
                yield iter([Draft((), (), at_start=True, limits=extra)])
            for stop in range(size, 0, -1):
                span, kept = _Span(stop - 1, stop, 0, 0), self._source[stop - 1 : stop]
                drafts = self._ladder(span, kept, int(stop == size), with_where)
                yield (replace(draft, limits=draft.limits + extra) for draft in drafts if not draft.swaps)

    def of_whole_names(self) -> Ladder:
        """Rules for the keys that begin with the group's names."""
        whole = Draft(self._source, self._goal, at_start=True)
        return iter([whole, *self._narrowed(whole)])

    def aside(self, prefix: str) -> Ladder:
        """Rules that move the keys out of the way of others that want their names."""
        whole = Draft(self._source, (prefix, *self._source), at_start=True, at_end=True)
        return iter([whole, *self._narrowed(whole)])

    def prefix_rules(self) -> Iterator[Draft]:
        for length in range(1, _LONGEST_PREFIX + 1):
            if _is_prefix(self._source, length):
                yield Draft(self._source[:length], (), at_start=True)
            if _is_prefix(self._goal, length):
                yield Draft((), self._goal[:length], at_start=True)

    def _spans(self, in_one_step: bool) -> Iterator[_Span]:
        hunks = _differences(self._source, self._goal)
        if not hunks:
            return
        spans = [whole := hunks[0].through(hunks[-1])]
        if not in_one_step:
            spans = [first.through(last) for first, last in combinations_with_replacement(hunks, 2)]
            # Up to the end of a block's path and from there on, so that one rule can move the whole block.
            for ours, theirs in product(_block_ends(self._source), _block_ends(self._goal)):
                if whole.start < ours <= whole.stop and whole.goal_start < theirs <= whole.goal_stop:
                    border = _Span(ours, ours, theirs, theirs)
                    spans += [whole.through(border), border.through(whole)]
        for span in dict.fromkeys(spans):
            inside = self._source[span.start : span.stop] + self._goal[span.goal_start : span.goal_stop]
            if is_bundled(inside) == self._task.is_parted:
                yield span

    def _ladder(self, span: _Span, core: Segments, after: int, with_where: bool) -> Ladder:
        """Rules that put `core` in the span's place, with `after` segments behind it and ever more before it."""
        source, is_parted = self._source, self._task.is_parted
        tail, at_end = source[span.stop : span.stop + after], span.stop + after > len(source)
        for begin in [0] if with_where else range(span.start, -1, -1):
            pattern, template = source[begin : span.stop] + tail, source[begin : span.start] + core + tail
            if begin and not (pattern and _has_letters(pattern[0])):
                continue  # a pattern that starts with a bare number says nothing to its reader
            draft = Draft(pattern, template, begin == 0, at_end)
            if (at_end and not pattern) or (is_parted and not template):
                continue
            if not set(columns_in(template)) <= set(draft.captures):
                continue
            if with_where:
                yield from self._narrowed(draft)
                continue
            yield draft
            if pattern and template and not (draft.captures or is_parted):
                yield replace(draft, swaps=True)

    def _narrowed(self, draft: Draft) -> Ladder:
        options = [
            list(formulas.limits(at, self._numbers[:, at].tolist(), is_sample=self._task.is_sample))
            for at in draft.captures
        ]
        yield from (replace(draft, limits=(limit,)) for found in options for limit in found)
        if len(options) > 1:
            yield replace(draft, limits=tuple(found[-1] for found in options))


def _differences(source: Segments, goal: Segments) -> list[_Span]:
    hunks: list[_Span] = []
    for tag, *edges in Indel.opcodes(source, goal).as_list():
        if tag == "equal":
            continue
        hunk = _Span(*edges)
        if hunks and (hunks[-1].stop, hunks[-1].goal_stop) == (hunk.start, hunk.goal_start):
            hunk = hunks.pop().through(hunk)
        hunks.append(hunk)
    return hunks


def _is_prefix(segments: Segments, length: int) -> bool:
    """Whether the first segments are plain text, and can go without leaving a number at the front."""
    is_plain = all(isinstance(segment, str) for segment in segments[:length])
    return is_plain and not any(map(is_bare_number, segments[length : length + 1]))


def _block_ends(segments: Segments) -> list[int]:
    return [at for at, each in enumerate(segments[:-1], 1) if isinstance(each, Numbered) or is_bare_number(each)]


def _has_letters(segment: Segment) -> bool:
    if isinstance(segment, str):
        return any(char.isalpha() for char in segment)
    texts = segment.texts if isinstance(segment, Numbered) else [text for part in segment.parts for text in part]
    return any(map(_has_letters, texts))

"""The rules worth trying for a group of like keys, from the most general to the most particular."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations_with_replacement, product

from rapidfuzz.distance import Indel

from ckpt_widgets.assist.suggest import formulas
from ckpt_widgets.assist.suggest.drafts import CAPTURE, MARK, RESULT, Draft, Gate, Segments
from ckpt_widgets.assist.suggest.names import PLAIN_NUMBER, SEVERAL
from ckpt_widgets.assist.suggest.tasks import Task, numbers_in
from ckpt_widgets.assist.suggest.units import HOLE, filled

Span = tuple[int, int, int, int]  # the segments to replace, and those of the goal that replace them
Ladder = Iterator[Draft]  # ever narrower rules, of which only the first that does no harm is of interest

_LONGEST_PREFIX = 3


class Proposals:
    def __init__(self, group: list[Task]) -> None:
        """`group` holds tasks of one template. It serves those at its head that have one formula."""
        sources, targets = numbers_in([t.name for t in group]), numbers_in([t.goal or "" for t in group])
        rows = max(formulas.pieces(sources, targets), key=len)
        self._task, self._numbers = group[rows[0]], sources[rows]
        self._formulas = tuple(formulas.fit(self._numbers, targets[rows]) or ())
        self._varying = [at for at, column in enumerate(self._numbers.T) if column.min() != column.max()]
        marks = [chr(CAPTURE + at) if at in self._varying else number for at, number in enumerate(self._numbers[0])]
        self._source = _segments(filled(self._task.template, marks))
        results = (_mark(formula, at) for at, formula in enumerate(self._formulas))
        self._goal = _segments(filled(PLAIN_NUMBER.sub(HOLE, self._task.goal or ""), results))

    def renames(self, *, gated: bool, in_one_step: bool) -> Iterator[Ladder]:
        for length in () if in_one_step or gated else range(1, _LONGEST_PREFIX + 1):
            for ours, theirs in ((self._source[:length], ()), ((), self._goal[:length])):
                is_whole = not any(map(_is_number, (self._source if ours else self._goal)[length : length + 1]))
                if is_whole and not re.search(f"[{SEVERAL}-\ue2ff]", "".join(ours + theirs)):
                    yield iter([Draft(ours, theirs, True)])
        for span in self._spans(in_one_step):
            room = len(self._source) - span[1]
            for after in sorted({0, room, room + 1} | (set() if gated else {min(1, room), min(2, room)})):
                yield self._ladder(span, after, gated)

    def in_place(self, *, gated: bool) -> Iterator[Ladder]:
        """Rules that rename nothing, to carry an op or a mark."""
        size, (ndim, dtype) = len(self._source), self._task.spec
        gates = [(), (Gate(f"ndim={ndim}", "ndim", (ndim,)),), (Gate(f"dtype={dtype}", "dtype", (dtype,)),)]
        for gate in gates:
            if self._task.ops and "drop" not in self._task.ops:
                yield iter([Draft((), (), True, gates=gate)])
            for stop in range(size, 0, -1):
                drafts = self._ladder((stop - 1, stop, 0, 0), int(stop == size), gated, keep=True)
                yield (replace(draft, gates=draft.gates + gate) for draft in drafts)

    def aside(self, prefix: str) -> Ladder:
        """Rules that move the keys out of the way of others that want their names."""
        whole = Draft(self._source, (prefix, *self._source), True, True)
        return iter([whole, *self._gated(whole)])

    def _spans(self, in_one_step: bool) -> Iterator[Span]:
        hunks: list[list[int]] = []
        for tag, start, stop, first, last in Indel.opcodes(self._source, self._goal).as_list():
            if tag != "equal" and hunks and hunks[-1][1] == start and hunks[-1][3] == first:
                hunks[-1][1], hunks[-1][3] = stop, last
            elif tag != "equal":
                hunks.append([start, stop, first, last])
        spans = [(a[0], b[1], a[2], b[3]) for a, b in combinations_with_replacement(hunks, 2)]
        if in_one_step and hunks:
            spans = [(hunks[0][0], hunks[-1][1], hunks[0][2], hunks[-1][3])]
        elif hunks:
            # Up to the end of a block's path and from there on, so that one rule can move the whole block.
            for ours, theirs in product(_block_ends(self._source), _block_ends(self._goal)):
                if hunks[0][0] < ours <= hunks[-1][1] and hunks[0][2] < theirs <= hunks[-1][3]:
                    spans += [(hunks[0][0], ours, hunks[0][2], theirs), (ours, hunks[-1][1], theirs, hunks[-1][3])]
        for span in dict.fromkeys(spans):
            inside = self._source[span[0] : span[1]] + self._goal[span[2] : span[3]]
            if (SEVERAL in "".join(inside)) == self._task.is_parted:
                yield span

    def _ladder(self, span: Span, after: int, gated: bool, *, keep: bool = False) -> Ladder:
        start, stop, first, last = span
        source, tail = self._source, self._source[stop : stop + after]
        core = source[start:stop] if keep else self._goal[first:last]
        for begin in [0] if gated else range(start, -1, -1):
            pattern, template = source[begin:stop] + tail, source[begin:start] + core + tail
            at_end = stop + after > len(source)
            begins_with_word = bool(pattern) and any(char.isalpha() for char in pattern[0])
            if (begin and not begins_with_word) or (at_end and not pattern) or (self._task.is_parted and not template):
                continue
            draft = Draft(pattern, template, begin == 0, at_end, self._formulas if _computes(template) else ())
            if self._needs(template) <= set(draft.captures):
                yield from self._gated(draft) if gated else [draft]
                is_plain = pattern and template and not MARK.search("".join(pattern + template))
                if is_plain and not (gated or keep or self._task.is_parted):
                    yield replace(draft, swaps=True)

    def _gated(self, draft: Draft) -> Ladder:
        options = []
        for at in draft.captures:
            found = formulas.condition(chr(CAPTURE + at), self._numbers[:, at].tolist(), is_sample=self._task.is_sample)
            options.append([Gate(text, at, allowed) for text, allowed in found])
        yield from (replace(draft, gates=(gate,)) for gates in options for gate in gates)
        if len(options) > 1:
            yield replace(draft, gates=tuple(gates[-1] for gates in options))

    def _needs(self, template: Segments) -> set[int]:
        codes = [ord(mark) for mark in MARK.findall("".join(template))]
        terms = {at for code in codes if code >= RESULT for _, at in self._formulas[code - RESULT].terms}
        return terms | {code - CAPTURE for code in codes if code < RESULT}


def _mark(formula: formulas.Formula, at: int) -> object:
    if not formula.terms:
        return formula.offset
    return chr(CAPTURE + formula.terms[0][1] if formula.is_copy else RESULT + at)


def _block_ends(segments: Segments) -> list[int]:
    return [at + 1 for at, segment in enumerate(segments[:-1]) if segment.isdigit() or MARK.search(segment)]


def _is_number(segment: str) -> bool:
    return segment.isdigit() or bool(MARK.fullmatch(segment))


def _computes(template: Segments) -> bool:
    return any(ord(mark) >= RESULT for mark in MARK.findall("".join(template)))


def _segments(name: str) -> Segments:
    return tuple(name.split(".")[1:-1])

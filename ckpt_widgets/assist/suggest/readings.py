"""Other readings of a rule that shapes cannot tell from it. They come from the text and its plan alone."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from math import gcd

from ckpt_widgets.assist.suggest.conventions import head_counts, usual_head_counts
from ckpt_widgets.assist.suggest.engine import config_of
from ckpt_widgets.assist.suggest.names import braced, shared_length
from ckpt_widgets.assist.suggest.suggestion import Alternative
from ckpt_widgets.assist.suggest.vocabulary import meaning_of
from ckpt_widgets.core.keys import fold, is_number
from ckpt_widgets.plan.plan import FoldedRow, Plan
from ckpt_widgets.rules.syntax import RuleError
from ckpt_widgets.rules.writing import pattern_for

_COMMENT = re.compile(r"\s+#.*")
_CUT = re.compile(r"\|\s*(split|concat|interleave|deinterleave)\s+(-?\d+)((?:\s+\d+)*)(?:\s+groups=\d+)?")
_LIST = re.compile(r"\{((?:[^{}]|\{\w+\})*,(?:[^{}]|\{\w+\})*)\}")
_TRANSPOSE = re.compile(r"\s*\|\s*transpose(?=\s*(\||$))")
_MOST_HEAD_COUNTS = 6
_MOST_ORDERS = 6
_MOST_LAYERS = 6


class Rereading:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._planner = plan, plan.planner
        self._lines = plan.text.split("\n")
        self._heads = head_counts(config_of(self._planner))
        self._rows = [row for row in plan.folded if row.shape and row.status in ("ok", "dtype_mismatch")]

    def of_line(self, line: int) -> list[Alternative]:
        """Each replaces the line."""
        rule, rows = self._rule(line), [row for row in self._rows if line in row.rules]
        found = list(self._edits(line))
        if not _CUT.search(rule):
            so_far = self._planner.plan("\n".join(self._lines[:line]))
            more = self._additions(rows, so_far, flips=not _TRANSPOSE.search(rule), swaps=not _LIST.search(rule))
            found += [Alternative(each.label, f"{rule}\n{each.text}") for each in more]
        return [each for each in _distinct(found) if self._holds(self.replaced(line, each.text))]

    def of_keys(self, keys: Iterable[str]) -> list[Alternative]:
        """Each is the whole text."""
        wanted = {fold(key) for key in keys}
        rows = [row for row in self._rows if fold(row.example) in wanted]
        lines = sorted({line for row in rows for line in row.rules})
        edits = [
            Alternative(each.label, self.replaced(line, each.text)) for line in lines for each in self._edits(line)
        ]
        text = self._plan.text.rstrip("\n")
        more = [
            Alternative(each.label, f"{text}\n{each.text}\n".lstrip("\n")) for each in self._additions(rows, self._plan)
        ]
        is_cut = any(_CUT.search(self._rule(line)) for line in lines)
        return [each for each in _distinct(edits + more if is_cut else more + edits) if self._holds(each.text)]

    def replaced(self, line: int, text: str) -> str:
        return "\n".join([*self._lines[: line - 1], text, *self._lines[line:]])

    def _rule(self, line: int) -> str:
        return _COMMENT.sub("", self._lines[line - 1])

    def _holds(self, text: str) -> bool:
        try:
            return self._planner.plan(text).counts == self._plan.counts
        except RuleError:
            return False

    def _edits(self, line: int) -> Iterator[Alternative]:
        rule = self._rule(line)
        if cut := _CUT.search(rule):
            yield from (each for each in self._regroupings(line, rule, cut) if each.text != rule)
        yield from _reorderings(rule, cut)
        if _TRANSPOSE.search(rule):
            plain = _TRANSPOSE.sub("", rule)
            yield Alternative("no transpose", plain if re.search(r"->|→|\| *(?!where)\w", plain) else f"# {rule}")

    def _regroupings(self, line: int, rule: str, cut: re.Match[str]) -> Iterator[Alternative]:
        is_split, axis = cut[1] in ("split", "deinterleave"), int(cut[2])

        def with_op(op: str) -> str:
            return f"{rule[: cut.start()]}| {op}{rule[cut.end() :]}"

        plain = f"{'split' if is_split else 'concat'} {axis}{cut[3]}"
        if cut[1].endswith("interleave") or "groups=" in cut[0]:
            yield Alternative("the parts stored one after another", with_op(plain))
        shapes = [row.shape for row in self._rows if line in row.rules and row.shape]
        size = gcd(*(shape[axis + (len(shape) == 3 and axis == 0)] for shape in shapes if len(shape) > axis))
        interleaved = Alternative("the parts interleaved row by row", with_op(f"{'de' * is_split}interleave {axis}"))
        by_head = [
            Alternative(f"rows stored head by head, in {groups} groups", with_op(f"{plain} groups={groups}"))
            for groups in self._head_counts(size)
        ]
        is_attention = bool(meaning_of(re.sub(r"\W+", "_", rule), 2, True).ideas & {"key", "value"})
        yield from [*by_head, interleaved] if is_attention else [interleaved, *by_head[:2]]

    def _head_counts(self, rows: int) -> list[int]:
        stated = [count for count in self._heads if count > 1 and rows % count == 0]
        usual = usual_head_counts(rows)
        others = [count for count in range(2, min(rows // 2, 128) + 1) if rows % count == 0]
        return [count for count in dict.fromkeys(stated + usual + others) if count > 1][:_MOST_HEAD_COUNTS]

    def _additions(
        self, rows: Sequence[FoldedRow], state: Plan, *, flips: bool = True, swaps: bool = True
    ) -> Iterator[Alternative]:
        """Lines that work on the keys as `state` leaves them."""
        layers = _by_layer(sorted(rows, key=lambda row: -len(row.shape or ())))
        for row in layers[:_MOST_LAYERS]:
            key, shape = self._key_in(state, row), row.shape or ()
            layer = _layer(key)
            pattern, name = f"^{pattern_for(fold(layer))}", layer.rpartition(".")[2]
            ideas = meaning_of(fold(_layer(row.example)), len(shape), True).ideas
            if flips and len(shape) > 1 and shape[-1] == shape[-2]:
                yield Alternative(f"transpose {name}", f"{pattern} | transpose")
                if pattern_for(layer) != pattern[1:]:
                    yield Alternative(f"transpose {layer} alone", f"^{pattern_for(layer)} | transpose")
            for rival in self._rivals(row) if swaps else ():
                other = _layer(self._key_in(state, rival))
                yield Alternative(f"swap {name} with {other.rpartition('.')[2]}", _swap(layer, other))
            if len(shape) == 2 and ideas >= {"key", "value"}:
                yield from self._refusings(pattern, shape[0])
            elif len(shape) == 2 and ideas & {"query", "key"}:
                yield from self._rotations(row, state)
            elif len(shape) == 1 and "norm" in ideas and key.endswith("weight") and state is self._plan:
                for sign, label in (("-1", "adds 1 to"), ("1", "does not add 1 to")):
                    yield Alternative(f"the target {label} its gain", f"^{pattern_for(fold(key))} | add {sign}")

    def _rivals(self, row: FoldedRow) -> list[FoldedRow]:
        """Layers of the same shape in the same block, the nearest first."""
        layer = _layer(row.example)
        segments = layer.split(".")
        numbered = [at for at, segment in enumerate(segments[:-1]) if is_number(segment)]
        block = "".join(f"{segment}." for segment in segments[: numbered[-1] + 1 if numbered else -1])
        leaf = row.example[len(layer) :]
        alike = [other for other in self._rows if other.shape == row.shape and other.example.endswith(leaf)]
        near = [
            other for other in _by_layer(alike) if other.example.startswith(block) and _layer(other.example) != layer
        ]
        return sorted(near, key=lambda other: -shared_length([layer, other.example]))[:_MOST_LAYERS]

    def _rotations(self, row: FoldedRow, state: Plan) -> Iterator[Alternative]:
        """Queries and keys must turn alike, so one reading covers both."""
        parent = _layer(row.example).rpartition(".")[0]
        pair = [
            other
            for other in _by_layer([each for each in self._rows if len(each.shape or ()) == 2])
            if _layer(other.example).rpartition(".")[0] == parent
            and meaning_of(fold(_layer(other.example)), 2, True).ideas & {"query", "key"}
        ]
        sizes = [each.shape[0] for each in pair if each.shape]
        for heads in self._head_counts(max(sizes, default=0))[:3]:
            size = max(sizes) // heads
            for op in ("rope_to_halves", "rope_to_pairs"):
                patterns = (pattern_for(fold(_layer(self._key_in(state, each)))) for each in pair)
                lines = [f"^{pattern} | {op} {rows // size}" for pattern, rows in zip(patterns, sizes, strict=True)]
                yield Alternative(f"{op} on queries and keys, with {heads} heads", "\n".join(lines))

    def _refusings(self, pattern: str, rows: int) -> Iterator[Alternative]:
        """Both sides are fused, one of them head by head."""
        pieces = f"{pattern[1:]}.{{q,k,v}}"
        for groups in self._head_counts(rows // 3)[:3] if rows % 3 == 0 else ():
            for side, cut, join in (("source", groups, 1), ("target", 1, groups)):
                split = f"{pattern} -> {pieces} | split 0 groups={cut}"
                text = f"{split}\n^{pieces} -> {pattern[1:]} | concat 0 groups={join}"
                yield Alternative(f"the {side} stores its rows head by head, in {groups} groups", text)

    def _key_in(self, state: Plan, row: FoldedRow) -> str:
        """What the row's first key is called in an earlier state."""
        if state is self._plan:
            return row.example
        sources = self._plan.sources(row.rows[:1])
        alike = (other for other in state.folded if other.source_templates[:1] == row.source_templates[:1])
        return next((other.example for other in alike if state.sources(other.rows[:1]) == sources), row.example)


def _reorderings(rule: str, cut: re.Match[str] | None) -> Iterator[Alternative]:
    """The brace list of a split or a concat in other orders; of a rename, with two of its names exchanged."""
    lists = list(_LIST.finditer(rule))
    if not lists or (not cut and len(lists) != 2) or (cut and (len(lists) > 1 or cut[3])):
        return
    items = lists[-1][1].split(",")
    orders = sorted(permutations(items[:4]), key=lambda order: sum(map(str.__ne__, order, items)))
    for order in orders[1:_MOST_ORDERS]:
        names = [*order, *items[4:]]
        moved = [name for name, before in zip(names, items, strict=True) if name != before]
        label = f"the order {', '.join(names)}" if cut or len(moved) > 2 else f"swap {moved[1]} with {moved[0]}"
        yield Alternative(label, f"{rule[: lists[-1].start(1)]}{','.join(names)}{rule[lists[-1].end(1) :]}")


def _swap(first: str, second: str) -> str:
    ours, theirs = first.split("."), second.split(".")
    if list(filter(is_number, ours)) == list(filter(is_number, theirs)):
        patterns = [pattern_for(fold(layer)) for layer in (first, second)]
    else:
        shared = shared_length([ours, theirs])
        start = fold(".".join(ours[:shared])).split(".")[:shared]
        patterns = [pattern_for(".".join(start + segments[shared:])) for segments in (ours, theirs)]
    return f"^{braced(patterns, spell=False)} -> {braced(patterns[::-1], spell=False)}"


def _layer(key: str) -> str:
    return re.sub(r"\.(weight|bias|kernel|scale|gamma|beta|_mean|_variance|running_mean|running_var)$", "", key)


def _by_layer(rows: Sequence[FoldedRow]) -> list[FoldedRow]:
    """The first row of each layer."""
    first: dict[str, FoldedRow] = {}
    for row in rows:
        first.setdefault(fold(_layer(row.example)), row)
    return list(first.values())


def _distinct(found: list[Alternative]) -> list[Alternative]:
    return list({each.text: each for each in reversed(found)}.values())[::-1]

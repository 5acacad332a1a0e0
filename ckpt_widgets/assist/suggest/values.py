"""Links from values, where both sides hold the same weights. Fingerprints find them; every bit confirms them."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ckpt_widgets.assist.suggest import recipes
from ckpt_widgets.assist.suggest.fingerprints import MODULUS, Records, fingerprint, has_numbers
from ckpt_widgets.assist.suggest.fitting import fits, with_groups
from ckpt_widgets.assist.suggest.links import FINISH, PREPARE, VALUES, Grounds, Keys, Link, flat, reordered, single
from ckpt_widgets.assist.suggest.series import Readings, fusions, stacks
from ckpt_widgets.assist.suggest.units import families_of
from ckpt_widgets.core.dtypes import is_floating

PROVEN = Grounds(VALUES, "The result equals the target's values, bit for bit.", 1.0)
_MOST_LOOSE_PARTS = 600
_PRECISE = "float32"


class ValueMatcher:
    def __init__(self, source: Records, target: Records) -> None:
        self.sides = source, target
        self.finder = recipes.Finder()
        self.links: list[Link] = []
        self.used: tuple[set[str], set[str]] = set(), set()
        self._prints: dict[tuple[int, str, str], tuple[int, bool]] = {}

    def run(self) -> None:
        """Links what only one tensor, or one set of tensors, can be. Constant and repeated values are left."""
        for dtype in dict.fromkeys(record.dtype for record in self.sides[1].values()):
            ours, theirs = self.by_print(0, dtype), self.by_print(1, dtype)
            pairs = [(ours[mark], keys) for mark, keys in theirs.items() if mark in ours]
            lone = [(keys[0], wanted[0]) for keys, wanted in pairs if len(keys) == len(wanted) == 1]
            for source, target in sorted(lone, key=lambda pair: len(self.sides[1][pair[1]].shape) < 2):
                if not self.is_constant(target):
                    self.keep(self.link(source, target))
            for side in (0, 1):
                self._link_parts(side, dtype)

    def by_print(self, side: int, dtype: str, *, used_too: bool = False) -> dict[int, list[str]]:
        found = defaultdict(list)
        for key, record in self.sides[side].items():
            is_eligible = record.dtype == dtype or (not side and is_floating(record.dtype) == is_floating(dtype))
            if is_eligible and has_numbers(record) and (used_too or key not in self.used[side]):
                found[self.print_of(side, key, dtype)].append(key)
        return found

    def print_of(self, side: int, key: str, dtype: str) -> int:
        return self._fingerprint(side, key, dtype)[0]

    def is_constant(self, target: str) -> bool:
        return self._fingerprint(1, target, self.sides[1][target].dtype)[1]

    def cells(self, side: int, keys: Keys) -> recipes.Cells:
        return [[self.sides[side][key] for key in part] for part in keys]

    def link(self, source: str, target: str) -> list[Link]:
        ours, theirs = self.sides[0][source], self.sides[1][target]
        if (ops := self.finder.relation(ours, theirs)) is not None:
            return [single(source, target, ops, PROVEN)]
        chunks = self.finder.chunks(ours, theirs)
        return reordered(source, target, *chunks, PROVEN) if chunks else []

    def keep(self, links: list[Link]) -> None:
        self.links += links
        for link in links:
            self.used[0].update(flat(link.sources))
            self.used[1].update(flat(link.targets))

    def _fingerprint(self, side: int, key: str, dtype: str) -> tuple[int, bool]:
        record = self.sides[side][key]
        rounding = dtype if is_floating(dtype) and dtype not in (record.dtype, "float64") else _PRECISE
        if (side, key, rounding) not in self._prints:
            self._prints[side, key, rounding] = fingerprint(record, rounding)
        return self._prints[side, key, rounding]

    def _link_parts(self, side: int, dtype: str) -> None:
        """Finds the tensors of `side` that together are one tensor of the other."""
        for find in (self._sibling_sets, self._loose_sets):
            wholes = self.by_print(1 - side, dtype)
            prints = {key: mark for mark, keys in self.by_print(side, dtype).items() for key in keys}
            for parts in find(side, prints, wholes) if wholes and len(prints) > 1 else ():
                keys = flat(parts)
                found = wholes.get(sum(prints[key] for key in keys) % MODULUS, [])
                is_free = len(found) == 1 and found[0] not in self.used[1 - side] and self.used[side].isdisjoint(keys)
                if is_free and not self._fingerprint(1 - side, found[0], dtype)[1]:
                    self.keep(self._arranged(side, parts, found[0], dtype))

    def _sibling_sets(self, side: int, prints: dict[str, int], wholes: dict[int, list[str]]) -> Iterator[Keys]:
        families = families_of([key for key in self.sides[side] if key in prints], self.sides[side])
        plain = Readings(families).plain(families)
        stacked = stacks(plain)
        sizes = {self.sides[1 - side][keys[0]].numel for keys in wholes.values()}
        for series in stacked + fusions(plain + stacked, sizes):
            for repeat in range(series.count):
                cell = series.cell(repeat)
                for role in cell[0][0].keys:
                    if all(role in unit.keys for part in cell for unit in part):
                        yield tuple(tuple(unit.keys[role] for unit in part) for part in cell)

    def _loose_sets(self, side: int, prints: dict[str, int], wholes: dict[int, list[str]]) -> Iterator[Keys]:
        """Any two or three tensors, whatever their names."""
        if max(len(prints), len(wholes)) > _MOST_LOOSE_PARTS:
            return
        keys, marks = list(prints), np.array([*prints.values(), 0], np.uint64)
        firsts, seconds = np.triu_indices(len(keys), 1)
        order = np.argsort(sums := marks[firsts] + marks[seconds])
        for whole in wholes:
            rests = np.uint64(whole) - marks
            pairs = order[np.searchsorted(sums, rests, sorter=order).clip(max=len(order) - 1)]
            for third in np.flatnonzero(sums[pairs] == rests)[-1:].tolist():
                chosen = {int(firsts[pairs[third]]), int(seconds[pairs[third]]), third} - {len(keys)}
                yield tuple((keys[at],) for at in sorted(chosen))

    def _arranged(self, side: int, parts: Keys, whole: str, dtype: str) -> list[Link]:
        record = self.sides[1 - side][whole]
        prints = [self.print_of(side, part[0], dtype) for part in parts]
        found = list(recipes.arrangements(record, self.cells(side, parts), prints, dtype))
        for is_exact in (True, False):
            for order, cut in found:
                ordered = tuple(parts[at] for at in order)
                if links := self._proven(side, ordered, whole, cut, is_exact=is_exact):
                    return links
        return []

    def _proven(self, side: int, parts: Keys, whole: str, cut: recipes.Ops, *, is_exact: bool) -> list[Link]:
        """Links between a whole and its parts. Unless `is_exact`, each part may need ops of its own as well."""
        given, entire = self.cells(side, parts), self.cells(1 - side, ((whole,),))
        pieces, links = given, []
        if not is_exact:
            pieces = recipes.run(cut, entire, given)
            for keys, records, made in zip(parts, given, pieces, strict=True):
                for key, record, piece in zip(keys, records, made, strict=True):
                    if (ops := self.finder.relation(*((piece, record) if side else (record, piece)))) is None:
                        return []
                    links += [single(key, key, ops, PROVEN, FINISH if side else PREPARE)] * bool(ops)
        if side:
            is_proven = not is_exact or recipes.gives(cut, entire, given)
            return [*links, Link(((whole,),), parts, cut, PROVEN)] if is_proven else []
        groups = int(cut[-1].partition("groups=")[2] or 1)
        is_interleaved = cut[-1].startswith("deinterleave")
        depth = len(parts[0]) * (len(parts[0]) > 1)
        for fit in fits(tuple(part[0].shape for part in given), depth, (entire[0][0].shape,), 0):
            join = with_groups(fit.ops, groups + is_interleaved, interleaved=is_interleaved)
            if recipes.gives(join, pieces, entire):
                return [*links, Link(parts, ((whole,),), join, PROVEN)]
        return []

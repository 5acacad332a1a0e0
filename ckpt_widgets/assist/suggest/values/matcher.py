"""Links what only one tensor, or one set of tensors, can be. Constant and repeated values are left."""

from collections.abc import Iterator

import numpy as np

from ckpt_widgets.assist.links import FINISH, PREPARE, VALUES, Grounds, Keys, Link, flat, link, reordered
from ckpt_widgets.assist.shapes.solver import fits
from ckpt_widgets.assist.suggest.structure.series import Readings, fusions, stacks
from ckpt_widgets.assist.suggest.structure.units import families_of
from ckpt_widgets.assist.suggest.values.fingerprints import MODULUS, Records
from ckpt_widgets.assist.suggest.values.pool import Pool
from ckpt_widgets.assist.suggest.values.relations import Arrangement, Cells, Finder, arrangements, depth_of, gives, run

PROVEN = Grounds(VALUES, "The result equals the target's values, bit for bit.", 1.0)
_MOST_LOOSE_PARTS = 600


class ValueMatcher:
    def __init__(self, source: Records, target: Records) -> None:
        self.source, self.target = Pool(source, may_be_cast=True), Pool(target, may_be_cast=False)
        self.finder = Finder()
        self.links: list[Link] = []

    def run(self) -> None:
        for dtype in dict.fromkeys(record.dtype for record in self.target.records.values()):
            ours = self.source.by_print(dtype)
            lone = {
                keys[0]: ours[mark][0]
                for mark, keys in self.target.by_print(dtype).items()
                if len(keys) == len(ours.get(mark, ())) == 1 and not self.target.is_constant(keys[0])
            }
            for target in sorted(lone, key=lambda key: len(self.target.records[key].shape) < 2):
                self.keep(self.proven_links(lone[target], target))
            self._link_parts(self.source, self.target, dtype)
            self._link_parts(self.target, self.source, dtype)

    def proven_links(self, source: str, target: str) -> list[Link]:
        ours, theirs = self.source.records[source], self.target.records[target]
        if (ops := self.finder.relation(ours, theirs)) is not None:
            return [link(source, target, ops, grounds=PROVEN)]
        chunks = self.finder.chunks(ours, theirs)
        return reordered(source, target, *chunks, PROVEN) if chunks else []

    def keep(self, links: list[Link]) -> None:
        self.links += links
        for each in links:
            self.source.used.update(each.source_keys)
            self.target.used.update(each.target_keys)

    def _link_parts(self, apart: Pool, fused: Pool, dtype: str) -> None:
        """Finds the tensors of `apart` that together are one tensor of `fused`."""
        for is_loose in (False, True):
            wholes = fused.by_print(dtype)
            prints = {key: mark for mark, keys in apart.by_print(dtype).items() for key in keys}
            if not wholes or len(prints) < 2:
                return
            sizes = {fused.records[keys[0]].numel for keys in wholes.values()}
            for parts in _loose_sets(prints, list(wholes)) if is_loose else _sibling_sets(apart, prints, sizes):
                found = wholes.get(sum(prints[key] for key in flat(parts)) % MODULUS, [])
                is_free = len(found) == 1 and found[0] not in fused.used and apart.used.isdisjoint(flat(parts))
                if is_free and not fused.print_of(found[0], dtype).is_constant:
                    marks = [prints[part[0]] for part in parts]
                    ways = list(arrangements(fused.records[found[0]], apart.cells(parts), marks, dtype))
                    self.keep(self._first_proven(parts, found[0], ways, is_cut=apart is self.target))

    def _first_proven(self, parts: Keys, whole: str, ways: list[Arrangement], *, is_cut: bool) -> list[Link]:
        """Unless one way is exact, each part may need ops of its own as well."""
        prove = self._proven_cut if is_cut else self._proven_join
        for is_exact in (True, False):
            for way in ways:
                if links := prove(tuple(parts[at] for at in way.order), whole, way, is_exact):
                    return links
        return []

    def _proven_cut(self, parts: Keys, whole: str, way: Arrangement, is_exact: bool) -> list[Link]:
        entire, wanted, cut = [[self.source.records[whole]]], self.target.cells(parts), way.laid_out(way.ops)
        main = Link(((whole,),), parts, cut, PROVEN)
        if is_exact:
            return [main] if gives(cut, entire, wanted) else []
        own = self._own_ops(parts, run(cut, entire, wanted), wanted, FINISH)
        return [] if own is None else [*own, main]

    def _proven_join(self, parts: Keys, whole: str, way: Arrangement, is_exact: bool) -> list[Link]:
        given, entire = self.source.cells(parts), self.target.records[whole]
        pieces = given if is_exact else run(way.laid_out(way.ops), [[entire]], given)
        own = [] if is_exact else self._own_ops(parts, given, pieces, PREPARE)
        for fit in fits(tuple(part[0].shape for part in given), depth_of(given), (entire.shape,), 0):
            if own is not None and gives(join := way.laid_out(fit.ops), pieces, [[entire]]):
                return [*own, Link(parts, ((whole,),), join, PROVEN)]
        return []

    def _own_ops(self, parts: Keys, given: Cells, wanted: Cells, stage: int) -> list[Link] | None:
        """A link for each part that must change, or None if one cannot."""
        links = []
        ours, theirs = ([record for part in cells for record in part] for cells in (given, wanted))
        for key, record, piece in zip(flat(parts), ours, theirs, strict=True):
            if (ops := self.finder.relation(record, piece)) is None:
                return None
            if ops:
                links.append(link(key, key, ops, stage=stage, grounds=PROVEN))
        return links


def _sibling_sets(pool: Pool, prints: dict[str, int], sizes: set[int]) -> Iterator[Keys]:
    families = families_of([key for key in pool.records if key in prints], pool.records, {})
    plain = Readings(families).plain(families)
    stacked = stacks(plain)
    for series in stacked + fusions(plain + stacked, sizes):
        for cell in map(series.cell, range(series.count)):
            for role in cell[0][0].keys:
                if all(role in unit.keys for part in cell for unit in part):
                    yield tuple(tuple(unit.keys[role] for unit in part) for part in cell)


def _loose_sets(prints: dict[str, int], wholes: list[int]) -> Iterator[Keys]:
    """Any two or three tensors whose fingerprints add up to a whole's, whatever their names."""
    if max(len(prints), len(wholes)) > _MOST_LOOSE_PARTS:
        return
    keys, marks = list(prints), np.array([*prints.values(), 0], np.uint64)  # the 0 stands for no third
    firsts, seconds = np.triu_indices(len(keys), 1)
    order = np.argsort(sums := marks[firsts] + marks[seconds])
    for whole in wholes:
        rests = np.uint64(whole) - marks
        pairs = order[np.searchsorted(sums, rests, sorter=order).clip(max=len(order) - 1)]
        for third in np.flatnonzero(sums[pairs] == rests)[-1:].tolist():
            chosen = {int(firsts[pairs[third]]), int(seconds[pairs[third]]), third} - {len(keys)}
            yield tuple((keys[at],) for at in sorted(chosen))

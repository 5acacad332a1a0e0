"""The source and the target, folded once."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from operator import attrgetter

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.model import ties
from ckpt_widgets.plan.engine.columns import Column, Numbers, collapsed, end_to_end, identify, numbered, partition
from ckpt_widgets.plan.engine.groups import PLAIN, Group, Role
from ckpt_widgets.rules.ops.base import Spec
from ckpt_widgets.rules.patterns import SLOT

_MOST_NAME_VARIANTS = 8  # w1, w2 and w3 are names, and get a group each; expert_0 to expert_63 are numbered


class Side:
    """The keys by position, with those that a stated tie implies at the end, and the same keys in groups."""

    def __init__(self, checkpoint: Checkpoint, codes: Numbers, *, is_source: bool) -> None:
        self.checkpoint, self.codes = checkpoint, codes
        self.implied = ties.implied_keys(checkpoint, guess_head=is_source)
        self.tensors = checkpoint.records | {key: checkpoint.records[kept] for key, kept in self.implied.items()}
        self.keys: list[str] = list(self.tensors)
        self.stored_keys = [*checkpoint.records, *self.implied.values()]  # where each key's values are
        self.records: list[TensorRecord] = list(self.tensors.values())
        self.spec_ids, specs = numbered(list(map(attrgetter("shape", "dtype"), self.records)))
        self.specs = [Spec(*spec) for spec in specs]
        self.groups = list(self._fold(self._roles() if is_source else {}))
        self.group_ids = np.zeros(len(self.keys), np.int64)
        for number, group in enumerate(self.groups):
            self.group_ids[group.order] = number
        self.labels = [group.label(codes) for group in self.groups]

    def group_at(self, position: int) -> Group:
        return self.groups[self.group_ids[position]]

    @cached_property
    def positions(self) -> dict[str, int]:
        return dict(zip(self.keys, range(len(self.keys)), strict=True))

    @cached_property
    def numbers(self) -> np.ndarray:
        """[position, slot]: the numbers in each key, and -1 after the last."""
        table = np.full((len(self.keys), max((len(group.numbers) for group in self.groups), default=0)), -1)
        values = self.codes.values_of_codes()
        for group in self.groups:
            for slot, column in enumerate(group.numbers):
                table[group.order, slot] = values[column]
        return table

    @cached_property
    def natural_ranks(self) -> np.ndarray:
        """Sorts keys of one template by their numbers."""
        ranks = np.arange(len(self.keys))
        if self.numbers.size:
            ranks[np.lexsort(self.numbers.T[::-1])] = np.arange(len(ranks))
        return ranks

    @cached_property
    def helpers(self) -> np.ndarray:
        """[position, n]: the positions of a quantized weight's helpers, in the order of its roles."""
        quantized = self.checkpoint.quantized
        table = np.zeros((len(self.keys), max(len(weight.helpers) for weight in quantized.values())), np.int64)
        lists = [[self.positions[key] for key in weight.helpers.values()] for weight in quantized.values()]
        rows = [self.positions[key] for key in quantized]
        for column, positions in enumerate(zip_longest(*lists, fillvalue=0)):
            table[rows, column] = positions
        return table

    def _roles(self) -> dict[str, Role]:
        roles = dict.fromkeys(self.implied, Role(is_implied=True))
        helper = Role(is_helper=True)
        for key, weight in self.checkpoint.quantized.items():
            roles[key] = Role(weight.scheme, weight.shape, tuple(weight.helpers))
            roles.update(dict.fromkeys(weight.helpers.values(), helper))
        return roles

    def _fold(self, roles: dict[str, Role]) -> Iterator[Group]:
        role_ids = numbered([roles.get(key) for key in self.keys])[0] if roles else 0
        for template, numbers, rows in self.codes.fold(self.keys, self.spec_ids, role_ids):
            role, spec = roles.get(self.keys[rows[0]], PLAIN), self.specs[self.spec_ids[rows[0]]]
            names = _naming_columns(template, numbers)
            for part in partition(names, len(rows)) if names else []:
                columns = tuple(each if isinstance(each, int) else collapsed(each[part]) for each in numbers)
                yield Group(template, columns, spec, rows[part], role)
            if not names:
                yield Group(template, numbers, spec, rows, role)


def _naming_columns(template: str, numbers: Sequence[Column]) -> Sequence[Column]:
    in_names = [segment != SLOT for segment in template.split(".") for _ in range(segment.count(SLOT))]
    varying = [each for each, is_name in zip(numbers, in_names, strict=True) if is_name and not isinstance(each, int)]
    return [column for column in varying if len(np.unique(column)) <= _MOST_NAME_VARIANTS][-2:]


class KeyIndex:
    """Finds the rows of groups among the target's keys, and among one another."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._templates: dict[str, int] = {}
        self._columns = _key_columns(groups, self._templates)
        self.size = sum(group.count for group in groups)
        order = np.argsort(np.concatenate([group.order for group in groups])) if groups else slice(0)
        self._columns = [column[order] for column in self._columns]

    def identify(self, groups: Sequence[Group]) -> np.ndarray:
        """An id for each row of the groups, equal for equal keys. Below `size`, it is the position in the target."""
        counts = self.size, sum(group.count for group in groups)
        pairs = zip_longest(self._columns, _key_columns(groups, dict(self._templates)), fillvalue=0)
        return identify([end_to_end(pair, counts) for pair in pairs], sum(counts))[self.size :]


def _key_columns(groups: Sequence[Group], templates: dict[str, int]) -> list[np.ndarray]:
    counts = [group.count for group in groups]
    template_ids = [templates.setdefault(group.template, len(templates)) for group in groups]
    numbers = zip_longest(*(group.numbers for group in groups), fillvalue=0)
    return [np.repeat(np.array(template_ids, np.int64), counts), *(end_to_end(column, counts) for column in numbers)]

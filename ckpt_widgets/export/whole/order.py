"""The order of a model's parameters, before and after the rules. An optimizer knows its parameters by that alone."""

from collections.abc import Sequence
from functools import cached_property

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.export.whole.changes import Changes
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.optimizer import order_in_library
from ckpt_widgets.model.templates import fold_digits, numbers_in
from ckpt_widgets.model.ties import shared_storage


class Orders:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    @cached_property
    def of_source(self) -> list[str] | None:
        return _order_of(self._changes.source)

    @cached_property
    def of_target(self) -> dict[str, int] | None:
        """Each key's position. A key that is tied to an earlier one is no parameter of its own, and has none."""
        target = self._changes.target
        if target is None or (keys := _order_of(target)) is None:
            return None
        tied = shared_storage(target.records)
        return {key: position for position, key in enumerate(keys) if key not in tied}

    @cached_property
    def may_have_changed(self) -> bool:
        """Whether parameters that were only renamed may now come in another order."""
        changes = self._changes
        keys = [key for key, sources in changes.sources.items() if sources and changes.altered.isdisjoint(sources)]
        if self.of_target is None:
            return _numbers_cross({key: changes.sources[key][0] for key in keys})
        origins = [
            changes.sources[key][0] for key in sorted(set(keys) & self.of_target.keys(), key=self.of_target.__getitem__)
        ]
        if self.of_source is None:
            return _numbers_cross({key: changes.sources[key][0] for key in keys})
        return not is_in_order(origins, self.of_source)

    def in_new_order(self, tensors: Tensors) -> Tensors:
        """So that the file's keys say, as a state dict's do, which parameter each entry of its optimizer is."""
        keys = by_module(list(tensors)) if self._changes.altered else list(tensors)
        if (target := self._changes.target) is not None and self.of_target is not None:
            keys = [*(key for key in _order_of(target) or () if key in tensors), *keys]
        return {key: tensors[key] for key in keys}

    def arranged(self, keys: list[str], before: list[str]) -> list[str]:
        """`keys` are those that the parameters `before`, one group's, have become, in the order of those."""
        if self.of_target is not None and (self.of_source is None or is_in_order(before, self.of_source)):
            return sorted(keys, key=self.of_target.__getitem__)
        if self.may_have_changed or (self.of_target is not None and self._has_joined_or_cut(keys)):
            raise self._changes.refusal(
                "the rules change the order of the parameters, and the optimizer's new order is unknown",
                "Give the Converter the new model as its target; the optimizer must list them in the model's order.",
            )
        return by_module(keys)

    def _has_joined_or_cut(self, keys: list[str]) -> bool:
        origins = [source for key in keys for source in self._changes.sources[key]]
        return not len(keys) == len(origins) == len(set(origins))


def by_module(keys: list[str]) -> list[str]:
    """A module's parameters come together, as when one layer with a weight and a bias is split into three."""
    modules: dict[str, list[str]] = {}
    for key in keys:
        modules.setdefault(key.rpartition(".")[0], []).append(key)
    return [key for module in modules.values() for key in module]


def is_in_order(keys: Sequence[str], order: Sequence[str]) -> bool:
    positions = {key: position for position, key in enumerate(order)}
    found = [positions[key] for key in keys if key in positions]
    return found == sorted(found)


def _order_of(model: Checkpoint) -> list[str] | None:
    """safetensors sorts its keys, so there only the model's class can tell."""
    contents = model.contents
    is_sorted = contents.nesting is None and any(entry.format == "safetensors" for entry in contents.files)
    return order_in_library(contents) if is_sorted else list(model.records)


def _numbers_cross(origins: dict[str, str]) -> bool:
    """Whether numbered layers have swapped places."""
    numbers: dict[tuple[str, str], list[tuple[tuple[int, ...], tuple[int, ...]]]] = {}
    for key, origin in origins.items():
        numbers.setdefault((fold_digits(origin), fold_digits(key)), []).append((numbers_in(origin), numbers_in(key)))
    return any(sorted(pairs) != sorted(pairs, key=lambda pair: pair[::-1]) for pairs in numbers.values())

"""An optimizer's state dict after the rules: each moment moves as its parameter does."""

from collections.abc import Hashable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.whole.changes import Changes
from ckpt_widgets.export.whole.order import Orders
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.files.windows import Window
from ckpt_widgets.model.optimizer import UNKNOWN, parameter_keys
from ckpt_widgets.model.ties import shared_storage

# The ops that only move elements, or add zeros. Any other would change a gradient in a way that no moment can follow.
_MOVING_OPS = {
    *("transpose", "permute", "reshape", "squeeze", "unsqueeze", "slice", "pad", "flip", "reorder", "copy"),
    *("split", "concat", "interleave", "deinterleave", "stack", "unstack", "rope_to_halves", "rope_to_pairs"),
}
_CAST = "cast"
_WRAPPERS = ("module.", "_orig_mod.", "model.")
_FOR_EACH_PARAMETER = ("params", "param_names")


class OptimizerRewrite:
    """`name` is where the optimizer is, for messages. Its parameters that are not the weights' stay as they are."""

    def __init__(self, saved: Mapping[str, Any], name: str, changes: Changes, orders: Orders) -> None:
        self._saved, self._name, self._changes, self._orders = saved, name, changes, orders
        has_own_order = changes.source.contents.nesting is not None  # which also covers the peers of the weights
        self.stated = parameter_keys(saved, changes.source.contents, None if has_own_order else orders.of_source)
        self._keys = {index: self._weight_named(name) for index, name in self.stated.items()}
        self._indexes = {key: index for index, key in self._keys.items() if key}
        self._moments: dict[str, Tensors] = {}
        self._stored: set[Hashable] = set()

    def result(self) -> dict[str, Any]:
        self._check_known()
        state, groups, count = {}, [], 0
        made_of = self._parameters_made()
        for group in self._saved["param_groups"]:
            params, names = [], []
            for origin, key in self._new_members(group["params"], made_of):
                name = self.stated.get(origin, "") if key is None else self._new_name(origin, key)
                params.append(name if isinstance(origin, str) else count)
                names.append(name)
                entry = self._saved["state"].get(origin) if key is None else self._new_state(key)
                if entry is not None:
                    state[params[-1]] = entry
                count += 1
            own = dict(zip(_FOR_EACH_PARAMETER, (params, names), strict=True))
            groups.append({name: own.get(name, value) for name, value in group.items()})
        return {**self._saved, "state": state, "param_groups": groups}

    def _weight_named(self, name: str) -> str | None:
        """Recorded names may have a wrapper's prefix that the weights lack, or the other way round."""
        weights = self._changes.source.records
        spellings = [name, *map(name.removeprefix, _WRAPPERS), *(wrapper + name for wrapper in _WRAPPERS)]
        return next((key for key in spellings if key in weights), None)

    def _new_name(self, origin: Any, key: str) -> str:
        stated, old = self.stated[origin], self._keys[origin] or ""
        return stated.removesuffix(old) + key if stated.endswith(old) else key.removeprefix(old.removesuffix(stated))

    def _check_known(self) -> None:
        changes, weights = self._changes, self._changes.source.records
        unknown = [index for index, key in self._keys.items() if key is None and not self._is_peer(index)]
        shapes = {self._shapes_in(index) for index in unknown}
        tied = shared_storage(weights)
        candidates = [key for key in changes.altered if key not in self._indexes and key not in tied]
        suspects = [key for key in candidates if any(not each or weights[key].shape in each for each in shapes)]
        suspects = sorted(key for key in suspects if is_floating(weights[key].dtype))
        if suspects or (unknown and self._orders.may_have_changed):
            raise changes.refusal(
                f"the order of the parameters in {self._name} is unknown, so its entries {listed(unknown)} may or may "
                f"not belong to {listed(suspects) or 'the weights that change places'}",
                "Build the optimizer from named_parameters(), so that it records their names, and save it again.",
            )
        fresh = [key for key, sources in changes.sources.items() if not sources]
        if self._indexes and (fresh := [key for key in fresh if is_floating(changes.tensors[key].dtype)]):
            raise changes.refusal(f"{listed(fresh)} comes from the target, and its place in {self._name} is unknown")

    def _is_peer(self, index: Any) -> bool:
        """Whether it is known to be no parameter of the weights, but of a discriminator or the like."""
        name = self.stated[index]
        groups = self._changes.source.contents.groups
        return name != UNKNOWN and (bool(self._indexes) or name.partition(".")[0] in groups)

    def _shapes_in(self, index: Any) -> frozenset[tuple[int, ...]]:
        """The shapes that a parameter with this state may have; empty for any."""
        entry = self._saved["state"].get(index, {})
        shapes = {value.shape for value in entry.values() if isinstance(value, TensorRecord) and value.shape}
        return frozenset(shapes if len(shapes) == 1 else ())

    def _parameters_made(self) -> dict[Any, list[str]]:
        """By index, the new parameters that start with the old one."""
        changes, wanted = self._changes, self._orders.of_target
        tied = shared_storage(changes.source.records)
        made: dict[Any, list[str]] = {}
        for key, sources in changes.sources.items():
            is_own = wanted is None or key in wanted
            if not is_own or not any(source in self._indexes for source in sources):
                if is_own and wanted is not None and any(tied.get(each) in self._indexes for each in sources):
                    raise changes.refusal(
                        f"{key} was tied to another weight, and has no state of its own in {self._name}"
                    )
                continue
            if not all(source in self._indexes for source in sources):
                raise changes.refusal(f"{key} is made of {listed(sources)}, and {self._name} trains only some of them")
            made.setdefault(self._first_of(key), []).append(key)
        return made

    def _first_of(self, key: str) -> Any:
        indexes = {self._indexes[source] for source in self._changes.sources[key]}
        if len(indexes) == 1:
            return indexes.pop()
        group = next((each["params"] for each in self._saved["param_groups"] if indexes <= {*each["params"]}), None)
        if group is None:
            sources = listed(self._changes.sources[key])
            raise self._changes.refusal(f"{key} is made of {sources}, which are in different groups of {self._name}")
        return next(index for index in group if index in indexes)

    def _new_members(self, indexes: list[Any], made_of: dict[Any, list[str]]) -> list[tuple[Any, str | None]]:
        """Each parameter of a group: the old index that it comes from, and its key unless it stays as it is."""
        members: list[tuple[Any, str | None]] = []
        for index in indexes:
            members += [(index, key) for key in made_of.get(index, [])] if self._keys.get(index) else [(index, None)]
        origins = {key: index for index, key in members if key is not None}
        before = [key for index in indexes if (key := self._keys.get(index))]
        arranged = iter(self._orders.arranged(list(origins), before))
        keys = [None if key is None else next(arranged) for _, key in members]
        return [(index if key is None else origins[key], key) for (index, _), key in zip(members, keys, strict=True)]

    def _new_state(self, key: str) -> dict[str, Any] | None:
        changes, sources = self._changes, self._changes.sources[key]
        entries = [self._saved["state"].get(self._indexes[source]) for source in sources]
        if not any(entries):
            return entries[0]
        if not all(entry and entry.keys() == entries[0].keys() for entry in entries):
            raise changes.refusal(f"{key} is made of {listed(sources)}, and only some have state in {self._name}")
        ops = [op for op in changes.ops_of(key) if op.word != _CAST]
        if not ops:
            return {name: self._apart(value) for name, value in entries[0].items()}
        if meaningless := [op for op in ops if op.word not in _MOVING_OPS]:
            raise changes.refusal(f"`{meaningless[0]}` on {key} has no meaning for its moments in {self._name}")
        return {name: self._apart(self._new_value(key, name, [each[name] for each in entries])) for name in entries[0]}

    def _new_value(self, key: str, name: str, values: list[Any]) -> Any:
        changes, first = self._changes, values[0]
        shapes = [changes.source.records[source].shape for source in changes.sources[key]]
        if all(map(_is_number, values)) and (name == "step" or any(shapes)):
            if not all(np.array_equal(_number(value), _number(first)) for value in values):
                raise changes.refusal(f"the parts of {key} differ in their {name} in {self._name}")
            return first
        is_elementwise = [getattr(value, "shape", None) for value in values] == shapes and is_floating(first.dtype)
        if not is_elementwise or key not in self._moved(name):
            raise changes.refusal(
                f"the {name} of {key} in {self._name} has no number for each element, to move with it"
            )
        return self._moved(name)[key]

    def _moved(self, name: str) -> Tensors:
        """One moment of every parameter, through the rules."""
        if name not in self._moments:
            weights, state = self._changes.source.records, self._saved["state"]
            values = {key: (state.get(index) or {}).get(name) for key, index in self._indexes.items()}
            fitting = {
                key: value
                for key, value in values.items()
                if isinstance(value, TensorRecord) and value.shape == weights[key].shape
            }
            self._moments[name] = self._changes.repeat_on(fitting)
        return self._moments[name]

    def _apart(self, value: Any) -> Any:
        """An optimizer updates its state in place, so the parts of a split parameter must not share one `step`."""
        if not isinstance(value, TensorRecord):
            return deepcopy(value) if _is_number(value) else value
        if value.blob is not None and value.identity in self._stored:
            return replace(value, blob=Window(value.blob, 0, value.blob.size))
        self._stored.add(value.identity)
        return value


def _is_number(value: Any) -> bool:
    return value is None or isinstance(value, int | float) or (isinstance(value, TensorRecord) and not value.shape)


def _number(value: Any) -> Any:
    return read_array(value) if isinstance(value, TensorRecord) else value

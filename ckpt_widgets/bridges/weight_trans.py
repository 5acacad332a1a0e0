"""`WeightTrans`: the class of that name from GauDLutils, on top of `Converter`."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.analysis.overlap import key_overlap, top_prefixes
from ckpt_widgets.bridges.weights import as_loaded, backend_of, open_at, record_of, records_in
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.dtypes import from_torch, is_floating, name_of
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.export import export_tensors
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Tensors
from ckpt_widgets.plan.hooks import DROP
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.plan.warning import warn_caller

if TYPE_CHECKING:
    import torch

    from ckpt_widgets.widgets.editor import KeyMappingEditor

_SUFFIXES = {"paddle": ".pdparams", "torch": ".pth"}
_KEYS_PER_PREFIX = 10


class WeightTrans:
    """Convert weights by overriding two methods. Unlike `Converter`, it warns of a bad result and still writes it.

    A prefix is a path into nested dicts, such as `["state_dict"]`. In a notebook it displays as the live editor.
    """

    def __init__(
        self,
        source_weight: Any,
        target_weight: Any,
        source_keys_prefix: Sequence[Any] | None = None,
        target_keys_prefix: Sequence[Any] | None = None,
    ) -> None:
        self.__source_prefix, self.__target_prefix = _as_path(source_keys_prefix), _as_path(target_keys_prefix)
        source, target = open_at(source_weight, self.__source_prefix), open_at(target_weight, self.__target_prefix)
        self.__sides = source, target
        self.source_weight, self.source_type = as_loaded(source, self.__source_prefix), backend_of(source)
        self.target_weight, self.target_type = as_loaded(target, self.__target_prefix), backend_of(target)
        self.source_keys, self.target_keys = list(source), list(target)
        print(self)

    def source2target_rule(self, key: str) -> str | None:
        """The target's name for a source key that the target lacks. None drops the key."""
        return key

    def transfer_weight(self, key: str, source_weight: np.ndarray) -> Any:
        """The values for the target's `key`. The array is yours to change."""
        return source_weight.astype(np.float32) if is_floating(name_of(source_weight.dtype) or "") else source_weight

    def source2target(
        self, save_dir: str | os.PathLike[str], save_type: str | None = None, *_: Any, nest: bool = False, **__: Any
    ) -> dict[str, np.ndarray] | None:
        """Convert, and write `save_dir` + ".pdparams" for "paddle" or + ".pth" for "torch"; None follows the source.

        Any other `save_type` writes nothing and returns the arrays. `nest` saves them under the target's prefix.
        """
        target = records_in(self.target_weight, self.__target_prefix, self.target_keys)
        converted = self.__convert(records_in(self.source_weight, self.__source_prefix, self.source_keys), target)
        save_type = save_type or self.source_type
        if save_type not in _SUFFIXES:
            print(f"Converted {counted(len(converted), 'tensor')}. Nothing was written for save_type={save_type!r}.")
            return {key: read_array(converted.pop(key)) for key in list(converted)}
        named = {key: replace(record, native_name=target[key].native_name) for key, record in converted.items()}
        path = os.fspath(save_dir) + _SUFFIXES[save_type]
        export_tensors(named, path, nest=self.__target_prefix if nest else (), as_file=True, overwrite=True)
        print(f"Converted {counted(len(named), 'tensor')}, saved at {path}")
        return None

    @cached_property
    def editor(self) -> "KeyMappingEditor":
        """The live editor on the two methods. Rules typed into it run before them, in `source2target` too."""
        from ckpt_widgets.widgets.editor import KeyMappingEditor

        known = set(self.target_keys)

        def rename(key: str) -> Any:
            new_key = key if key in known else self.source2target_rule(key)
            return DROP if new_key is None else new_key

        def transfer(key: str, weight: "torch.Tensor") -> Any:
            if key not in known:
                return weight
            if self.__transfers_by_default():
                return weight.float() if weight.is_floating_point() else weight
            # An array always has values, so this fails on a meta tensor and is called again with the real one.
            values = self.transfer_weight(key, from_torch(weight))
            return DROP if values is DROP else read_array(record_of(values, "transfer_weight's result"))

        return KeyMappingEditor(Converter(*self.__sides, source2target_rule=rename, transfer_weight=transfer))

    def __str__(self) -> str:
        overlap, lines = key_overlap(self.source_keys, self.target_keys), ["Prefix analysis"]
        for side, keys in (("source", self.source_keys), ("target", self.target_keys)):
            lines.append(f"  {side}: " + ", ".join(f"{top.name} ({top.share:.1%})" for top in top_prefixes(keys)))
        lines += [
            "Key overlap",
            f"  {overlap.shared:,} of {overlap.source_total:,} source keys ({overlap.source_share:.1%}) in the target",
            f"  {overlap.shared:,} of {overlap.target_total:,} target keys ({overlap.target_share:.1%}) in the source",
        ]
        for title, groups in (("Only in the source", overlap.source_only), ("Only in the target", overlap.target_only)):
            lines += [title] if groups else []
            for prefix, keys in groups.items():
                lines.append(f"  {prefix} ({counted(len(keys), 'key')})")
                lines += [f"    {key}" for key in keys[:_KEYS_PER_PREFIX]]
                lines += [f"    and {len(keys) - _KEYS_PER_PREFIX:,} more"] if len(keys) > _KEYS_PER_PREFIX else []
        return "\n".join(lines)

    def __setattr__(self, name: str, value: Any) -> None:
        """The editor's plan follows a method that is assigned later."""
        super().__setattr__(name, value)
        if name in ("source2target_rule", "transfer_weight") and "editor" in vars(self):
            converter = self.editor.converter
            converter.source2target_rule = converter.as_plan().hooks.rename  # type: ignore[method-assign, assignment]

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.editor._repr_mimebundle_(**options)

    def __transfers_by_default(self) -> bool:
        return getattr(self.transfer_weight, "__func__", None) is WeightTrans.transfer_weight

    def __convert(self, source: Tensors, target: Tensors) -> Tensors:
        """Each method is called once per key, in the source's order, since a subclass may keep state."""
        rules = self.editor.rules if "editor" in vars(self) else ""
        if self.source_type != self.target_type and self.__transfers_by_default() and not rules.strip():
            warn_caller(
                f"The source is {self.source_type} and the target is {self.target_type}, which stores a Linear's "
                "weight transposed. Override transfer_weight: a square one gives no other warning."
            )
        converted: Tensors = {}
        origins: dict[str, list[str]] = defaultdict(list)
        for key, record in _after_rules(source, target, rules):
            try:
                new_key = key if key in target else self.source2target_rule(key)
                if not isinstance(new_key, str) or new_key not in target:
                    print(
                        f"Dropped {key}: " + ("" if new_key == key else f"its new key {new_key} is ") + "not in target"
                    )
                    continue
                values = self.transfer_weight(new_key, read_array(record))
            except Exception as error:
                # The original lets a method fail on a key that needs renaming, and subclasses rely on it.
                if key in target or isinstance(error, CheckpointError | MemoryError):
                    raise
                print(f"Dropped {key}: {type(error).__name__}: {error}")
                continue
            if values is DROP:
                print(f"Dropped {key}: transfer_weight returned DROP")
                continue
            converted[new_key] = record_of(values, f"What transfer_weight returns for {new_key}")
            origins[new_key].append(key)
            if (shape := converted[new_key].shape) != target[new_key].shape:
                warn_caller(
                    f"{new_key} has the shape {list(shape)}, but the target's is {list(target[new_key].shape)}. "
                    "Fix it in transfer_weight."
                )
        for new_key, keys in origins.items():
            if len(keys) > 1:
                warn_caller(f"A collision: {listed(keys, 10)} all become {new_key}, and only the last is kept.")
        if unfilled := [key for key in target if key not in converted]:
            warn_caller(
                f"{counted(len(unfilled), 'target key')} unfilled, so missing from the result: {listed(unfilled, 10)}."
            )
        return converted


def _as_path(prefix: Sequence[Any] | None) -> tuple[Any, ...]:
    return (prefix,) if isinstance(prefix, str) else tuple(prefix or ())


def _after_rules(source: Tensors, target: Tensors, rules: str) -> list[tuple[str, TensorRecord]]:
    if not rules.strip():
        return list(source.items())
    sides = [Checkpoint(Contents({MAIN_GROUP: side})) for side in (source, target)]
    plan = Plan(sides[0], sides[1], rules)
    if faults := [f"{row.template} ({row.hint})" for row in plan.folded if row.status in ("error", "collision")]:
        raise CheckpointError(f"The editor's rules fail on {listed(faults)}. Fix them, or clear them.")
    return list(plan.tensors().items())

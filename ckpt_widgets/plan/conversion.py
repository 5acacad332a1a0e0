"""From a plan to tensors: refuse what is wrong, fill what is missing, cast, and give lazy records."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import is_floating, to_torch
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.values import open_values, read_array
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Tensors
from ckpt_widgets.model.quantization.weight import is_essential
from ckpt_widgets.model.quantization.writing.encoding import encoder_of
from ckpt_widgets.model.saved_state import saved_state
from ckpt_widgets.model.ties import differ
from ckpt_widgets.plan.engine.building import Builder
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.status import STATUSES
from ckpt_widgets.plan.engine.table import Table
from ckpt_widgets.plan.warning import warn_caller
from ckpt_widgets.rules.ops.base import Dequantize, Join, Op, dtype_named
from ckpt_widgets.rules.ops.numeric import Cast

if TYPE_CHECKING:
    import torch


class _Kept(NamedTuple):
    """The rows of the table that are converted."""

    table: Table
    ids: np.ndarray
    keys: list[str]


@dataclass
class Conversion:
    """The converted tensors, not yet read, and what happened to each key."""

    source: Checkpoint
    target: Checkpoint | None
    dtype: str | None
    _kept: _Kept
    records: Tensors = field(default_factory=dict)
    sources: dict[str, tuple[str, ...]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # tied keys that the source left out too, to the key kept
    renamed: list[str] = field(default_factory=list)
    transformed: list[str] = field(default_factory=list)
    cast: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    filled: list[str] = field(default_factory=list)
    tied: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def warn(self) -> None:
        for message in self.warnings:
            warn_caller(message)

    def ops_of(self, key: str) -> tuple[Op, ...]:
        """The ops and hooks on the way to a resulting key. For a join, those of every part."""
        return self._ops.get(key, ())

    def repeat_on(self, tensors: Tensors) -> Tensors:
        """The same renames and ops on other tensors of the same keys and shapes, before any `dtype` cast.

        A key that is not given keeps the source's tensor. A join of parts whose dtypes now differ is left out.
        """
        table, ids, keys = self._kept
        source, repeated = table.source, Tensors()
        builder = Builder(source, [tensors.get(*each) for each in zip(source.stored_keys, source.records, strict=True)])
        for group, rows, places in table.by_group(table.filled_from(ids)):
            with suppress(CheckpointError):
                repeated |= dict(zip((keys[place] for place in places), builder.records(group, rows), strict=True))
        return {key: repeated[key] for key in keys if key in repeated}

    @cached_property
    def _ops(self) -> dict[str, tuple[Op, ...]]:
        table, ids, keys = self._kept
        found: dict[str, tuple[Op, ...]] = {}
        for group, _, places in table.by_group(table.filled_from(ids)):
            found |= dict.fromkeys((keys[place] for place in places), _every_op(group))
        return found

    def checkpoint(self) -> Checkpoint:
        sidecars = (self.source if self.target is None else self.target).contents.sidecars
        own, name = self.source.contents, f"{self.source.name}, converted"
        # Some libraries describe their quantized weights in the metadata.
        meta = own.meta if self.source.quantized else {}
        contents = Contents({MAIN_GROUP: self.records}, meta, name=name, sidecars=sidecars, gaps=own.gaps)
        contents.folder = own.folder if self.target is None else None
        contents.made_of = (*own.made_of, *own.groups.values())
        return Checkpoint(contents)

    def state_dict(self) -> dict[str, "torch.Tensor"]:
        """Tied keys share one tensor."""
        tensors: dict[Any, torch.Tensor] = {}
        firsts = {record.identity or key: (key, record) for key, record in self.records.items()}
        for _, run in groupby(firsts.items(), key=lambda item: item[1][1].blob):
            views = list(run)
            if len(views) == 1:
                tensors[views[0][0]] = to_torch(read_array(views[0][1][1]))
                continue
            with open_values(views[0][1][1]) as reader:  # so that the parts of a computed tensor compute it once
                tensors |= {identity: to_torch(read_array(record, reader)) for identity, (_, record) in views}
        state = saved_state(self.source, self.target, self.sources, takes_any_entry=False)
        return state.state_dict({key: tensors[record.identity or key] for key, record in self.records.items()})


class Options(NamedTuple):
    missing: str | None
    unexpected: str | None
    dtype: str | None

    @classmethod
    def checked(cls, missing: str | None, unexpected: str | None, dtype: Any, target: Checkpoint | None) -> "Options":
        _check_choice("missing", missing, ("skip", "target"))
        _check_choice("unexpected", unexpected, ("drop", "keep"))
        return cls(missing, unexpected, _wanted_dtype(dtype, target))

    def allows(self, status: str) -> bool:
        return bool({"missing": self.missing, "unexpected": self.unexpected}.get(status))


def build_conversion(table: Table, options: Options, notices: list[str], unrounded: Tensors | None) -> Conversion:
    """For a table with no problems but those that the options allow."""
    left_out = ("dropped", "unexpected") if options.unexpected == "drop" else ("dropped",)
    kept = table.having([status for status in STATUSES if status not in (*left_out, "missing")])
    with gc_paused():
        keys, builder = table.keys(kept), Builder(table.source)
        target = table.target.checkpoint if table.target else None
        result = Conversion(table.source.checkpoint, target, options.dtype, _Kept(table, kept, keys))
        result.records = dict(zip(keys, table.records(kept, builder), strict=True))
        result.sources = dict(zip(keys, table.sources(kept), strict=True))
        result.dropped = table.keys(table.having(left_out))
        _classify(result, table, kept, keys)
        _fill(result, table, table.keys(table.having(["missing"])), options.missing)
        packed = _check_quantized(result, table, kept, keys)
        result.aliases = _aliases(result, table)
        wanted = _target_dtypes(table, kept, keys)
        if result.dtype:
            _cast(result, wanted, packed, result.repeat_on(unrounded) if unrounded else {}, builder)
    found = [*_dtype_warnings(result, wanted), *_tie_warnings(result, table), *_scale_warnings(result)]
    result.warnings = [*notices, *result.warnings, *found]
    return result


def _every_op(group: Group) -> tuple[Op, ...]:
    """A group lists the ops of one part of a join, so those that only the other parts have are put first."""
    own, others = [op for _, op in group.ops], dict[Op, None]()
    waiting = [group] if any(isinstance(op, Join) for op in own) else []
    while waiting:
        part = waiting.pop()
        others |= {op: None for _, op in part.ops if op not in own}
        waiting += dict.fromkeys(part.origin.inputs) if part.origin else ()
    return (*others, *own)


def _check_choice(name: str, choice: object, choices: tuple[str, str]) -> None:
    if choice is not None and choice not in choices:
        raise CheckpointError(f'{name}={choice!r} is no choice. Use "{choices[0]}" or "{choices[1]}".')


def _wanted_dtype(dtype: Any, target: Checkpoint | None) -> str | None:
    if dtype is None:
        return None
    if isinstance(dtype, str) and dtype == "target":
        if target is None:
            raise CheckpointError('dtype="target" needs a target. Give the Converter one, or name a dtype.')
        return "target"
    if not is_floating(name := dtype_named(dtype)):
        raise CheckpointError(f"dtype={name} is no floating type, and only floating tensors are cast. Use a cast rule.")
    return name


def _classify(result: Conversion, table: Table, kept: np.ndarray, keys: list[str]) -> None:
    has_ops = np.zeros(len(kept), bool)
    for group, _, places in table.by_group(kept):
        has_ops[places] = bool(group.ops)
    for id, key, is_transformed in zip(kept.tolist(), keys, has_ops.tolist(), strict=True):
        if id in table.verdict.filler:
            result.tied.append(key)
            continue
        if key not in result.sources[key] and not encoder_of(result.records[key]):
            result.renamed.append(key)
        if is_transformed:
            result.transformed.append(key)


def _fill(result: Conversion, table: Table, keys: list[str], missing: str | None) -> None:
    if missing != "target" or (target := table.target) is None:
        result.skipped = keys
        return
    if empty := [key for key in keys if target.tensors[key].blob is None and target.tensors[key].numel]:
        raise CheckpointError(
            f'missing="target" needs the target\'s values, but {target.checkpoint.name} has none for {listed(empty)}: '
            'it is on the meta device. Use a target that holds weights, or missing="skip".'
        )
    result.filled = keys
    result.records |= {key: target.tensors[key] for key in keys}
    result.sources |= dict.fromkeys(keys, ())


def _check_quantized(result: Conversion, table: Table, kept: np.ndarray, keys: Sequence[str]) -> set[str]:
    """Refuse a weight that has lost its scales, and give the keys of all that are still packed, with their helpers."""
    packed: set[str] = set()
    if result.target is not None:
        bound = result.target.quantized
        packed = {name for key in result.filled if key in bound for name in (key, *bound[key].helpers.values())}
        packed |= bound.keys() if result.dtype == "target" else set()  # a cast alone does not quantize
    if not (quantized := result.source.quantized):
        return packed
    present = {source for sources in result.sources.values() for source in sources}
    for group, _, places in table.by_group(kept):
        if not (group.role.scheme or group.role.is_helper) or any(isinstance(op, Dequantize) for _, op in group.ops):
            continue
        for key in (keys[place] for place in places.tolist()):
            packed.add(key)
            helpers = [
                each for name in result.sources[key] if name in quantized for each in quantized[name].helpers.items()
            ]
            if lost := [name for role, name in helpers if is_essential(role) and name not in present]:
                raise CheckpointError(
                    f'{key} is quantized ({group.role.scheme}), and unexpected="drop" would part it from '
                    f"{listed(lost)}. Keep the scales, or fold them into it with the rule ^ | dequantize."
                )
    return packed


def _aliases(result: Conversion, table: Table) -> dict[str, str]:
    stated = {table.source.positions[key] for key in table.source.implied if key in result.source.meta}
    if not stated:
        return {}
    verdict = table.verdict
    rows = [
        int(start) + row
        for group, start in zip(verdict.groups, verdict.starts, strict=False)
        if group.role.is_implied and not group.fault and not group.is_dropped
        for row in range(group.count)
        if group.order[row] in stated
    ]
    ids = np.array(rows, np.int64)
    holders = {record.identity: key for key, record in reversed(result.records.items())}
    found = zip(table.keys(ids), (holders.get(record.identity) for record in table.records(ids)), strict=True)
    return {key: holder for key, holder in found if holder and key not in result.records and result.target is None}


def _target_dtypes(table: Table, ids: np.ndarray, keys: list[str]) -> dict[str, str]:
    """By the plan, which also knows the keys that a tie keeps out of the target's file."""
    if (target := table.target) is None:
        return {}
    positions = table.verdict.target[ids].tolist()
    return {key: target.records[at].dtype for key, at in zip(keys, positions, strict=True) if at >= 0}


def _cast(result: Conversion, wanted: dict[str, str], packed: set[str], wider: Tensors, builder: Builder) -> None:
    spared = []
    for key, record in result.records.items():
        dtype = wanted.get(key, record.dtype) if result.dtype == "target" else result.dtype or record.dtype
        if not (is_floating(record.dtype) and is_floating(dtype)) or encoder_of(record):
            continue
        if key in packed:
            spared += [key] if dtype != record.dtype else []
        elif dtype != record.dtype or key in wider:
            result.records[key] = builder.cast(Cast(dtype), wider.get(key, record), key)
            result.cast += [key] if dtype != record.dtype else []
    if result.cast and str(result.dtype).startswith("float8"):
        result.warnings.append(
            f"dtype={result.dtype} is a plain cast: it has no scales, so small weights lose most of their digits, and "
            "it hits norms and biases too. For a float8 model that loads, use the rule ^ | quantize float8 instead."
        )
    if spared:
        result.warnings.append(
            f"{counted(len(spared), 'tensor')} that the source or the target holds quantized were not cast "
            f"({listed(spared)}). To cast a quantized source, add the rule ^ | dequantize."
        )


def _dtype_warnings(result: Conversion, wanted: dict[str, str]) -> list[str]:
    asked = {*result.cast}
    differing = [key for key, dtype in wanted.items() if result.records[key].dtype != dtype and key not in asked]
    if not differing:
        return []
    first = differing[0]
    return [
        f"dtype_mismatch on {counted(len(differing), 'key')} ({listed(differing)}): {first} is "
        f'{result.records[first].dtype}, and the target has {wanted[first]}. dtype="target" casts floating '
        "tensors; a cast rule casts any."
    ]


def _scale_warnings(result: Conversion) -> list[str]:
    """A quantized weight of the target must get its numbers and its scales from the same side."""
    if result.target is None or not (unfilled := {*result.filled, *result.skipped}):
        return []
    mixed = [
        key
        for key, weight in result.target.quantized.items()
        if any((name in unfilled) != (key in unfilled) for role, name in weight.helpers.items() if is_essential(role))
    ]
    message = (
        f"The target holds {listed(mixed)} quantized, and the source fills only the weight or only its scales, "
        "so the two will not belong together. Use a target that is not quantized, or fill both."
    )
    return [message] if mixed else []


def _tie_warnings(result: Conversion, table: Table) -> list[str]:
    """Loading two different tensors into one parameter keeps only the last."""
    if (target := table.target) is None:
        return []
    messages = []
    for members in target.own_ties:
        keys = [key for key in members if key in result.records]
        if other := next((key for key in keys[1:] if differ(result.records[keys[0]], result.records[key])), None):
            messages.append(
                f"The target ties {other} to {keys[0]}, but they get different values, and loading keeps only one. "
                "Untie them in the target (tie_word_embeddings=False), or drop one."
            )
    return messages

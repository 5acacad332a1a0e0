"""A step of DeepSpeed ZeRO, stages 1 to 3. The float32 weights lie flattened in the ranks' optimizer files."""

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from ckpt_widgets.core import kernels, limits
from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.computed.joins import concatenated, reshaped
from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Tensors
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.folders.ranks import check_same_step
from ckpt_widgets.formats.folders.shards import index_files
from ckpt_widgets.formats.inert import Inert

_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
WHOLE_MODEL_FILE = "mp_rank_00_model_states.pt"  # of stages 1 and 2
_MODEL_FILE = re.compile(r"zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt")  # of stage 3, with placeholders
_Saved = Mapping[str, Any]


def is_step(names: Sequence[str]) -> bool:
    """A run that is also split by tensor, pipeline stage or expert has further files, and is left to `join=`."""
    states = [name for name in names if name.endswith(("_model_states.pt", "_optim_states.pt"))]
    is_plain = all(
        name == WHOLE_MODEL_FILE or _MODEL_FILE.fullmatch(name) or _OPTIMIZER_FILE.fullmatch(name) for name in states
    )
    has_partitions = any(map(_OPTIMIZER_FILE.fullmatch, states))
    return is_plain and (any(map(_MODEL_FILE.fullmatch, states)) or (WHOLE_MODEL_FILE in states and has_partitions))


def open_step(folder: Location, names: Sequence[str]) -> Contents:
    model_names = _by_rank(_MODEL_FILE, names) or [WHOLE_MODEL_FILE]
    optimizer_names = _by_rank(_OPTIMIZER_FILE, names)
    results = index_files(folder, [*model_names, *optimizer_names])
    parts = {name: part for name, part in results.items() if isinstance(part, Contents)}
    try:
        for result in results.values():
            if isinstance(result, CheckpointError):
                raise ValueError(str(result).rstrip("."))
        trees: dict[str, Any] = {name: part.nesting and part.nesting.tree for name, part in parts.items()}
        optimizers = [trees[name]["optimizer_state_dict"] for name in optimizer_names]
        tensors = _weights([trees[name] for name in model_names], optimizers, str(folder))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = error if isinstance(error, ValueError) else f"its files are not laid out as expected ({error!r:.100})"
        raise CheckpointError(
            f"{folder} is a step of DeepSpeed ZeRO, whose float32 weights are in the optimizer files of its ranks, "
            f"but {cause}. Get the files of all ranks, or try the zero_to_fp32.py that was saved with it."
        ) from error
    check_same_step([parts[name] for name in model_names], str(folder))
    whole = Contents({MAIN_GROUP: tensors}, parts[model_names[0]].meta, name=str(folder))
    if WHOLE_MODEL_FILE in parts:
        whole.groups["module"] = parts[WHOLE_MODEL_FILE].weights
    for name, part in parts.items():
        whole.files += part.files
        whole.stamps += part.stamps
        whole.problems += part.problems if name in (model_names[0], optimizer_names[0]) else []
    whole.groups |= {name: parts[name].weights for name in optimizer_names}
    return whole


def _by_rank(pattern: re.Pattern[str], names: Sequence[str]) -> list[str]:
    matches = filter(None, map(pattern.fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def _weights(models: list[_Saved], optimizers: list[_Saved], folder: str) -> Tensors:
    if not optimizers:
        raise ValueError("those are absent")
    model, stage, count = models[0], optimizers[0]["zero_stage"], optimizers[0]["partition_count"]
    stage = stage.args[0] if isinstance(stage, Inert) else stage  # an enum
    count = max(count) if isinstance(count, list) else count
    for saved in (optimizers, models) if stage == 3 else (optimizers,):
        if len(saved) != count:
            raise ValueError(f"it was saved by {count!r:.20} ranks, and has the files of {len(saved)}")
    if stage not in (1, 2, 3) or model.get("ds_autoep_layers") or model.get("autoep_layers"):
        raise ValueError("its stage, or its split by experts, is not known")
    buffers = set(model["buffer_names"])
    tensors = {key: _widened(record) for key, record in model["module"].items() if key in buffers}
    for key, shape in (model.get("frozen_param_shapes") or {}).items():
        fragments = [_flat(each["frozen_param_fragments"][key]) for each in models]
        tensors[key] = _tensor(fragments, limits.checked_shape(shape), folder)
    groups = [{key: limits.checked_shape(shape) for key, shape in group.items()} for group in model["param_shapes"]]
    tensors |= (_split_by_parameter if stage == 3 else _split_by_group)(groups, optimizers, folder)
    tensors |= {key: tensors[kept] for key, kept in (model.get("shared_params") or {}).items() if kept in tensors}
    # In the order of the model's own state dict.
    return {key: tensors[key] for key in model["module"] if key in tensors} | tensors


def _split_by_group(groups: list[dict[str, Shape]], optimizers: list[_Saved], folder: str) -> Tensors:
    """Stages 1 and 2: a group's parameters lie end to end, and each rank has a stretch of that."""
    tensors, paddings = {}, optimizers[0].get("param_alignment_paddings")
    for number, shapes in enumerate(groups):
        stretches = [_flat(each["single_partition_of_fp32_groups"][number]) for each in optimizers]
        start, alignment = 0, 2 * len(optimizers)
        for position, (key, shape) in enumerate(shapes.items()):
            tensors[key] = _tensor(_cut(stretches, start, prod(shape)), shape, folder)
            start += prod(shape) + (paddings[number][position] if paddings else 0)
        if -(-start // alignment) != -(-sum(each.numel for each in stretches) // alignment):
            raise ValueError("they hold more or fewer values than its parameters have")
    return tensors


def _split_by_parameter(groups: list[dict[str, Shape]], optimizers: list[_Saved], folder: str) -> Tensors:
    """Stage 3: each rank has an equal, padded share of every parameter."""
    ranks = [[_flat(each) for each in optimizer["fp32_flat_groups"]] for optimizer in optimizers]
    tensors, start = {}, 0
    for key, shape in (pair for group in groups for pair in group.items()):
        share = -(-prod(shape) // len(ranks))
        tensors[key] = _tensor([part for rank in ranks for part in _cut(rank, start, share)], shape, folder)
        start += share
    if any(sum(each.numel for each in rank) != start for rank in ranks):
        raise ValueError("they hold more or fewer values than its parameters have")
    return tensors


def _flat(record: TensorRecord) -> TensorRecord:
    return reshaped(record, (record.numel,))


def _cut(vectors: list[TensorRecord], start: int, count: int) -> list[TensorRecord]:
    """The parts of the vectors, laid end to end, that a range covers."""
    parts = []
    for vector in vectors:
        if max(start, 0) < min(start + count, vector.numel):
            parts.append(vector.narrow(0, max(start, 0), start + count))
        start -= vector.numel
    return parts


def _tensor(vectors: list[TensorRecord], shape: Shape, folder: str) -> TensorRecord:
    parts = _cut(vectors, 0, prod(shape))
    if sum(part.numel for part in parts) != prod(shape) or len({part.dtype for part in parts}) > 1:
        raise ValueError("they hold fewer values than its parameters have")
    if not parts:
        return TensorRecord("float32", shape)
    return reshaped(parts[0] if len(parts) == 1 else concatenated(parts, 0, file=folder), shape)


def _widened(record: TensorRecord) -> TensorRecord:
    if not is_floating(record.dtype) or record.dtype == "float32":
        return record
    return block_record(_widen, "float32", record.shape, [record], whole_axes=0)


def _widen(block: Block, source: TensorRecord) -> None:
    kernels.convert(block.read(source, block.index), block.out)

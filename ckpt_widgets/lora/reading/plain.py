"""Finding the experts of a MoE model that has no adapter."""

from collections.abc import Iterator

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.lora.reading.layout import Views, repeated
from ckpt_widgets.lora.reading.modules import PER_EXPERT, STACKED, Module
from ckpt_widgets.model.config import expert_count
from ckpt_widgets.model.quantization.decoding import dequantized
from ckpt_widgets.model.templates import split_expert
from ckpt_widgets.model.words import is_projection, names_experts

_WEIGHT_ENDINGS = (".weight", ".qweight", ".weight_packed", ".kernel", "_blocks", ".blocks")


def weight_path(key: str) -> str:
    return next((key.removesuffix(ending) for ending in _WEIGHT_ENDINGS if key.endswith(ending)), key)


def true_shape(checkpoint: Checkpoint, key: str) -> Shape:
    """The shape of a weight once it is unpacked."""
    packed = checkpoint.quantized.get(key)
    return packed.shape if packed and packed.shape else checkpoint.records[key].shape


def helper_keys(checkpoint: Checkpoint) -> set[str]:
    return {helper for weight in checkpoint.quantized.values() for helper in weight.helpers.values()}


def plain_experts(checkpoint: Checkpoint) -> Iterator[Module]:
    """Each expert weight, without views: a packed one gets them only when it is read."""
    helpers = helper_keys(checkpoint)
    stated = expert_count(checkpoint)
    for key, record in checkpoint.records.items():
        if len(record.shape) < (2 if "expert" in key else 3) or key in helpers:
            continue
        shape, path = true_shape(checkpoint, key), weight_path(key)
        name, expert = split_expert(path)
        if expert is not None and len(shape) == 2:
            yield Module(path, name, PER_EXPERT, {"W": key}, first_expert=expert)
        elif expert is None and len(shape) == 3 and min(shape) > 1:
            is_bare_projection = path == key and is_projection(path)
            if names_experts(path) or is_bare_projection or (path == key and shape[0] == stated):
                yield Module(path, path, STACKED, {"W": key}, count=shape[0])


def weight_view(checkpoint: Checkpoint, module: Module) -> Views:
    """The experts' weights, dequantized where the scheme is known."""
    key = module.keys["W"]
    record = checkpoint.records[key]
    if key in checkpoint.quantized and is_unpackable(checkpoint, key):
        record = dequantized(key, checkpoint.records, checkpoint.quantized[key])
    if record.blob is None or record.numel == 0:
        return {}
    return {"W": record if module.kind == STACKED else repeated(record, 1)}


def is_unpackable(checkpoint: Checkpoint, key: str) -> bool:
    try:
        dequantized(key, checkpoint.records, checkpoint.quantized[key])
    except CheckpointError:
        return False
    return True

"""Finding the experts of a MoE model that has no adapter."""

from collections.abc import Iterator

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.lora.reading.layout import Views, repeated
from ckpt_widgets.lora.reading.modules import PER_EXPERT, STACKED, Module
from ckpt_widgets.model.config import expert_count
from ckpt_widgets.model.names.words import is_projection, names_experts, weight_path
from ckpt_widgets.model.quantization.plain import helper_keys, readable, true_shape
from ckpt_widgets.model.templates import split_expert


def plain_experts(checkpoint: Checkpoint) -> Iterator[Module]:
    """Each expert weight, without views: a packed one gets them only when it is read."""
    helpers = helper_keys(checkpoint.quantized)
    stated = expert_count(checkpoint)
    for key, record in checkpoint.records.items():
        if len(record.shape) < (2 if "expert" in key else 3) or key in helpers:
            continue
        shape, path = (
            true_shape(key, checkpoint.records, checkpoint.quantized),
            weight_path(_plain_key(checkpoint, key)),
        )
        name, expert = split_expert(path)
        if expert is not None and len(shape) == 2:
            yield Module(path, name, PER_EXPERT, {"W": key}, first_expert=expert)
        elif expert is None and len(shape) == 3 and min(shape) > 1:
            is_bare_projection = path == key and is_projection(path)
            if names_experts(path) or is_bare_projection or (path == key and shape[0] == stated):
                yield Module(path, path, STACKED, {"W": key}, count=shape[0])


def weight_view(checkpoint: Checkpoint, module: Module) -> Views:
    """The experts' weights, dequantized where the scheme is known."""
    record = readable(module.keys["W"], checkpoint.records, checkpoint.quantized)
    if record.blob is None or record.numel == 0:
        return {}
    return {"W": record if module.kind == STACKED else repeated(record, 1)}


def _plain_key(checkpoint: Checkpoint, key: str) -> str:
    return checkpoint.quantized[key].plain_key if key in checkpoint.quantized else key

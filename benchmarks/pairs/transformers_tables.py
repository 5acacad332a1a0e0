"""transformers' layout on the Hub against its layout in memory, and against the names of the gguf package."""

from collections.abc import Iterator
from typing import Any

import gguf
import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

from benchmarks.pairs.pair import Pair, StateDict, randomized

_SIZES = {
    32: "hidden_size d_model n_embd embed_dim projection_dim encoder_hidden_dim",
    80: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff ffn_hidden_size",
    24: "moe_intermediate_size expert_intermediate_size",
    40: "shared_expert_intermediate_size shared_intermediate_size",
    4: "num_attention_heads n_head encoder_attention_heads decoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok encoder_layers decoder_layers",
    8: "head_dim",
    3: "num_hidden_layers n_layer num_layers depth",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "first_k_dense_replace n_group topk_group",
}
_HEADS = "CAUSAL_LM IMAGE_TEXT_TO_TEXT OBJECT_DETECTION IMAGE_CLASSIFICATION MASKED_LM SEQ_TO_SEQ_CAUSAL_LM"
_MOST_ELEMENTS = 6_000_000


def hub_pairs() -> Iterator[Pair]:
    """Every architecture with a row in the conversion table that builds at small width."""
    for model_type, base in modeling_auto.MODEL_MAPPING_NAMES.items():
        names = [model_type, _class_name(model_type), *([base] if isinstance(base, str) else base)]
        if any(get_checkpoint_conversion_mapping(name) for name in names) and (built := _built(model_type)):
            model, expected = built
            try:
                source = revert_weight_conversion(model, dict(expected))
            except (RuntimeError, ValueError, NotImplementedError, AttributeError, KeyError, IndexError):
                continue  # the table's own op needs the real sizes
            if source.keys() != expected.keys():
                yield Pair(f"hub/{model_type}", {key: value.contiguous() for key, value in source.items()}, expected)


def gguf_pairs() -> Iterator[Pair]:
    """Every causal language model that gguf has an architecture for, and whose every tensor it names."""
    architectures = {name.replace("-", "").replace("_", ""): arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
    for model_type in [*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]:
        arch = architectures.get(model_type.replace("-", "").replace("_", ""))
        if arch in gguf.MODEL_TENSORS and (built := _built(model_type)):
            table = gguf.get_tensor_name_map(arch, 64)
            named = {key: table.get_name(key, try_suffixes=(".weight", ".bias")) for key in built[1]}
            if None not in named.values() and len(set(named.values())) == len(named):
                expected = dict(sorted((named[key], value) for key, value in built[1].items()))
                yield Pair(f"gguf/{model_type}", built[1], expected)


def _class_name(model_type: str) -> str:
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS.split()]
    name = next(table[model_type] for table in [*tables, modeling_auto.MODEL_MAPPING_NAMES] if model_type in table)
    return name if isinstance(name, str) else name[0]


def _built(model_type: str) -> tuple[Any, StateDict] | None:
    try:
        config = transformers.AutoConfig.for_model(model_type)
        _shrink(config)
        with torch.device("meta"):
            model = getattr(transformers, _class_name(model_type))(config)
    except Exception:  # any refusal of the shrunken config only costs a pair
        return None
    shapes = {key: value.new_empty([_narrow(n) for n in value.shape]) for key, value in model.state_dict().items()}
    if sum(value.numel() for value in shapes.values()) > _MOST_ELEMENTS:
        return None
    return model, randomized(shapes)


def _shrink(config: Any) -> None:
    layers = getattr(config, "num_hidden_layers", None)
    for size, names in _SIZES.items():
        for name in names.split():
            if type(vars(config).get(name)) is int:
                setattr(config, name, size)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            _shrink(value)
        elif name.endswith("_types") and isinstance(value, list) and len(value) == layers:
            setattr(config, name, [*value[:2], value[-1]])


def _narrow(size: int) -> int:
    """Shrinks the widths that the config did not reach, keeping multiples of 16 in proportion."""
    if size > 8192:
        return 100
    return size // 16 if size > 256 and size % 16 == 0 else size

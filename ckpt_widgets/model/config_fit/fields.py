"""Which field of a config counts or measures which tensors, and what those tensors say that it should be."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.config import EXPERTS, HEADS, KEY_HEADS, LAYERS, VOCABULARY, Config
from ckpt_widgets.model.quantization.plain import helper_keys
from ckpt_widgets.model.quantization.weight import Quantized
from ckpt_widgets.model.templates import fold_all

FieldPath = tuple[Any, ...]  # names of sections, the field's name and, in a list, a position

LABELS = ("id2label", "num_labels", "num_classes")
HIDDEN = ("hidden_size", "n_embd", "d_model", "dim", "n_embed")
POSITIONS = ("max_position_embeddings", "n_positions", "max_target_positions")
_DEPTHS = (*LAYERS, "depth", "num_blocks", "num_single_layers")
_SIDED_DEPTHS = ("encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers")
_WIDTHS = ("intermediate_size", "n_inner", "ffn_dim", "d_ff", "hidden_dim", "ffn_hidden_size", "moe_intermediate_size")
_SIDED_WIDTHS = ("encoder_ffn_dim", "decoder_ffn_dim")

_NUMBER = re.compile(r"\.([0-9]{1,6})(?=\.)")
_LAYER_STACK = re.compile(r"(?:^|\.)(?:layers?|h|blocks?|resblocks|(?:single_)?transformer_blocks)$")
_UP = r"(?:gate_proj|up_proj|w1|w3|fc1|lin1|fc_in|wi|wi_0|wi_1|dense_h_to_4h|intermediate\.dense)\.weight"
_DOWN = r"(?:down_proj|w2|fc2|lin2|fc_out|DenseReluDense\.wo|dense_4h_to_h|#\.output\.dense)\.weight"
_EMBEDDING = r"(?:embed_tokens|wte|word_embeddings|shared|embed_in|tok_embeddings|token_embedding)\.weight"
_HEAD = r"(?:lm_head|lm_head\.decoder|embed_out|predictions|predictions\.decoder|vocab_projector|^proj_out)"
_CLASSIFIER = r"^(?:score|classifier|classifier\.#|classifier\.out_proj|classification_head\.out_proj|fc|head|head\.fc)"
CLASSIFIER_WEIGHT = re.compile(rf"{_CLASSIFIER}\.weight$".replace("#", "[0-9]+"))
_NORM = r"(?:input_layernorm|ln_1|layernorm_before|self_attn_layer_norm|attention\.output\.LayerNorm)\.weight"
# The fields, the end of the keys that they measure, and the axis.
_AXES = [
    (names, re.compile(rf"(?:^|\.)(?:{ending})$"), axis)
    for names, ending, axis in (
        (VOCABULARY, rf"{_EMBEDDING}|{_HEAD}\.(?:weight|bias)", 0),
        (VOCABULARY, "final_logits_bias", 1),
        (("type_vocab_size",), r"token_type_embeddings\.weight", 0),
        (POSITIONS, r"(?:position_embeddings?|wpe|embed_positions)\.weight", 0),
        (LABELS, rf"{_CLASSIFIER}\.(?:weight|bias)", 0),
        (HIDDEN, _NORM, 0),
        (HIDDEN, _EMBEDDING, 1),
        ((*_WIDTHS, *_SIDED_WIDTHS), rf"{_UP}|c_fc\.bias", 0),
        ((*_WIDTHS, *_SIDED_WIDTHS), _DOWN, 1),
        (EXPERTS, r"(?:mlp|moe|block_sparse_moe)\.(?:gate|router)\.weight|experts\.(?:gate_up|down)_proj", 0),
        (KEY_HEADS, r"self_attn\.[kv]_proj\.weight", 0),
        (
            ("in_channels", "num_channels"),
            r"^conv_in\.weight|encoder\.conv_in\.weight|embeddings\.projection\.weight",
            1,
        ),
        (("num_mel_bins",), r"encoder\.conv1\.weight", 1),
        (("cross_attention_dim",), r"attn2\.to_k\.weight", 1),
        (("out_channels",), r"^conv_out\.weight|decoder\.conv_out\.weight", 0),
    )
]
# What the keys of a section's model contain, where that is not just the section's name.
_TOWER_WORDS = {"vision": "vis|image_enc|vit\\b", "audio": "audio|speech", "encoder": "^encoder", "decoder": "^decoder"}
TIMM_ARGUMENTS = "model_args"
_MAIN_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", TIMM_ARGUMENTS)


@dataclass
class Size:
    """A field that states a size or a count."""

    path: FieldPath
    stated: int
    # By template or stack, the values that the field would need. A stack with a gap in its numbers has none.
    found: dict[str, set[int]] = field(default_factory=dict)
    is_count: bool = False

    @property
    def name(self) -> str:
        return next(step for step in reversed(self.path) if isinstance(step, str))

    @property
    def values(self) -> set[int]:
        return set().union(*self.found.values())


class Shapes:
    """A model's keys and shapes. A shape is None where the weight is packed."""

    def __init__(self, by_key: Mapping[str, Shape | None]) -> None:
        self.by_key = by_key

    @cached_property
    def by_template(self) -> dict[str, set[Shape]]:
        shapes = defaultdict(set)
        for template, shape in set(zip(fold_all(list(self.by_key)), self.by_key.values(), strict=True)):
            if shape:
                shapes[template].add(shape)
        return dict(sorted(shapes.items()))

    @cached_property
    def stacks(self) -> dict[str, set[int]]:
        """Each list of numbered modules, such as `model.layers`, with the numbers that it has."""
        stacks = defaultdict(set)
        for key in self.by_key:
            for match in _NUMBER.finditer(key):
                stacks[key[: match.start()]].add(int(match[1]))
        return dict(stacks)


def shapes_of(records: Tensors, packed: Mapping[str, Quantized]) -> Shapes:
    """A packed weight stands under its plain model's key, and without its scales."""
    hidden = {*packed, *helper_keys(packed)}
    plain = {key: record.shape for key, record in records.items() if key not in hidden}
    return Shapes({**plain, **{weight.plain_key or key: None for key, weight in packed.items()}})


def dotted(path: FieldPath) -> str:
    return ".".join(map(str, path))


def sections(config: Mapping[str, Any], path: FieldPath = ()) -> Iterator[tuple[FieldPath, Mapping[str, Any]]]:
    """The config, and that of each model inside it."""
    yield path, config
    for name, value in config.items() if len(path) < 3 else ():
        if is_section(name, value):
            yield from sections(value, (*path, name))


def is_section(name: str, value: Any) -> bool:
    if not isinstance(value, Mapping) or "quant" in name:
        return False
    return "model_type" in value or name.endswith("_config") or name == TIMM_ARGUMENTS


def measure(config: Mapping[str, Any], shapes: Shapes) -> dict[FieldPath, Size]:
    """Every field that we know, with what the tensors say of it."""
    found = list(sections(config))
    towers = {path: _tower_word(path[-1]) for path, _ in found if path and path[-1] not in _MAIN_SECTIONS}
    sizes: dict[FieldPath, Size] = {}
    for path, section in found:

        def is_own(key: str, path: FieldPath = path) -> bool:
            inside = [tower for tower, word in towers.items() if word.search(key)]
            return path in inside if path in towers else not inside

        templates = {template: each for template, each in shapes.by_template.items() if is_own(template)}
        stacks = {stack: numbers for stack, numbers in shapes.stacks.items() if is_own(stack)}
        for size in [*_counts(path, section, stacks), *_lengths(path, section, templates)]:
            sizes.setdefault(size.path, size).found.update(size.found)
    return sizes


def _tower_word(section: str) -> re.Pattern[str]:
    name = section.removesuffix("_config")
    if section.endswith("_config") and name in ("encoder", "decoder"):
        return re.compile(name)
    return re.compile(_TOWER_WORDS.get(name, re.escape(name)))


def _counts(path: FieldPath, section: Mapping[str, Any], stacks: dict[str, set[int]]) -> Iterator[Size]:
    counts = {stack: {len(numbers)} if max(numbers) < len(numbers) else set() for stack, numbers in stacks.items()}
    layers = {stack: count for stack, count in counts.items() if _LAYER_STACK.search(stack)}
    outermost = {stack: count for stack, count in layers.items() if not _NUMBER.search(f"{stack}.")}
    for name in (*_DEPTHS, *_SIDED_DEPTHS):
        if type(section.get(name)) is int:
            own = {stack: count for stack, count in outermost.items() if _applies(name, stack, section)}
            yield Size((*path, name), section[name], own, is_count=True)
    for name in EXPERTS:
        if type(section.get(name)) is int:
            own = {stack: count for stack, count in counts.items() if stack.endswith(".experts")}
            yield Size((*path, name), section[name], own, is_count=True)
    depths = section.get("depths")
    for stage, depth in enumerate(depths if isinstance(depths, list) else ()):
        if type(depth) is int:
            own = {stack: count for stack, count in layers.items() if _NUMBER.findall(f"{stack}.") == [str(stage)]}
            yield Size((*path, "depths", stage), depth, own, is_count=True)


def _lengths(path: FieldPath, section: Mapping[str, Any], templates: dict[str, set[Shape]]) -> Iterator[Size]:
    stated = _stated_numbers(section)
    for names, ending, axis in _AXES:
        for name in filter(stated.__contains__, names):
            unit = _head_size(section) if name in KEY_HEADS else 1
            found = {
                f"{template}[{axis}]": {shape[axis] // unit for shape in shapes if len(shape) > axis}
                for template, shapes in templates.items()
                if unit and ending.search(template) and _applies(name, template, section)
            }
            yield Size((*path, name), stated[name], {place: sizes for place, sizes in found.items() if sizes})


def _stated_numbers(section: Mapping[str, Any]) -> dict[str, int]:
    """With the values that transformers takes for fields that are absent or null."""
    numbers = {name: value for name, value in section.items() if type(value) is int}
    if isinstance(section.get("id2label"), Mapping):
        numbers["id2label"] = len(section["id2label"])
    elif "Classification" in str(section.get("architectures")) and numbers.keys().isdisjoint(LABELS):
        numbers["id2label"] = 2
    if "n_inner" in section and "n_embd" in numbers:
        numbers.setdefault("n_inner", 4 * numbers["n_embd"])
    return numbers


def _head_size(section: Mapping[str, Any]) -> int:
    config = Config({name: value for name, value in section.items() if type(value) is int})
    return config.size(("head_dim",)) or (config.size(HIDDEN) or 0) // (config.size(HEADS) or 1)


def _applies(name: str, key: str, section: Mapping[str, Any]) -> bool:
    """Of several fields that measure the same sort of thing, each has its own part of the model."""
    for side in ("encoder", "decoder"):
        if side in name:
            return side in key
    if name in _DEPTHS:
        has_own_field = "decoder" in key and "encoder_layers" not in section and "num_decoder_layers" in section
        is_beside_encoder = "decoder" in key and "encoder_layers" in section and "decoder_layers" in section
        return ("single" in name) == ("single" in key) and not has_own_field and not is_beside_encoder
    if name in VOCABULARY and key.startswith("proj_out"):  # a head in speech models, and not in diffusers
        return "model_type" in section
    if name in HIDDEN and "embedding_size" in section:
        return "embed" not in key
    if name == "moe_intermediate_size":
        return "experts.#" in key
    return not (name in _WIDTHS and "expert" in key and "moe_intermediate_size" in section)

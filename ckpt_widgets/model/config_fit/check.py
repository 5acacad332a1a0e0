"""Where a config contradicts its weights, so that its library would refuse them or fill in random ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ckpt_widgets.core.keys import format_ranges
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.folders import file_names
from ckpt_widgets.model.config import KEY_HEADS, VOCABULARY, Config, Model, config_of
from ckpt_widgets.model.config_fit.fields import (
    LABELS,
    POSITIONS,
    Shapes,
    Size,
    dotted,
    measure,
    sections,
    shapes_of,
)
from ckpt_widgets.model.names.adapters import is_factor
from ckpt_widgets.model.quantization.binding import bind_quantized
from ckpt_widgets.model.ties import embedding_of, heads

_MOST_EXTRA_POSITIONS = 2  # BART and OPT keep two rows before the first position
_CHECKED_SECTIONS = ((), ("text_config",), ("vision_config",), ("depths",))
_EXTRA_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
# The families in which a field means something else, by the start of their `model_type`.
_OTHER_MEANING = {
    "intermediate_size": ("aria", "lfm2", "recurrent_gemma", "muse_spark"),
    "num_hidden_layers": ("dory", "hrm", "efficientnet", "clap"),
    "depths": ("hgnet", "levit", "swiftformer"),
    "vocab_size": ("mllama", "moshi", "kyutai", "inkling", "ovis2", "blip-2"),
    "hidden_size": ("ovis2", "neomme", "mobilebert"),
    "depth": ("janus",),
    "decoder_ffn_dim": ("deimv2",),
    **dict.fromkeys(KEY_HEADS, ("bailing", "kimi_linear", "phi4_multimodal", "zamba", "glm5_next")),
}


class QuantizedModel(Model, Protocol):
    @property
    def quantized(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class Mismatch:
    field: str  # dotted, as `config=` takes it
    message: str
    keys: tuple[str, ...] = ()


def config_mismatches(model: QuantizedModel) -> list[Mismatch]:
    """Empty where there is no config, or the open tensors are not the whole model that it describes."""
    contents, config = model.contents, config_of(model)
    is_one_shard = len(contents.files) == 1 and (file_names.shard_of(contents.files[0].file) or ("", 1))[1] > 1
    if contents.gaps or is_one_shard or model.records is not contents.weights:
        return []
    if not config:
        return [each for name, meta in contents.meta.items() for each in _of_part(model, str(name), meta)]
    return mismatches(config.values, model.records, shapes_of(model.records, model.quantized))


def _of_part(pipeline: QuantizedModel, name: str, meta: Any) -> Iterator[Mismatch]:
    """A pipeline shows each part's config in its metadata, and the part's name before its keys."""
    config = meta.get("config") if isinstance(meta, dict) else None
    if isinstance(config, dict) and any(file.file.startswith(f"{name}/") for file in pipeline.contents.files):
        plain = {key: record for key, record in pipeline.records.items() if key.startswith(f"{name}.")}
        records = {key.removeprefix(f"{name}."): record for key, record in plain.items()}
        for each in mismatches(config, records, shapes_of(records, bind_quantized(records, {}))):
            yield Mismatch(f"{name}.{each.field}", f"{name}: {each.message}", tuple(f"{name}.{k}" for k in each.keys))


def mismatches(config: Mapping[str, Any], records: Tensors, shapes: Shapes) -> list[Mismatch]:
    if any(map(is_factor, shapes.by_template)):  # an adapter, beside the config of its base
        return []
    sizes = measure(config, shapes).values()
    found = [_of_size(size, shapes) for size in sizes if _can_judge(size, config) and not _fits(size, config)]
    return [*found, *_missing_head(Config(config), records)]


def _can_judge(size: Size, config: Mapping[str, Any]) -> bool:
    if not size.found or size.path[:-1] not in _CHECKED_SECTIONS:
        return False
    if Config(config).model_type.startswith(_OTHER_MEANING.get(size.name, ())):
        return False
    if size.name in POSITIONS:  # in a model of several towers, any of them may own a table of positions
        return len(list(sections(config))) == 1
    return size.is_count or "auto_map" not in config  # custom code gives the names of sizes its own meanings


def _fits(size: Size, config: Mapping[str, Any]) -> bool:
    if size.name in POSITIONS:
        return any(0 <= value - size.stated <= _MOST_EXTRA_POSITIONS for value in size.values)
    if size.name in VOCABULARY and "decoder_vocab_size" not in config:
        return size.values == {size.stated}
    # Layers that predict further tokens are stored after the model's own, and loaders skip them.
    extra = Config(config).size(_EXTRA_LAYERS) or 0 if size.is_count else 0
    return bool({size.stated, size.stated + extra} & size.values)


def _of_size(size: Size, shapes: Shapes) -> Mismatch:
    name = dotted(size.path)
    place, values = next((place, values) for place, values in size.found.items() if values != {size.stated})
    if place in shapes.stacks:
        numbers = format_ranges(shapes.stacks[place])
        return Mismatch(name, f"The config's {name} is {size.stated:,}, but {place} has the numbers {numbers}.")
    template = place.rpartition("[")[0]
    stated = counted(size.stated, "label") if size.name in LABELS else f"{size.stated:,}"
    needed = listed(f"{value:,}" for value in sorted(values - {size.stated}))
    message = f"The config's {name} gives {stated}, but the shape of {template} needs {needed}."
    return Mismatch(name, message, (template,) if template in shapes.by_key else ())


def _missing_head(config: Config, records: Tensors) -> Iterator[Mismatch]:
    if config.ties_embeddings is not False or not config.is_language_model or heads(records):
        return
    if (embedding := embedding_of(records)) and records[embedding].shape:
        rows = records[embedding].shape[:1]
        tables = [key for key, record in records.items() if record.shape[:1] == rows and len(record.shape) > 1]
        if tables == [embedding] and not any("head" in key for key in records):
            message = f"The config's tie_word_embeddings is false, but {config.architectures[0]} has no head stored."
            yield Mismatch("tie_word_embeddings", message)

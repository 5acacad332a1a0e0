"""What a model's config says, whatever its library calls the field."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ckpt_widgets.formats.contents import Contents, Tensors

CONFIG_FILE, ADAPTER_CONFIG_FILE = "config.json", "adapter_config.json"

# Each size, and the names that it goes by, the commonest first.
HEADS = ("num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads")
KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "num_query_groups")
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
VOCABULARY = ("vocab_size",)
EXPERTS = ("expert_num", "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "n_experts")

_LANGUAGE_MODELS = (
    "LMHeadModel",
    "DoubleHeadsModel",
    "ForCausalLM",
    "ForConditionalGeneration",
    "ForMaskedLM",
    "MTModel",
)


class Model(Protocol):
    """A table of tensors and what surrounds them. A `Checkpoint` is one."""

    contents: Contents
    records: Tensors


@dataclass(frozen=True)
class Config:
    """A config.json. A field that is absent, or of the wrong type, reads as None or as empty."""

    values: Mapping[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.values)

    @property
    def model_type(self) -> str:
        return str(self.values.get("model_type") or "")

    @property
    def architectures(self) -> list[str]:
        names = self.values.get("architectures")
        return [str(name) for name in names] if isinstance(names, list) else []

    @property
    def is_language_model(self) -> bool:
        """Whether its class has a head that gives a score for each token."""
        return any(name.endswith(_LANGUAGE_MODELS) for name in self.architectures)

    @property
    def is_diffusers(self) -> bool:
        return "_diffusers_version" in self.values

    @property
    def ties_embeddings(self) -> bool | None:
        sections = (self.values, self.values.get("text_config"))
        stated = (each.get("tie_word_embeddings") for each in sections if isinstance(each, Mapping))
        return next((value is True for value in stated if value is not None), None)

    @property
    def quantization(self) -> Mapping[str, Any]:
        stated = self.values.get("quantization_config") or self.values.get("quantization")
        return stated if isinstance(stated, Mapping) else {}

    def is_on(self, name: str) -> bool:
        return bool(self.values.get(name))

    def size(self, names: tuple[str, ...]) -> int | None:
        return next(iter(self.sizes(names)), None)

    def sizes(self, names: tuple[str, ...]) -> list[int]:
        """Every value of these names: the model's own first, then those of the models inside it."""
        stated = (as_size(section.get(name)) for section in sections_of(self.values) for name in names)
        return [size for size in stated if size]


def config_of(*models: Model | None) -> Config:
    """The config of a model. Of several models, each field comes from the first that states it."""
    values: dict[str, Any] = {}
    for model in reversed(models):
        if model is not None:
            values |= model.contents.sidecars.get(CONFIG_FILE, {})
    return Config(values)


def sections_of(values: Mapping[str, Any], depth: int = 3) -> Iterator[Mapping[str, Any]]:
    """A config and those nested in it, the text model's before the other towers'."""
    yield values
    for name in sorted(values, key=lambda name: name != "text_config") if depth else ():
        if isinstance(values[name], Mapping):
            yield from sections_of(values[name], depth - 1)


def stated_in_meta(meta: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    """A value at the top of a file's metadata, or one level down, as in `config` or `args`."""
    places = (meta, *(inner for inner in meta.values() if isinstance(inner, Mapping)))
    return next((place[name] for place in places for name in names if name in place), None)


def expert_count(model: Model) -> int | None:
    counts = as_size(stated_in_meta(model.contents.meta, EXPERTS)), config_of(model).size(EXPERTS) or 0
    return next((count for count in counts if count > 1), None)


def as_size(value: object) -> int:
    """A positive whole number, or 0. Safetensors metadata holds its numbers as text."""
    if isinstance(value, str) and value.isdecimal() and len(value) < 19:
        return int(value)
    return max(value, 0) if type(value) is int else 0

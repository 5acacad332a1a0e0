"""What a key says about an adapter, in the spellings of PEFT, kohya, diffusers, MLX and stacked dumps."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ckpt_widgets.model.names.words import projection_of
from ckpt_widgets.model.templates import split_expert

PEFT_PREFIX = "base_model.model."

# In a model's own keys, before the copy's parameters.
SAVED_COPY = re.compile(r"\.modules_to_save(?:\.[^.]+(?=\.))?(?=\.)")
LOHA, LOKR, IA3, KOHYA_DORA, TOKENS, DIFFERENCE = "LoHa", "LoKr", "IA3", "DoRA", "trainable tokens", "plain differences"

_VARIANT_MARKS = {
    "hada_": LOHA,
    "lokr_": LOKR,
    "ia3_": IA3,
    "dora_": KOHYA_DORA,
    "trainable_": TOKENS,
    "diff": DIFFERENCE,
    "w_norm": DIFFERENCE,
    "b_norm": DIFFERENCE,
}
_VARIANT_KEY = re.compile(
    r"(?:\.token_adapter)?\.(?:(?P<role>hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2)|ia3_l"
    r"|trainable_tokens_delta)(?:\.(?P<name>[^.]+))?|(?P<plain>dora_scale|diff(?:_b)?|[wb]_norm))$"
)
_ADAPTER_KEY = re.compile(
    r"(?:^|[._])lora(?:_linear_layer)?[._](?P<embedding>embedding_)?(?P<role>[ABab]|down|up|magnitude_vector)"
    r"(?:\.(?P<name>[^.]+))??(?P<leaf>[._]weight|\.bias)?$"
)
_ALPHA_KEY = re.compile(r"(?:\.|[._]lora_)alpha$")
_ROLES = {"a": "A", "down": "A", "b": "B", "up": "B", "magnitude_vector": "magnitude"}


@dataclass
class ModuleKeys:
    """The keys that adapt one module."""

    path: str
    adapter: str  # its name, which only a model's raw state_dict keeps
    keys: dict[str, str] = field(default_factory=dict)  # by role


@dataclass
class PairKeys(ModuleKeys):
    """The roles are A, B, alpha, bias and magnitude."""

    is_embedding: bool = False
    is_layer: bool = False  # the factors are the weights of torch layers, so their axes are in torch's order


@dataclass
class VariantKeys(ModuleKeys):
    """For another formula than BA. A role is a key's last name, such as lokr_w1 or alpha."""

    method: str = ""


def find_variants(keys: Collection[str]) -> list[VariantKeys]:
    variants: dict[tuple[str, str, str], VariantKeys] = {}
    for key in keys:
        if not key.endswith((".weight", ".bias")) and (match := _VARIANT_KEY.search(key)):
            path, name, role = key[: match.start()], match["name"] or "", match["role"] or match["plain"]
            method = next(method for mark, method in _VARIANT_MARKS.items() if role.startswith(mark))
            variant = variants.setdefault((path, name, method), VariantKeys(path, name, method=method))
            variant.keys[role] = key
            if method in (LOHA, LOKR) and f"{path}.alpha" in keys:
                variant.keys["alpha"] = f"{path}.alpha"
    return list(variants.values())


def find_pairs(keys: Iterable[str]) -> list[PairKeys]:
    pairs: dict[tuple[str, str], PairKeys] = {}
    alphas = {}
    for key in keys:
        if key.endswith("alpha") and (match := _ALPHA_KEY.search(key)):
            alphas[key[: match.start()]] = key
        elif "lora" in key and (match := _ADAPTER_KEY.search(key)):
            path, name, role = key[: match.start()], match["name"] or "", _ROLES[match["role"].lower()]
            if name.isdecimal() and not is_numbered_expert(path):  # a list of factors, one for each expert
                path, name = f"{path}.expert_{name}".lstrip("."), ""
            if match["leaf"] == ".bias":
                role = "bias" if role == "B" else ""
            pair = pairs.get((path, name)) or pairs.setdefault((path, name), PairKeys(path, name))
            if role:
                pair.keys.setdefault(role, key)
            pair.is_embedding |= bool(match["embedding"])
            pair.is_layer |= match["leaf"] == ".weight"
    for pair in pairs.values():
        if pair.path in alphas:
            pair.keys["alpha"] = alphas[pair.path]
    return [pair for pair in pairs.values() if "A" in pair.keys or "B" in pair.keys]


def is_factor(key: str) -> bool:
    return "lora" in key and _ADAPTER_KEY.search(key) is not None


def is_base_weight(key: str) -> bool:
    """PEFT saves the base's own table beside the factors of an embedding. It is no update, though it may be resized."""
    return key.endswith(".base_layer.weight")


def absent_key(present: str) -> str:
    """The key that the other half of a pair would have."""
    match = _ADAPTER_KEY.search(present)
    assert match is not None
    other = {"A": "B", "B": "A", "a": "b", "b": "a", "down": "up", "up": "down"}[match["role"]]
    return present[: match.start("role")] + other + present[match.end("role") :]


def is_numbered_expert(path: str) -> bool:
    return split_expert(path)[1] is not None


def unwrap(path: str) -> tuple[str, int]:
    """A path as the base model spells it, and how many of PEFT's wrappers lie around it."""
    segments = path.removeprefix(PEFT_PREFIX).split(".")
    inner = [segment for segment in segments if segment not in ("base_layer", "token_adapter")]
    return ".".join(inner), len(segments) - len(inner)


def key_in_base(key: str) -> str:
    """The base's key for a tensor that an adapter holds whole."""
    return unwrap(SAVED_COPY.sub("", key))[0]


def usual_spelling(path: str) -> str:
    """transformers renames GPT-NeoX's head, a MoE block and its projections as it loads them."""
    if path == "embed_out":
        return "lm_head"
    container, dot, leaf = path.replace("block_sparse_moe", "mlp").rpartition(".")
    return container + dot + (projection_of(leaf) if "expert" in container else leaf)


def loaded_names(path: str) -> tuple[str, str] | None:
    """transformers 5 loads a router, and all experts' projections of one kind, as one parameter each.

    For such a module: the target under which PEFT finds that parameter, and the parameter's own name.
    """
    container, mark, leaf = split_expert(path)[0].partition(".experts.#.")
    if mark and (projection := projection_of(leaf)) in ("gate_proj", "up_proj", "down_proj"):
        experts = f"{usual_spelling(container)}.experts"
        return f"{experts}.{leaf}", f"{experts}.{projection if projection == 'down_proj' else 'gate_up_proj'}"
    is_router = path.endswith((".block_sparse_moe.gate", ".mlp.gate"))
    return (usual_spelling(path), f"{usual_spelling(path)}.weight") if is_router else None

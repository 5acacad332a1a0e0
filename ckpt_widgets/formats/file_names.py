"""What the names of files in a folder say of their roles. Content alone tells their formats."""

import re

_NEVER_WEIGHTS = re.compile(
    r"^\.|\.(json|jsonl|txt|md|rst|py|pyc|ipynb|sh|ya?ml|toml|cfg|ini|csv|tsv|log|html?|pdf|png|jpe?g|gif|svg|webp"
    r"|wav|flac|mp[34]|jinja|rules|vocab|tiktoken|lock|onnx_data|distcp)$|(tokenizer|spiece|bpe|sentencepiece).*\.model"
    r"|^(licen[sc]e|notice|readme)|^events\.out\.",
    re.IGNORECASE,
)
_WEIGHTS_SUFFIX = re.compile(
    r"\.(safetensors|sft|bin|pt|pth|ckpt|pth\.tar|pdparams|pdopt|gguf|npz|npy|pkl|onnx|msgpack|h5|keras)$",
    re.IGNORECASE,
)
_WHOLE_MODEL = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model|flax_model|tf_model|diffusion_flax_model"
    r"|consolidated|model_state|open_clip_model|open_clip_pytorch_model)(?P<variant>[._](fp16|bf16|fp32|non_ema))?"
    r"(-\d+-of-\d+)?\.[a-z0-9]+(\.index(\.\w+)?\.json)?",
)
_TRAINING_STATE = re.compile(
    r"optim(?!_rng)|scheduler|rng_state|random_states|scaler|training_args|trainer_state|extra_state|\.pdopt$"
    r"|(^|[._-])ema([._-]|$)",
    re.IGNORECASE,
)
_SHARD = re.compile(r"(?P<stem>.*?)(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<suffix>\D.*)?")
_RANK = re.compile(r"(?<![a-z])(rank|tp|mp|ep|consolidated|gpu|worker|shard|part|piece)[._-]?(\d+)", re.IGNORECASE)
_CERTAIN_RANK = re.compile(r"(?<![a-z])(rank[._-]?|consolidated\.)\d+", re.IGNORECASE)


def is_index(name: str) -> bool:
    return name.lower().endswith(".json") and ".index" in name.lower() and not name.startswith(".")


def may_hold_weights(name: str) -> bool:
    return not _NEVER_WEIGHTS.search(name)


def promises_weights(name: str) -> bool:
    return bool(_WEIGHTS_SUFFIX.search(name)) and not name.startswith(".")


def is_whole_model(name: str) -> bool:
    """Whether libraries give this name to a complete model, which a config beside it describes."""
    return bool(_WHOLE_MODEL.fullmatch(name))


def is_variant(name: str) -> bool:
    return bool(re.search(r"[._](fp16|bf16|fp32|non_ema)[.-]", name))


def is_training_state(name: str) -> bool:
    return bool(_TRAINING_STATE.search(name))


def shard_of(name: str) -> tuple[str, int] | None:
    """For `model-00002-of-00004.bin`, the set's name `model-*-of-00004.bin` and its size."""
    match = _SHARD.fullmatch(name)
    return (f"{match['stem']}*-of-{match['total']}{match['suffix'] or ''}", int(match["total"])) if match else None


def rank_set(name: str) -> str | None:
    """For `mp_rank_01_model_states.pt`, the name that its fellow pieces share."""
    pattern, count = _RANK.subn(lambda match: match[0].rstrip("0123456789") + "*", name)
    return pattern if count else None


def rank_numbers(name: str) -> list[int]:
    return [int(number) for _, number in _RANK.findall(name)]


def is_certainly_a_rank(name: str) -> bool:
    return bool(_CERTAIN_RANK.search(name))

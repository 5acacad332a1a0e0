"""What the names of files in a folder say of their roles. Content alone tells their formats."""

import re

_NEVER_WEIGHTS = re.compile(
    r"^\.|\.(json|jsonl|txt|md|rst|py|pyc|ipynb|sh|ya?ml|toml|cfg|ini|csv|tsv|log|html?|pdf|png|jpe?g|gif|svg|webp"
    r"|wav|flac|mp[34]|jinja|rules|vocab|tiktoken|lock|onnx_data|distcp|replaced)$|(tokenizer|spiece|bpe|sentencepiece).*\.model"
    r"|^(licen[sc]e|notice|readme)|^events\.out\.",
    re.IGNORECASE,
)
_WEIGHTS_SUFFIX = re.compile(
    r"\.(safetensors|sft|bin|pt|pth|ckpt|pth\.tar|pdparams|pdopt|gguf|npz|npy|pkl|onnx|msgpack|h5|keras|nemo)$",
    re.IGNORECASE,
)
_WHOLE_MODEL = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model|flax_model|tf_model|diffusion_flax_model"
    r"|consolidated|model_state|open_clip_model|open_clip_pytorch_model)(?P<variant>[._](fp16|bf16|fp32|non_ema))?"
    r"(-\d+-of-\d+)?\.[a-z0-9]+(\.index(\.\w+)?\.json)?",
)
_RUN_STATE = re.compile(
    r"optimi[sz]er|optim(?!_rng|[a-z]{2}|a)|scheduler|rng_state|random_states|(?<!up)(?<!down)scaler|training_args"
    r"|trainer_state|extra_state|^custom_checkpoint_|^dl_state_dict|\.pdopt$",
    re.IGNORECASE,
)
_EMA = re.compile(r"(^|[._-])ema([._-]|$)", re.IGNORECASE)
_SHARD = re.compile(r"(?P<stem>.*?)(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<suffix>\D.*)?")
# In `model0-mp8`, 0 is the rank and 8 the number of ranks.
_RANK = re.compile(
    r"(?<![a-z])(rank|tp|(?<!\d-)mp|ep|consolidated|gpu|worker|shard|part|piece|model(?=\d+-mp\d))[._-]?(\d+)",
    re.IGNORECASE,
)
_CERTAIN_RANK = re.compile(r"(?<![a-z])(?:rank[._-]?|consolidated\.|model(?=\d+-mp\d))(\d+)", re.IGNORECASE)
_RANK_COUNT = re.compile(r"(?:world_size_|model\d+-mp)(\d{1,6})")
_STAGE = re.compile(r"(?:(?<![a-z])(?<!zero_)pp[._-]?(?:rank[._-]?)?|mp_rank_\d+_)(\d+)", re.IGNORECASE)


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


def is_run_state(name: str) -> bool:
    """Whether the file holds no weights at all, but an optimizer, a scheduler or the like."""
    return bool(_RUN_STATE.search(name))


def is_training_state(name: str) -> bool:
    return is_run_state(name) or bool(_EMA.search(name))


def shard_of(name: str) -> tuple[str, int] | None:
    """For `model-00002-of-00004.bin`, the set's name `model-*-of-00004.bin` and its size."""
    match = _SHARD.fullmatch(name)
    return (f"{match['stem']}*-of-{match['total']}{match['suffix'] or ''}", int(match["total"])) if match else None


def rank_set(name: str) -> str | None:
    """For `mp_rank_01_model_states.pt`, the name that its fellow pieces share."""
    pattern, count = _RANK.subn(lambda match: match[0].rstrip("0123456789") + "*", name)
    return pattern if count and not _is_adapter(name) else None


def is_certainly_a_rank(name: str) -> bool:
    return bool(_CERTAIN_RANK.search(name)) and not _is_adapter(name)


def _is_adapter(name: str) -> bool:
    """The rank in `style_lora_rank16` is that of its matrices."""
    return "lora" in name.lower()


def missing_rank(names: list[str]) -> int | None:
    """The first piece that a set of files lacks, as far as their names tell."""
    is_certain = is_certainly_a_rank(names[0])
    if len(names) == 1 and is_certain and any(map(int, _CERTAIN_RANK.findall(names[0]))):
        return 0
    columns = [set(map(int, column)) for column in zip(*map(_piece_numbers, names), strict=False)]
    counts = [len(column) if len(column) > 1 else 0 for column in columns]
    if is_certain and len(columns) == 1 and (stated := _RANK_COUNT.search(names[0])):
        counts = [int(stated[1])]
    for column, count in zip(columns, counts, strict=True):
        first = 0 if is_certain else min(*column, 1)  # parts may count from one
        if gaps := set(range(first, first + count)) - column:
            return min(gaps)
    return None


def piece_set(name: str) -> str:
    """For a file whose pieces say where they belong, the name that the files of the other ranks share."""
    return "shard-*.safetensors" if name.startswith("shard-") else rank_set(name) or name


def missing_piece_file(names: list[str]) -> str:
    """What a set such as `shard-00002-model-00001-of-00003.safetensors` lacks, as far as its names tell."""
    shards = [match for name in names if name.startswith("shard-") and (match := _SHARD.fullmatch(name))]
    numbers = {int(match["number"]) for match in shards}
    if shards and (gaps := set(range(1, int(shards[0]["total"]) + 1)) - numbers):
        return f"part {min(gaps)} of {int(shards[0]['total'])}"
    rank = missing_rank(names)
    return "" if rank is None else f"the piece of rank {rank}"


def _piece_numbers(name: str) -> list[str]:
    return [number for _, number in _RANK.findall(name)] + _STAGE.findall(name)


def are_one_series(names: tuple[str, ...]) -> bool:
    """Whether the files count along one dimension, and not along stages of a pipeline, which number layers anew."""
    columns = zip(*(re.findall(r"\d+", re.sub(r"part[._-]?\d+", "", name)) for name in names), strict=False)
    is_one_stage = len({tuple(_STAGE.findall(name)) for name in names}) == 1
    return is_one_stage and sum(len(set(column)) > 1 for column in columns) <= 1

"""Which keys are one tensor: by their storage, by the file's metadata, or by config.json."""

import re
from collections.abc import Container, Hashable, Iterable, Mapping
from operator import attrgetter

import numpy as np

from ckpt_widgets.core.dtypes import as_bytes
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import iter_blocks, read_array
from ckpt_widgets.model.config import Config, Model, config_of

_HEAD = re.compile(
    r"(?:^|\.)(?:(?:generator_)?lm_head(?:\.decoder)?|embed_out|vocab_projector|predictions\.decoder)\.weight$"
    r"|^(?:output|proj_out|head|decoder|output_projection)\.weight$"
)
_EMBEDDING = re.compile(
    r"(?:^|\.)(?:embed_tokens|wte|word_embeddings|shared|embed_in|tok_embeddings|token_embd|tok_emb)\.weight$"
    r"|^(?:backbone\.embeddings|transformer\.tokens_embed)\.weight$"
)
_HEAD_ENDINGS = tuple(f"{name}.weight" for name in ("head", "decoder", "_out", "projector", "output", "projection"))
# A head that is left out has its usual name, unless one of these keys shows that the model calls it otherwise.
_HEAD_BY_SIBLING = {
    "cls.predictions.bias": "cls.predictions.decoder.weight",
    "lm_head.dense.weight": "lm_head.decoder.weight",
    "vocab_projector.bias": "vocab_projector.weight",
    "gpt_neox.embed_in.weight": "embed_out.weight",
    "gpt_neox_japanese.embed_in.weight": "embed_out.weight",
    "model.encoder.conv1.weight": "proj_out.weight",
    "predictions.bias": "predictions.decoder.weight",
    "generator_lm_head.bias": "generator_lm_head.weight",
    "model.embeddings.tok_embeddings.weight": "decoder.weight",
    "biogpt.embed_tokens.weight": "output_projection.weight",
}
_HEAD_BIAS = re.compile(r"(.*\.)?(predictions|lm_head)\.bias")
# In these families, `tie_word_embeddings` also decides whether the decoder's output is scaled.
_SCALED_WHEN_TIED = ("t5", "mt5", "umt5", "longt5", "switch_transformers", "pop2piano", "udop")


def shared_storage(records: Mapping[str, TensorRecord]) -> dict[str, str]:
    """Each key that is a view of the same elements as an earlier one, to the first of them."""
    places = np.fromiter(map(hash, map(attrgetter("blob", "alias", "start"), records.values())), np.int64, len(records))
    ordered = np.sort(places)
    # Equal places give equal numbers; `identity` then settles the few rows that are left.
    rows = np.flatnonzero(np.isin(places, ordered[1:][ordered[1:] == ordered[:-1]]))
    keys = list(records) if len(rows) else []
    firsts: dict[Hashable, str] = {}
    shared = {}
    for key in map(keys.__getitem__, rows):
        if (identity := records[key].identity) is not None and firsts.setdefault(identity, key) != key:
            shared[key] = firsts[identity]
    return shared


def stated_ties(model: Model) -> dict[str, str]:
    """The ties in the metadata, as `safetensors.torch.save_model` writes them: a key, to the key that it is tied to."""
    stated = model.contents.meta.items()
    return {key: to for key, to in stated if isinstance(to, str) and to in model.records and key not in ("format", to)}


def config_ties_head(model: Model) -> bool:
    config = config_of(model)
    if config.ties_embeddings is not None:
        return config.ties_embeddings
    # Before version 5, transformers left the setting out where it was true. The head was then not saved.
    return config.is_language_model and not heads(model.records)


def heads(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key.endswith(_HEAD_ENDINGS) and _HEAD.search(key)]


def head_name(keys: Container[str]) -> str:
    """The key that a head which is left out would have."""
    return next((head for sibling, head in _HEAD_BY_SIBLING.items() if sibling in keys), "lm_head.weight")


def is_word_embedding(key: str) -> bool:
    return ("emb" in key or "wte" in key or "shared." in key) and _EMBEDDING.search(key) is not None


def embedding_of(records: Mapping[str, TensorRecord]) -> str | None:
    """The word embedding, where it is plain which that is."""
    found = list(filter(is_word_embedding, records))
    if len({records[key].identity or key for key in found}) > 1:
        found = [key for key in found if "shared" in key] or [key for key in found if "decoder" in key]
        return found[0] if len(found) == 1 else None
    return found[0] if found else None


def implied_keys(model: Model, *, guess_head: bool) -> dict[str, str]:
    """Keys that the file leaves out because they are tied, each to the key that holds its values."""
    records, config = model.records, config_of(model)
    implied = {key: to for key, to in stated_ties(model).items() if key not in records}
    may_have_head = config.is_language_model or not config.architectures
    lacks_head = guess_head and may_have_head and config_ties_head(model) and not heads([*records, *implied])
    if lacks_head and (embedding := embedding_of(records)):
        implied[head_name(records)] = embedding
    return implied


def left_out_copies(records: Mapping[str, TensorRecord]) -> dict[str, str]:
    """The keys beside the head that transformers leaves out of a tied model, each to the key that holds its values.

    `tie_word_embeddings` ties all of these, so a model without it needs them stored.
    """
    copies: dict[str, str] = {}
    for key in [key for key in records if key.endswith(("shared.weight", "predictions.bias", "lm_head.bias"))]:
        module = key.rpartition(".")[0]
        if module == "shared" or module.endswith(".shared"):
            sides = (module.removesuffix("shared") + side for side in ("encoder.", "decoder."))
            copies |= {f"{side}embed_tokens.weight": key for side in sides if any(k.startswith(side) for k in records)}
        elif _HEAD_BIAS.fullmatch(key) and any(k.startswith(f"{module}.") and ".dense." in k for k in records):
            copies[f"{module}.decoder.bias"] = key
    return {key: to for key, to in copies.items() if key not in records}


def tie_scales_output(config: Config) -> bool:
    """Whether turning `tie_word_embeddings` off would change what the model computes, whatever its weights."""
    return config.model_type in _SCALED_WHEN_TIED


def declared_ties(model: Model) -> dict[str, str]:
    """`implied_keys`, and the keys that a file stores as a copy of the weight to which it says they are tied."""
    records, stored = model.records, stated_ties(model)
    if config_ties_head(model) and (embedding := embedding_of(records)):
        stored |= dict.fromkeys(heads(records), embedding)
    copies = {key: to for key, to in stored.items() if key in records and _starts_alike(records[key], records[to])}
    left_out = left_out_copies(records) if config_ties_head(model) else {}
    return left_out | implied_keys(model, guess_head=True) | copies


def tie_classes(records: Mapping[str, TensorRecord], *, ties_head: bool) -> list[list[str]]:
    """The sets of two or more keys that are one tensor."""
    classes: dict[str, list[str]] = {}
    for key, first in shared_storage(records).items():
        classes.setdefault(first, [first]).append(key)
    tied = list(classes.values())
    if ties_head and (embedding := embedding_of(records)):
        wanted = {embedding, *(key for key in heads(records) if records[key].shape == records[embedding].shape)}
        joined = {*wanted, *(key for members in tied if wanted & {*members} for key in members)}
        tied = [members for members in tied if not wanted & {*members}]
        tied += [[key for key in records if key in joined]] if len(joined) > 1 else []
    return tied


def differ(first: TensorRecord, second: TensorRecord) -> bool:
    """Whether two tensors are known to hold different bits."""
    if first.identity == second.identity or not (first.blob and second.blob):
        return False
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    if not (first.is_contiguous and second.is_contiguous):
        return not np.array_equal(as_bytes(read_array(first)), as_bytes(read_array(second)))
    blocks = zip(iter_blocks(first), iter_blocks(second), strict=True)
    return any(not np.array_equal(as_bytes(ours), as_bytes(theirs)) for ours, theirs in blocks)


def _starts_alike(first: TensorRecord, second: TensorRecord) -> bool:
    """A head that was trained apart differs from its first row on, so the rest need not be read."""
    if first.shape != second.shape or not first.shape:
        return first.shape == second.shape
    return not differ(first.narrow(0, 0, 1), second.narrow(0, 0, 1))

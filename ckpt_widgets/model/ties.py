"""Which keys are one tensor: by their storage, by the file's metadata, or by config.json."""

import re
from collections.abc import Hashable, Iterable, Mapping
from operator import attrgetter

import numpy as np
import pandas as pd

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import as_bytes
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import iter_blocks, read_array

USUAL_HEAD = "lm_head.weight"

_HEAD = re.compile(
    r"(?:^|\.)(?:lm_head(?:\.decoder)?|embed_out|vocab_projector|predictions\.decoder)\.weight$"
    r"|^(?:output|proj_out|head)\.weight$"
)
_EMBEDDING = re.compile(
    r"(?:^|\.)(?:embed_tokens|wte|word_embeddings|shared|embed_in|tok_embeddings|token_embd|tok_emb)\.weight$"
)
_LANGUAGE_MODELS = ("LMHeadModel", "ForCausalLM", "ForConditionalGeneration", "ForMaskedLM")


def stated_ties(checkpoint: Checkpoint) -> dict[str, str]:
    """The ties in the metadata, as `safetensors.torch.save_model` writes them: the key left out, to the key kept."""
    records = checkpoint.records
    return {
        key: kept
        for key, kept in checkpoint.meta.items()
        if isinstance(kept, str) and kept in records and key not in records and key != "format"
    }


def config_ties_head(checkpoint: Checkpoint) -> bool:
    config = checkpoint.contents.sidecars.get("config.json", {})
    for section in (config, config.get("text_config")):
        if isinstance(section, dict) and "tie_word_embeddings" in section:
            return section["tie_word_embeddings"] is True
    # Before version 5, transformers left the setting out where it was true. The head was then not saved.
    architectures = config.get("architectures")
    names = architectures if isinstance(architectures, list) else []
    return any(str(name).endswith(_LANGUAGE_MODELS) for name in names) and not heads(checkpoint.records)


def heads(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key.endswith(_HEAD_ENDINGS) and _HEAD.search(key)]


_HEAD_ENDINGS = tuple(f"{name}.weight" for name in ("head", "decoder", "_out", "projector", "output"))


def embedding_of(records: Mapping[str, TensorRecord]) -> str | None:
    """The word embedding, where it is plain which that is."""
    found = [key for key in records if ("emb" in key or "wte" in key or "shared." in key) and _EMBEDDING.search(key)]
    if len({records[key].identity or key for key in found}) > 1:
        found = [key for key in found if "shared" in key] or [key for key in found if "decoder" in key]
        return found[0] if len(found) == 1 else None
    return found[0] if found else None


def implied_keys(checkpoint: Checkpoint, *, guess_head: bool) -> dict[str, str]:
    """Keys that the file leaves out because they are tied, each to the key that holds its values."""
    implied = stated_ties(checkpoint)
    if guess_head and config_ties_head(checkpoint) and not heads([*checkpoint.records, *implied]):
        embedding = embedding_of(checkpoint.records)
        implied |= {USUAL_HEAD: embedding} if embedding else {}
    return implied


def tie_classes(records: Mapping[str, TensorRecord], *, ties_head: bool) -> list[list[str]]:
    """The sets of two or more keys that are one tensor."""
    keys = list(records)
    places = np.fromiter(map(hash, map(attrgetter("blob", "alias", "start", "offset"), records.values())), np.int64)
    classes: dict[Hashable, list[str]] = {}
    for row in np.flatnonzero(pd.Series(places).duplicated(keep=False).to_numpy()):
        if (identity := records[keys[row]].identity) is not None:
            classes.setdefault(identity, []).append(keys[row])
    tied = [members for members in classes.values() if len(members) > 1]
    if ties_head and (embedding := embedding_of(records)):
        wanted = {embedding, *(key for key in heads(records) if records[key].shape == records[embedding].shape)}
        joined = {*wanted, *(key for members in tied if wanted & {*members} for key in members)}
        tied = [members for members in tied if not wanted & {*members}]
        tied += [[key for key in keys if key in joined]] if len(joined) > 1 else []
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

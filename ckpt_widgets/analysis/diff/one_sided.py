"""Keys that only one side stores, though both models have them: tied weights and attention masks."""

from collections.abc import Iterator

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.model.names.roles import is_attention_mask
from ckpt_widgets.model.ties import config_ties_head, differ, embedding_of, heads, implied_keys, tie_classes


def stand_ins(own: Checkpoint, other: Checkpoint) -> dict[str, str]:
    """For each tied key that `own` stores and `other` leaves out, the key of `other` that holds its values."""
    if own.records.keys() <= other.records.keys():
        return {}
    found = {key: kept for key, kept in implied_keys(other, guess_head=True).items() if key in own}
    for members in _ties(own, other):
        absent = [key for key in members if key not in other and key not in found]
        kept = [key for key in members if key in other]
        # Where the other side's members differ, it does not tie them.
        if absent and kept and not any(differ(other.records[kept[0]], other.records[key]) for key in kept[1:]):
            found |= dict.fromkeys(absent, kept[0])
    return found


def masks_of_one_side(own: Checkpoint, other: Checkpoint) -> set[str]:
    absent = own.records.keys() - other.records.keys()
    return {key for key in absent if is_attention_mask(key, own.records[key].shape)}


def _ties(own: Checkpoint, other: Checkpoint) -> Iterator[list[str]]:
    yield from tie_classes(own.records, ties_head=False)
    # A head that was saved as a copy of the embedding.
    if (absent := [key for key in heads(own.records) if key not in other]) and (embedding := embedding_of(own.records)):
        is_tied = config_ties_head(other)
        for head in absent:
            stored, tied = own.records[head], own.records[embedding]
            if stored.shape == tied.shape and (is_tied or (stored.blob and not differ(stored, tied))):
                yield [embedding, head]

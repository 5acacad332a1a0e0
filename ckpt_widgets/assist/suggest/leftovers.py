"""What to do about keys that have no partner, and about dtypes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from ckpt_widgets.assist.suggest.fingerprints import Records
from ckpt_widgets.assist.suggest.links import CAST, COPY, MAIN, STRUCTURE, VALUES, Grounds, Link, single
from ckpt_widgets.core.dtypes import ITEMSIZE, is_floating
from ckpt_widgets.core.keys import fold
from ckpt_widgets.model.ties import embedding_of, heads

# What a model computes for itself, and some versions of it save.
_BUFFER = re.compile(
    r"(^|\.)(num_batches_tracked|inv_freq|position_ids|token_type_ids|masked_bias|relative_position_index|attn_mask)$"
)
_CAUSAL_MASK = re.compile(r"(attn|attention)\.(bias|causal_mask)$")
_MOST_PADDING = 0.1
_DROP = ("drop",)


def for_leftovers(links: list[Link], source: Records, target: Records, tied: Collection[str]) -> list[Link]:
    """`tied` holds the target's keys that share a tensor with another."""
    used = {key for link in links if link.stage <= MAIN for part in link.sources for key in part}
    filled = {key for link in links if link.stage >= MAIN for part in link.targets for key in part}
    found = list(_resized_vocabularies(source, target, used, filled))
    used |= {link.sources[0][0] for link in found}
    filled |= {link.targets[0][0] for link in found}
    for key in [key for key in source if key not in used]:
        if key in filled:
            doubt = "the target's key of this name is filled from elsewhere"
        elif key in target:
            doubt = "the target's key of this name has another shape"
        elif _BUFFER.search(key) or (_CAUSAL_MASK.search(key) and len(source[key].shape) == 4):
            doubt = ""
        else:
            continue
        reason = (
            "It would be in the way." if doubt else "The target has no such buffer; a model computes it for itself."
        )
        found.append(single(key, key, _DROP, Grounds(STRUCTURE, reason, 0.5 if doubt else 0.95, doubt)))
    if len(filled) < len(target):
        found += [*_shared_embedding(target, filled, tied), *_shared_by_blocks(target, filled, tied)]
    return found


def _shared_embedding(target: Records, filled: set[str], tied: Collection[str]) -> Iterator[Link]:
    """A checkpoint saves a tied embedding once; the target may have it as a head, and in its encoder and decoder."""
    if embedding := embedding_of({key: record for key, record in target.items() if key in filled}):
        lacking = [key for key, record in target.items() if record.shape == target[embedding].shape]
        lacking = [key for key in lacking if key not in filled and key not in tied]
        if copies := tuple((key,) for key in lacking if heads([key]) or embedding_of({key: target[key]})):
            reason = "The source has no such key, and its embedding has that shape."
            grounds = Grounds(STRUCTURE, reason, 0.6, "assumes that these are tied to the embedding")
            yield Link(((embedding,),), copies, ("copy",), grounds, COPY)


def _shared_by_blocks(target: Records, filled: set[str], tied: Collection[str]) -> Iterator[Link]:
    """The target has in every block what the source has once."""
    alike: dict[str, list[str]] = defaultdict(list)
    for key in target:
        alike[fold(key)].append(key)
    whole = {(template.partition("#")[0], len(keys)) for template, keys in alike.items() if filled.issuperset(keys)}
    for template, keys in alike.items():
        originals = [key for key in keys if key in filled]
        is_uniform = len({target[key].shape for key in keys}) == 1 and keys[-1] not in tied
        if len(originals) == 1 < len(keys) and is_uniform and (template.partition("#")[0], len(keys)) in whole:
            grounds = Grounds(STRUCTURE, "The source has it once.", 0.5, "assumes that all blocks share this layer")
            copies = tuple((key,) for key in keys if key not in filled)
            yield Link(((originals[0],),), copies, ("copy",), grounds, COPY)


def casts(links: list[Link], source: Records, target: Records) -> Iterator[Link]:
    """A cast for each floating tensor whose target has another dtype. Eight-bit types need scales, so they get none."""
    dtypes = {record.dtype for records in (source, target) for record in records.values()}
    if sum(map(is_floating, dtypes)) < 2:
        return
    origins = {key: link.sources[0][0] for link in links if link.stage < MAIN for part in link.targets for key in part}
    for link in links:
        if link.stage == MAIN and link.ops != _DROP:
            ours = source[origins.get(link.sources[0][0], link.sources[0][0])].dtype
            for key in (key for part in link.targets for key in part):
                pair = ours, target[key].dtype
                is_plain = link.grounds.evidence == VALUES or min(ITEMSIZE[dtype] for dtype in pair) > 1
                if pair[0] != pair[1] and all(map(is_floating, pair)) and is_plain:
                    grounds = Grounds(link.grounds.evidence, f"The target is {pair[1]}.", 1.0)
                    yield single(key, key, (f"cast {pair[1]}",), grounds, CAST)


def _resized_vocabularies(source: Records, target: Records, used: set[str], filled: set[str]) -> Iterator[Link]:
    left = [{key: side[key] for key in side if key not in done} for side, done in ((source, used), (target, filled))]
    pairs = [(embedding_of(left[0]), embedding_of(left[1])), *zip(heads(left[0])[:1], heads(left[1]), strict=False)]
    for ours, theirs in pairs:
        if ours and theirs and len(shape := source[ours].shape) == 2 and shape[1:] == target[theirs].shape[1:]:
            rows = target[theirs].shape[0]
            if 0 < abs(rows - shape[0]) <= max(_MOST_PADDING * rows, 128):
                op = f"pad 0 {rows}" if rows > shape[0] else f"slice 0 0:{rows}"
                check = f"assumes that the vocabularies agree on their first {min(rows, shape[0]):,} tokens"
                yield single(ours, theirs, (op,), Grounds(STRUCTURE, "Only the number of rows differs.", 0.5, check))

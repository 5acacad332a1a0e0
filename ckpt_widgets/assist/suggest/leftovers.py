"""What to do about keys that have no partner, and about dtypes."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from ckpt_widgets.assist.links import CAST, COPY, DROP, MAIN, STRUCTURE, VALUES, Grounds, Link, link
from ckpt_widgets.assist.shapes.solver import resizing
from ckpt_widgets.assist.suggest.values.fingerprints import Records
from ckpt_widgets.assist.writing.names import shared_length
from ckpt_widgets.core.dtypes import ITEMSIZE, is_floating
from ckpt_widgets.model.names.roles import is_recomputed
from ckpt_widgets.model.templates import fold
from ckpt_widgets.model.ties import embedding_of, heads
from ckpt_widgets.rules.ops.base import Copy
from ckpt_widgets.rules.ops.numeric import Cast

_MOST_PADDING, _USUAL_PADDING = 0.1, 128  # a share of the rows, and a number of them

_IN_THE_WAY = "It would be in the way."
_FILLED_ELSEWHERE = Grounds(STRUCTURE, _IN_THE_WAY, 0.5, "the target's key of this name is filled from elsewhere")
_OTHER_SHAPE = Grounds(STRUCTURE, _IN_THE_WAY, 0.5, "the target's key of this name has another shape")
_BUFFER = Grounds(STRUCTURE, "The target has no such buffer; a model computes it for itself.", 0.95)
_NAMESAKE = Grounds(STRUCTURE, "The name and the shape fit.", 0.8)
_TIED = Grounds(
    STRUCTURE,
    "The source has no such key, and its embedding has that shape.",
    0.6,
    "assumes that these are tied to the embedding",
)
_SHARED = Grounds(STRUCTURE, "The source has it once.", 0.5, "assumes that all blocks share this layer")


def for_leftovers(links: list[Link], source: Records, target: Records, tied: Collection[str]) -> list[Link]:
    """`tied` holds the target's keys that share a tensor with another."""
    used = {key for each in links if each.stage <= MAIN for key in each.source_keys}
    filled = {key for each in links if each.stage >= MAIN for key in each.target_keys}
    found = list(_resized_vocabularies(_without(source, used), _without(target, filled)))
    used.update(key for each in found for key in each.source_keys)
    filled.update(key for each in found for key in each.target_keys)
    left = _without(source, used)
    old, new = _usual_prefixes(links) if left else ("", "")
    for key, record in left.items():
        namesake = key if key in target or not key.startswith(old) else new + key[len(old) :]
        if namesake in target and namesake not in filled and target[namesake].shape == record.shape:
            found.append(link(key, namesake, grounds=_NAMESAKE))
            filled.add(namesake)
        elif key in filled or (namesake in target and namesake not in filled):
            found.append(link(key, key, DROP, grounds=_FILLED_ELSEWHERE if key in filled else _OTHER_SHAPE))
        elif is_recomputed(key, record.shape):
            found.append(link(key, key, DROP, grounds=_BUFFER))
    if len(filled) < len(target):
        found += [*_shared_embedding(target, filled, tied), *_shared_by_blocks(target, filled, tied)]
    return found


def casts(links: list[Link], source: Records, target: Records) -> Iterator[Link]:
    """A cast for each floating tensor whose target has another dtype. Eight-bit types need scales, so they get none."""
    dtypes = {record.dtype for records in (source, target) for record in records.values()}
    if sum(map(is_floating, dtypes)) < 2:
        return
    origins = {key: each.sources[0][0] for each in links if each.stage < MAIN for key in each.target_keys}
    for each in (each for each in links if each.stage == MAIN and each.ops != DROP):
        ours = source[origins.get(each.sources[0][0], each.sources[0][0])].dtype
        for key in each.target_keys:
            theirs = target[key].dtype
            is_plain = each.grounds.evidence == VALUES or min(ITEMSIZE[ours], ITEMSIZE[theirs]) > 1
            if ours != theirs and is_floating(ours) and is_floating(theirs) and is_plain:
                grounds = Grounds(each.grounds.evidence, f"The target is {theirs}.", 1.0)
                yield link(key, key, [Cast(theirs)], stage=CAST, grounds=grounds)


def _usual_prefixes(links: list[Link]) -> tuple[str, str]:
    """What all links take off the front of a key and what they put there, if they change nothing else."""
    changes = set()
    for each in links:
        ours, theirs = each.sources[0][0].split("."), each.targets[0][0].split(".")
        kept = shared_length([ours[::-1], theirs[::-1]])
        changes.add(tuple("".join(f"{name}." for name in side[: len(side) - kept]) for side in (ours, theirs)))
    old, new = changes.pop() if len(changes) == 1 else ("", "")
    return old, new


def _without(records: Records, keys: Collection[str]) -> Records:
    return {key: record for key, record in records.items() if key not in keys}


def _shared_embedding(target: Records, filled: set[str], tied: Collection[str]) -> Iterator[Link]:
    """A checkpoint saves a tied embedding once; the target may have it as a head, and in its encoder and decoder."""
    if embedding := embedding_of({key: record for key, record in target.items() if key in filled}):
        lacking = [key for key in _without(target, filled | set(tied)) if target[key].shape == target[embedding].shape]
        if copies := [key for key in lacking if heads([key]) or embedding_of({key: target[key]})]:
            yield link(embedding, copies, [Copy()], stage=COPY, grounds=_TIED)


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
            yield link(originals, [key for key in keys if key not in filled], [Copy()], stage=COPY, grounds=_SHARED)


def _resized_vocabularies(source: Records, target: Records) -> Iterator[Link]:
    pairs = [(embedding_of(source), embedding_of(target)), *zip(heads(source)[:1], heads(target), strict=False)]
    for ours, theirs in pairs:
        if not (ours and theirs) or len(shape := source[ours].shape) != 2:
            continue
        op = resizing(shape, wanted := target[theirs].shape)
        if op and op.axis == 0 and abs(wanted[0] - shape[0]) <= max(_MOST_PADDING * wanted[0], _USUAL_PADDING):
            check = f"assumes that the vocabularies agree on their first {min(wanted[0], shape[0]):,} tokens"
            yield link(ours, theirs, [op], grounds=Grounds(STRUCTURE, "Only the number of rows differs.", 0.5, check))

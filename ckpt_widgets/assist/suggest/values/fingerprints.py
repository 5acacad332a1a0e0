"""Fingerprints of values. One is a sum over elements, so no rearrangement changes it, and a fusion's is its parts'."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core.blobs import ComputedBlob
from ckpt_widgets.core.dtypes import NUMPY, as_bytes, is_floating
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import iter_blocks, open_values, read_array
from ckpt_widgets.model.templates import fold_all

MODULUS = 2**64
_BLOCK_BYTES = 2**18
_MOST_PROBES = 300
_LARGEST_DECODED_PROBE = 2**24
_FEW_KEYS, _FEW_BYTES = 100, 2**22

Records = Mapping[str, TensorRecord]


class Fingerprint(NamedTuple):
    total: int
    is_constant: bool


def has_numbers(record: TensorRecord) -> bool:
    is_plain = not record.dtype.startswith(("complex", "float4"))
    return record.blob is not None and is_plain and 0 not in record.shape


def as_dtype(values: np.ndarray, dtype: str) -> np.ndarray:
    """The values as a cast to `dtype` would round them, in float32."""
    with np.errstate(all="ignore"):
        if values.dtype != NUMPY[dtype] and is_floating(dtype) and NUMPY[dtype].itemsize < 4:
            values = values.astype(np.float32).astype(NUMPY[dtype])
        return values.astype(np.float32, copy=False)


def scrambled(values: np.ndarray) -> np.ndarray:
    """A well-mixed number for each float32 element."""
    mixed = np.ascontiguousarray(values).view(np.uint32).astype(np.uint64) + np.uint64(1)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    return mixed


def fingerprint(record: TensorRecord, dtype: str) -> Fingerprint:
    """Of the values once cast to `dtype`."""
    total, first, is_constant = 0, None, record.numel > 1
    for block in iter_blocks(record.in_storage_order(), _BLOCK_BYTES):
        mixed = scrambled(as_dtype(block, dtype))
        first = mixed[0] if first is None else first
        is_constant = is_constant and bool((mixed == first).all())
        total += int(mixed.sum())
    return Fingerprint(total % MODULUS, is_constant)


def are_equal(ours: TensorRecord, theirs: TensorRecord) -> bool:
    """Whether ours, cast to the dtype of theirs, has their very bits."""
    if ours.shape != theirs.shape:
        return False
    values = read_array(ours)
    if ours.dtype != theirs.dtype:
        with np.errstate(all="ignore"):
            wide = values.astype(np.float32) if is_floating(ours.dtype) and values.itemsize < 4 else values
            values = wide.astype(NUMPY[theirs.dtype])
    return np.array_equal(as_bytes(values), as_bytes(read_array(theirs)))


def may_share_values(source: Records, target: Records) -> bool:
    """A look at the corners of some tensors, so that a fresh target does not cost a reading of both sides.

    No transpose or reshape moves a tensor's first and last elements, and a fusion keeps its first part's first.
    """
    our_probes, their_probes = _probes(source), _probes(target)
    if not (our_probes and their_probes):
        return False
    if all(len(side) <= _FEW_KEYS and sum(r.nbytes for r in side.values()) <= _FEW_BYTES for side in (source, target)):
        return True
    ours, theirs = (np.array([_corners(record) for record in side]) for side in (our_probes, their_probes))
    wanted = {(first, last) for first, last in theirs.tolist() if first != last and first not in (0, 1)}
    for dtype in {record.dtype for record in their_probes}:
        rounded = set(map(tuple, as_dtype(ours, dtype).tolist()))
        shared_firsts = dict(wanted).keys() & {first for first, _ in rounded}
        if wanted & rounded or (dtype == "float32" and len(shared_firsts) > len(wanted) / 2):
            return True
    return False


def _probes(records: Records) -> list[TensorRecord]:
    """The first and the last tensor of each template."""
    keys = list(records)
    templates = fold_all(keys)
    ends = [
        *dict(zip(templates[::-1], keys[::-1], strict=True)).values(),
        *dict(zip(templates, keys, strict=True)).values(),
    ]
    found = [records[key] for key in dict.fromkeys(ends)]
    usable = [r for r in found if has_numbers(r) and is_floating(r.dtype) and r.numel > 1]
    cheap = [r for r in usable if not (isinstance(r.blob, ComputedBlob) and r.nbytes > _LARGEST_DECODED_PROBE)]
    return sorted(cheap, key=lambda record: record.numel)[:_MOST_PROBES]


def _corners(record: TensorRecord) -> np.ndarray:
    last = record.offset + sum((size - 1) * step for size, step in zip(record.shape, record.strides, strict=True))
    with open_values(record) as reader:
        ends = (TensorRecord(record.dtype, (1,), record.blob, record.start, offset=at) for at in (record.offset, last))
        return as_dtype(np.concatenate([read_array(end, reader) for end in ends]), "float32")

"""Tensors whose elements each change on their own. A value that overflows stops the work."""

from collections.abc import Callable, Mapping
from weakref import WeakSet

import numpy as np

from ckpt_widgets.core import strides
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.computed.blocks import Block, BlockBlob, block_record
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import iter_blocks

Fill = Callable[[np.ndarray, np.ndarray], None]  # from a flat block of values, fills a flat block of results

_PROBE_ELEMENTS, _PROBE_BYTES = 16, 2**16
# Spares `wiped_out` a second reading. It is kept apart from the mappings, whose pickles must not change.
_SEEN_TO_VARY: "WeakSet[_Mapping]" = WeakSet()


def mapped(record: TensorRecord, fill: Fill, dtype: str) -> TensorRecord:
    """The tensor that `fill` makes of `record`, element by element. `fill` must pickle."""
    if record.is_contiguous:
        return block_record(_Mapping(fill), dtype, record.shape, [record], whole_axes=0)
    # Work in the order of the storage, and lay the same axes over the result.
    order = strides.storage_order(record.strides)
    stored = record.permute(order)
    result = block_record(_Mapping(fill), dtype, stored.shape, [stored], whole_axes=0)
    return result.permute([order.index(axis) for axis in range(len(order))])


class _Mapping:
    def __init__(self, fill: Fill) -> None:
        self.fill = fill

    def __call__(self, block: Block, source: TensorRecord) -> None:
        out = block.out.reshape(-1)
        self.fill(block.read(source, block.index).reshape(-1), out)
        if self not in _SEEN_TO_VARY and _differs(out[:_PROBE_ELEMENTS], out[:1]):
            _SEEN_TO_VARY.add(self)


def wiped_out(records: Mapping[str, TensorRecord]) -> list[str]:
    """The keys in which a cast left one value where there were several, or zeros where there were none.

    It is nearly free once this process has read the tensors. Otherwise it reads each up to the first that differs.
    """
    known: dict[Blob, bool] = {}

    def is_wiped(blob: Blob | None) -> bool:
        if not isinstance(blob, BlockBlob):
            return False
        if blob not in known:
            known[blob] = _wipes(blob) or any(is_wiped(each.blob) for each in blob.inputs)
        return known[blob]

    return [key for key, record in records.items() if is_wiped(record.blob)]


def _wipes(blob: BlockBlob) -> bool:
    if not isinstance(blob.compute, _Mapping) or blob.compute in _SEEN_TO_VARY or not blob.size:
        return False
    (source,) = blob.inputs
    if source.dtype == blob.dtype or (after := _only_value(TensorRecord(blob.dtype, blob.shape, blob))) is None:
        return False
    before = _only_value(source)
    return before is None or (after == 0 and before != 0)


def _only_value(record: TensorRecord) -> complex | None:
    first = None
    for block in iter_blocks(record, _PROBE_BYTES):
        first = block[:1].copy() if first is None else first
        if _differs(block, first):
            return None
    return None if first is None else complex(first.astype(np.complex128)[0])


def _differs(values: np.ndarray, first: np.ndarray) -> bool:
    # By value, since -0 is 0; and by bits, since a NaN is unequal to itself.
    return bool((values != first).any()) and values.tobytes() != first.tobytes() * values.size

"""Comparisons that the readers' tests share."""

import pickle

import numpy as np
import torch

import ckpt_widgets as cw
from ckpt_widgets.core.dtypes import from_torch
from ckpt_widgets.core.values import iter_blocks, read_array


def random(*shape, dtype=np.float32):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) * 20).astype(dtype)


def assert_holds(source, expected):
    """The same keys in the same order and the same bits: whole, in small blocks, and in a worker's copy."""
    checkpoint = source if isinstance(source, cw.Checkpoint) else cw.Checkpoint(source)
    assert list(checkpoint) == list(expected)
    for key, value in expected.items():
        wanted = from_torch(value) if isinstance(value, torch.Tensor) else np.asarray(value)
        wanted = wanted.astype(wanted.dtype.newbyteorder("=")) if not wanted.dtype.isnative else wanted
        record = pickle.loads(pickle.dumps(checkpoint.records[key]))
        for got in (from_torch(checkpoint[key]), read_array(record)):
            assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes()), key
        block_bytes = max(wanted.nbytes // 7, 20)
        assert b"".join(block.tobytes() for block in iter_blocks(record, block_bytes)) == wanted.tobytes(), key
        assert checkpoint.frame["shape"][key] == wanted.shape
    return checkpoint

import numpy as np
import pytest

from ckpt_widgets.core import kernels
from ckpt_widgets.core.dtypes import NUMPY

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NARROW = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "uint8"]
STORED = ["float32", "bfloat16", "float16", "float8_e4m3fn"]


def every_value(dtype):
    size = NUMPY[dtype].itemsize
    return np.resize(np.arange(256**size, dtype=f"u{size}"), 2**16 + 5).view(NUMPY[dtype])


def near_ties():
    """Each bfloat16 as float32, with the low bits that decide the rounding to any narrower type."""
    low = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF], np.uint32)
    return ((np.arange(2**16, dtype=np.uint32)[:, None] << 16) | low).view(np.float32).ravel()


@pytest.mark.parametrize("result", STORED)
@pytest.mark.parametrize("source", [*NARROW, "float32"])
def test_a_conversion_has_numpys_bits(source, result):
    values = near_ties() if source == "float32" else every_value(source)
    expected = values.astype(np.float32).astype(NUMPY[result])
    is_finite = np.isfinite(expected)
    # Without the largest value, the block is sure to stay in the compiled loop.
    is_safe = is_finite & (np.abs(expected) < np.abs(expected[is_finite]).max())
    for kept in (is_safe, is_finite):
        out = np.empty(kept.sum(), expected.dtype)
        assert kernels.convert(values[kept], out)
        assert out.tobytes() == expected[kept].tobytes()
    for lost in values[~is_finite][np.argsort(np.abs(values[~is_finite].astype(np.float32)))[:1]]:
        for place in (0, -1):
            block = np.zeros(2**14 + 1, values.dtype)
            block[place] = lost
            assert not kernels.convert(block, np.empty(block.size, expected.dtype))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "uint8"])
@pytest.mark.parametrize("group", [1, 7, 128, 1000])
def test_groups_are_scaled_with_a_short_last_one(dtype, group):
    random = np.random.default_rng(0)
    values, out = random.uniform(0, 200, (70, 300)).astype(NUMPY[dtype]), np.empty((70, 300), np.float32)
    factors, zeros = random.standard_normal((2, 70, -(-300 // group)), np.float32)
    kernels.scale_groups(values, factors, group, out, zeros)
    spread = [np.repeat(each, group, axis=1)[:, :300] for each in (zeros, factors)]
    assert out.tobytes() == ((values.astype(np.float32) - spread[0]) * spread[1]).tobytes()


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_a_transposing_copy_stays_within_its_arrays(itemsize):
    values = np.random.default_rng(0).integers(0, 256**itemsize - 1, (2, 131, 77), f"u{itemsize}")
    around = np.zeros((79, 2, 140), values.dtype)
    expected = around.copy()
    expected[1:-1, :, 4:-5] = values.transpose(2, 0, 1)
    kernels.copy(values.transpose(2, 0, 1), around[1:-1, :, 4:-5])
    assert np.array_equal(around, expected)


def test_a_product_is_the_same_however_its_rows_are_cut():
    random = np.random.default_rng(0)
    left, right, start = (random.standard_normal(shape, np.float32) for shape in [(11, 5), (5, 37), (11, 37)])
    whole, by_row = start.copy(), start.copy()
    if not kernels.can_compile():
        pytest.skip("this system compiles no loops")
    assert kernels.add_product(start, left, right, 0.3, whole)
    for row in range(11):
        kernels.add_product(start[row : row + 1], left[row : row + 1], right, 0.3, by_row[row : row + 1])
    assert whole.tobytes() == by_row.tobytes()
    np.testing.assert_allclose(whole, start + 0.3 * left @ right, atol=1e-5)

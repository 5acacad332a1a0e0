import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.numpy import save_file

import ckpt_widgets as cw
from ckpt_widgets.core import kernels
from ckpt_widgets.core.dtypes import NUMPY, as_numbers
from ckpt_widgets.core.scanning import batches, scan
from ckpt_widgets.core.scanning.histogram import value_histogram
from ckpt_widgets.core.scanning.statistics import FINITE, Stats, compiled_row_stats, row_stats
from ckpt_widgets.core.tasks import CancelledError

COLUMNS = ["nan", "inf", "zero", "min", "max", "mean", "std", "norm"]


def reference(array):
    """The figures in plain arithmetic, with exact sums."""
    with np.errstate(all="ignore"):
        numbers = as_numbers(array).ravel()
        is_complex = numbers.dtype.kind == "c"
        values = np.abs(numbers.astype(np.complex128)) if is_complex else numbers.astype(np.float64)
        if is_complex:
            values[np.isnan(numbers)] = np.nan
    counts = [np.isnan(values).sum(), np.isinf(values).sum(), (values == 0).sum()]
    finite = values[np.isfinite(values)]
    if not finite.size:
        return [*counts, *[np.nan] * 4, 0]
    unit = 2.0 ** (math.frexp(np.abs(finite).max())[1] - 1)
    scaled = finite / unit
    mean = math.fsum(scaled) / finite.size
    std = math.sqrt(math.fsum((scaled - mean) ** 2) / finite.size)
    return [*counts, finite.min(), finite.max(), mean * unit, std * unit, math.sqrt(math.fsum(scaled**2)) * unit]


def assert_agrees(found, array):
    found, expected = dict(zip(COLUMNS, found, strict=True)), dict(zip(COLUMNS, reference(array), strict=True))
    # A sum is exact only to the size of its terms.
    size = np.nan_to_num(max(abs(expected["min"]), abs(expected["max"])))
    assert found.pop("mean") == pytest.approx(expected.pop("mean"), rel=1e-11, abs=size * 1e-14, nan_ok=True)
    assert found.pop("std") == pytest.approx(expected.pop("std"), rel=1e-9, abs=size * 1e-15, nan_ok=True)
    assert found == pytest.approx(expected, rel=1e-11, abs=0, nan_ok=True)


@pytest.mark.parametrize("dtype", NUMPY)
@pytest.mark.parametrize("count", [0, 1, 13, 64, 70_003])
def test_any_bits_of_any_dtype_agree_with_exact_arithmetic(dtype, count):
    raw = np.random.default_rng(count).integers(0, 2 if dtype == "bool" else 256, count * NUMPY[dtype].itemsize)
    array = raw.astype(np.uint8).view(NUMPY[dtype])
    assert_agrees(cw.Checkpoint({"w": array}).stats().loc["w"], array)
    assert_agrees(np.delete(row_stats(array[np.newaxis]), FINITE), array)


@given(arrays(np.float32, st.tuples(st.integers(1, 4), st.integers(1, 40))))
def test_the_compiled_loop_agrees_row_by_row(rows):
    for found, row in zip(compiled_row_stats(rows), rows, strict=True):
        assert_agrees(np.delete(found, FINITE), row)


@pytest.mark.parametrize(
    "array",
    [
        np.float32(1e7) + np.random.default_rng(0).integers(0, 3, 1_200_000).astype(np.float32),
        1e12 + np.random.default_rng(0).normal(size=100_000),
        np.array([1e300, -1e300, 3e299]),
        np.array([1e-300, 2e-300, 0]),
        np.full(9, np.nan, np.float32),
        np.array([np.inf, -np.inf, -0.0, 2], np.float16),
    ],
    ids=["float32 far from zero", "float64 far from zero", "huge", "tiny", "all NaN", "infinities"],
)
def test_hard_values(array):
    assert_agrees(cw.Checkpoint({"w": array}).stats().loc["w"], array)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_a_constant_has_no_spread_at_all(dtype):
    row = cw.Checkpoint({"w": np.full(1_100_001, 0.1).astype(NUMPY[dtype])}).stats().loc["w"]
    assert (row["std"], row["mean"]) == (0, row["min"])


def test_views_of_a_torch_file_cut_into_many_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "TASK_BYTES", 200_000)
    base = torch.randn(300, 500, generator=torch.Generator().manual_seed(0))
    base[7, 9] = torch.nan
    tensors = {"base": base, "tied": base, "t": base.T, "slice": base[5::2, 1::3], "wide": base[:1].expand(90, 500)}
    tensors |= {"scalar": torch.tensor(3), "empty": base[:0], "row": base[3], "column": base[:, 9]}
    torch.save(tensors, tmp_path / "m.pt")
    stats = cw.Checkpoint(tmp_path / "m.pt").stats()
    assert (list(stats.index), list(stats.columns)) == (list(tensors), COLUMNS)
    assert stats["nan"].dtype == np.int64
    for key, tensor in tensors.items():
        assert_agrees(stats.loc[key], tensor.numpy())


def test_progress_counts_bytes_and_can_cancel(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "TASK_BYTES", 2**17)
    save_file({"w": np.ones(2**18, np.float32)}, tmp_path / "m.safetensors")
    records, calls = cw.Checkpoint(tmp_path / "m.safetensors").records, []
    scan.stats_frame(records, progress=lambda *call: calls.append(call))
    assert calls == [(done, 2**20) for done in range(0, 2**20 + 1, 2**17)]

    def cancel(done, _total):
        if done:
            raise CancelledError

    with pytest.raises(CancelledError):
        scan.stats_frame(records, progress=cancel)


def test_tensors_without_values_are_named():
    with pytest.raises(cw.CheckpointError, match=r"no values to scan in 2 tensors \(weight, bias\)"):
        cw.Checkpoint(torch.nn.Linear(2, 2, device="meta")).stats()


def test_a_vast_broadcast_is_refused(tmp_path):
    torch.save({"w": torch.ones(1).expand(2**24, 2**24)}, tmp_path / "m.pt")
    with pytest.raises(cw.CheckpointError, match="past the limit"):
        cw.Checkpoint(tmp_path / "m.pt").stats()


def test_only_a_scan_imports_the_compiler_and_nothing_imports_torch(tmp_path):
    save_file({"w": np.ones(4, np.float32)}, tmp_path / "m.safetensors")
    code = f"""import sys, ckpt_widgets as cw
ck = cw.Checkpoint({str(tmp_path / "m.safetensors")!r}); ck.frame
assert "llvmlite" not in sys.modules
assert ck.stats().loc["w", "norm"] == 2 and cw.diff(ck, ck).loc["w", "status"] == "same"
assert "llvmlite" in sys.modules and "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_numpy_stands_in_where_compiling_is_forbidden(monkeypatch):
    def forbid():
        raise OSError("cannot allocate executable memory")

    monkeypatch.setattr("llvmlite.binding.check_jit_execution", forbid)
    monkeypatch.setattr(kernels, "can_compile", kernels.can_compile.__wrapped__)
    assert scan.fastest_row_stats() is row_stats


def test_skipping_zeros():
    first, second = map(Stats.from_row, row_stats(np.array([[0, 2, 4, np.nan], [0, 0, 0, 0]]), skip_zeros=True))
    assert (first.zero, first.finite, first.min, first.mean) == (1, 2, 2, 3)
    assert (second.zero, second.finite, math.isnan(second.mean)) == (4, 0, True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_histogram_counts_every_finite_value(dtype):
    array = np.random.default_rng(0).normal(size=100_000).astype(NUMPY[dtype])
    array[:3] = np.nan
    calls = []
    edges, counts, stats = value_histogram(array, 7, progress=lambda done, total: calls.append(done / total))
    assert calls == [0, 0.5, 1]
    expected = np.histogram(array[3:].astype(np.float64), 7)
    assert (counts.tolist(), stats.nan) == (expected[0].tolist(), 3)
    assert edges == pytest.approx(expected[1])


@pytest.mark.parametrize(
    ("values", "counts"),
    [([np.nan], []), ([], []), ([2.0, 2.0], [2]), ([1, 3, 3], [1, 0, 2]), ([-1.7e308, 1.7e308], [1, 0, 0, 1])],
)
def test_histogram_of_odd_ranges(values, counts):
    histogram = value_histogram(np.array(values), 4)
    assert histogram.counts.tolist() == counts
    assert len(histogram.edges) == len(counts) + 1 and np.isfinite(histogram.edges).all()


def test_a_scan_can_go_on_past_tensors_that_cannot_be_read(tmp_path):
    sparse = torch.sparse_coo_tensor([[0], [1]], [1.0], (20_000, 20_000), check_invariants=True)
    tensors = {"a": torch.ones(4), "sparse": sparse, "wide": torch.ones(1).expand(2**40), "b": torch.ones(9)}
    torch.save(tensors, tmp_path / "m.pt")
    stats, unread = scan.scan_records(cw.Checkpoint(tmp_path / "m.pt").records)
    assert stats["norm"].to_dict() == {"a": 2, "b": 3}
    assert unread.keys() == {"sparse", "wide"}
    assert all("past the limit" in reason for reason in unread.values())

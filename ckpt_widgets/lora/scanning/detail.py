"""One expert up close: its matrices, their histograms and singular values, and its raw values."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict, cast

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.analysis.nonfinite import locate_nonfinite
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning.histogram import value_histogram
from ckpt_widgets.core.scanning.statistics import as_reals
from ckpt_widgets.core.strides import classify, span
from ckpt_widgets.core.values import read_array
from ckpt_widgets.lora.reading.layout import Views
from ckpt_widgets.lora.reading.modules import FUSED, Module
from ckpt_widgets.lora.scanning.grid import Grid
from ckpt_widgets.lora.scanning.measure import as_matrices, update_spectrum
from ckpt_widgets.lora.scanning.scan import ExpertScan, views_of

_THUMBNAIL = (64, 128)
_BINS = 48
_EXACT_SPECTRUM_SIDE = 512
_LEADING_VALUES = 32


class Figures(TypedDict):
    matrix: str
    nan: float
    inf: float
    zero: float
    nonzero: float
    mean: float
    norm: float
    effective_rank: float
    flag: str


class Thumbnail(TypedDict):
    values: np.ndarray
    rows: int
    columns: int
    limit: float
    is_turned: bool


class Matrix(Figures):
    key: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    bad_values: str  # where they are, in a sentence
    thumbnail: Thumbnail
    edges: np.ndarray
    counts: np.ndarray


class Detail(TypedDict):
    module: str
    expert: int | None
    rank: int
    scale: float | None
    problem: str
    matrices: list[Matrix]
    update: Figures | None
    singular_values: np.ndarray
    is_spectrum_cut: bool


@dataclass(frozen=True)
class Expert:
    """An expert of one module, or a dense module."""

    module: Module
    index: int  # among the module's experts
    number: int | None
    views: Views  # without the experts' axis
    figures: dict[str, Figures]  # by matrix
    stored: dict[str, TensorRecord]  # the file's tensors, by role


def expert_at(scan: ExpertScan, grid: Grid, row: int, column: int) -> Expert:
    places = [places[row, column] for places in grid.places.values()]
    if places[0] < 0:
        raise CheckpointError(f"The file has nothing for {grid.rows[row]} at {grid.across} {grid.columns[column]}.")
    rows = scan.table.iloc[places]
    module = scan.adapter.modules[rows["owner"].iloc[0]]
    number = grid.columns[column] if grid.across == "expert" else None
    index = (number or 0) - module.first_expert
    views = {
        role: view.select(0, index) for role, view in views_of(scan.adapter, module).items() if index < view.shape[0]
    }
    figures = {each["matrix"]: cast(Figures, each) for each in rows[list(Figures.__annotations__)].to_dict("records")}
    stored = {role: scan.adapter.checkpoint.records[module.keys[role]] for role in views}
    return Expert(module, index, number, views, figures, stored)


def describe_expert(expert: Expert) -> Detail:
    module, values = expert.module, {role: read_array(view) for role, view in expert.views.items()}
    matrices = [_describe_matrix(expert, role, array) for role, array in values.items()]
    singular_values = np.zeros(0)
    if not (module.problem or any(matrix["nan"] + matrix["inf"] for matrix in matrices)) and values:
        singular_values = _singular_values(values) * abs(1 if module.scale is None else module.scale)
    return {
        "module": module.name,
        "expert": expert.number,
        "rank": module.rank,
        "scale": module.scale,
        "problem": module.problem,
        "matrices": matrices,
        "update": expert.figures.get("BA"),
        "singular_values": singular_values,
        "is_spectrum_cut": "W" in values and min(values["W"].shape) > _EXACT_SPECTRUM_SIDE,
    }


def _describe_matrix(expert: Expert, role: str, values: np.ndarray) -> Matrix:
    stored, histogram = expert.stored[role], value_histogram(values, _BINS)
    bad = locate_nonfinite(expert.views[role])
    return {
        **expert.figures[role],
        "key": expert.module.keys[role],
        "shape": values.shape,
        "dtype": stored.dtype,
        "layout": classify(stored.shape, stored.strides),
        "bad_values": bad.sentence if bad.count else "",
        "thumbnail": _thumbnail(values.reshape(len(values), -1)),
        "edges": histogram.edges,
        "counts": histogram.counts,
    }


def as_stored(expert: Expert, role: str) -> TensorRecord:
    """One of its matrices, the way round that the file has it."""
    return expert.views[role].permute((1, 0)) if role in expert.module.turned else expert.views[role]


class RawValues(NamedTuple):
    indices: list[str]
    indexed: np.ndarray
    stored: np.ndarray  # what C code reads at `base + e*N*K + i`. It ends early where the storage does


def raw_values(expert: Expert, role: str, start: int, stop: int) -> RawValues:
    """Elements `start` to `stop` of a matrix, and what the memory holds in their place."""
    if role not in expert.views:
        return RawValues([], np.zeros(0), np.zeros(0))
    view, stored, module = as_stored(expert, role), expert.stored[role], expert.module
    stop = max(min(stop, view.numel), start)
    indices = np.unravel_index(np.arange(start, stop), view.shape)
    labels = [", ".join(map(str, index)) for index in zip(*indices, strict=True)]
    if module.kind == FUSED or view.blob is not stored.blob:  # its elements are not one run, so list them by address
        return RawValues(labels, _elements(view, start, stop), _elements(view.in_storage_order(), start, stop))
    first = stored.offset + (0 if module.shared == role else expert.index) * view.numel
    size = (stored.storage_nbytes or 0) // ITEMSIZE[stored.dtype] or stored.offset + span(stored.shape, stored.strides)
    memory = replace(stored, shape=(max(min(view.numel, size - first), 0),), stride=None, offset=first)
    return RawValues(labels, _elements(view, start, stop), as_reals(read_array(memory.narrow(0, start, stop))))


def _elements(view: TensorRecord, start: int, stop: int) -> np.ndarray:
    width = view.numel // view.shape[0]
    rows = read_array(view.narrow(0, start // width, -(-stop // width)))
    return as_reals(rows.reshape(-1)[start % width :][: stop - start])


def _thumbnail(matrix: np.ndarray) -> Thumbnail:
    """The matrix with its long side across. A block shows its worst value: NaN, or else the furthest from zero."""
    is_turned = matrix.shape[0] > matrix.shape[1]
    values = (matrix.T if is_turned else matrix).astype(np.float32)
    low = high = values
    for axis, most in enumerate(_THUMBNAIL):
        starts = np.arange(0, values.shape[axis], -(-values.shape[axis] // most))
        low, high = np.minimum.reduceat(low, starts, axis), np.maximum.reduceat(high, starts, axis)
    cells = np.where(-low > high, low, high)
    sizes = np.abs(cells[np.isfinite(cells)])
    limit = float(np.quantile(sizes, 0.99, method="higher")) if sizes.size else 0
    return {"values": cells, "rows": len(cells), "columns": cells.shape[1], "limit": limit or 1, "is_turned": is_turned}


@np.errstate(all="ignore")
def _singular_values(values: dict[str, np.ndarray]) -> np.ndarray:
    if "W" not in values:
        return update_spectrum(*(as_matrices(values[role][None]) for role in "AB"))[1][0]
    if min(values["W"].shape) <= _EXACT_SPECTRUM_SIDE:
        return np.linalg.svd(as_matrices(values["W"][None])[0], compute_uv=False)
    from scipy.sparse.linalg import svds

    weight = values["W"].astype(np.float32)
    if not (size := max(weight.max(), -weight.min())):
        return np.zeros(_LEADING_VALUES)
    weight /= size
    found = svds(weight, _LEADING_VALUES, tol=1e-2, v0=np.ones(min(weight.shape)), return_singular_vectors=False)
    return np.sort(found)[::-1] * float(size)

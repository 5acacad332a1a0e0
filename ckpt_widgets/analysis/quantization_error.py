"""What `quantize` would cost: each weight's error and size, from its real values."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from math import prod

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.summary import counted_once
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core import kernels
from ckpt_widgets.core.computed.blocks import in_c_order
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning.batches import require_values
from ckpt_widgets.core.tasks import Progress, run_tasks
from ckpt_widgets.core.values import iter_in_step
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.model.config import config_of
from ckpt_widgets.model.quantization.writing.encoding import SCHEME_NAMES, Layout
from ckpt_widgets.model.quantization.writing.selection import NO_MATRIX, TIED, reason_to_leave, tied_keys

_BANDS_A_TASK = 64


@dataclass(frozen=True)
class Measurement:
    scheme: str
    table: pd.DataFrame  # by key: rel_l2, nbytes, stored, is_quantized, and the sums of squares `error` and `norm`
    left: Counter[str]  # how many matrices of each sort stay as they are

    @property
    def note(self) -> str:
        sorts = ", ".join(f"{sort} ({count:,})" for sort, count in self.left.most_common())
        return f"Only linear layers are quantized. These stay as stored: {sorts}." if sorts else ""


def measure(checkpoint: Checkpoint, scheme: str, progress: Progress | None = None) -> Measurement:
    """A weight with NaN or infinity cannot be quantized, and has NaN for its error."""
    if scheme not in SCHEME_NAMES:
        raise CheckpointError(f"There is no scheme {scheme!r}. Pick one of: {', '.join(SCHEME_NAMES)}.")
    if packed := checkpoint.quantized:
        raise CheckpointError(
            f"{checkpoint.name} has {counted(len(packed), 'quantized weight')} already ({listed(packed)}). Open the "
            'model at full precision, or Converter(source, rules="^ | dequantize").checkpoint().'
        )
    config, tied = config_of(checkpoint), tied_keys(checkpoint)
    reasons = {
        key: reason_to_leave(key, record.shape, record.dtype, config) or (TIED if key in tied else "")
        for key, record in checkpoint.records.items()
    }
    weights = {key: checkpoint.records[key] for key, reason in reasons.items() if not reason}
    require_values(weights, "measure")
    layouts = [Layout(scheme, record.shape, record.dtype) for record in weights.values()]

    stored = counted_once(checkpoint.frame)[1]
    table = pd.DataFrame({"nbytes": stored, "stored": stored, "error": 0.0, "norm": 0.0}, checkpoint.frame.index)
    table["is_quantized"] = chosen = table.index.isin(list(weights))
    table.loc[chosen, "nbytes"] = np.array([_nbytes(layout) for layout in layouts], np.int64)
    table.loc[chosen, ["error", "norm"]] = _squares(list(weights.values()), layouts, progress)
    table["rel_l2"] = np.sqrt(table["error"] / table["norm"].replace(0, 1))
    return Measurement(scheme, table, Counter(reason for reason in reasons.values() if reason not in ("", NO_MATRIX)))


def _nbytes(layout: Layout) -> int:
    return sum(prod(part.shape) * ITEMSIZE[part.dtype] for part in layout.parts.values())


def _squares(weights: list[TensorRecord], layouts: list[Layout], progress: Progress | None) -> np.ndarray:
    owners, tasks = [], []
    for number, (weight, layout) in enumerate(zip(weights, layouts, strict=True)):
        height = weight.shape[0]
        step = layout.band * _BANDS_A_TASK if weight.blob and weight.blob.is_seekable else height
        for start in range(0, height, step):
            owners.append(number)
            tasks.append((layout, weight.narrow(0, start, start + step)))
    parts, done, total = np.zeros((len(tasks), 2)), 0, sum(weight.nbytes for weight in weights)
    with closing(run_tasks(_squares_of_rows, tasks)) as finished:
        for position, sums in finished:
            parts[position], done = sums, done + tasks[position][1].nbytes
            if progress:
                progress(done, total)
    totals = np.zeros((len(weights), 2))
    np.add.at(totals, np.array(owners, int), parts)
    return totals


@np.errstate(all="ignore")
def _squares_of_rows(task: tuple[Layout, TensorRecord]) -> tuple[float, float]:
    (layout, rows), error, norm = task, 0.0, 0.0
    for (block,) in iter_in_step([in_c_order(rows)], layout.band * layout.shape[1]):
        values = np.empty((block.size // layout.shape[1], layout.shape[1]), np.float32)
        if not kernels.convert(block.reshape(values.shape), values):
            return np.nan, np.nan
        restored = layout.restored(values)
        if sums := kernels.pair_sums(values.reshape(1, -1), restored.reshape(1, -1), None):
            error, norm = error + sums.squares_gap[0], norm + sums.squares_a[0]
        else:
            wide = values.astype(np.float64)
            error, norm = error + np.square(restored - wide).sum(), norm + np.square(wide).sum()
    return error, norm

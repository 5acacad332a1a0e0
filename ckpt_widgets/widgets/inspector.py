"""One tensor in detail. The tree's view draws it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt_widgets.analysis.nonfinite import NonFinite, locate_nonfinite
from ckpt_widgets.analysis.slices import Slice, read_slice
from ckpt_widgets.core.errors import UnknownKeyError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning.histogram import Histogram, value_histogram
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.model.quantization.decoding import dequantized
from ckpt_widgets.widgets.base import Panel, Scope, answers

_BINS = 48
_MOST_STOPS = 200
_READ_AT_ONCE_BYTES = 16 * 2**20


@dataclass
class TensorFacts:
    shape: list[int]
    dtype: str
    stride: list[int]
    layout: str
    numel: int
    nbytes: int
    kind: str
    file: str
    tied_to: str | None
    quantization: str | None
    helper_of: str | None
    offset: int
    has_values: bool
    native_name: str | None
    true_shape: tuple[int, ...] | None
    parameter: str | None = None  # for an optimizer's entry


@dataclass
class Distribution:
    edges: np.ndarray
    counts: np.ndarray
    nan: int
    inf: int
    zero: int
    finite: int
    min: float
    max: float
    mean: float
    std: float
    bad: str  # where the NaN and infinite values are, in words
    stops: list[tuple[int, ...]]  # the elements that the jump buttons visit


@dataclass
class _Reading:
    histogram: Histogram
    bad: NonFinite | None


class InspectorPanel(Panel):
    name, follows_filter = "inspector", False

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._reading: dict[str, str] = {}  # by job, the key whose histogram it makes

    @answers
    def facts(self, key: str) -> TensorFacts:
        record, weight = self._record(key), self.scope.checkpoint.quantized.get(key)
        return TensorFacts(
            **_fields_of(TensorFacts, dict(self.scope.checkpoint.frame.loc[key])),
            offset=record.offset,
            has_values=record.blob is not None and record.numel > 0,
            native_name=record.native_name,
            true_shape=weight.shape if weight else None,
        )

    @answers
    def histogram(self, key: str, dequantize: bool = False) -> Distribution | None:
        """None while a large tensor is read in the background."""
        record = self._record(key, dequantize)
        job = _job_name(dequantize)
        if record.nbytes <= _READ_AT_ONCE_BYTES:
            self.cancel_job(job)
            self._reading.pop(job, None)
        elif self._reading.get(job) != key:
            self._reading[job] = key
            self.start_job(job, lambda progress: _read(record, progress))
        if not (reading := self._result(key, dequantize)):
            return None
        (edges, counts, stats), bad = reading.histogram, reading.bad
        figures = _fields_of(Distribution, stats._asdict())
        return Distribution(
            edges, counts, **figures, bad=bad.sentence if bad else "", stops=bad.stops(_MOST_STOPS) if bad else []
        )

    @answers
    def read_again(self) -> None:
        self._reading.clear()
        self.changed()

    @answers
    def slice(
        self,
        key: str,
        dequantize: bool = False,
        axes: list[int] | None = None,
        index: list[int] | None = None,
        zoom: bool = False,
    ) -> Slice:
        record = self._record(key, dequantize)
        if zoom:
            return read_slice(record, axes, index, zoom=True)
        reading = self._result(key, dequantize)
        return read_slice(record, axes, index, bad=reading.bad if reading else None)

    def checkpoint_changed(self) -> None:
        self._reading.clear()

    def _result(self, key: str, dequantize: bool) -> _Reading | None:
        """A small tensor is read anew, since a live one may have changed. A large one is known once its job is done."""
        record, job = self._record(key, dequantize), _job_name(dequantize)
        if record.nbytes <= _READ_AT_ONCE_BYTES:
            return _read(record)
        return self.jobs[job].result if self._reading.get(job) == key else None

    def _record(self, key: str, dequantize: bool = False) -> TensorRecord:
        checkpoint = self.scope.checkpoint
        if key not in checkpoint:
            raise UnknownKeyError(f"The group {checkpoint.group} has no tensor {key!r}.")
        if dequantize and key in checkpoint.quantized:
            return dequantized(key, checkpoint.records, checkpoint.quantized[key])
        return checkpoint.records[key]


def _job_name(dequantize: bool) -> str:
    return "dequantized" if dequantize else "stored"


def _read(record: TensorRecord, progress: Progress | None = None) -> _Reading:
    histogram = value_histogram(record, _BINS, progress=progress)
    is_bad = histogram.stats.nan or histogram.stats.inf
    return _Reading(histogram, locate_nonfinite(record, progress=progress) if is_bad else None)


def _fields_of(record: type, values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in record.__annotations__}

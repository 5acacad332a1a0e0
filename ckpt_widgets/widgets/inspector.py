"""One tensor in detail. The tree's view draws it."""

from typing import Any

from ckpt_widgets.analysis.slices import Slice, read_slice
from ckpt_widgets.core.errors import UnknownKeyError
from ckpt_widgets.core.histogram import value_histogram
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.model.quantization.decoding import dequantized
from ckpt_widgets.widgets.base import Panel, Scope, answers

_BINS = 48
_READ_AT_ONCE_BYTES = 16 * 2**20


class InspectorPanel(Panel):
    name, follows_filter = "inspector", False

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._reading: dict[str, str] = {}  # by job, the key whose histogram it makes

    @answers
    def facts(self, key: str) -> dict[str, Any]:
        record, frame = self._record(key), self.scope.checkpoint.frame
        weight = self.scope.checkpoint.quantized.get(key)
        return dict(zip(frame.columns, frame.loc[key], strict=True)) | {
            "key": key,
            "offset": record.offset,
            "has_values": record.blob is not None and record.numel > 0,
            "native_name": record.native_name,
            "true_shape": weight and weight.shape,
        }

    @answers
    def histogram(self, key: str, dequantize: bool = False) -> dict[str, Any] | None:
        """None while a large tensor is read in the background."""
        record = self._record(key, dequantize)
        job = "dequantized" if dequantize else "stored"
        if record.nbytes <= _READ_AT_ONCE_BYTES:
            self.cancel_job(job)
            self._reading.pop(job, None)
            return _histogram(record)
        if self._reading.get(job) != key:
            self._reading[job] = key
            self.start_job(job, lambda progress: _histogram(record, progress))
        return self.jobs[job].result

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
        return read_slice(self._record(key, dequantize), axes, index, zoom=zoom)

    def checkpoint_changed(self) -> None:
        self._reading.clear()

    def _record(self, key: str, dequantize: bool = False) -> TensorRecord:
        checkpoint = self.scope.checkpoint
        if key not in checkpoint:
            raise UnknownKeyError(f"The group {checkpoint.group} has no tensor {key!r}.")
        if dequantize and key in checkpoint.quantized:
            return dequantized(key, checkpoint.records, checkpoint.quantized[key])
        return checkpoint.records[key]


def _histogram(record: TensorRecord, progress: Progress | None = None) -> dict[str, Any]:
    histogram = value_histogram(record, _BINS, progress=progress)
    return {"edges": histogram.edges, "counts": histogram.counts, **histogram.stats._asdict()}

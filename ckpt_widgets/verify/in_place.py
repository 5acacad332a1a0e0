"""Writing tensors into a live model, a few at a time, and all or none."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from itertools import chain
from typing import IO, Any

import numpy as np

from ckpt_widgets.core.dtypes import NUMPY, as_bytes, to_torch
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import iter_blocks, read_array
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.saved_state import replace_tensors, saved_state
from ckpt_widgets.model.ties import shared_storage
from ckpt_widgets.plan.conversion import Conversion
from ckpt_widgets.plan.warning import warn_caller
from ckpt_widgets.verify.frameworks import runner_for

_EXTRA_STATE = "_extra_state"
_BATCH_BYTES = 2**24  # small tensors go in together, since each call looks up the model's keys again
_SHELF_MEMORY = 2**24  # a shelf that holds more moves to a temporary file


def load_conversion(model: Any, conversion: Conversion) -> None:
    """The conversion's target must be the model. Keys that it does not fill keep their values."""
    assert conversion.target is not None
    own = conversion.target.records
    if empty := [key for key in conversion.skipped if key in own and own[key].blob is None]:
        raise CheckpointError(
            f"Nothing fills {listed(empty)}, and on the meta device the model has no values to keep for that. "
            "Build the model on a real device, or add rules."
        )
    # A source in memory may be the model's own tensors, which must all be read before one moves onto another.
    may_alias = not conversion.source.contents.files and bool(conversion.renamed)
    with _extra_state(model, conversion):
        _load(model, own, {key: record for key, record in conversion.records.items() if key in own}, may_alias)
    buffers = model.named_buffers() if hasattr(model, "named_buffers") else ()
    if left := [name for name, buffer in buffers if getattr(buffer, "is_meta", False)]:
        warn_caller(
            f"No checkpoint holds {listed(left)}, which the model computes itself and is still on the meta device. "
            "The model cannot run until you set it, or build the model on a real device."
        )


@contextmanager
def _extra_state(model: Any, conversion: Conversion) -> Iterator[None]:
    """Gives a torch model's modules what their `get_extra_state` saved, and takes it back after an error."""
    state = saved_state(conversion.source, conversion.target, conversion.sources, takes_any_entry=False)
    takers = _takers_of_extra_state(model) if state.entries else {}
    entries = {name: value for name, value in state.entries.items() if name in takers}
    others = [*state.objects, *(name for name in state.entries if name not in takers)]
    if lost := [str(name) for name in others if str(name).endswith(_EXTRA_STATE)]:
        warn_caller(f"Not loaded, as it is no plain data or its module cannot take it: {listed(lost)}.")

    def tensor(key: str, stored: TensorRecord) -> Any:
        return to_torch(read_array(conversion.records.get(key, stored)))

    with ExitStack() as undo:
        for name, value in entries.items():
            undo.callback(takers[name].set_extra_state, copy(takers[name].get_extra_state()))
            takers[name].set_extra_state(replace_tensors(value, name, tensor))
        yield
        undo.pop_all()


def _takers_of_extra_state(model: Any) -> dict[str, Any]:
    """By the entry's key, which leaves out a wrapper such as that of activation checkpointing."""
    takers = {}
    for path, module in model.named_modules() if hasattr(model, "named_modules") else ():
        if sum("set_extra_state" in vars(kind) for kind in type(module).__mro__) > 1:
            names = [name for name in path.split(".") if name and not name.endswith("_wrapped_module")]
            takers[".".join([*names, _EXTRA_STATE])] = module
    return takers


def _load(model: Any, own: Tensors, new: Tensors, may_alias: bool) -> None:
    runner, tied = runner_for(model, "The model"), shared_storage(own)
    # Of tied keys the last one counts, as in load_state_dict.
    new = {key: new[key] for key in {tied.get(key, key): key for key in new}.values()}
    # A tensor on the meta device has nothing to restore, so those are assigned last, when all has been read.
    assigned = {key: read_array(record) for key, record in new.items() if own[key].blob is None}
    batches = list(_batches({key: record for key, record in new.items() if key not in assigned}))
    with tempfile.SpooledTemporaryFile(_SHELF_MEMORY) as first, tempfile.SpooledTemporaryFile(_SHELF_MEMORY) as second:
        staged, saved = _Shelf(first), _Shelf(second)
        for batch in batches if may_alias else []:
            staged.put(batch)
        try:
            for number, batch in enumerate(batches):
                saved.put({key: own[key] for key in batch})
                runner.load(staged.take(number) if may_alias else {key: read_array(batch[key]) for key in batch})
            runner.load(assigned)
        except BaseException:  # an interrupt too
            for number in reversed(range(len(saved))):
                runner.load(saved.take(number))
            raise


class _Shelf:
    """Batches of values, kept out of memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._batches = file, list[tuple[int, Tensors]]()

    def __len__(self) -> int:
        return len(self._batches)

    def put(self, batch: Tensors) -> None:
        start = self._file.tell()
        for values in chain.from_iterable(map(iter_blocks, batch.values())):
            try:
                self._file.write(as_bytes(values).data)
                self._file.flush()
            except OSError as error:
                raise CheckpointError(
                    f"Loading keeps the model's old values in {tempfile.gettempdir()} until it is done, and could not "
                    f"write there: {error.strerror}. The model is unchanged. Make room, or set TMPDIR."
                ) from error
        self._batches.append((start, batch))

    def take(self, number: int) -> dict[str, np.ndarray]:
        start, batch = self._batches[number]
        self._file.seek(start)
        arrays = {}
        for key, record in batch.items():
            arrays[key] = np.empty(record.shape, NUMPY[record.dtype])
            as_bytes(arrays[key])[:] = np.frombuffer(self._file.read(arrays[key].nbytes), np.uint8)
        return arrays


def _batches(tensors: Tensors) -> Iterator[Tensors]:
    batch, size = Tensors(), 0
    for key, record in tensors.items():
        if batch and size + record.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = Tensors(), 0
        batch[key] = record
        size += record.nbytes
    if batch:
        yield batch

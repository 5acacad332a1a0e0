"""Writing what `paddle.load` reads, and the mixed torch and Paddle file.

The pickle is written opcode by opcode, because `pickle.dump` would need every array in memory at once.
"""

import pickle
import struct
from collections.abc import Hashable
from typing import Any

from ckpt_widgets.core.dtypes import NUMPY
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.pickles.arrays import NUMPY_CODES
from ckpt_widgets.formats.readers.paddle import NAME_TABLE
from ckpt_widgets.formats.writers import torch as torch_writer
from ckpt_widgets.formats.writers.base import Sink
from ckpt_widgets.formats.writers.opcodes import push_global, push_plain
from ckpt_widgets.formats.writers.writer import Payload, Writer

# Not uint16, which Paddle would read as bfloat16.
_DTYPES = frozenset(NUMPY_CODES.values()) - {"uint16", "uint32", "uint64"} | {"bfloat16"}
_MASTER_WEIGHTS = "master_weights"
_LENGTH = struct.Struct("<Q")


class _Pickler:
    """Writes dicts, plain data, and records as numpy arrays."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._memo: dict[Hashable, int] = {}

    def dump(self, value: Any, *, named: bool = False) -> None:
        """With `named`, a tensor becomes `(name, array)`, as it does in any dict that is no plain state_dict."""
        self._sink.write(pickle.PROTO + b"\x04")
        self._value(value, "", named)
        self._sink.write(pickle.STOP)

    def _value(self, value: Any, key: str, named: bool) -> None:
        write = self._sink.write
        if isinstance(value, dict):
            write(pickle.EMPTY_DICT + pickle.MARK)
            for name, item in value.items():
                write(push_plain(name))
                self._value(item, str(name), named)
            write(pickle.SETITEMS)
        elif isinstance(value, Payload):
            self._torch_file(value)
        elif not isinstance(value, TensorRecord):
            write(push_plain(value))
        elif named:
            write(push_global("builtins", "tuple") + push_plain(value.native_name or key))
            self._array(value)
            write(pickle.TUPLE2 + pickle.TUPLE1 + pickle.REDUCE)
        else:
            self._array(value)

    def _array(self, record: TensorRecord) -> None:
        if record.identity in self._memo:
            self._sink.write(pickle.LONG_BINGET + struct.pack("<I", self._memo[record.identity]))
            return
        stored = NUMPY["uint16" if record.dtype == "bfloat16" else record.dtype].str
        order, code = stored[0], stored[1:]
        # Under its numpy 1 name, which numpy 2 also answers to.
        empty = (
            push_global("numpy.core.multiarray", "_reconstruct") + push_global("numpy", "ndarray") + push_plain((0,))
        )
        empty += pickle.SHORT_BINBYTES + b"\x01b" + pickle.TUPLE3 + pickle.REDUCE
        dtype = push_global("numpy", "dtype") + push_plain((code, False, True)) + pickle.REDUCE
        dtype += push_plain((3, order, None, None, None, -1, -1, 0)) + pickle.BUILD
        state = pickle.MARK + push_plain(1) + push_plain(record.shape) + dtype + push_plain(False)
        self._sink.write(empty + state + pickle.BINBYTES8 + _LENGTH.pack(record.nbytes))
        self._sink.write_tensors([record])
        self._sink.write(pickle.TUPLE + pickle.BUILD)
        if record.identity is not None:
            self._sink.write(
                pickle.LONG_BINPUT + struct.pack("<I", self._memo.setdefault(record.identity, len(self._memo)))
            )

    def _torch_file(self, payload: Payload) -> None:
        sink = self._sink
        sink.write(pickle.BINBYTES8 + _LENGTH.pack(0))
        start = sink.tell()
        torch_writer.write(payload, sink)
        end = sink.tell()
        sink.seek(start - _LENGTH.size)
        sink.write(_LENGTH.pack(end - start))
        sink.seek(end)


def _with_name_table(tensors: Tensors) -> dict[str, Any]:
    return {**tensors, NAME_TABLE: {key: record.native_name or key for key, record in tensors.items()}}


def _write_parameters(payload: Payload, sink: Sink) -> None:
    saved: dict[str, Any] = payload.tensors if payload.nest else _with_name_table(payload.tensors)
    for name in reversed(payload.nest):
        saved = {name: saved}
    _Pickler(sink).dump(saved, named=bool(payload.nest))


def _write_optimizer(payload: Payload, sink: Sink) -> None:
    """An optimizer looks for its schedule and its master weights in dicts of their own."""
    saved: dict[str, Any] = {}
    for key, record in payload.tensors.items():
        if key.startswith(f"{_MASTER_WEIGHTS}."):
            saved.setdefault(_MASTER_WEIGHTS, {})[key.removeprefix(f"{_MASTER_WEIGHTS}.")] = record
        else:
            saved[key] = record
    _Pickler(sink).dump(saved | {name: item for name, item in payload.meta.items() if name not in saved}, named=True)


def _write_mixed(payload: Payload, sink: Sink) -> None:
    for_paddle = {key: record for key, record in payload.tensors.items() if record.backend == "paddle"}
    for_torch = {key: record for key, record in payload.tensors.items() if record.backend != "paddle"}
    if foreign := [f"{key} ({record.dtype})" for key, record in for_paddle.items() if record.dtype not in _DTYPES]:
        raise CheckpointError(f"A Paddle file cannot hold {listed(foreign)}. Cast them to another dtype.")
    _Pickler(sink).dump({"paddle": _with_name_table(for_paddle), "torch": Payload(for_torch)})


PARAMETERS = Writer("paddle", (".pdparams",), _write_parameters, _DTYPES, keeps_ties=True, nests=True)
OPTIMIZER = Writer("paddle-optimizer", (".pdopt",), _write_optimizer, _DTYPES, keeps_ties=True, keeps_meta=True)
MIXED = Writer("mixed", (".pkl",), _write_mixed, torch_writer.WRITER.dtypes, keeps_ties=True)

"""Writing numpy's `.npz`: a zip with one `.npy` for each tensor."""

import zipfile

import numpy as np

from ckpt_widgets.core.dtypes import NUMPY
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.pickles.arrays import NUMPY_CODES
from ckpt_widgets.formats.writers.base import Sink
from ckpt_widgets.formats.writers.writer import Payload, Writer


def write(payload: Payload, sink: Sink) -> None:
    with zipfile.ZipFile(sink, "w") as archive:  # type: ignore[call-overload]
        for key, record in payload.tensors.items():
            info, encoded = zipfile.ZipInfo(f"{key}.npy"), f"{key}.npy".encode(errors="replace")
            if info.filename != f"{key}.npy" or encoded.decode() != info.filename or len(encoded) >= 2**16:
                raise CheckpointError(f"The key {key!r:.200} cannot be a name in an .npz file. Rename it.")
            with archive.open(info, "w", force_zip64=True) as member:
                header = {"descr": NUMPY[record.dtype].str, "fortran_order": False, "shape": record.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for block in sink.blocks(record):
                    member.write(block)


WRITER = Writer("npz", (".npz",), write, frozenset(NUMPY_CODES.values()))

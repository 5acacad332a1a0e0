"""The formats that open. A new format is one module and one row here."""

from collections.abc import Callable
from dataclasses import dataclass

from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.readers import (
    flax,
    gguf,
    hdf5,
    mixed,
    npy,
    paddle,
    plain_pickle,
    safetensors,
)
from ckpt_widgets.formats.readers.onnx import model as onnx
from ckpt_widgets.formats.readers.torch import distributed, legacy, script, tar, zipped


@dataclass(frozen=True)
class Format:
    name: str
    sniff: Callable[[Probe], bool]
    index: Callable[[Probe], Contents]


# Tried in order. Where a folder holds the same weights twice, the earlier format is the one shown.
FILE_FORMATS: list[Format] = [
    Format("safetensors", safetensors.sniff, safetensors.index),
    Format(distributed.NAME, distributed.sniff, distributed.index),
    Format("torchscript", script.sniff, script.index),
    Format("torch", zipped.sniff, zipped.index),
    Format("torch legacy", legacy.sniff, legacy.index),
    Format("torch legacy", tar.sniff, tar.index),
    Format("jittor", plain_pickle.sniff_jittor, plain_pickle.index_jittor),
    Format("mixed", mixed.sniff, mixed.index),
    Format("paddle", paddle.sniff, paddle.index),
    Format("pickle", plain_pickle.sniff, plain_pickle.index),
    Format("keras", hdf5.sniff_archive, hdf5.index_archive),
    Format("npz", npy.sniff_archive, npy.index_archive),
    Format("npy", npy.sniff, npy.index),
    Format("hdf5", hdf5.sniff, hdf5.index),
    Format("gguf", gguf.sniff, gguf.index),
    Format("flax", flax.sniff, flax.index),
    Format("onnx", onnx.sniff, onnx.index),
]

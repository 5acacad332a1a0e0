"""The formats that export. A new one is a `Writer` and one row here."""

from ckpt_widgets.formats.writers import flax, keras, npz
from ckpt_widgets.formats.writers import paddle as paddle_writer
from ckpt_widgets.formats.writers import safetensors as safetensors_writer
from ckpt_widgets.formats.writers import torch as torch_writer
from ckpt_widgets.formats.writers.writer import Writer

# The first is the default for a folder.
WRITERS: list[Writer] = [
    safetensors_writer.WRITER,
    torch_writer.WRITER,
    paddle_writer.PARAMETERS,
    paddle_writer.OPTIMIZER,
    paddle_writer.MIXED,
    npz.WRITER,
    keras.WRITER,
    flax.WRITER,
]

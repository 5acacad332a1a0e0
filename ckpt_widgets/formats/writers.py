"""The formats that export. A new one is a `Writer` and one row here."""

from ckpt_widgets.formats import npy, paddle_writer, safetensors_writer, torch_writer
from ckpt_widgets.formats.writing import Writer

# The first is the default for a folder.
WRITERS: list[Writer] = [
    safetensors_writer.WRITER,
    torch_writer.WRITER,
    paddle_writer.PARAMETERS,
    paddle_writer.OPTIMIZER,
    paddle_writer.MIXED,
    npy.WRITER,
]

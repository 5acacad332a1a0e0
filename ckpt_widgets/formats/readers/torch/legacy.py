"""What `torch.save` wrote before 1.6: five pickles in a row, then each storage behind its length."""

from typing import Any

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.files.location import cut_short, damaged
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.windows import Window
from ckpt_widgets.formats.pickles.loader import PickleLoader
from ckpt_widgets.formats.pickles.tensors import Storage, storage_dtype

_MAGIC = 0x1950A86A20F9469CFC6C
_LENGTH_BYTES = 8


def sniff(file: Probe) -> bool:
    return is_legacy(file.head)


def is_legacy(head: bytes) -> bool:
    is_binary = head[:1] == b"\x80" and _MAGIC.to_bytes(10, "little") in head[:24]
    return is_binary or head.startswith(b"L%d" % _MAGIC)


def index(file: Probe) -> Contents:
    loader, root = load(file.blob)
    return loader.contents(root, file.name)


def load(blob: Blob) -> tuple[PickleLoader, Any]:
    """The saved object, and the loader that read it."""
    windows: dict[str, Window] = {}

    def load_storage(identifier: Any) -> Any:
        if identifier[0] == "module":  # a class, saved with its source
            return identifier[1]
        _, kind, key, _device, numel, view = identifier
        dtype = storage_dtype(kind)
        _, offset, count = view or (None, 0, numel)
        if not isinstance(key, str) or any(type(number) is not int or number < 0 for number in (numel, offset, count)):
            raise ValueError("a storage's name or size is not valid")
        window = windows.setdefault(key, Window(blob, 0, numel * ITEMSIZE[dtype]))
        if (offset + count) * ITEMSIZE[dtype] > window.size:
            raise ValueError("a view points outside its storage")
        return Storage(dtype, window, offset * ITEMSIZE[dtype], count * ITEMSIZE[dtype], kind.name)

    loader = PickleLoader(blob, load_storage)
    _magic, _version, _system, root, keys = (loader.load() for _ in range(5))
    is_list_of_text = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not is_list_of_text or sorted(keys) != sorted(windows):
        raise damaged(blob.name, "its list of storages differs from those that its tensors use")
    position = loader.machine.source.position
    for key in keys:
        windows[key].start = position + _LENGTH_BYTES
        position += _LENGTH_BYTES + windows[key].size
    if position > blob.size:
        raise cut_short(blob, position)
    return loader, root

"""What `torch.save` wrote at first, as in torchvision's oldest weights: a tar of three pickle streams."""

import struct
from itertools import islice
from typing import Any

from ckpt_widgets.core import limits
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.files.cursor import parsing
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.tar_folder import tar_members
from ckpt_widgets.formats.files.windows import Window, checked_window
from ckpt_widgets.formats.pickles.loader import PickleLoader
from ckpt_widgets.formats.pickles.tensors import Storage, TensorBuilders, storage_dtype

_MEMBERS = ("sys_info", "pickle", "tensors", "storages")
_SEARCHED_BYTES = 2048
_OLD_TENSOR_TYPES = [
    f"{module}.{name}Tensor"
    for module in ("torch", "torch.cuda")
    for name in ("Double", "Float", "Half", "Long", "Int", "Short", "Char", "Byte")
]


def sniff(file: Probe) -> bool:
    """The first member is always sys_info, which an extended header may precede."""
    if not file.head.startswith((b"sys_info\0", b"././@PaxHeader\0")):
        return False
    return b"sys_info\0" in Window(file.blob, 0, min(_SEARCHED_BYTES, file.blob.size)).read()


def index(file: Probe) -> Contents:
    saved: dict[int, Any] = {}

    def load_saved(identifier: Any) -> Any:
        return identifier[0] if isinstance(identifier, tuple) else saved[int(identifier)]  # a class, or an object's id

    with parsing(file.name, "tar archive"):
        members = dict(islice(tar_members(file.blob), len(_MEMBERS)))
        storages, tensors = PickleLoader(members["storages"]), PickleLoader(members["tensors"])
        _read_storages(storages, saved)
        _read_tensors(tensors, saved)
        loader = PickleLoader(members["pickle"], load_saved)
    loader.absorb(storages)
    loader.absorb(tensors)
    return loader.contents(loader.load(), file.name, usual=_OLD_TENSOR_TYPES)


def _read_storages(loader: PickleLoader, saved: dict[int, Any]) -> None:
    source = loader.machine.source
    for _ in range(loader.load()):
        key, _device, kind = loader.load()
        dtype = storage_dtype(kind)
        data = source.skip(_numbers(loader, 1)[0] * ITEMSIZE[dtype])
        saved[int(key)] = Storage(dtype, data, 0, data.size)
    for key, root_key, offset, numel in loader.load():
        root = saved[int(root_key)]
        start, nbytes = (int(count) * ITEMSIZE[root.dtype] for count in (offset, numel))
        checked_window(root.blob, root.start + start, nbytes)
        saved[int(key)] = Storage(root.dtype, root.blob, root.start + start, nbytes)


def _read_tensors(loader: PickleLoader, saved: dict[int, Any]) -> None:
    builders = TensorBuilders()
    for _ in range(loader.load()):
        key, storage_key, _kind = loader.load()
        axes = _numbers(loader, 1)[0] & 0xFFFFFFFF  # the upper half was never set
        limits.check_limit(loader.machine.blob.name, "axes", axes, limits.MAX_AXES)
        *sizes, offset = _numbers(loader, 2 * axes + 1)
        if not isinstance(storage := saved[int(storage_key)], Storage):
            raise TypeError("a tensor's storage is no storage")
        # There were no scalars yet: a tensor without axes was an empty one.
        saved[int(key)] = builders.view(storage, offset, tuple(sizes[:axes]) or (0,), tuple(sizes[axes:]) or (1,))


def _numbers(loader: PickleLoader, count: int) -> tuple[int, ...]:
    """The 64-bit integers that follow the last pickle."""
    return struct.unpack(f"<{count}q", loader.machine.source.skip(8 * count).read())

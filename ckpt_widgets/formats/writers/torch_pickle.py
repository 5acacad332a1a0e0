"""Spelling out the pickle of a torch file, without torch.

Tensors and plain containers take only the few opcodes that `torch.load(weights_only=True)` accepts.
"""

import pickle
import struct
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterable
from functools import lru_cache
from math import prod
from typing import Any

from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape, contiguous_strides
from ckpt_widgets.formats.files.windows import Latin1Text, Window
from ckpt_widgets.formats.inert import FACTORIES, Global, Inert
from ckpt_widgets.formats.pickles.tensors import STORAGE_DTYPES, Storage
from ckpt_widgets.formats.writers.opcodes import push_global, push_plain, push_text

_STORAGE_CLASSES = {dtype: name for name, dtype in STORAGE_DTYPES.items() if name[0] != "Q" and name != "Untyped"}
_NUMBER = struct.Struct("<I").pack
_EMPTY_ORDERED_DICT = push_global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
_ATTRIBUTES = ("_metadata", "metadata")


def spell(tree: Any) -> tuple[bytes, list[TensorRecord]]:
    """The pickle, and the tensor that each of its storages holds. Tied tensors share one."""
    speller = _Speller()
    speller.add(tree)
    return pickle.PROTO + bytes([speller.protocol]) + b"".join(speller.parts) + pickle.STOP, speller.stored


class _Speller:
    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.protocol = 2
        self.stored: list[TensorRecord] = []
        self._storages: dict[Hashable, int] = {}
        self._memo: dict[
            int, tuple[int, Any]
        ] = {}  # by id: its number, and the node, held so that the id stays its own

    def add(self, node: Any) -> None:
        if type(node) is str:
            self.parts.append(push_text(node))
        elif isinstance(node, TensorRecord):
            self._tensor(node)
        elif id(node) in self._memo:
            self.parts.append(pickle.LONG_BINGET + _NUMBER(self._memo[id(node)][0]))
        elif type(node) in (dict, OrderedDict):
            self._dict(node)
        elif type(node) is list:
            self._remember(node, pickle.EMPTY_LIST)
            self._marked(node, pickle.APPENDS)
        elif type(node) is tuple:
            self._marked(node, pickle.TUPLE)
            self._remember(node)
        elif type(node) is Counter:
            self.add(Inert(Global("collections", "Counter"), (dict(node),)))
        elif type(node) is defaultdict and (factory := node.default_factory) and factory in FACTORIES.values():
            self.add(Inert(Global("collections", "defaultdict"), (Global("builtins", factory.__name__),), items=node))
        elif type(node) is set:
            self.add(Inert(Global("builtins", "set"), (sorted(node, key=repr),)))
        elif isinstance(node, Global):
            self.parts.append(push_global(node.module, node.name))
            if "." in node.name:  # a class inside a class
                self.protocol = 4
        elif isinstance(node, Inert):
            self._object(node)
        elif isinstance(node, Storage):
            self._tensor(node.as_record())
        elif isinstance(node, Window | Latin1Text):  # bytes that opening has skipped
            blob = node.measured if isinstance(node, Latin1Text) else node
            self.parts.append(push_plain(Window(blob, 0, blob.size).read()))
        else:
            self._live(node)

    def _tensor(self, record: TensorRecord) -> None:
        number = self._storages.setdefault(record.identity or object(), len(self.stored))
        if number == len(self.stored):
            self.stored.append(record)
        before, after = _around_storage_key(record.dtype, record.shape)
        self.parts += before, push_text(str(number)), after

    def _dict(self, node: dict[Any, Any]) -> None:
        self._remember(node, pickle.EMPTY_DICT if type(node) is dict else _EMPTY_ORDERED_DICT)
        self._items(node)
        if attributes := {name: getattr(node, name) for name in _ATTRIBUTES if hasattr(node, name)}:
            self.add(attributes)
            self.parts.append(pickle.BUILD)

    def _object(self, node: Inert) -> None:
        """The call that the source's pickle asked for, asked for again. Nothing is called here."""
        if not isinstance(node.maker, Global | Inert):
            raise CheckpointError(f"The checkpoint holds a {node.maker!s:.40}, which cannot be written again.")
        self.add(node.maker)
        self.add(tuple(node.args))
        self._remember(node, pickle.NEWOBJ if node.is_new else pickle.REDUCE)
        if node.elements:
            self._marked(node.elements, pickle.APPENDS)
        self._items(node.items)
        if node.state is not None:
            self.add(node.state)
            self.parts.append(pickle.BUILD)

    def _live(self, node: Any) -> None:
        try:
            self.parts.append(push_plain(node))
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise CheckpointError(f"A {type(node).__name__} cannot be saved ({error}). Take it out first.") from error

    def _items(self, items: dict[Any, Any]) -> None:
        if items:
            self._marked((each for pair in items.items() for each in pair), pickle.SETITEMS)

    def _marked(self, nodes: Iterable[Any], closing: bytes) -> None:
        self.parts.append(pickle.MARK)
        for node in nodes:
            self.add(node)
        self.parts.append(closing)

    def _remember(self, node: Any, making: bytes = b"") -> None:
        number = self._memo.setdefault(id(node), (len(self._memo), node))[0]
        self.parts.append(making + pickle.LONG_BINPUT + _NUMBER(number))


@lru_cache(maxsize=1024)
def _around_storage_key(dtype: str, shape: Shape) -> tuple[bytes, bytes]:
    """The opcodes of a tensor, before and after the name of its storage."""
    if dtype in _STORAGE_CLASSES:
        rebuild, storage = "_rebuild_tensor_v2", push_global("torch", f"{_STORAGE_CLASSES[dtype]}Storage")
        count, last_argument = prod(shape), b""
    else:  # newer dtypes have no storage class of their own
        rebuild, storage = "_rebuild_tensor_v3", push_global("torch.storage", "UntypedStorage")
        count, last_argument = prod(shape) * ITEMSIZE[dtype], push_global("torch", dtype)
    before = push_global("torch._utils", rebuild) + pickle.MARK + pickle.MARK + push_text("storage") + storage
    end_of_storage = push_text("cpu") + push_plain(count) + pickle.TUPLE + pickle.BINPERSID
    view = b"".join(map(push_plain, (0, shape, contiguous_strides(shape), False)))
    return before, end_of_storage + view + _EMPTY_ORDERED_DICT + last_argument + pickle.TUPLE + pickle.REDUCE

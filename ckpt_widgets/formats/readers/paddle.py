"""What `paddle.save` writes: a pickle of numpy arrays and their parameters' names."""

from typing import Any

from msgspec.structs import replace

from ckpt_widgets.core import limits
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.files.cursor import parsing
from ckpt_widgets.formats.files.derived_blobs import join_flat_parts
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.grouping import contents_of
from ckpt_widgets.formats.inert import Inert
from ckpt_widgets.formats.pickles.loader import PickleLoader
from ckpt_widgets.formats.readers import plain_pickle

NAME_TABLE = "StructuredToParameterName@@"
_SLICE_TABLE = "UnpackBigParamInfor@@"
_SUFFIXES = (".pdparams", ".pdopt", ".pdema", ".pdstates", ".pdtensor")


def sniff(file: Probe) -> bool:
    """Where nothing but arrays was saved, only the name tells that uint16 means bfloat16."""
    if not plain_pickle.sniff(file):
        return False
    loader, root = plain_pickle.unpickled(file)
    has_tables = isinstance(root, dict) and (NAME_TABLE in root or _SLICE_TABLE in root)
    reduces_tensors = any(_wrapped_tensor(call) is not None for call in loader.machine.builtin_calls)
    return has_tables or reduces_tensors or file.location.name.lower().endswith(_SUFFIXES)


def index(file: Probe) -> Contents:
    loader, root = plain_pickle.unpickled(file)
    arrays = PaddleArrays(loader, file.name)
    contents = contents_of(arrays.apply_tables(root), file.name, arrays.recognize)
    # Paddle itself reduces a DenseTensor to one fixed call of eval. Any other call of it is reported.
    evals = [call for call in loader.machine.builtin_calls if call.class_name == "builtins.eval"]
    is_paddles_own = bool(evals) and all(_wrapped_tensor(call) is not None for call in evals)
    contents.problems += loader.problems(file.name, usual=["builtins.eval"] if is_paddles_own else [])
    return contents


class PaddleArrays:
    def __init__(self, loader: PickleLoader, file: str) -> None:
        self._loader, self._file = loader, file

    def recognize(self, node: Any) -> TensorRecord | None:
        name, array = _wrapped_tensor(node) or (node if _is_named(node) else ("", node))
        record = self._loader.recognize(array)
        if record is None:
            return None
        dtype = "bfloat16" if record.dtype == "uint16" else record.dtype
        return replace(record, dtype=dtype, backend="paddle", native_name=name)

    def apply_tables(self, root: Any) -> Any:
        """The saved dict as `paddle.load` gives it: sliced parameters joined, names attached, both tables gone."""
        if not isinstance(root, dict):
            return root
        entries = dict(root)
        names, sliced = entries.pop(NAME_TABLE, {}), entries.pop(_SLICE_TABLE, {})
        with parsing(self._file, "table of names or slices"):
            if not isinstance(names, dict) or not isinstance(sliced, dict):
                raise TypeError("it is no dict")
            for key, parts in sliced.items():
                if not all(isinstance(part, str) for part in parts["slices"]):
                    raise TypeError("a slice's name is no text")
                slices = [self.recognize(entries.pop(part)) for part in parts["slices"]]
                entries[key] = join_flat_parts(slices, limits.checked_shape(tuple(parts["OriginShape"])))
        for key, name in names.items():
            node = entries.get(key)
            record = node if isinstance(node, TensorRecord) else self.recognize(node)
            if record is not None and isinstance(name, str):
                entries[key] = replace(record, native_name=name)
        # Slices are saved last, but the name table keeps the model's order.
        return {key: entries[key] for key in names if key in entries} | entries if sliced else entries


def _is_named(node: Any) -> bool:
    return isinstance(node, tuple) and len(node) == 2 and isinstance(node[0], str)


def _wrapped_tensor(node: Any) -> tuple[str, Any] | None:
    """The name and array of `tuple((name, array))` or `eval("data", {"data": array})`, neither of which is called."""
    if not isinstance(node, Inert) or not isinstance(node.args, tuple):
        return None
    match node.class_name, node.args:
        case "builtins.tuple", ((str(name), Inert() as array),):
            return name, array
        case "builtins.eval", ("data", {"data": Inert() as array}):
            return "", array
    return None

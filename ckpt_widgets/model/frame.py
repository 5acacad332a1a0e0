"""The table with one row per tensor. Work is done once per distinct shape or key pattern, then spread to rows."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import attrgetter

import numpy as np
import pandas as pd

from ckpt_widgets.core.columns import first_rows, number_values, objects
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.strides import classify
from ckpt_widgets.formats.contents import Contents, Tensors
from ckpt_widgets.formats.optimizer_keys import is_optimizer_state
from ckpt_widgets.model.names.kinds import kind_of
from ckpt_widgets.model.optimizer import parameter_column
from ckpt_widgets.model.quantization.weight import Quantized
from ckpt_widgets.model.ties import shared_storage

_DROP_DIGITS = str.maketrans("", "", "0123456789")


def build_frame(tensors: Tensors, quantized: Mapping[str, Quantized], contents: Contents, group: str) -> pd.DataFrame:
    with gc_paused():
        keys, records = list(tensors), list(tensors.values())
        alike, firsts = _group(map(attrgetter("dtype", "shape", "stride", "encoding", "backend"), records))
        examples = [records[row] for row in firsts]
        in_blob, firsts = _group(map(attrgetter("blob"), records))
        names = [blob.name if (blob := records[row].blob) else "" for row in firsts]
        files = map({name: _short_name(name, contents) for name in set(names)}.get, names)
        columns = {
            "shape": objects(each.shape for each in examples)[alike],
            "dtype": objects(each.encoding.name if each.encoding else each.dtype for each in examples)[alike],
            "numel": np.array([each.numel for each in examples], np.int64)[alike],
            "nbytes": np.array([(each.encoding or each).nbytes for each in examples], np.int64)[alike],
            "kind": _kinds(keys, tensors, alike),
            "file": objects(files)[in_blob],
            "stride": objects(each.strides for each in examples)[alike],
            "layout": objects(classify(each.shape, each.strides) for each in examples)[alike],
            "tied_to": _ties(keys, tensors),
            "backend": objects(each.backend for each in examples)[alike],
        }
        columns |= _count_parameters(keys, columns, quantized)
        if is_optimizer_state(tensors, group):
            columns["parameter"] = objects(parameter_column(tensors, contents))
        index = pd.Index(keys, dtype=object, name="key")
        series = {name: pd.Series(values, index, values.dtype, copy=False) for name, values in columns.items()}
        return pd.DataFrame(series, index, copy=False)


def _group(values: Iterable[Hashable]) -> tuple[np.ndarray, Sequence[int]]:
    """A code for each value, equal for equal values, and the first row of each code."""
    codes, _ = number_values(values)
    return codes, first_rows(codes)


def _short_name(file: str, contents: Contents) -> str:
    inside = file.removeprefix(contents.name)
    return inside[1:] if inside != file and inside[:1] in ("/", "\\") else file.replace("\\", "/").rpartition("/")[2]


def _kinds(keys: list[str], tensors: Tensors, alike: np.ndarray) -> np.ndarray:
    patterns = "\0".join(keys).translate(_DROP_DIGITS).split("\0")
    if len(patterns) != len(keys):
        patterns = keys
    codes, firsts = _group(zip(patterns, alike.tolist(), strict=True))
    kinds = objects(kind_of(keys[row], tensors) for row in firsts)[codes]
    # In a Sequential, `0.bias` and `1.bias` look alike and may belong to a convolution and a norm.
    numbered = np.array([patterns[row].endswith("..bias") or patterns[row] == ".bias" for row in firsts], bool)
    for row in np.flatnonzero(numbered[codes]):
        kinds[row] = kind_of(keys[row], tensors)
    return kinds


def _ties(keys: list[str], tensors: Tensors) -> np.ndarray:
    shared = shared_storage(tensors)
    return objects(map(shared.get, keys)) if shared else np.full(len(keys), None, object)


def _count_parameters(
    keys: list[str], columns: dict[str, np.ndarray], quantized: Mapping[str, Quantized]
) -> dict[str, np.ndarray]:
    params, kinds = columns["numel"].copy(), columns["kind"]
    schemes, helper_of = np.full(len(keys), None, object), np.full(len(keys), None, object)
    if quantized:
        find = pd.Index(keys, dtype=object).get_indexer
        owners = {helper: key for key, weight in quantized.items() for helper in weight.helpers.values()}
        weights, helpers = find(list(quantized)), find(list(owners))
        schemes[weights] = ["unknown" if each.shape is None else each.scheme for each in quantized.values()]
        params[weights] = [
            each.params or count for each, count in zip(quantized.values(), params[weights], strict=True)
        ]
        params[helpers], helper_of[helpers] = 0, list(owners.values())
        kinds[helpers] = kinds[find(list(owners.values()))]
    params[columns["tied_to"] != None] = 0  # noqa: E711 - element by element
    return {"params": params, "quantization": schemes, "helper_of": helper_of}

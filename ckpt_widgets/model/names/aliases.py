"""What a tensor would be called, where its file only numbers it."""

import re
from collections import defaultdict
from collections.abc import Mapping

from ckpt_widgets.core.record import TensorRecord

_KERAS_VARIABLE = re.compile(r"(.+)\.vars\.([0-9])")
_KERAS_COUNT = re.compile(r"(?<![^./])([a-z_0-9]+)_1(?=[./])")
_SEGMENT = re.compile(r"[^./]+(?=[./])")
_NORM_LEAVES = ("gamma", "beta", "moving_mean", "moving_variance")


def aliases_of(records: Mapping[str, TensorRecord]) -> dict[str, str]:
    """A more telling name for each key that has one. Its last name says how the tensor is stored."""
    aliases = _onnx_names(records) | _keras_leaves(records)
    keras = {key: aliases.get(key, key) for key in records if "/" in key or ".vars." in key}
    # Keras counts the layers of a class as `dense`, `dense_1`, `dense_2`.
    counted = {stem for key in keras for stem in _KERAS_COUNT.findall(key)}
    for key, alias in keras.items():
        alias = _SEGMENT.sub(lambda name: f"{name[0]}_0" if name[0] in counted else name[0], alias)
        aliases[key] = alias.replace("/", ".")
    return aliases


def _onnx_names(records: Mapping[str, TensorRecord]) -> dict[str, str]:
    """The reader takes the names from the graph. A MatMul has its inputs first, as a `kernel` does."""
    names = {key: record.native_name for key, record in records.items() if record.backend == "onnx"}
    return {
        key: re.sub("weight$", "kernel", name) if "MatMul" in key else name
        for key, name in names.items()
        if name and key.startswith("onnx::")  # else a rule has named it already
    }


def _keras_leaves(records: Mapping[str, TensorRecord]) -> dict[str, str]:
    """A `.weights.h5` file numbers a layer's variables in the order in which the layer made them."""
    layers: dict[str, dict[int, str]] = defaultdict(dict)
    for key in records:
        if ".vars." in key and (match := _KERAS_VARIABLE.fullmatch(key)):
            layers[match[1]][int(match[2])] = key
    aliases: dict[str, str] = {}
    for layer, variables in layers.items():
        keys = [variables[number] for number in sorted(variables)]
        leaves = _leaves(layer.rpartition(".")[2], [len(records[key].shape) for key in keys])
        aliases |= {key: f"{layer}.{leaf}" for key, leaf in zip(keys, leaves, strict=False)}
    return aliases


def _leaves(name: str, ranks: list[int]) -> tuple[str, ...]:
    if "normalization" in name:
        is_whole = len(ranks) == 4 if "batch" in name else name.startswith(("layer", "group", "rms"))
        return _NORM_LEAVES if is_whole else ()
    if ranks[0] < 2:
        return ()
    if "embedding" in name:
        return ("embeddings",)
    if "cell" in name:
        return "kernel", "recurrent_kernel", "bias"
    if "separable" in name:
        return "depthwise.kernel", "pointwise.kernel", "pointwise.bias"
    return ("kernel", "bias") if len(ranks) <= 2 else ()

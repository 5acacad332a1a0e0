"""Adapters that are no product of two factors, each as a step on a whole weight.

The formulas are those of PEFT and of LyCORIS, whose files kohya's scripts write too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from ckpt_widgets.core.dtypes import NUMPY
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.core.values import read_array
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.lora.merging.base import Base
from ckpt_widgets.lora.merging.placing import INCOMPLETE, MISSING, OK, SHAPE_MISMATCH
from ckpt_widgets.lora.reading.adapter import AdapterIndex
from ckpt_widgets.model.names.adapters import DIFFERENCE, IA3, KOHYA_DORA, LOHA, LOKR, TOKENS, VariantKeys, unwrap
from ckpt_widgets.model.names.words import weight_path
from ckpt_widgets.model.orientation import is_conv1d

Step = Callable[[np.ndarray], np.ndarray]  # from a weight in float32 or float64, to its new values


@dataclass(frozen=True)
class Rework:
    """What one variant does to one tensor of the base."""

    variant: VariantKeys
    key: str
    step: Step | None = None
    status: str = OK
    hint: str = ""


class _Misfit(Exception):
    def __init__(self, status: str, hint: str) -> None:
        self.status, self.hint = status, hint


def place_variants(adapter: AdapterIndex, base: Base) -> Iterator[Rework]:
    """kohya's DoRA comes last, since it rescales the sum of the weight and its update."""
    for variant in sorted(adapter.variants, key=lambda each: each.method == KOHYA_DORA):
        layer = _Layer(variant, adapter, base)
        try:
            yield from [Rework(variant, key, step) for key, step in _METHODS[variant.method](layer)]
        except _Misfit as misfit:
            yield Rework(variant, "", None, misfit.status, misfit.hint)


def reworked_values(key: str, weight: TensorRecord, steps: Sequence[Step], dtype: str) -> np.ndarray:
    values = read_array(weight)
    was_finite = np.isfinite(values).all()
    with np.errstate(all="ignore"):
        for step in steps:
            values = step(values)
        values = values.astype(NUMPY[dtype], order="C")
    if was_finite and not np.isfinite(values).all():
        raise CheckpointError(
            f"Merging makes values of {key} non-finite in {dtype}. Check the adapter's scale, or export with "
            "dtype='float32'."
        )
    return values


class _Layer:
    """A variant's tensors, beside the base's layer that they are for."""

    def __init__(self, variant: VariantKeys, adapter: AdapterIndex, base: Base) -> None:
        self.adapter, self.base = adapter, base
        self.own_path = unwrap(variant.path)[0]
        self.path = base.prefixed(self.own_path)
        self.tensors = {role: adapter.checkpoint.records[key] for role, key in variant.keys.items()}

    def key(self, leaf: str = "weight") -> str:
        matrix = self.base.key(self.path)
        key = matrix if matrix and leaf == "weight" else self.base.any_key(f"{self.path}.{leaf}")
        if key is None:
            raise _Misfit(MISSING, f"the base has no such {leaf}")
        return key

    def shape_of(self, role: str) -> Shape:
        if role not in self.tensors:
            raise _Misfit(INCOMPLETE, f"its {role} is absent")
        return self.tensors[role].shape

    def matrix_shape(self, name: str, core: str = "") -> Shape:
        """Of a matrix that is stored whole, as two factors, or as two factors around a Tucker core."""
        if name in self.tensors:
            return self.shape_of(name)
        a, b = self.shape_of(f"{name}_a"), self.shape_of(f"{name}_b")
        inner = self.shape_of(core) if core in self.tensors else ()
        if len(a) != 2 or len(b) < 2 or (inner[:2] != (a[0], b[0]) if inner else a[1] != b[0]):
            raise _Misfit(SHAPE_MISMATCH, f"{name}_a is {list(a)} and {name}_b is {list(b)}, which do not multiply")
        return (a[1], b[1], *inner[2:]) if inner else (a[0], *b[1:])

    def scale(self, rank: int | None) -> float:
        """`rank` is None where no matrix is factored, for which LyCORIS ignores alpha."""
        if "alpha" in self.tensors and not self.adapter.is_scale_given:
            return float(read_array(self.tensors["alpha"]).reshape(-1)[0]) / rank if rank else 1.0
        scale = self.adapter.config.variant_scale(self.own_path)
        if scale is None:
            raise _Misfit(INCOMPLETE, "no config or alpha gives its scale, which is alpha / rank: pass adapter_scale=")
        return scale

    def check_update(self, shape: Shape) -> None:
        key = self.key()
        wanted = self.base.shapes[key]
        if is_conv1d(self.path, self.base.config) or shape[0] != wanted[0] or prod(shape) != prod(wanted):
            raise _Misfit(SHAPE_MISMATCH, f"its update is {list(shape)}, and {key} needs {list(wanted)}")

    def check_vector(self, role: str, key: str, shape: Shape) -> None:
        """It must run along one axis of the weight."""
        wanted = self.base.shapes[key]
        if len(shape) != len(wanted) or any(size not in (1, full) for size, full in zip(shape, wanted, strict=True)):
            raise _Misfit(SHAPE_MISMATCH, f"its {role} is {list(shape)}, which does not fit {key} of {list(wanted)}")


def _values(tensors: Tensors, role: str, like: np.ndarray) -> np.ndarray:
    return read_array(tensors[role]).astype(like.dtype)


def _matrix(tensors: Tensors, name: str, core: str, like: np.ndarray) -> np.ndarray:
    if name in tensors:
        return _values(tensors, name, like)
    a, b = (_values(tensors, f"{name}_{side}", like) for side in "ab")
    if core in tensors:
        return np.einsum("ij...,ip,jr->pr...", _values(tensors, core, like), a, b, optimize=True)
    return np.tensordot(a, b, 1)


def _loha(layer: _Layer) -> Iterator[tuple[str, Step]]:
    for number in "12":
        layer.check_update(layer.matrix_shape(f"hada_w{number}", f"hada_t{number}"))
    yield layer.key(), partial(_add_hadamard, layer.tensors, layer.scale(layer.shape_of("hada_w1_b")[0]))


def _add_hadamard(tensors: Tensors, scale: float, weight: np.ndarray) -> np.ndarray:
    first, second = (_matrix(tensors, f"hada_w{n}", f"hada_t{n}", weight).reshape(weight.shape) for n in "12")
    return weight + first * second * scale


def _lokr(layer: _Layer) -> Iterator[tuple[str, Step]]:
    outer, inner = layer.matrix_shape("lokr_w1"), layer.matrix_shape("lokr_w2", "lokr_t2")
    layer.check_update((outer[0] * inner[0], prod(outer[1:]) * prod(inner[1:])))
    ranks = [layer.shape_of(role)[0] for role in ("lokr_w2_b", "lokr_w1_b") if role in layer.tensors]
    yield layer.key(), partial(_add_kronecker, layer.tensors, layer.scale(ranks[0] if ranks else None))


def _add_kronecker(tensors: Tensors, scale: float, weight: np.ndarray) -> np.ndarray:
    outer, inner = _matrix(tensors, "lokr_w1", "", weight), _matrix(tensors, "lokr_w2", "lokr_t2", weight)
    update = np.kron(outer.reshape(len(outer), -1), inner.reshape(len(inner), -1))
    return weight + update.reshape(weight.shape) * scale


def _ia3(layer: _Layer) -> Iterator[tuple[str, Step]]:
    """PEFT stores a gain on the outputs as [out, 1] or, for a convolution, as [1, out, 1, ...]."""
    key, shape, config = layer.key(), layer.shape_of("ia3_l"), layer.adapter.config
    scales_inputs = shape[0] == 1 if len(shape) == 2 and prod(shape) > 1 else config.is_feed_forward(layer.own_path)
    if scales_inputs is None:
        raise _Misfit(INCOMPLETE, "only adapter_config.json says whether it scales the inputs or the outputs")
    along = [1] * len(shape)
    inputs_first = is_conv1d(layer.path, layer.base.config)
    if inputs_first is None:
        inputs_first = len(shape) == 2 and bool(config.values.get("fan_in_fan_out"))
    along[int(scales_inputs != inputs_first)] = prod(shape)
    layer.check_vector("ia3_l", key, tuple(along))
    yield key, partial(_multiply, layer.tensors, tuple(along))
    if not scales_inputs and (bias := f"{weight_path(key)}.bias") in layer.base.records:
        yield bias, partial(_multiply, layer.tensors, (-1,))


def _multiply(tensors: Tensors, shape: Shape, weight: np.ndarray) -> np.ndarray:
    return weight * _values(tensors, "ia3_l", weight).reshape(shape)


def _kohya_dora(layer: _Layer) -> Iterator[tuple[str, Step]]:
    layer.check_vector("dora_scale", layer.key(), layer.shape_of("dora_scale"))
    yield layer.key(), partial(_set_lengths, layer.tensors)


def _set_lengths(tensors: Tensors, weight: np.ndarray) -> np.ndarray:
    """The shape of dora_scale says whether it holds a length for each output or for each input."""
    lengths = _values(tensors, "dora_scale", weight)
    others = tuple(axis for axis, size in enumerate(lengths.shape) if size == 1)
    norms = np.sqrt(np.square(weight).sum(axis=others, keepdims=True)) + np.finfo(weight.dtype).eps
    return weight * (lengths / norms)


def _tokens(layer: _Layer) -> Iterator[tuple[str, Step]]:
    key, shape = layer.key(), layer.shape_of("trainable_tokens_delta")
    rows, table = layer.adapter.config.token_rows(layer.own_path), layer.base.shapes[key]
    if not rows:
        raise _Misfit(INCOMPLETE, "only adapter_config.json says which tokens it holds")
    if shape != (len(rows), *table[1:]) or not 0 <= min(rows) <= max(rows) < table[0]:
        raise _Misfit(SHAPE_MISMATCH, f"it is {list(shape)} for tokens up to {max(rows)}, and {key} is {list(table)}")
    yield key, partial(_set_rows, layer.tensors, rows)


def _set_rows(tensors: Tensors, rows: list[int], weight: np.ndarray) -> np.ndarray:
    weight = weight.copy()
    weight[rows] = _values(tensors, "trainable_tokens_delta", weight)
    return weight


def _differences(layer: _Layer) -> Iterator[tuple[str, Step]]:
    for role, leaf in (("diff", "weight"), ("diff_b", "bias"), ("w_norm", "weight"), ("b_norm", "bias")):
        if role in layer.tensors:
            key, shape = layer.key(leaf), layer.shape_of(role)
            if shape != (wanted := layer.base.shapes[key]):
                raise _Misfit(SHAPE_MISMATCH, f"its {role} is {list(shape)}, and {key} is {list(wanted)}")
            yield key, partial(_add, layer.tensors, role)


def _add(tensors: Tensors, role: str, weight: np.ndarray) -> np.ndarray:
    return weight + _values(tensors, role, weight)


_METHODS = {LOHA: _loha, LOKR: _lokr, IA3: _ia3, KOHYA_DORA: _kohya_dora, TOKENS: _tokens, DIFFERENCE: _differences}

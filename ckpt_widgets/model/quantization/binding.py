"""Finding the quantized weights of a checkpoint. One is decoded only if all that is said of it is understood."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.model.orientation import is_conv1d
from ckpt_widgets.model.quantization.schemes import (
    awq,
    bitsandbytes,
    comfy,
    compressed_tensors,
    float4,
    gptq,
    mlx,
    scaled,
)
from ckpt_widgets.model.quantization.settings import Settings
from ckpt_widgets.model.quantization.weight import Decoder, Layer, NotUnderstood, Quantized, require


class Scheme(NamedTuple):
    recognize: Callable[[Layer], Quantized | None]
    decoder: Callable[[Layer, Quantized], Decoder]  # raises NotUnderstood


# Tried in order. A new scheme is one module and one row here.
SCHEMES = [
    Scheme(comfy.recognize, comfy.decoder),
    Scheme(bitsandbytes.recognize, bitsandbytes.decoder),
    Scheme(gptq.recognize, gptq.decoder),
    Scheme(awq.recognize, awq.decoder),
    Scheme(compressed_tensors.recognize, compressed_tensors.decoder),
    Scheme(mlx.recognize, mlx.decoder),
    Scheme(float4.recognize, float4.decoder),
    Scheme(scaled.recognize, scaled.decoder),
]

_NARROW_DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float8", "float4")
# The roles of what a layer keeps about its activations, by the ending of the key.
_ACTIVATION_ROLES = {
    **{name: name for name in ("input_scale", "input_zero_point", "input_global_scale")},
    **{name: name for name in ("output_scale", "output_zero_point", "input_scale_ub")},
    **{name: f"input_{name}" for name in ("scale_input", "activation_scale", "qscale_act", "act_scale")},
    **{f"weight_act_quant_{name}": f"input_quant_{name}" for name in ("scale", "zero_point")},
}
_HARMLESS = re.compile(r"(bias|_extra_state|^[kv]_scale|^kv_scale)$")
_LIKE_A_SCALE = re.compile(
    r"scal(e|ing)|_scalar|zero|absmax|amax|quant|shift|codebook|centroid|alpha$|(^|[._])(zp|lut|s|sf|scb|su|sv|g_idx)($|[._])",
    re.IGNORECASE,
)
_A_HELPER = re.compile(r"scale|zero|absmax|codebook|g_idx|lut$", re.IGNORECASE)
_LIKE_A_WEIGHT = re.compile(r"weight|kernel|codes|^w(_|$)", re.IGNORECASE)
_NO_WEIGHT = re.compile(r"mask|ind(ex|ices)|ids?$|idx|bias|position|state|count|shape", re.IGNORECASE)
_SCALE_ENTRIES = ("scale", "scales", "scale_inv", "scale_weight", "scaling_factor", "w_scale", "amax", "absmax")
_MOST_IN_A_LAYER = 8
_WEIGHT_ENDINGS = ("weight", "kernel", "quantized", "weight_quant")
_PACKED_NAMES = ("qweight", "weight_packed")
_PACKED_ENDING = re.compile(r"(\._data|\.qdata|_qdata|_packed|_quantized|[._]blocks)+$")


def bind_quantized(
    tensors: Mapping[str, TensorRecord], sidecars: Mapping[str, Mapping[str, Any]], meta: Mapping[str, Any] = {}
) -> dict[str, Quantized]:
    """The quantized weights by key, those of unknown packing included."""
    narrow = {name for name in set(map(attrgetter("dtype"), tensors.values())) if name.startswith(_NARROW_DTYPES)}
    if not narrow:
        return {}
    # bitsandbytes may keep its bytes in a floating type.
    keys = [key for key, record in tensors.items() if record.dtype in narrow]
    keys += [key for key in _without_absmax(tensors) if tensors[key].dtype not in narrow]
    settings = Settings(sidecars, meta)
    layers = [Layer(key, tensors, settings.for_key(key)) for key in keys if tensors[key].shape and tensors[key].numel]
    found = {layer.key: each for layer in layers if (each := _recognize(layer))}
    taken = {helper for _, weight in found.values() for helper in weight.helpers.values()}
    siblings = _Siblings(tensors, taken | found.keys())
    bound = {}
    for layer in layers:
        if layer.key in taken:
            continue
        if layer.key in found:
            bound[layer.key] = _checked(layer, *found[layer.key], siblings)
        elif weight := _unknown_packing(layer, siblings):
            bound[layer.key] = weight
    helpers = {helper for weight in bound.values() for helper in weight.helpers.values()}
    return {key: weight for key, weight in bound.items() if key not in helpers}


def _without_absmax(tensors: Mapping[str, TensorRecord]) -> list[str]:
    stems = (key.removesuffix(".absmax") for key in tensors if key.endswith(".absmax"))
    return [stem for stem in stems if stem in tensors]


def _recognize(layer: Layer) -> tuple[Scheme, Quantized] | None:
    for scheme in SCHEMES:
        if weight := scheme.recognize(layer):
            return scheme, weight
    return None


class _Siblings:
    """The tensors beside a weight that no scheme has claimed."""

    def __init__(self, tensors: Mapping[str, TensorRecord], claimed: set[str]) -> None:
        self._sorted = sorted(tensors.keys() - claimed)
        self._by_module: dict[str, dict[str, str]] = {}
        self._scales: dict[str, dict[str, str]] = {}
        self._by_tail: dict[str, dict[str, str]] = {}
        for key in self._sorted:
            head, _, tail = key.partition(".")
            self._by_tail.setdefault(tail, {})[head] = key
            module, _, leaf = key.rpartition(".")
            self._by_module.setdefault(module, {})[leaf] = key

    def in_module(self, module: str) -> dict[str, str]:
        """Their keys, by name."""
        return self._by_module.get(module, {})

    def scales_in(self, module: str) -> dict[str, str]:
        if module not in self._scales:
            self._scales[module] = _scale_like(self.in_module(module))
        return self._scales[module]

    def under_a_prefix(self, tail: str) -> dict[str, str]:
        """The keys that are one segment and then `tail`, by that segment."""
        return self._by_tail.get(tail, {})

    def named_after(self, stem: str) -> dict[str, str]:
        """The keys that go on from `stem`, by the rest of the name."""
        found = {}
        for position in range(bisect_left(self._sorted, stem), len(self._sorted)):
            if not (key := self._sorted[position]).startswith(stem):
                break
            if key[len(stem) : len(stem) + 1] in (".", "_"):
                found[key[len(stem) + 1 :]] = key
        return found


def _checked(layer: Layer, scheme: Scheme, weight: Quantized, siblings: _Siblings) -> Quantized:
    plain_key = weight.plain_key or layer.key
    module, _, leaf = plain_key.rpartition(".")
    # A library that packs a layer puts its outputs first, whatever the layer was.
    is_turned = weight.scheme not in ("float8", "int8") and bool(is_conv1d(module, layer.settings.config))
    weight = replace(weight, plain_key=plain_key, is_transposed=weight.is_transposed or is_turned)
    strangers = []
    for name, key in (
        siblings.named_after(plain_key) | (siblings.in_module(module) if leaf == "weight" else {})
    ).items():
        if role := _ACTIVATION_ROLES.get(name.lstrip("_")):
            weight.helpers[role] = key
        elif not _HARMLESS.search(name) and key not in strangers:
            strangers.append(key)
            if _LIKE_A_SCALE.search(name):
                weight.helpers[f"other_{name}"] = key
    try:
        if strangers:
            raise NotUnderstood(f"what {listed(strangers)} does to it is not known")
        require(not layer.settings.runs_transforms, "the config has the model transform its activations")
        return replace(weight, decoder=scheme.decoder(layer, weight))
    except NotUnderstood as cause:
        return _refused(layer.key, weight, str(cause))


def _unknown_packing(layer: Layer, siblings: _Siblings) -> Quantized | None:
    """A narrow matrix beside something like a scale, or in a model that says it is quantized."""
    record, stem = layer.record, _PACKED_ENDING.sub("", layer.key)
    is_named_weight = bool(_LIKE_A_WEIGHT.search(stem.rpartition(".")[2])) or layer.module.endswith("weight")
    if _A_HELPER.search(layer.leaf) or (len(record.shape) < 2 and not is_named_weight):
        return None
    if not is_named_weight and not record.dtype.startswith(("float", "int8")) and _NO_WEIGHT.search(layer.leaf):
        return None
    helpers, beside = _scale_like(siblings.named_after(stem)), siblings.in_module(layer.module)
    # Among many unrelated tensors, a scale says nothing about this one.
    if not helpers and (len(beside) <= _MOST_IN_A_LAYER or (is_named_weight and layer.module)):
        helpers = siblings.scales_in(layer.module)
    if not helpers and layer.leaf in ("weight", "kernel") and layer.module:  # a plain layer has a bias and no more
        helpers = _wide(beside, layer) or _scales_elsewhere(layer, siblings)
    is_declared = layer.leaf in _PACKED_NAMES or (layer.settings.method and len(record.shape) > 1)
    stated = _scales_in_meta(layer) if is_named_weight else []
    if not helpers and not is_declared and not stated:
        return None
    cause = f"no known scheme has {record.dtype} values with {listed([*helpers, *stated]) or 'no scales'}"
    return _refused(layer.key, Quantized("packed", helpers, None, plain_key=layer.key), cause)


def _wide(siblings: dict[str, str], layer: Layer) -> dict[str, str]:
    wide = {name: key for name, key in siblings.items() if not layer.tensors[key].dtype.startswith(_NARROW_DTYPES)}
    return {name: key for name, key in wide.items() if not _HARMLESS.search(name)}


def _scales_elsewhere(layer: Layer, siblings: _Siblings) -> dict[str, str]:
    """Tensors outside `fc` that are named for it: `fc.weight.gain`, `fc_factor`, `fc.q.scale`, `scales.fc.weight`."""
    if inside := _wide(siblings.named_after(layer.key), layer):
        return inside
    after = _wide(siblings.named_after(layer.module), layer)
    under = _wide(siblings.under_a_prefix(layer.key) | siblings.under_a_prefix(layer.module), layer)
    # Other layers are named so too (`fc_norm.weight`, `head.fc.weight`), so the name or the shape must say more.
    found = {name: key for name, key in after.items() if "." not in name and _may_scale(layer.tensors[key], layer)}
    found |= {name: key for name, key in under.items() if layer.tensors[key].numel == 1}
    children = {name: key for name, key in after.items() if key.startswith(layer.prefix)}
    found |= {name: key for name, key in _scale_like(children).items() if _may_scale(layer.tensors[key], layer)}
    return found | {name: key for name, key in (children | under).items() if _A_HELPER.search(name.rpartition(".")[2])}


def _scales_in_meta(layer: Layer) -> list[str]:
    """A scale may be saved as a plain number, beside the weight's key."""
    names = (stem + ending for stem in (f"{layer.key}_", f"{layer.key}.", layer.prefix) for ending in _SCALE_ENTRIES)
    return [name for name in names if layer.module and name in layer.settings.meta]


def _may_scale(record: TensorRecord, layer: Layer) -> bool:
    """Whether it has one number for the whole weight, or one for each row."""
    return record.numel in (1, layer.record.shape[0])


def _scale_like(siblings: dict[str, str]) -> dict[str, str]:
    alike = {name: key for name, key in siblings.items() if _LIKE_A_SCALE.search(name)}
    return {name: key for name, key in alike.items() if _A_HELPER.search(name) or not name.endswith(_WEIGHT_ENDINGS)}


def _refused(key: str, weight: Quantized, cause: str) -> Quantized:
    what = f"is quantized as {weight.scheme}" if weight.shape else "has an unknown packing"
    refusal = (
        f"{key} {what}, and cannot be dequantized here: {cause}. "
        "Dequantize it with the library that wrote it, and open the result."
    )
    return replace(weight, cause=cause, refusal=refusal)

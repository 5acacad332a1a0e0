"""A model that the rules have dequantized, as its plain model loads it."""

from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.ledger import Ledger
from ckpt_widgets.export.request import Request
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.quantization.binding import bind_quantized
from ckpt_widgets.model.quantization.plain import in_plain_orientation, marker_keys, with_plain_ending
from ckpt_widgets.model.quantization.writing.encoding import encoder_of
from ckpt_widgets.model.templates import fold_all
from ckpt_widgets.rules.ops.base import Dequantize
from ckpt_widgets.rules.ops.layout import Permute, Transpose


def is_dequantized(request: Request) -> bool:
    """Whether the source or the target has quantized weights, and the output has none but those of `quantize`."""
    if not any(side is not None and side.quantized for side in (request.source, request.target)):
        return False
    return all(encoder_of(request.tensors[key]) for key in bind_quantized(request.tensors, {}))


def without_markers(tensors: Tensors, request: Request, ledger: Ledger) -> Tensors:
    wanted = {} if request.target is None else request.target.records
    markers = {key for key in marker_keys(tensors) if key not in wanted}
    if markers:
        sources = request.sources
        origins = (source for key in tensors if key in markers for source in sources.get(key, ()))
        ledger.tensors.leave(origins, "they only mark a quantized model")
    return {key: record for key, record in tensors.items() if key not in markers}


def plain_keys(request: Request) -> dict[str, str]:
    """The dequantized keys that still end as their packed weights did, each to its key in the plain model."""
    if request.conversion is None or request.source is None or request.target is not None:
        return {}
    quantized, conversion, keys = request.source.quantized, request.conversion, {}
    for key, sources in conversion.sources.items() if quantized else ():
        source = sources[0] if sources else ""
        if source not in quantized or not any(isinstance(op, Dequantize) for op in conversion.ops_of(key)):
            continue
        if encoder_of(conversion.records[key]):  # quantized again, under the keys of its new scheme
            continue
        if plain := with_plain_ending(key, source, quantized[source]):
            keys[key] = plain
    return keys


def as_plain_model(tensors: Tensors, request: Request, ledger: Ledger) -> Tensors:
    """Rules that rename a weight's last segment, or turn it themselves, have the last word."""
    keys = plain_keys(request)
    if not keys or request.conversion is None or request.source is None:
        return tensors
    plain, turned = Tensors(), []
    for key, record in tensors.items():
        if key in keys:
            weight = request.source.quantized[request.conversion.sources[key][0]]
            is_turned = any(isinstance(op, Transpose | Permute) for op in request.conversion.ops_of(key))
            if weight.is_transposed and not is_turned:
                record = in_plain_orientation(record, weight)
                turned.append(key)
        plain[key if keys.get(key, key) in tensors else keys[key]] = record
    if renamed := [key for key in keys if key not in plain]:
        pairs = dict(zip(fold_all(renamed), fold_all([keys[key] for key in renamed]), strict=True))
        ledger.note(
            f"Dequantized weights have their plain model's names: {listed(f'{a} is {b}' for a, b in pairs.items())}."
        )
    if turned:
        ledger.note(f"Transposed, as the plain model holds them: {listed(dict.fromkeys(fold_all(turned)))}.")
    return plain

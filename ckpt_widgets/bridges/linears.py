"""Telling which matrices belong to a Linear, which torch stores as [out, in] and Paddle as [in, out].

A square matrix fits either way, so each verdict says whether it rests on evidence or on a name.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ckpt_widgets.checkpoint import as_checkpoint
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.orientation import is_linear_by_class, is_linear_by_native_name, is_lookup, is_transposed


class Verdict(NamedTuple):
    is_linear: bool
    is_certain: bool


class Side:
    """A model or a checkpoint, by module. It is empty for None."""

    def __init__(self, source: Any) -> None:
        self.records: Tensors = {} if source is None else as_checkpoint(source).records
        self.layers: dict[str, Any] = dict(_named_layers(source))

    @staticmethod
    def key(module: str, leaf: str) -> str:
        return f"{module}.{leaf}" if module else leaf

    def has(self, module: str, leaf: str) -> bool:
        return self.key(module, leaf) in self.records

    def modules_with(self, leaf: str) -> list[str]:
        return [key[: -len(leaf) - 1] for key in self.records if key == leaf or key.endswith(f".{leaf}")]


def judge_matrices(source: Side, torch: Side, paddle: Side) -> dict[str, Verdict]:
    """A verdict for each module of `source`, one of the two sides, whose weight is a matrix."""
    keys = {module: source.key(module, "weight") for module in source.modules_with("weight")}
    keys = {module: key for module, key in keys.items() if len(source.records[key].shape) == 2}
    by_shape = {module: _by_shape(key, torch, paddle) for module, key in keys.items()}
    by_paddle = {module: _by_paddle(module, paddle) for module in keys}
    # If some Linear already has Paddle's shape on the torch side, the square ones may have it too.
    is_usual = not any(by_paddle[module] and by_shape[module] is False for module in keys)
    verdicts = {}
    for module, key in keys.items():
        bias = source.records.get(source.key(module, "bias"))
        if (known := _first_known(by_shape[module], is_linear_by_class(torch.layers.get(module)))) is not None:
            verdicts[module] = Verdict(known, True)
        elif (known := _first_known(by_paddle[module], None if bias is None else len(bias.shape) == 1)) is not None:
            verdicts[module] = Verdict(known, is_usual or not known)
        else:
            verdicts[module] = Verdict(not is_lookup(key, source.records), False)
    return verdicts


def _by_shape(key: str, torch: Side, paddle: Side) -> bool | None:
    if key not in torch.records or key not in paddle.records:
        return None
    return is_transposed(torch.records[key].shape, paddle.records[key].shape)


def _by_paddle(module: str, paddle: Side) -> bool | None:
    record = paddle.records.get(paddle.key(module, "weight"))
    by_name = is_linear_by_native_name(record) if record else None
    return _first_known(is_linear_by_class(paddle.layers.get(module)), by_name)


def _first_known(*answers: bool | None) -> bool | None:
    return next((answer for answer in answers if answer is not None), None)


def _named_layers(model: Any) -> Iterable[tuple[str, Any]]:
    if callable(getattr(model, "named_sublayers", None)):
        return model.named_sublayers(include_self=True)
    return model.named_modules(remove_duplicate=False) if callable(getattr(model, "named_modules", None)) else ()

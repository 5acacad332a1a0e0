"""One run of a model, to learn the type of each layer and the order in which they are called."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.mapping.suggest.orientation import INPUTS_FIRST, OUTPUTS_FIRST
from ckpt_widgets.mapping.suggest.scoring import Call


def calls_of(model: Any, example_inputs: Any, side: str) -> dict[str, Call]:
    """The first call of each layer, by its path. The model is left as it was found."""
    is_torch = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
    if not is_torch and not ("paddle" in sys.modules and isinstance(model, sys.modules["paddle"].nn.Layer)):
        raise CheckpointError(
            f"example_inputs runs both models, but the {side} is a {type(model).__name__}. "
            "Give the Converter two modules, or leave example_inputs out."
        )
    layers = dict(model.named_modules() if is_torch else model.named_sublayers(include_self=True))
    calls: dict[str, Call] = {}
    last: list[Any] = [None, 0]  # the input of the latest layer, and its time

    def note(path: str, layer: Any, inputs: tuple[Any, ...]) -> None:
        # Layers that take one input, like query, key and value, can be called in any order.
        if path not in calls:
            given = inputs[0] if inputs else object()
            last[:] = given, last[1] + (given is not last[0])
            calls[path] = Call(last[1], _kind(layer, is_torch=is_torch))

    with ExitStack() as stack:
        stack.enter_context(_evaluating(layers, is_torch=is_torch))
        for path, layer in layers.items():
            if layer._parameters or layer._buffers:
                stack.callback(layer.register_forward_pre_hook(partial(note, path)).remove)
        try:
            inputs = _for_framework(example_inputs, model, is_torch=is_torch)
            if isinstance(inputs, Mapping):
                model(**inputs)
            else:
                model(*inputs if isinstance(inputs, tuple | list) else [inputs])
        except Exception as error:
            raise CheckpointError(
                f"The {side} model failed on example_inputs: {type(error).__name__}: {error}. "
                "Give a tensor, a tuple of arguments or a dict of keywords that both models take."
            ) from error
    # torch's attention uses the weights of its output layer without calling it.
    unseen = {path: _kind(layer, is_torch=is_torch) for path, layer in layers.items() if path not in calls}
    parents = {path: calls.get(path.rpartition(".")[0]) for path in unseen}
    return calls | {path: Call(call.time, unseen[path]) for path, call in parents.items() if call and "." in path}


@contextmanager
def _evaluating(layers: dict[str, Any], *, is_torch: bool) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in layers.values()]
    try:
        for layer, _ in modes:
            layer.training = False
        with sys.modules["torch" if is_torch else "paddle"].no_grad():
            yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def _for_framework(inputs: Any, model: Any, *, is_torch: bool) -> Any:
    """Copies of the inputs as the model's own kind of tensor, on its device."""
    convert = partial(_for_framework, model=model, is_torch=is_torch)
    if isinstance(inputs, Mapping):
        return {name: convert(value) for name, value in inputs.items()}
    if isinstance(inputs, tuple | list):
        return (list if isinstance(inputs, list) else tuple)(map(convert, inputs))
    torch = sys.modules.get("torch")
    if is_torch and torch and (isinstance(inputs, np.ndarray) or hasattr(inputs, "numpy")):
        tensor = inputs.detach().clone() if torch.is_tensor(inputs) else torch.tensor(np.asarray(inputs))
        first = next(model.parameters(), tensor)
        is_float = tensor.is_floating_point() and first.is_floating_point()
        return tensor.to(first.device, first.dtype if is_float else tensor.dtype)
    if torch and torch.is_tensor(inputs):
        inputs = inputs.detach().cpu().numpy()
    return sys.modules["paddle"].to_tensor(inputs) if isinstance(inputs, np.ndarray) else inputs


def _kind(layer: Any, *, is_torch: bool) -> str:
    """Words for what a layer is. Two layers with no word in common are unlikely partners."""
    names = [base.__name__ for base in type(layer).__mro__]
    if "Linear" in names:
        return f"linear {OUTPUTS_FIRST if is_torch else INPUTS_FIRST}"
    if is_torch and "Conv1D" in names:  # transformers' linear layer with the inputs first
        return f"linear {INPUTS_FIRST}"
    if "Embedding" in names:
        return "embedding"
    if "_ConvNd" in names:
        return "convolution linear"
    return "norm" if any("Norm" in name for name in names) else ""

"""One run of a model, to learn the type of each layer and the order in which they are called."""

from typing import Any

import numpy as np

from ckpt_widgets.assist.suggest.orientation import INPUTS_FIRST, OUTPUTS_FIRST
from ckpt_widgets.assist.suggest.scoring import Call
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.verify.frameworks import TorchRunner, runner_for
from ckpt_widgets.verify.recording import portable_inputs


def calls_of(model: Any, example_inputs: Any, side: str) -> dict[str, Call]:
    """The first call of each layer that has tensors of its own, by its path."""
    runner = runner_for(model, f"With example_inputs both sides are run, but the {side}")
    layers = {path: layer for path, layer in runner.layers().items() if layer._parameters or layer._buffers}
    kinds = {path: _kind(layer, is_torch=isinstance(runner, TorchRunner)) for path, layer in layers.items()}
    times: dict[str, int] = {}
    time, latest = 0, None

    def note(path: str, given: np.ndarray | None) -> None:
        nonlocal time, latest
        if path in layers and path not in times:
            # Layers that take one input, like query, key and value, can be called in any order.
            time += given is None or latest is None or not np.array_equal(given, latest)
            times[path], latest = time, given

    try:
        runner.run(portable_inputs(example_inputs), note, lambda *_: None)
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"The {side} model failed on example_inputs: {type(error).__name__}: {error}. "
            "Give a tensor, a tuple of arguments or a dict of keywords that both models take."
        ) from error
    # torch's attention uses the weights of its output layer without calling it.
    callers = {path: path if path in times else path.rpartition(".")[0] for path in layers}
    return {path: Call(times[caller], kinds[path]) for path, caller in callers.items() if caller in times}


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

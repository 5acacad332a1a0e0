"""One run of a model, to learn the type of each layer and the order in which they are called."""

from typing import Any

import numpy as np

from ckpt_widgets.assist.suggest.structure.sides import Call
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.model.orientation import is_linear_by_class
from ckpt_widgets.verify.frameworks import TorchRunner, runner_for
from ckpt_widgets.verify.recording import portable_inputs

# A convolution of size 1 often stands for a linear layer.
_KINDS_BY_CLASS = {"Linear": "linear", "Dense": "linear", "Embedding": "embedding", "_ConvNd": "convolution linear"}


def calls_of(model: Any, example_inputs: Any, side: str) -> dict[str, Call]:
    """For each key, the first call of its layer."""
    runner = runner_for(model, f"With example_inputs both sides are run, but the {side}")
    owners = {key: key.rpartition(".")[0].removesuffix(".vars") for key in Checkpoint(model)}
    paths = set(owners.values())
    layers = {path: layer for path, layer in runner.layers().items() if path in paths}
    times: dict[str, int] = {}
    time, latest = 0, None

    def note(path: str, given: np.ndarray | None) -> None:
        nonlocal time, latest
        if path in layers and path not in times:
            # Layers that take one input, like query, key and value, can be called in any order.
            if given is None or latest is None or not np.array_equal(given, latest):
                time += 1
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
    is_torch = isinstance(runner, TorchRunner)
    calls = {path: _call(times[caller], layers[path], is_torch) for path, caller in callers.items() if caller in times}
    return {key: calls[path] for key, path in owners.items() if path in calls}


def _call(time: int, layer: object, is_torch: bool) -> Call:
    names = [base.__name__ for base in type(layer).__mro__]
    known = [_KINDS_BY_CLASS[name] for name in names if name in _KINDS_BY_CLASS]
    if is_torch and "Conv1D" in names:  # transformers' linear layer
        known = ["linear"]
    if not known:
        return Call(time, frozenset(["norm"] if any("Norm" in name for name in names) else []))
    if known[-1] != "linear":
        return Call(time, frozenset(known[-1].split()))
    return Call(time, frozenset(["linear"]), has_inputs_first=not (is_torch and is_linear_by_class(layer)))

"""What a model's layers took and gave on one pass, in memory or in a file."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import as_numbers, is_floating
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import iter_blocks, read_array
from ckpt_widgets.export import export_tensors
from ckpt_widgets.formats.in_memory import LiveTensors
from ckpt_widgets.verify.frameworks import Runner, runner_for
from ckpt_widgets.verify.frameworks.base import map_leaves, named_leaves
from ckpt_widgets.verify.outputs import Selector, select

_METADATA_KEY = "ckpt_widgets.recording"
_VERSION = 1
_TENSOR = "$tensor"


class Weight(msgspec.Struct, frozen=True):
    dtype: str
    ndim: int
    fingerprint: str
    tied_to: str | None = None


@dataclass
class Call:
    """The first tensor into a layer, and the first out."""

    input: np.ndarray | None
    output: np.ndarray | None


@dataclass
class Recording:
    inputs: Any  # a tuple of arguments or a dict of keywords, with arrays for tensors
    outputs: dict[str, np.ndarray]  # by their paths in the result
    calls: dict[str, list[Call]]
    weights: dict[str, Weight]

    def dtypes(self) -> set[str]:
        """Those that the model computed in."""
        results = [*self.outputs.values(), *(call.output for made in self.calls.values() for call in made)]
        return {result.dtype.name for result in results if result is not None}

    def selecting(self, selector: Selector) -> "Recording":
        """With only the outputs that `outputs=` names."""
        result: Any = {}
        for path, array in self.outputs.items():
            *parents, name = path.split(".")
            reduce(lambda members, parent: members.setdefault(parent, {}), parents, result)[name] = array
        chosen = select(selector, "source", result.get("", result))
        return replace(self, outputs=dict(named_leaves(chosen, lambda leaf: isinstance(leaf, np.ndarray))))


class _Description(msgspec.Struct):
    """The stored form, version 1. Strings name tensors of the file. docs/verify.md describes it."""

    version: int
    inputs: Any
    outputs: list[str]
    calls: dict[str, list[tuple[str | None, str | None]]]
    weights: dict[str, Weight]
    output_paths: list[str] = []


def record_outputs(model: Any, example_inputs: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Run a model and save what each layer took and gave. `Converter.verify` takes the file in the model's place."""
    runner, given, weights = runner_for(model, "The source model"), portable_inputs(example_inputs), Checkpoint(model)
    with runner.widened(given):
        recording = record(runner, given, weights)
    arrays: dict[str, np.ndarray] = {}

    def name(value: Any) -> Any:
        if value is not None:
            arrays[str(len(arrays))] = value
        return None if value is None else str(len(arrays) - 1)

    inputs = map_leaves(recording.inputs, lambda leaf: {_TENSOR: name(leaf)} if isinstance(leaf, np.ndarray) else leaf)
    calls = {layer: [(name(call.input), name(call.output)) for call in made] for layer, made in recording.calls.items()}
    outputs = list(map(name, recording.outputs.values()))
    description = _Description(_VERSION, inputs, outputs, calls, recording.weights, list(recording.outputs))
    try:
        metadata = {_METADATA_KEY: msgspec.json.encode(description).decode()}
    except TypeError as error:
        raise CheckpointError(
            f"The inputs cannot be saved in {path} ({error}). Use tensors and plain values."
        ) from error
    tensors = Checkpoint(arrays).records
    export_tensors(
        tensors, path, format="safetensors", as_file=True, metadata=metadata, overwrite=overwrite, progress=False
    )
    return Path(path)


def load_recording(path: str | os.PathLike[str]) -> Recording:
    file = Checkpoint(path)

    def array(name: str | None) -> Any:
        return None if name is None else read_array(file.records[name])

    def restore(value: Any) -> Any:
        if isinstance(value, dict):
            return array(value[_TENSOR]) if _TENSOR in value else {key: restore(item) for key, item in value.items()}
        return [restore(item) for item in value] if isinstance(value, list) else value

    try:
        if msgspec.json.decode(file.meta[_METADATA_KEY])["version"] > _VERSION:
            raise CheckpointError(f"{file.name} was recorded by a newer release of ckpt_widgets. Upgrade this one.")
        stored = msgspec.json.decode(file.meta[_METADATA_KEY], type=_Description)
        calls = {layer: [Call(*map(array, call)) for call in made] for layer, made in stored.calls.items()}
        paths = stored.output_paths or map(str, range(len(stored.outputs)))
        outputs = dict(zip(paths, map(array, stored.outputs), strict=False))
        return Recording(restore(stored.inputs), outputs, calls, stored.weights)
    except (KeyError, TypeError, msgspec.MsgspecError) as error:
        raise CheckpointError(
            f"{file.name} is no recording of a model's outputs. Pass the model itself, or a file that "
            "cw.record_outputs(model, example_inputs, path) wrote."
        ) from error


def record(runner: Runner, inputs: Any, weights: Checkpoint) -> Recording:
    calls: dict[str, list[Call]] = defaultdict(list)
    entered: list[np.ndarray | None] = []
    with failing_as("source"):
        outputs = runner.run(
            inputs,
            lambda _, value: entered.append(value),
            lambda layer, value: calls[layer].append(Call(entered.pop(), value)),
        )
    return Recording(inputs, outputs, dict(calls), describe_weights(weights))


@contextmanager
def failing_as(side: str) -> Iterator[None]:
    """Words an error in a model's own code."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        advice = "Check example_inputs." if side == "source" else "If it takes other arguments, pass target_inputs=."
        raise CheckpointError(f"The {side} model failed on the inputs: {error!r}. {advice}") from error


def portable_inputs(example_inputs: Any) -> Any:
    """Inputs that either framework can be given: arrays, in a tuple of arguments or a dict of keywords."""
    if example_inputs is None:
        raise CheckpointError("example_inputs is needed: a tensor, a tuple of arguments or a dict of keywords.")
    given = example_inputs if isinstance(example_inputs, Mapping | tuple | list) else (example_inputs,)
    live = LiveTensors()
    return map_leaves(given, lambda leaf: read_array(tensor) if (tensor := live.record(leaf)) else leaf)


def describe_weights(checkpoint: Checkpoint) -> dict[str, Weight]:
    ties = checkpoint.frame["tied_to"]
    return {
        key: Weight(tensor.dtype, len(tensor.shape), fingerprint(tensor), ties[key])
        for key, tensor in checkpoint.records.items()
    }


def fingerprint(tensor: TensorRecord) -> str:
    """Tells a weight under another name: its first values, whatever its floating dtype."""
    if tensor.blob is None or not tensor.numel:
        return ""
    for axis in range(len(tensor.shape)):
        tensor = tensor.narrow(axis, 0, 64 if axis == len(tensor.shape) - 1 else 2)
    values = as_numbers(next(iter_blocks(tensor)))
    return hashlib.sha256(values.astype("<f4" if is_floating(tensor.dtype) else "<c16").tobytes()).hexdigest()[:16]

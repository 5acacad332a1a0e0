"""What a model's layers took and gave on one pass, in memory or in a file."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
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
from ckpt_widgets.verify.frameworks import runner_for
from ckpt_widgets.verify.frameworks.base import map_leaves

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
    outputs: list[np.ndarray]
    calls: dict[str, list[Call]]
    weights: dict[str, Weight]

    def dtypes(self) -> set[str]:
        """Those that the model computed in."""
        results = [*self.outputs, *(call.output for made in self.calls.values() for call in made)]
        return {result.dtype.name for result in results if result is not None}


class _Description(msgspec.Struct):
    """The stored form, version 1. Strings name tensors of the file. docs/verify.md describes it."""

    version: int
    inputs: Any
    outputs: list[str]
    calls: dict[str, list[tuple[str | None, str | None]]]
    weights: dict[str, Weight]


def record_outputs(model: Any, example_inputs: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Run a model and save what each layer took and gave. `Converter.verify` takes the file in the model's place."""
    recording = record(model, example_inputs)
    arrays: dict[str, np.ndarray] = {}

    def name(value: Any) -> Any:
        if value is not None:
            arrays[str(len(arrays))] = value
        return None if value is None else str(len(arrays) - 1)

    inputs = map_leaves(recording.inputs, lambda leaf: {_TENSOR: name(leaf)} if isinstance(leaf, np.ndarray) else leaf)
    calls = {layer: [(name(call.input), name(call.output)) for call in made] for layer, made in recording.calls.items()}
    description = _Description(_VERSION, inputs, list(map(name, recording.outputs)), calls, recording.weights)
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
        return Recording(restore(stored.inputs), list(map(array, stored.outputs)), calls, stored.weights)
    except (KeyError, TypeError, msgspec.MsgspecError) as error:
        raise CheckpointError(
            f"{file.name} is no recording of a model's outputs. Pass the model itself, or a file that "
            "cw.record_outputs(model, example_inputs, path) wrote."
        ) from error


def record(model: Any, example_inputs: Any) -> Recording:
    runner, inputs = runner_for(model, "The source model"), portable_inputs(example_inputs)
    calls: dict[str, list[Call]] = defaultdict(list)
    entered: list[np.ndarray | None] = []
    try:
        with runner.widened(inputs):
            outputs = runner.run(
                inputs,
                lambda _, value: entered.append(value),
                lambda layer, value: calls[layer].append(Call(entered.pop(), value)),
            )
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"The source model failed on example_inputs: {error!r}. Check the inputs.") from error
    return Recording(inputs, list(outputs.values()), dict(calls), describe_weights(Checkpoint(model)))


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

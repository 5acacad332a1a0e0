"""`MixModule`: one model of torch modules and Paddle layers, with the interface of fastNLP's class of that name."""

import os
import re
import sys
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from ckpt_widgets.bridges.tensors import import_paddle, to_paddle
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import to_torch
from ckpt_widgets.core.errors import CheckpointError, CheckpointWarning
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export import export_tensors
from ckpt_widgets.formats.in_memory import LiveTensors
from ckpt_widgets.formats.opening import open_source

_Self = TypeVar("_Self", bound="MixModule")
_DEVICE = re.compile(r"cpu|(?:cuda|gpu)(:\d+)?")


class StateDictError(CheckpointError, RuntimeError):
    """A state dict that does not fit. A `RuntimeError` too, as in torch."""


class ChoiceError(CheckpointError, ValueError):
    """A backend or a device that does not exist."""


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _Part(NamedTuple):
    """A module, a layer or a bare parameter."""

    name: str
    backend: str
    value: Any
    is_parameter: bool

    def state(self) -> dict[str, Any]:
        if self.is_parameter:
            return {self.name: self.value}
        return {f"{self.name}.{key}": tensor for key, tensor in self.value.state_dict().items()}


class MixModule:
    """Subclass it, assign torch modules and Paddle layers to attributes, and write `forward`.

    Parameters, other `MixModule`s, and lists and dicts of any of these count too. Each `backend` argument is
    "torch", "paddle", or None for both.
    """

    training = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward().")

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, backend: str | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Each parameter once. Without `recurse`, only those that are attributes themselves."""
        found: dict[int, tuple[str, Any]] = {}
        for part in _parts(self, backend):
            name = f"{prefix}.{part.name}" if prefix else part.name
            if part.is_parameter and (recurse or "." not in part.name):
                found.setdefault(id(part.value), (name, part.value))
            elif recurse:
                for key, parameter in part.value.named_parameters():
                    found.setdefault(id(parameter), (f"{name}.{key}", parameter))
        return iter(found.values())

    def parameters(self, recurse: bool = True, backend: str | None = None) -> Iterator[Any]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse, backend=backend))

    def state_dict(self, backend: str | None = None) -> "OrderedDict[str, Any]":
        return OrderedDict(entry for part in _parts(self, backend) for entry in part.state().items())

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = False) -> IncompatibleKeys:
        """Copy in tensors of either framework, or arrays. A size mismatch is an error, and changes nothing.

        Missing and unexpected keys are warned of and returned; with `strict` they are an error too.
        """
        if not isinstance(state_dict, Mapping):
            kind = type(state_dict).__name__
            raise StateDictError(f"A {kind} is no state dict. To load a file, use load_state_dict_from_file.")
        own, live = self.state_dict(), LiveTensors()
        given = state_dict.records if isinstance(state_dict, Checkpoint) else state_dict
        missing, unexpected = [key for key in own if key not in given], [key for key in given if key not in own]
        lists = {"Missing": missing, "Unexpected": unexpected}
        differences = [f"{kind} keys: {listed(keys, 20)}." for kind, keys in lists.items() if keys]
        values, faults = {}, []
        for key in (key for key in own if key in given):
            if (needed := live.record(own[key])) is None:  # a torch module's extra state
                values[key] = given[key]
            elif (record := given[key] if given is not state_dict else live.record(given[key])) is None:
                faults.append(f"{key} is a {type(given[key]).__name__}, not a tensor.")
            elif record.shape != needed.shape:
                faults.append(f"size mismatch for {key}: {list(record.shape)}, but the model has {list(needed.shape)}.")
            else:
                array = read_array(record)
                values[key] = to_paddle(array) if needed.backend == "paddle" else to_torch(array)
        if faults or (strict and differences):
            lines = [f"The state dict does not fit {type(self).__name__}, so nothing was loaded.", *faults]
            raise StateDictError("\n  ".join(lines + differences))
        for part in _parts(self):
            _load(part, values)
        if differences:
            warnings.warn(f"Loading {type(self).__name__}: {' '.join(differences)}", CheckpointWarning, stacklevel=2)
        return IncompatibleKeys(missing, unexpected)

    def save_state_dict_to_file(self, path: str | os.PathLike[str]) -> None:
        """Write both frameworks' weights to one file, replacing any that is there."""
        live, state = LiveTensors(), self.state_dict()
        records = {key: record for key, value in state.items() if (record := live.record(value))}
        if others := [key for key in state if key not in records]:
            warnings.warn(
                f"{path} holds tensors only, so {listed(others)} is left out.", CheckpointWarning, stacklevel=2
            )
        export_tensors(records, path, format="mixed", as_file=True, overwrite=True, progress=False)

    def load_state_dict_from_file(self, path: str | os.PathLike[str], strict: bool = False) -> IncompatibleKeys:
        """Load any checkpoint that opens. Nothing in the file is run."""
        return self.load_state_dict(Checkpoint(open_source(path, keep_ema=True)), strict)

    def train(self: _Self, mode: bool = True) -> _Self:
        for _, member in _members(self):
            if isinstance(member, MixModule):
                member.training = mode
        for part in _parts(self):
            if not part.is_parameter:
                (part.value.train if mode else part.value.eval)()
        return self

    def eval(self: _Self) -> _Self:
        return self.train(False)

    def to(self: _Self, device: Any) -> _Self:
        """Move every part to "cpu", or to "cuda" or "gpu" with an optional ":index". Optimizers stay valid."""
        if not (match := _DEVICE.fullmatch(str(device))):
            raise ChoiceError(f"{device!r} is no device. Use 'cpu', 'cuda' or 'gpu', as in 'cuda:1'.")
        index, on_cpu = match[1] or "", match[0] == "cpu"
        places = {"torch": "cpu" if on_cpu else f"cuda{index}", "paddle": "cpu" if on_cpu else f"gpu{index}"}
        parts = _parts(self)
        if not on_cpu and (lacking := sorted(name for name in {part.backend for part in parts} if not _has_gpu(name))):
            raise CheckpointError(f"{' and '.join(lacking)} can see no GPU, so nothing was moved. Stay on 'cpu'.")
        for part in parts:
            _as_module(part).to(places[part.backend])
        for model in [member for _, member in _members(self) if isinstance(member, MixModule)]:
            for name, value in vars(model).items():
                for backend, place in places.items():
                    if (framework := sys.modules.get(backend)) and type(value) is framework.Tensor:
                        setattr(model, name, value.to(place))
        return self


def _members(node: Any, name: str = "", ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The node, and everything in the `MixModule`s and containers below it."""
    if id(node) in ancestors:
        return
    yield name, node
    inside = vars(node) if isinstance(node, MixModule) else node
    pairs = inside.items() if isinstance(inside, dict) else enumerate(inside) if type(inside) in (list, tuple) else ()
    for key, child in pairs:
        if not isinstance(child, str | int | float):
            yield from _members(child, f"{name}.{key}" if name else str(key), (*ancestors, id(node)))


def _parts(model: MixModule, backend: str | None = None) -> list[_Part]:
    if backend not in (None, "torch", "paddle"):
        raise ChoiceError(f"{backend!r} is no backend. Use 'torch', 'paddle' or None.")
    kinds = []  # a framework that is not imported has made no attribute
    if backend != "paddle" and (torch := sys.modules.get("torch")):
        kinds += [("torch", torch.nn.Module, False), ("torch", torch.nn.Parameter, True)]
    if backend != "torch" and (paddle := sys.modules.get("paddle")):
        kinds += [("paddle", paddle.nn.Layer, False), ("paddle", paddle.base.framework.EagerParamBase, True)]
    return [
        _Part(name, framework, member, is_parameter)
        for name, member in _members(model)
        for framework, kind, is_parameter in kinds
        if isinstance(member, kind)
    ]


def _as_module(part: _Part) -> Any:
    """A bare parameter gets a module around it, whose methods change it in place."""
    if not part.is_parameter:
        return part.value
    holder = sys.modules["torch"].nn.Module() if part.backend == "torch" else import_paddle().nn.Layer()
    holder.held = part.value
    return holder


def _load(part: _Part, values: Mapping[str, Any]) -> None:
    state = {key: tensor for key, tensor in part.state().items() if key in values}
    if part.backend == "torch":
        inner = {"held" if part.is_parameter else key.removeprefix(f"{part.name}."): values[key] for key in state}
        _as_module(part).load_state_dict(inner, strict=False)
        return
    for key, tensor in state.items():
        tensor.set_value(values[key].astype(tensor.dtype))


def _has_gpu(backend: str) -> bool:
    framework = sys.modules[backend]
    return (framework.cuda if backend == "torch" else framework.device.cuda).device_count() > 0

"""torch modules."""

import copy
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from ckpt_widgets.core import dtypes
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.verify.frameworks.base import Hook, Runner, Weights, evaluating
from ckpt_widgets.verify.tracing.tape import Tape

_MOST_WIDENED_VALUES = 2**30  # their copies take 4 GB


class TorchRunner(Runner):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._torch = sys.modules["torch"]
        self._is_meta = any(parameter.is_meta for parameter in model.parameters())

    @staticmethod
    def accepts(model: Any) -> bool:
        return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)

    def layers(self) -> dict[str, Any]:
        return {name: layer for name, layer in self.model.named_modules() if name}

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self._torch.Tensor) and not value.is_nested

    def to_array(self, tensor: Any) -> np.ndarray:
        is_plain = tensor.dtype == self._torch.float32 and tensor.layout == self._torch.strided  # a faster way
        return (tensor.numpy(force=True) if is_plain else dtypes.from_torch(tensor)).copy()

    def to_tensor(self, array: np.ndarray, like: Any = None) -> Any:
        tensor = dtypes.to_torch(array.copy())
        if like is not None:
            return tensor.to(like.device, like.dtype)
        weight = next((each for each in self.model.parameters() if each.is_floating_point()), tensor)
        is_narrowed = tensor.is_floating_point() and weight.is_floating_point() and weight.element_size() > 1
        return tensor.to(weight.device, weight.dtype if is_narrowed else None)

    def load(self, weights: Weights) -> None:
        tensors = {key: dtypes.to_torch(array) for key, array in weights.items()}
        own = self._registered()
        if not tensors.keys() <= own.keys():  # the model's own hooks rename or compute them
            self.model.load_state_dict(tensors, strict=False, assign=self._is_meta)
            return
        for key, tensor in tensors.items():
            if own[key].is_meta:
                self._materialize(own, own[key], tensor.to(own[key].dtype))
            else:
                own[key].detach().copy_(tensor)

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[None]:
        with ExitStack() as undo:
            if self._is_meta:
                undo.callback(setattr, self, "model", self.model)
                self.model = copy.deepcopy(self.model)
                self.load(weights)
            elif weights.keys() <= (own := self._registered()).keys():
                for key, array in weights.items():
                    _replace_data(undo, own[key], dtypes.to_torch(array).to(own[key].device, own[key].dtype))
            else:
                for tensor in own.values():
                    _replace_data(undo, tensor, tensor.data.clone())
                self.load(weights)
            yield

    def _trace(self, given: Any) -> Tape:
        from ckpt_widgets.verify.tracing.torch_ops import record_torch, unfused_recurrence

        scope = [""]
        weights = self.model.state_dict(keep_vars=True)
        keys = Counter(map(id, weights.values()))
        tied_layers = {key.rpartition(".")[0] for key, tensor in weights.items() if keys[id(tensor)] > 1}
        with ExitStack() as undo:
            may_recur = self._torch.nn.RNNBase, self._torch.jit.ScriptModule
            if any(isinstance(layer, may_recur) for layer in self.model.modules()):
                undo.enter_context(unfused_recurrence())
            for name, layer in self.layers().items():
                if name in tied_layers:
                    self._hook(undo, layer, partial(_enter, scope, name), partial(_leave, scope))
            return record_torch(partial(self._outputs, given), weights, self._inputs_in(given), scope)

    def _registered(self) -> dict[str, Any]:
        parameters = self.model.named_parameters(remove_duplicate=False)
        return dict([*parameters, *self.model.named_buffers(remove_duplicate=False)])

    def _materialize(self, own: dict[str, Any], absent: Any, values: Any) -> None:
        """Put values in the place of a meta tensor, under all its keys."""
        if isinstance(absent, self._torch.nn.Parameter):
            values = self._torch.nn.Parameter(values, requires_grad=absent.requires_grad)
        for key in [key for key, tensor in own.items() if tensor is absent]:
            path, _, name = key.rpartition(".")
            setattr(self.model.get_submodule(path), name, values)
            own[key] = values

    def _widen(self, undo: ExitStack) -> bool:
        torch = self._torch
        tensors = (*self.model.parameters(), *self.model.buffers())
        halves = [each for each in tensors if each.dtype in (torch.float16, torch.bfloat16)]
        if self._is_meta or not halves or sum(each.numel() for each in halves) > _MOST_WIDENED_VALUES:
            return False
        # A table that is in no checkpoint, such as rotary frequencies, stays rounded however it is widened.
        saved = set(map(id, self.model.state_dict(keep_vars=True).values()))
        if not all(id(each) in saved and type(each) in (torch.Tensor, torch.nn.Parameter) for each in halves):
            return False
        for tensor in halves:
            _replace_data(undo, tensor, tensor.data.float())
        return True

    @contextmanager
    def _inference(self) -> Iterator[None]:
        torch, layers = self._torch, list(self.model.modules())
        if valueless := [name for name, tensor in self._registered().items() if tensor.is_meta]:
            raise CheckpointError(
                f"The model cannot run: {valueless[0]} is on the meta device. Build the model on a real device."
            )
        with ExitStack() as undo:
            evaluating(undo, layers)
            # A forward pass may write to buffers even in evaluation mode: caches, counters, observers.
            for layer in layers:
                for name, buffer in layer._buffers.items():
                    undo.callback(layer._buffers.__setitem__, name, buffer)
                    if buffer is not None:
                        _replace_data(undo, buffer, buffer.data.clone())
            undo.enter_context(torch.no_grad())
            undo.enter_context(torch.random.fork_rng(devices=[]))
            # The fused path of torch's own transformer layers calls none of their parts.
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            yield

    def _hook(self, undo: ExitStack, layer: Any, before: Hook, after: Hook) -> None:
        if not isinstance(layer, self._torch.jit.ScriptModule):  # it takes no hooks
            undo.callback(layer.register_forward_pre_hook(lambda _, arguments: before(arguments)).remove)
            undo.callback(layer.register_forward_hook(lambda _, __, result: after(result)).remove)


def _enter(scope: list[str], name: str, _: Any) -> None:
    scope.append(name)


def _leave(scope: list[str], _: Any) -> None:
    scope.pop()


def _replace_data(undo: ExitStack, tensor: Any, data: Any) -> None:
    """The tensor's own memory is not written to, so whatever shares it is safe."""
    undo.callback(setattr, tensor, "data", tensor.data)
    tensor.data = data

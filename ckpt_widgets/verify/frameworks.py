"""Running a torch module or a Paddle layer through one interface, and putting it back as it was."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np

from ckpt_widgets.core import dtypes
from ckpt_widgets.core.errors import CheckpointError

# (layer's name, its first tensor in or out) -> values to use in its place, or None
Watcher = Callable[[str, np.ndarray | None], np.ndarray | None]

_MOST_WIDENED_VALUES = 2**30  # their copies take 4 GB


class Runner(ABC):
    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def layers(self) -> dict[str, Any]:
        """Every layer below the model, by name."""

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def to_array(self, tensor: Any) -> np.ndarray:
        """A copy, since a later layer may work in place."""

    @abstractmethod
    def to_tensor(self, array: np.ndarray, like: Any = None) -> Any: ...

    @abstractmethod
    def load(self, weights: Mapping[str, np.ndarray]) -> None: ...

    @abstractmethod
    def _inference(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def _hook(self, layer: Any, before: Callable[..., Any], after: Callable[..., Any]) -> list[Any]: ...

    @contextmanager
    def weights_restored(self) -> Iterator[None]:
        saved = {key: self.to_array(value) for key, value in self.model.state_dict().items() if self.is_tensor(value)}
        try:
            yield
        finally:
            self.load(saved)

    @contextmanager
    def widened(self, inputs: Any) -> Iterator[None]:
        """Compute in float32 if the model can, since the noise of half precision hides faults and mimics others."""
        with ExitStack() as undo:
            try:
                if self._widen(undo):
                    self.run(inputs, lambda *_: None, lambda *_: None)
            except Exception:  # a dtype fixed in its code, or no memory: it runs as it is
                undo.close()
            yield

    def _widen(self, undo: ExitStack) -> bool:
        return False

    def run(self, inputs: Any, on_input: Watcher, on_output: Watcher) -> list[np.ndarray]:
        """One pass in evaluation mode. `inputs` holds arrays: a tuple of arguments or a dict of keywords."""
        layers = self.layers()
        with ExitStack() as stack:
            for layer in (self.model, *layers.values()):
                stack.callback(setattr, layer, "training", layer.training)
                layer.training = False
            for name, layer in layers.items():
                for handle in self._hook(layer, *self._hooks_for(name, on_input, on_output)):
                    stack.callback(handle.remove)
            stack.enter_context(self._inference())
            given = map_leaves(inputs, lambda leaf: self.to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf)
            result = self.model(**given) if isinstance(given, dict) else self.model(*given)
        return [self.to_array(tensor) for tensor in self._tensors_in(result)]

    def _hooks_for(self, name: str, on_input: Watcher, on_output: Watcher) -> tuple[Any, Any]:
        def watch(watcher: Watcher, value: Any) -> Any:
            first = next(self._tensors_in(value), None)
            replacement = watcher(name, None if first is None else self.to_array(first))
            if replacement is None or not (value is first or type(value) is tuple):
                return None
            tensor = self.to_tensor(replacement, like=first)
            return tuple(tensor if item is first else item for item in value) if type(value) is tuple else tensor

        return lambda _, arguments: watch(on_input, arguments), lambda _, __, result: watch(on_output, result)

    def _tensors_in(self, value: Any) -> Iterator[Any]:
        if self.is_tensor(value):
            yield value
        elif isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from self._tensors_in(item)
        elif hasattr(value, "__dataclass_fields__"):
            yield from self._tensors_in([getattr(value, name, None) for name in value.__dataclass_fields__])


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: map_leaves(item, change) for key, item in value.items()}
    return type(value)(map_leaves(item, change) for item in value) if type(value) in (list, tuple) else change(value)


class TorchRunner(Runner):
    def __init__(self, model: Any) -> None:
        self._torch = sys.modules["torch"]
        self._is_meta = any(parameter.is_meta for parameter in model.parameters())
        super().__init__(copy.deepcopy(model) if self._is_meta else model)

    def layers(self) -> dict[str, Any]:
        return {name: layer for name, layer in self.model.named_modules() if name}

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self._torch.Tensor) and not value.is_nested

    def to_array(self, tensor: Any) -> np.ndarray:
        return dtypes.from_torch(tensor).copy()

    def to_tensor(self, array: np.ndarray, like: Any = None) -> Any:
        tensor = dtypes.to_torch(array.copy())
        if like is not None:
            return tensor.to(like.device, like.dtype)
        weight = next((each for each in self.model.parameters() if each.is_floating_point()), tensor)
        is_narrowed = tensor.is_floating_point() and weight.is_floating_point() and weight.element_size() > 1
        return tensor.to(weight.device, weight.dtype if is_narrowed else None)

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        tensors = {key: dtypes.to_torch(array) for key, array in weights.items()}
        self.model.load_state_dict(tensors, strict=False, assign=self._is_meta)

    @contextmanager
    def weights_restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._is_meta:
                stack.enter_context(super().weights_restored())
            yield

    def _widen(self, undo: ExitStack) -> bool:
        torch = self._torch
        tensors = (*self.model.parameters(), *self.model.buffers())
        halves = [each for each in tensors if each.dtype in (torch.float16, torch.bfloat16)]
        # A table that is in no checkpoint, such as rotary frequencies, stays rounded however it is widened.
        saved = set(map(id, self.model.state_dict(keep_vars=True).values()))
        is_plain = all(id(each) in saved and type(each) in (torch.Tensor, torch.nn.Parameter) for each in halves)
        if self._is_meta or not is_plain or sum(each.numel() for each in halves) > _MOST_WIDENED_VALUES:
            return False
        for tensor in halves:
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data.float()
        return bool(halves)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        torch = self._torch
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        if valueless := [name for name, tensor in named if tensor.is_meta]:
            raise CheckpointError(
                f"The model cannot run: {valueless[0]} is on the meta device. Build the model on a real device."
            )
        with ExitStack() as stack:
            # A forward pass may write to buffers even in evaluation mode: caches, counters, observers.
            for layer in self.model.modules():
                stack.callback(layer._buffers.update, dict(layer._buffers))
                layer._buffers.update({name: each.clone() for name, each in layer._buffers.items() if each is not None})
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            # The fused path of torch's own transformer layers calls none of their parts.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            yield

    def _hook(self, layer: Any, before: Callable[..., Any], after: Callable[..., Any]) -> list[Any]:
        if isinstance(layer, self._torch.jit.ScriptModule):  # it takes no hooks
            return []
        return [layer.register_forward_pre_hook(before), layer.register_forward_hook(after)]


class PaddleRunner(Runner):
    def __init__(self, model: Any) -> None:
        self._paddle = sys.modules["paddle"]
        super().__init__(model)

    def layers(self) -> dict[str, Any]:
        return dict(self.model.named_sublayers())

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self._paddle.Tensor)

    def to_array(self, tensor: Any) -> np.ndarray:
        array = np.array(tensor.numpy())
        return array.view(dtypes.NUMPY["bfloat16"]) if tensor.dtype == self._paddle.bfloat16 else array

    def to_tensor(self, array: np.ndarray, like: Any = None) -> Any:
        is_native = array.dtype.name in dtypes.NATIVE
        tensor = self._paddle.to_tensor(array if is_native else array.astype(np.float32))
        return tensor if like is None else tensor.astype(like.dtype)

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        state = self.model.state_dict()
        for key, array in weights.items():
            state[key].set_value(self.to_tensor(array, like=state[key]))

    def _inference(self) -> AbstractContextManager[Any]:
        return self._paddle.no_grad()

    def _hook(self, layer: Any, before: Callable[..., Any], after: Callable[..., Any]) -> list[Any]:
        return [layer.register_forward_pre_hook(before), layer.register_forward_post_hook(after)]


def runner_for(model: Any, role: str) -> Runner:
    torch, paddle = sys.modules.get("torch"), sys.modules.get("paddle")
    if torch and isinstance(model, torch.nn.Module):
        return TorchRunner(model)
    if paddle and isinstance(model, paddle.nn.Layer):
        return PaddleRunner(model)
    raise CheckpointError(f"{role} is a {type(model).__name__}, which cannot be run. Pass a torch or Paddle model.")

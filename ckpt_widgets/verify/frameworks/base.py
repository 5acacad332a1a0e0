"""Running a model of any framework through one interface, and leaving it as it was."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from ckpt_widgets.verify.tracing.tape import Tape

# (layer's name, its first tensor in or out) -> values to use in its place, or None
Watcher = Callable[[str, np.ndarray | None], np.ndarray | None]
# (a layer's arguments or result) -> what to use in their place, or None
Hook = Callable[[Any], Any]
Weights = Mapping[str, np.ndarray]


class Runner(ABC):
    """Keys are those of `Checkpoint(model)`. Inputs hold arrays, in a tuple of arguments or a dict of keywords."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.select: Callable[[Any], Any] = lambda result: result  # the part of a result that counts

    @staticmethod
    @abstractmethod
    def accepts(model: Any) -> bool: ...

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
    def load(self, weights: Weights) -> None:
        """Write some of the model's tensors for good, in the dtypes that they have."""

    @abstractmethod
    def holding(self, weights: Weights) -> AbstractContextManager[Any]:
        """Run with these weights for a while. The arrays are handed over, and may be used without a copy."""

    @abstractmethod
    def _trace(self, given: Any) -> Tape: ...

    @abstractmethod
    def _inference(self) -> AbstractContextManager[Any]:
        """Evaluation mode. Whatever a pass changes in the model is undone at the end."""

    @abstractmethod
    def _hook(self, undo: ExitStack, layer: Any, before: Hook, after: Hook) -> None: ...

    @contextmanager
    def widened(self, inputs: Any) -> Iterator[None]:
        """Compute in float32 if the model can, since the noise of half precision hides faults and mimics others."""
        with ExitStack() as undo:
            try:
                if self._widen(undo):
                    self.run(inputs)
            except Exception:  # a dtype fixed in its code, or no memory: it runs as it is
                undo.close()
            yield

    def _widen(self, undo: ExitStack) -> bool:
        return False

    def run(
        self, inputs: Any, on_input: Watcher | None = None, on_output: Watcher | None = None
    ) -> dict[str, np.ndarray]:
        """One pass in evaluation mode. It gives the outputs by their paths in the result."""
        with self._inference(), ExitStack() as undo:
            if on_input and on_output:
                for name, layer in self.layers().items():
                    self._hook(undo, layer, self._watching(name, on_input), self._watching(name, on_output))
            outputs = self._outputs(self._tensors_for(inputs))
        return {path: self.to_array(tensor) for path, tensor in outputs.items()}

    def trace(self, inputs: Any) -> Tape:
        """The same pass, with every operator written down."""
        with self._inference():
            return self._trace(self._tensors_for(inputs))

    def _inputs_in(self, given: Any) -> list[Any]:
        return [tensor for _, tensor in self._tensors_in(given)]

    def _with_inputs(self, given: Any, tensors: list[Any]) -> Any:
        supply = iter(tensors)
        return map_leaves(given, lambda leaf: next(supply) if self.is_tensor(leaf) else leaf)

    def _tensors_for(self, inputs: Any) -> Any:
        return map_leaves(inputs, lambda leaf: self.to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf)

    def _outputs(self, given: Any) -> dict[str, Any]:
        return dict(self._tensors_in(self.select(self._call(given))))

    def _call(self, given: Any) -> Any:
        return self.model(**given) if isinstance(given, dict) else self.model(*given)

    def _watching(self, name: str, watcher: Watcher) -> Hook:
        def watch(value: Any) -> Any:
            first = next((tensor for _, tensor in self._tensors_in(value)), None)
            replacement = watcher(name, None if first is None else self.to_array(first))
            if replacement is None or not (value is first or type(value) is tuple):
                return None
            tensor = self.to_tensor(replacement, like=first)
            return tuple(tensor if item is first else item for item in value) if type(value) is tuple else tensor

        return watch

    def _tensors_in(self, value: Any) -> Iterator[tuple[str, Any]]:
        return named_leaves(value, self.is_tensor)


def named_leaves(value: Any, is_leaf: Callable[[Any], bool], path: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors in nested tuples, dicts and dataclasses, each with its dotted path."""
    if is_leaf(value):
        yield path, value
    else:
        for name, item in members_of(value).items():
            yield from named_leaves(item, is_leaf, f"{path}.{name}" if path else name)


def members_of(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(name): item for name, item in value.items()}
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    return {field.name: getattr(value, field.name, None) for field in fields(value)} if is_dataclass(value) else {}


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: map_leaves(item, change) for key, item in value.items()}
    return type(value)(map_leaves(item, change) for item in value) if type(value) in (list, tuple) else change(value)


def call_between(before: Hook, after: Hook, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Hooks for a framework that has none."""
    result = call(*(before(arguments) or arguments), **keywords)
    replacement = after(result)
    return result if replacement is None else replacement


def evaluating(undo: ExitStack, layers: list[Any]) -> None:
    for layer in layers:
        if layer.training:
            undo.callback(setattr, layer, "training", True)
            layer.training = False

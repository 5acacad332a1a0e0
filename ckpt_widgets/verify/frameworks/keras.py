"""Keras 3 models. They run in a stateless scope, so no variable is written to."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.live_models import is_keras_model, keras_layers, variables_of
from ckpt_widgets.verify.frameworks.base import Hook, Runner, Weights, call_between
from ckpt_widgets.verify.frameworks.flax import is_abstract
from ckpt_widgets.verify.tracing.tape import Tape


class KerasRunner(Runner):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._keras = sys.modules["keras"]
        self._variables = variables_of(model)
        self._held: dict[str, Any] = {}

    @staticmethod
    def accepts(model: Any) -> bool:
        return is_keras_model(model)

    def layers(self) -> dict[str, Any]:
        return {name: layer for name, layer in keras_layers(self.model).items() if name}

    def is_tensor(self, value: Any) -> bool:
        return bool(self._keras.ops.is_tensor(value))

    def to_array(self, tensor: Any) -> np.ndarray:
        return np.array(self._keras.ops.convert_to_numpy(tensor))

    def to_tensor(self, array: np.ndarray, like: Any = None) -> Any:
        return self._keras.ops.convert_to_tensor(np.array(array, order="C"), None if like is None else like.dtype)

    def load(self, weights: Weights) -> None:
        for key, array in weights.items():
            self._variables[key].assign(self.to_tensor(array, like=self._variables[key]))

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[None]:
        self._held = {key: self.to_tensor(array, like=self._variables[key]) for key, array in weights.items()}
        try:
            yield
        finally:
            self._held = {}

    def _trace(self, given: Any) -> Tape:
        backend, held = self._keras.backend.backend(), self._held
        weights = {key: variable.value for key, variable in self._variables.items()} | held
        if backend == "torch":
            from ckpt_widgets.verify.tracing.torch_ops import record_torch, unfused_recurrence

            with unfused_recurrence():
                return record_torch(partial(self._outputs, given), weights, self._inputs_in(given), [""])
        if backend != "jax":
            raise CheckpointError(f"Keras cannot be traced on {backend}. Set KERAS_BACKEND to jax or torch.")
        from ckpt_widgets.verify.tracing.jax_ops import record_jax

        def call(values: dict[str, Any], inputs: list[Any]) -> dict[str, Any]:
            self._held = values
            return self._outputs(self._with_inputs(given, inputs))

        try:
            return record_jax(call, weights, self._inputs_in(given))
        finally:
            self._held = held

    def _inference(self) -> AbstractContextManager[Any]:
        return sys.modules["torch"].no_grad() if self._keras.backend.backend() == "torch" else nullcontext()

    def _call(self, given: Any) -> Any:
        with self._keras.StatelessScope([(self._variables[key], value) for key, value in self._held.items()]):
            # A functional model takes all its inputs as one list or dict.
            if isinstance(self.model, self._keras.Function) and (isinstance(given, dict) or len(given) > 1):
                return self.model(given if isinstance(given, dict) else list(given))
            return super()._call(given)

    def _hook(self, undo: ExitStack, layer: Any, before: Hook, after: Hook) -> None:
        call = layer.call

        def watched(*arguments: Any, **keywords: Any) -> Any:
            function = call if is_abstract((arguments, keywords)) else partial(call_between, before, after, call)
            return function(*arguments, **keywords)

        if "call" not in vars(layer):
            vars(layer)["call"] = watched
            undo.callback(vars(layer).pop, "call")

"""Flax NNX models. Each pass runs on a clone, which shares the arrays and copies none."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from ckpt_widgets.formats.live_models import dotted, is_nnx_model, variables_of
from ckpt_widgets.verify.frameworks.base import Hook, Runner, Weights, call_between, named_leaves
from ckpt_widgets.verify.tracing.tape import Tape


class FlaxRunner(Runner):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._jax, self._nnx = sys.modules["jax"], sys.modules["flax.nnx"]
        self._held: dict[str, Any] = {}

    @staticmethod
    def accepts(model: Any) -> bool:
        return is_nnx_model(model)

    def layers(self) -> dict[str, Any]:
        nodes = self._nnx.iter_graph(self.model)
        return {dotted(path): node for path, node in nodes if path and is_nnx_model(node) and callable(node)}

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self._jax.Array) and not str(value.dtype).startswith("key")

    def to_array(self, tensor: Any) -> np.ndarray:
        return np.array(tensor)

    def to_tensor(self, array: np.ndarray, like: Any = None) -> Any:
        return self._jax.device_put(np.array(array, None if like is None else like.dtype, order="C"))

    def load(self, weights: Weights) -> None:
        variables = variables_of(self.model)
        for key, array in weights.items():
            variables[key].set_value(self.to_tensor(array, like=variables[key].get_value()))

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[None]:
        variables = variables_of(self.model)
        self._held = {key: self.to_tensor(array, like=variables[key].get_value()) for key, array in weights.items()}
        try:
            yield
        finally:
            self._held = {}

    def _trace(self, given: Any) -> Tape:
        from ckpt_widgets.verify.tracing.jax_ops import record_jax

        def call(values: dict[str, Any], inputs: list[Any]) -> dict[str, Any]:
            self.model = self._nnx.clone(self.model)  # Flax lets a trace change only what was made inside it
            for key, variable in variables_of(self.model).items():
                variable.set_value(values[key])
            return self._outputs(self._with_inputs(given, inputs))

        weights = {key: variable.get_value() for key, variable in variables_of(self.model).items()}
        return record_jax(call, weights, self._inputs_in(given))

    @contextmanager
    def _inference(self) -> Iterator[None]:
        original = self.model
        try:
            self.model = self._nnx.clone(original)
            self.model.eval()
            variables = variables_of(self.model)
            for key, value in self._held.items():
                variables[key].set_value(value)
            yield
        finally:
            self.model = original

    def _hook(self, undo: ExitStack, layer: Any, before: Hook, after: Hook) -> None:
        """Python looks `__call__` up on the class, so the layer, which is the clone's own, gets a subclass."""
        base: Any = type(layer)

        def watched(this: Any, *arguments: Any, **keywords: Any) -> Any:
            call = partial(base.__call__, this)
            if this is layer and not is_abstract((arguments, keywords)):
                call = partial(call_between, before, after, call)
            return call(*arguments, **keywords)

        object.__setattr__(layer, "__class__", type(base)(base.__name__, (base,), {"__call__": watched}))


def is_abstract(value: Any) -> bool:
    """Whether JAX is only tracing, as inside a scan, so that there are no values to look at."""
    jax = sys.modules.get("jax")
    return jax is not None and any(named_leaves(value, lambda leaf: isinstance(leaf, jax.core.Tracer)))

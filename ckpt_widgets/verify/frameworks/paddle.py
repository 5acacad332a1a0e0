"""Paddle layers."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from ckpt_widgets.core import dtypes
from ckpt_widgets.verify.frameworks.base import Hook, Runner, Weights, evaluating
from ckpt_widgets.verify.tracing.tape import Tape


class PaddleRunner(Runner):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._paddle = sys.modules["paddle"]

    @staticmethod
    def accepts(model: Any) -> bool:
        return "paddle" in sys.modules and isinstance(model, sys.modules["paddle"].nn.Layer)

    def layers(self) -> dict[str, Any]:
        return dict(self.model.named_sublayers())

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self._paddle.Tensor)

    def to_array(self, tensor: Any) -> np.ndarray:
        array = np.array(tensor.numpy())
        return array.view(dtypes.NUMPY["bfloat16"]) if tensor.dtype == self._paddle.bfloat16 else array

    def to_tensor(self, array: np.ndarray, like: Any = None) -> Any:
        is_native = array.dtype.name in dtypes.NATIVE
        tensor = self._paddle.to_tensor(np.array(array, None if is_native else np.float32, order="C"))
        return tensor if like is None else tensor.astype(like.dtype)

    def load(self, weights: Weights) -> None:
        state = self.model.state_dict()
        for key, array in weights.items():
            state[key].set_value(self.to_tensor(array, like=state[key]))

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[None]:
        state = self.model.state_dict()
        saved = {key: self.to_array(state[key]) for key in weights}
        try:
            self.load(weights)
            yield
        finally:
            self.load(saved)

    def _trace(self, given: Any) -> Tape:
        from ckpt_widgets.verify.tracing.paddle_ops import record_paddle

        with ExitStack() as undo:
            for layer in self.model.sublayers(include_self=True):
                if getattr(layer, "could_use_cudnn", False):  # the fused recurrent kernel would hide the gates
                    vars(layer)["_cudnn_impl"] = partial(_step_by_step, layer)
                    undo.callback(vars(layer).pop, "_cudnn_impl")
            return record_paddle(lambda: self._outputs(given), self.model.state_dict(), self._inputs_in(given))

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with ExitStack() as undo, self._paddle.no_grad():
            evaluating(undo, self.model.sublayers(include_self=True))
            yield

    def _hook(self, undo: ExitStack, layer: Any, before: Hook, after: Hook) -> None:
        undo.callback(layer.register_forward_pre_hook(lambda _, arguments: before(arguments)).remove)
        undo.callback(layer.register_forward_post_hook(lambda _, __, result: after(result)).remove)


def _step_by_step(layer: Any, inputs: Any, states: Any, lengths: Any) -> tuple[Any, Any]:
    """A recurrent layer through its cells. Paddle's own way to do so fails on a GRU."""
    rnn, layout = sys.modules["paddle.nn.layer.rnn"], (layer.num_directions == 2, layer.state_components)
    finals = []
    for part, state in zip(layer, rnn.split_states(states if len(states) > 1 else states[0], *layout), strict=True):
        inputs, final = part(inputs, state, lengths)
        finals.append(final)
    return inputs, rnn.concat_states(finals, *layout)

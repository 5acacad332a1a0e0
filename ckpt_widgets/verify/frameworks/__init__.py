"""One adapter for each framework. A framework is recognized only once the user has imported it."""

from typing import Any

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.verify.frameworks.base import Runner
from ckpt_widgets.verify.frameworks.flax import FlaxRunner
from ckpt_widgets.verify.frameworks.keras import KerasRunner
from ckpt_widgets.verify.frameworks.paddle import PaddleRunner
from ckpt_widgets.verify.frameworks.torch import TorchRunner

__all__ = ["Runner", "TorchRunner", "is_live_model", "runner_for"]

# Keras comes first, because on its torch backend a Keras model is a torch module too.
_RUNNERS: tuple[type[Runner], ...] = (KerasRunner, FlaxRunner, TorchRunner, PaddleRunner)


def is_live_model(model: Any) -> bool:
    return any(runner.accepts(model) for runner in _RUNNERS)


def runner_for(model: Any, role: str) -> Runner:
    """`role` starts the sentence of the error: "The target model"."""
    for runner in _RUNNERS:
        if runner.accepts(model):
            return runner(model)
    raise CheckpointError(
        f"{role} is a {type(model).__name__}, which cannot be run. Pass a torch, Paddle, Keras 3 or Flax NNX model."
    )

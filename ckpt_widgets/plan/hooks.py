"""The user's own functions: calling them, and telling what went wrong in them."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ckpt_widgets.core import dtypes
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.rules.ops.base import Op, Spec, derived


class Dropped(Enum):
    DROP = "DROP"

    def __repr__(self) -> str:
        return "DROP"


DROP = Dropped.DROP
"""What a hook returns to leave a key out."""


class Fault(NamedTuple):
    """Why a row is an error."""

    message: str
    traceback: str = ""


@dataclass(frozen=True)
class Hooks:
    rename: Callable[[str], Any] | None = None
    transfer: Callable[[str, Any], Any] | None = None
    functions: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        named = {"source2target_rule": self.rename, "transfer_weight": self.transfer, **self.functions}
        for name, function in named.items():
            if function is not None and not callable(function):
                raise CheckpointError(f"{name} must be a function, not {type(function).__name__}.")


def call_rename(rename: Callable[[str], Any], key: str) -> str | Dropped | Fault:
    try:
        result = rename(key)
    except Exception as error:
        return _fault("source2target_rule", error)
    if result is DROP or (isinstance(result, str) and result):
        return result
    return _bad_return("source2target_rule", result, "a key")


@dataclass(frozen=True)
class Hooked(Op):
    """A step that a user's function takes: `transfer_weight`, which gets the key too, or the function of a `call`."""

    name: str
    takes_key: bool
    function: Callable[..., Any] = field(compare=False)
    word, keeps_count = "hook", False
    discards = True  # for all that we know

    def __str__(self) -> str:
        return self.name

    def try_without_values(self, key: str, source: Spec) -> Spec | Dropped | Fault:
        """A fault with a traceback may only mean that the function needs values."""
        import torch

        return self._outcome(key, torch.empty(source.shape, dtype=getattr(torch, source.dtype), device="meta"))[0]

    def try_with_values(self, key: str, record: TensorRecord) -> Spec | Dropped | Fault:
        try:
            weight = dtypes.to_torch(read_array(record))
        except CheckpointError as error:
            return Fault(f"{self.name} needs the values. {error}")
        return self._outcome(key, weight)[0]

    def apply(self, record: TensorRecord, key: str, planned: Spec) -> TensorRecord:
        return derived(self._values, planned, [record], key, planned)

    def _values(self, inputs: Sequence[TensorRecord], key: str, planned: Spec) -> np.ndarray:
        weight = dtypes.to_torch(read_array(inputs[0]))
        outcome, result = self._outcome(key, weight)
        del weight
        if isinstance(outcome, Fault):
            raise CheckpointError(f"{key}: {outcome.message}\n{outcome.traceback}".strip())
        if outcome != planned:
            given = "DROP" if isinstance(outcome, Dropped) else f"{outcome.dtype} {list(outcome.shape)}"
            raise CheckpointError(
                f"{key}: {self.name} returned {given}, but {planned.dtype} {list(planned.shape)} when the plan was "
                "made. It must give the same shape and dtype each time that it is called."
            )
        if isinstance(result, np.ndarray | np.generic):
            return np.array(result, dtypes.NUMPY[planned.dtype], order="C")
        if result.is_meta:
            raise CheckpointError(f"{key}: {self.name} returned a meta tensor, which has no values.")
        return dtypes.from_torch(result)

    def _outcome(self, key: str, weight: Any) -> tuple[Spec | Dropped | Fault, Any]:
        try:
            result = self.function(key, weight) if self.takes_key else self.function(weight)
        except Exception as error:
            return _fault(self.name, error), None
        if result is DROP:
            return DROP, None
        is_tensor = isinstance(result, sys.modules["torch"].Tensor | np.ndarray | np.generic)
        if is_tensor and (dtype := dtypes.name_of(result.dtype)):
            return Spec(tuple(result.shape), dtype), result
        return _bad_return(self.name, result, "a tensor"), None


def _bad_return(name: str, result: Any, wanted: str) -> Fault:
    if result is None:
        return Fault(f"{name} returned None: is a return missing? Return {wanted}, or cw.DROP to drop the key.")
    return Fault(f"{name} returned {result!r:.60}. Return {wanted}, or cw.DROP to drop the key.")


def _fault(name: str, error: Exception) -> Fault:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][1:]
    summary = f"{type(error).__name__}: {error}"
    return Fault(f"{name} raised {summary}", f"Traceback (most recent call last):\n{_stack(tuple(frames))}{summary}\n")


@lru_cache(maxsize=64)
def _stack(frames: tuple[tuple[Any, int], ...]) -> str:
    """Cached, because a hook tends to fail in one place for thousands of keys."""
    return "".join(traceback.format_list([traceback.FrameSummary(c.co_filename, n, c.co_name) for c, n in frames]))

"""A quantized weight, and what a scheme is shown in order to recognize one."""

from collections.abc import Callable, Collection, Mapping
from math import prod
from typing import Any

import msgspec
import numpy as np

from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.core.values import read_array
from ckpt_widgets.model.quantization.settings import Settings

STORED = "stored"
Parts = Mapping[str, TensorRecord]  # the weight under STORED, and its helpers by role
Decoder = Callable[[Parts], TensorRecord]

_MAX_DESCRIPTION_BYTES = 4096


class Quantized(msgspec.Struct, frozen=True, gc=False):
    """A weight that means nothing without its helpers."""

    scheme: str  # gptq, awq, bitsandbytes-nf4, mxfp4, float8, int8, ...; "packed" where it is unknown
    helpers: dict[str, str]  # role ("scales", "absmax", "scale_inv") to key
    shape: Shape | None  # of the dequantized weight; None where the packing is unknown
    bits: int | None = None
    config: Mapping[str, Any] = {}  # the settings that the file or its config.json state
    plain_key: str = ""  # its key in the unquantized model
    is_transposed: bool = False  # whether that model holds its last two axes the other way round
    decoder: Decoder | None = None
    cause: str = ""  # what is not understood, if there is no decoder
    refusal: str = ""  # the same as a whole message

    @property
    def params(self) -> int | None:
        return None if self.shape is None else prod(self.shape)

    @property
    def essential_keys(self) -> list[str]:
        return [key for role, key in self.helpers.items() if is_essential(role)]


def is_essential(role: str) -> bool:
    """Whether a weight's values depend on this helper. Others describe the activations, or the layout."""
    return not role.startswith(("input", "output")) and role not in ("format", "shape")


class NotUnderstood(Exception):
    """Something about a weight that a scheme does not know, or that disagrees with the data."""


def require(condition: object, cause: str) -> None:
    if not condition:
        raise NotUnderstood(cause)


class Layer:
    """A tensor of a narrow dtype, and its surroundings."""

    def __init__(self, key: str, tensors: Mapping[str, TensorRecord], settings: Settings) -> None:
        self.key, self.record, self.tensors, self.settings = key, tensors[key], tensors, settings
        self.module, dot, self.leaf = key.rpartition(".")
        self.prefix = self.module + dot

    def find(self, stem: str, endings: Mapping[str, str]) -> dict[str, str]:
        """The key of each role whose ending the checkpoint has after `stem`."""
        return {role: key for role, ending in endings.items() if (key := stem + ending) in self.tensors}

    def helper(self, weight: Quantized, role: str, shape: Shape | None = None, dtype: str = "") -> TensorRecord:
        """A helper that must be there. `dtype` is how the name of its dtype starts; "real" is any floating one."""
        if role not in weight.helpers:
            raise NotUnderstood(f"its {role} tensor is absent")
        record = self.tensors[weight.helpers[role]]
        if shape is not None and record.shape != shape:
            raise NotUnderstood(f"its {role} tensor has shape {list(record.shape)}, where {list(shape)} would fit")
        if not (is_real(record.dtype) if dtype == "real" else record.dtype.startswith(dtype)):
            raise NotUnderstood(f"its {role} tensor is {record.dtype}")
        return record

    def require_method(self, known: Collection[str]) -> None:
        """The config must name one of these methods, or none."""
        if (method := self.settings.method) and method not in known:
            raise NotUnderstood(f"the config's method, {method!r:.60}, is not known to store weights so")

    def read_numbers(self, key: str) -> np.ndarray:
        """A small tensor that describes the weight. It is part of the index in all but place."""
        require(self.tensors[key].nbytes <= _MAX_DESCRIPTION_BYTES, f"{key} is too large to be a description")
        try:
            return read_array(self.tensors[key]).reshape(-1)
        except CheckpointError as error:
            raise NotUnderstood(f"{key} cannot be read") from error

    def read_json(self, key: str) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.read_numbers(key).tobytes(), type=dict)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise NotUnderstood(f"{key} is no JSON object") from error


def is_real(dtype: str) -> bool:
    """Whether each element is one floating-point number."""
    return is_floating(dtype) and not dtype.startswith("float4")

"""Which way round a matrix is stored. A square one fits either way, so its class, name or siblings must tell."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.config import Config
from ckpt_widgets.model.names.kinds import EMBEDDING, kind_of
from ckpt_widgets.model.names.words import split_leaf

# Conv1D is the Linear of transformers' GPT-2, stored [in, out] as Paddle stores its own.
_IS_LINEAR_BY_CLASS = {"Linear": True, "Embedding": False, "EmbeddingBag": False, "Conv1D": False}
_CONV1D_NAMES = ("c_attn", "c_proj", "c_fc", "q_attn")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_MODELS_WITH_EXPERT_INPUTS_FIRST = ("gpt_oss", "aria", "aria_text", "ergo", "openai_privacy_filter")
_PADDLE_NAME = re.compile(r"(?:\w+_)?(linear|fc|embedding)_\d+\.w_\d+.*")


def is_transposed(shape: Shape, other: Shape) -> bool | None:
    """Whether the last two axes must swap to give `other`. None where both ways fit, or neither."""
    fits_swapped = len(shape) >= 2 and (*shape[:-2], shape[-1], shape[-2]) == other
    return None if fits_swapped == (shape == other) else fits_swapped


def is_linear_by_class(layer: object) -> bool | None:
    """Whether a live layer is its framework's Linear, which torch stores as [out, in] and Paddle as [in, out]."""
    names = (base.__name__ for base in type(layer).__mro__)
    return next((_IS_LINEAR_BY_CLASS[name] for name in names if name in _IS_LINEAR_BY_CLASS), None)


def is_linear_by_native_name(record: TensorRecord) -> bool | None:
    match = _PADDLE_NAME.fullmatch(record.native_name)
    return match[1] != "embedding" if match else None


def is_lookup(key: str, tensors: Tensors) -> bool:
    """Whether it is a table with a row for each token, which no framework transposes."""
    is_linear = is_linear_by_native_name(tensors[key])
    return kind_of(key, tensors) == EMBEDDING if is_linear is None else not is_linear


def framework_puts_inputs_first(key: str, record: TensorRecord) -> bool:
    """Whether a linear layer with such a key is [in, out], as in Paddle, Keras, Flax and Haiku."""
    return record.backend == "paddle" or split_leaf(key)[1] in ("kernel", "w")


def is_named_conv1d(module: str) -> bool:
    return module.rpartition(".")[2] in _CONV1D_NAMES


def is_conv1d(module: str, config: Config) -> bool | None:
    """Whether a torch module is GPT-2's Conv1D. None for other models, which use those names for a Linear too."""
    return is_named_conv1d(module) if config.model_type in _CONV1D_MODELS else None


def is_stored_as_conv1d(key: str, tensors: Tensors, config: Config) -> bool | None:
    """Like `is_conv1d`, but a GPT-2 that was transposed for Linear layers, and kept its config, has none."""
    if not (by_config := is_conv1d(split_leaf(key)[0], config)):
        return by_config
    qkv = next((each.shape for name, each in tensors.items() if name.endswith("c_attn.weight")), ())
    return len(qkv) != 2 or qkv[0] <= qkv[1]


def experts_put_inputs_first(key: str, tensors: Tensors, config: Config) -> bool:
    """Whether a stack of experts is [experts, in, out]. With no config, a stacked bias gives gpt-oss away."""
    return config.model_type in _MODELS_WITH_EXPERT_INPUTS_FIRST if config.model_type else f"{key}_bias" in tensors


class Tally(NamedTuple):
    transposed: int
    plain: int
    depth: int = 0  # how many leading segments the voters share with the key that asked

    @property
    def is_split(self) -> bool:
        return bool(self.transposed and self.plain)


class Siblings:
    """Matrices whose shapes showed their way round, to speak for the square ones near them.

    Only matrices of one `style` speak for each other. It may be anything, such as the number of axes.
    """

    def __init__(self) -> None:
        self._votes: Counter[tuple[Hashable, tuple[str, ...], bool]] = Counter()

    def add(self, key: str, transposed: bool, style: Hashable = None) -> None:
        self._votes.update((style, module, transposed) for module in _modules_around(key))

    def nearest(self, key: str, style: Hashable = None) -> Tally:
        """The votes in the innermost module around `key` that has any."""
        tallies = (self._tally(style, module) for module in _modules_around(key))
        return next((tally for tally in tallies if tally.transposed or tally.plain), Tally(0, 0))

    def overall(self, style: Hashable = None) -> Tally:
        return self._tally(style, ())

    def _tally(self, style: Hashable, module: tuple[str, ...]) -> Tally:
        return Tally(self._votes[style, module, True], self._votes[style, module, False], len(module))


def _modules_around(key: str) -> Iterator[tuple[str, ...]]:
    segments = tuple(key.split("."))
    return (segments[:depth] for depth in reversed(range(len(segments))))

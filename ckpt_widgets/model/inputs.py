"""The tensors whose size follows a model's input: its vocabulary, its image size and its channels."""

from itertools import takewhile
from math import isqrt
from operator import eq

from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.names.words import ideas_of, split_leaf
from ckpt_widgets.model.orientation import is_lookup

_MOST_CLASS_TOKENS = 8  # a class token, a distillation token and registers
_MOST_COLOURS = 4
_CHANNELS_LAST = ("kernel", ".vars.0")  # as Flax and Keras 3 name a convolution's weight


def is_position_table(key: str) -> bool:
    """Whether it has a row for each place in the input. A table of distances does not."""
    ideas = _own_ideas(key)
    return "position" in ideas and not ideas & {"rel", "relative", "bias", "conv", "ids"}


def is_token_table(key: str, tensors: Tensors) -> bool:
    if len(tensors[key].shape) != 2 or "position" in _own_ideas(key) or "stem" in ideas_of(key):
        return False
    return is_lookup(key, tensors) or "token" in _own_ideas(key)


def is_image_position_table(key: str, tensors: Tensors) -> bool:
    """Text may have a square number of positions too, so it goes by which kind of input layer is nearest."""
    if not is_position_table(key):
        return False
    segments, widths, inputs = key.split("."), set(tensors[key].shape) - {1}, []
    for other, record in tensors.items():
        if other == key or len(record.shape) < 2 or widths.isdisjoint(record.shape):
            continue
        is_patch = "stem" in ideas_of(other) or (len(record.shape) > 2 and _is_kernel(other))
        if is_patch or is_token_table(other, tensors):
            shared = len(list(takewhile(bool, map(eq, segments, other.split(".")))))
            inputs.append((shared, -other.count("."), is_patch and len(record.shape) in (2, 4)))
    return bool(inputs) and max(inputs)[-1]


def class_tokens(positions: int) -> list[int]:
    """How many of the positions could be class tokens, if the others are a square grid. The fewest first."""
    counts = range(min(_MOST_CLASS_TOKENS + 1, positions))
    return [count for count in counts if isqrt(positions - count) ** 2 == positions - count]


def stated_grid(layer: object) -> tuple[int, int] | None:
    """The rows and columns of patches, where a live layer of timm or transformers says them."""
    if grid := _pair(getattr(layer, "grid_size", None)):
        return grid
    image, patch = (_pair(getattr(layer, name, None)) for name in ("image_size", "patch_size"))
    return (image[0] // patch[0], image[1] // patch[1]) if image and patch else None


def stem_axis(key: str, tensors: Tensors) -> int | None:
    """The axis of the input channels, if this is a convolution that reads the model's input."""
    shape = tensors[key].shape
    if len(shape) < 3 or not _is_kernel(key):
        return None
    axis = len(shape) - 2 if key.endswith(_CHANNELS_LAST) else 1
    # A table of positions or a class token may be listed before the first layer.
    layers = (each for each, record in tensors.items() if len(record.shape) > 1 and _is_kernel(each))
    is_first = key == next((each for each in layers if not is_position_table(each)), None)
    ideas = set(ideas_of(key))
    is_named_so = "stem" in ideas or _own_ideas(key) == {"conv", "in"} or (ideas == {"vision", "conv", "weight"})
    return axis if is_first or (is_named_so and shape[axis] <= _MOST_COLOURS) else None


def _is_kernel(key: str) -> bool:
    return split_leaf(key)[1] == "weight" or key.endswith(_CHANNELS_LAST)


def _own_ideas(key: str) -> set[str]:
    """Of the layer's name, or of the parameter's own if it is a bare one."""
    module, leaf = split_leaf(key)
    is_plain = leaf in ("weight", "kernel", "embedding", "embeddings") and module
    return set(ideas_of(split_leaf(module)[1] if is_plain else leaf))


def _pair(value: object) -> tuple[int, int] | None:
    sizes = value if isinstance(value, tuple | list) else (value, value)
    return (sizes[0], sizes[1]) if len(sizes) == 2 and all(type(size) is int and size > 0 for size in sizes) else None

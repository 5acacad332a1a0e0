"""Arithmetic on shapes and strides. Strides count elements, as in torch."""

from functools import lru_cache
from math import prod

Shape = tuple[int, ...]
Index = tuple[slice, ...]


@lru_cache(maxsize=4096)
def contiguous_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def is_contiguous(shape: Shape, stride: Shape) -> bool:
    """Whether index order is storage order. The stride of an axis of size one never matters."""
    expected = contiguous_strides(shape)
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, stride, expected, strict=True))


def span(shape: Shape, stride: Shape) -> int:
    """How many elements of storage lie between the view's first and last, both included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def storage_order(stride: Shape) -> Shape:
    """The axes from the slowest-moving in storage to the fastest."""
    return tuple(sorted(range(len(stride)), key=lambda axis: -stride[axis]))


def reordered_elements(shape: Shape, stride: Shape) -> int:
    """The size of the smallest part of the view that can be read in storage order: all of a transposed matrix."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and stride[axis]]
    for axis in moving:
        if any(stride[later] > stride[axis] for later in moving if later > axis):
            return prod(shape[axis:])
    return 0


def classify(shape: Shape, stride: Shape) -> str:
    """One of contiguous, broadcast, channels-last, transposed and slice."""
    if is_contiguous(shape, stride):
        return "contiguous"
    if any(size > 1 and step == 0 for size, step in zip(shape, stride, strict=True)):
        return "broadcast"

    def is_dense_in(order: Shape) -> bool:
        return is_contiguous(tuple(shape[axis] for axis in order), tuple(stride[axis] for axis in order))

    if len(shape) in (4, 5) and is_dense_in((0, *range(2, len(shape)), 1)):
        return "channels-last"
    return "transposed" if is_dense_in(storage_order(stride)) else "slice"

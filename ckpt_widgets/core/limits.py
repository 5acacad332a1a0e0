"""Limits on input, well above real files. docs/formats.md states them for users."""

from math import prod
from typing import Any

from ckpt_widgets.core.errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000
MAX_KEYS = 2_000_000
MAX_NESTING = 100
MAX_AXES = 32
MAX_ENTRIES = 4_000_000  # tensors, containers and plain values
MAX_REPEATED_ENTRIES = 500_000  # those listed again because the file refers twice to a container of tensors
MAX_TEXT = 400_000_000  # the characters of all keys and texts, repeats included
MAX_PICKLE_STEPS = 20_000_000  # a torch tensor takes about 40
MAX_HDF5_LINKS = 200_000
MAX_TAR_MEMBERS = 5_000
MAX_RETRY_AFTER_SECONDS = 600

# A compressed member, a broadcast or a sparse tensor may always expand this far, and beyond it only by the ratio.
FREE_EXPANSION_BYTES = 2**30
MAX_EXPANSION_RATIO = 200


def check_limit(file: str, what: str, amount: int, limit: int) -> None:
    """Refuse `file` if it has more than `limit` of `what`."""
    if amount > limit:
        raise CheckpointError(
            f"{file} is past the limit on {what}: it needs {amount:,}, and the limit is {limit:,}. "
            "It is probably damaged; get it again, or save it in smaller parts."
        )


def check_expansion(file: str, stored: int, expanded: int) -> None:
    """Refuse `stored` bytes that would become far more in memory."""
    limit = max(FREE_EXPANSION_BYTES, stored * MAX_EXPANSION_RATIO)
    check_limit(file, f"the bytes that {stored:,} stored bytes may expand to", expanded, limit)


def checked_shape(shape: Any) -> tuple[int, ...]:
    """`shape`, or a `ValueError` for the parser to report."""
    if not is_valid_shape(shape):
        raise ValueError("a shape has too many axes, or a size that is negative, vast or no integer")
    return shape


def is_valid_shape(shape: object) -> bool:
    """Whether numpy and torch can both describe a tensor of this shape, even an empty one."""
    return (
        isinstance(shape, tuple)
        and len(shape) <= MAX_AXES
        and all(type(size) is int and size >= 0 for size in shape)
        and prod(max(size, 1) for size in shape) < 2**56
    )

"""Cutting stacked and fused factors into one matrix for each expert. Every result is a view [experts, rows, ...]."""

from dataclasses import dataclass

from msgspec.structs import replace

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord

Views = dict[str, TensorRecord]  # "A" is [experts, rank, in] and "B" is [experts, out, rank]

CHOICES = {
    "order": {
        "peft": "PEFT's order (column j of B is expert j % E)",
        "blocks": "block order (column j of B is expert j // r)",
        "interleaved": "interleaved order (row j of A and column j of B are expert j % E)",
    },
    "orientation": {"standard": "standard", "transposed": "transposed"},
    "shared": {"none": "no factor is shared", "A": "A is shared by all experts", "B": "B is shared by all experts"},
}
_RANK_AXIS = {"A": 0, "B": 1}


@dataclass(frozen=True)
class Layout:
    """How to read stacked and fused factors. "auto" leaves a choice to the shapes and the config."""

    order: str = "auto"
    orientation: str = "auto"
    shared: str = "auto"
    experts: int | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in ("auto", *choices):
                raise CheckpointError(f"{name}={value!r} is no layout. Pick one of: auto, {', '.join(choices)}.")
        if self.experts is not None and not (isinstance(self.experts, int) and self.experts >= 1):
            raise CheckpointError(f"experts={self.experts!r} is no number of experts. Give a whole number from 1 up.")


def repeated(record: TensorRecord, count: int) -> TensorRecord:
    """The one matrix that `count` experts share."""
    return replace(record, shape=(count, *record.shape), stride=(0, *record.strides))


def rank_of(role: str, shape: tuple[int, ...]) -> int:
    """The rank of one expert's matrix."""
    return shape[_RANK_AXIS[role]]


def unfuse(record: TensorRecord, role: str, count: int, order: str) -> TensorRecord:
    """Part a matrix whose rank axis holds `count` experts' ranks."""
    axis = _RANK_AXIS[role]
    shape, stride = list(record.shape), list(record.strides)
    shape[axis] //= count
    if order == "interleaved" or (order != "blocks" and role == "B"):
        between, stride[axis] = stride[axis], stride[axis] * count
    else:
        between = stride[axis] * shape[axis]
    return replace(record, shape=(count, *shape), stride=(between, *stride))


def orient(factors: Views, orientation: str) -> tuple[Views, set[str]]:
    """Turn the last two axes of those factors that are stored transposed, and name them."""
    turned = {role: _turn(record) for role, record in factors.items()}
    if orientation != "auto":
        return (turned, set(factors)) if orientation == "transposed" else (factors, set())
    # The rank is the size that A and B have in common, and it is no greater than their other sides.
    readings: list[tuple[int, int, Views, set[str]]] = []
    for roles in (set(), {"A", "B"}, {"B"}, {"A"}):
        views = {role: turned[role] if role in roles else record for role, record in factors.items()}
        ranks = {rank_of(role, view.shape[-2:]) for role, view in views.items()}
        if len(ranks) == 1 and (not roles or all(min(ranks) == min(view.shape[-2:]) for view in views.values())):
            readings.append((min(ranks), len(readings), views, roles & factors.keys()))
    return min(readings)[2:] if readings else (factors, set())


def _turn(record: TensorRecord) -> TensorRecord:
    *leading, rows, columns = range(len(record.shape))
    return record.permute((*leading, columns, rows))

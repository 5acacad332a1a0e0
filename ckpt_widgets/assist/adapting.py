"""The everyday changes between a checkpoint and a model, and the ops that bridge them."""

from functools import cached_property
from math import isqrt, prod
from typing import Any, NamedTuple

from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.inputs import (
    class_tokens,
    is_image_position_table,
    is_position_table,
    is_token_table,
    stated_grid,
    stem_axis,
)
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.rules.ops.adapting import Channels, Grow, ResizeGrid
from ckpt_widgets.rules.ops.base import Op
from ckpt_widgets.rules.ops.layout import Reshape, Slice
from ckpt_widgets.verify.frameworks import is_live_model, runner_for

_MOST_PADDING = 0.1  # of a vocabulary's rows; one that shrinks by more is another vocabulary


class Adaptation(NamedTuple):
    ops: tuple[Op, ...]
    label: str


class _Model:
    """One side's tensors, and its layers if it is live."""

    def __init__(self, tensors: Tensors, live: Any) -> None:
        self.tensors = tensors
        self.layers = {"": live, **runner_for(live, "The model").layers()} if is_live_model(live) else {}

    @cached_property
    def vocabularies(self) -> set[Shape]:
        return {record.shape for key, record in self.tensors.items() if self._is_vocabulary(key)}

    @cached_property
    def grids(self) -> list[tuple[int, int]]:
        return list(dict.fromkeys(filter(None, map(stated_grid, self.layers.values()))))

    def grid_of(self, patches: int) -> tuple[int, int] | None:
        """What a layer states comes first: 8x32 has as many patches as 16x16."""
        side = isqrt(max(patches, 1))
        return next((grid for grid in [*self.grids, (side, side)] if prod(grid) == patches), None)

    def _is_vocabulary(self, key: str) -> bool:
        layer = self.layers.get(key.rpartition(".")[0])
        if any(base.__name__ in ("Embedding", "EmbeddingBag", "Embed") for base in type(layer).__mro__):
            return len(self.tensors[key].shape) == 2 and not is_position_table(key)
        return is_token_table(key, self.tensors)


class Adaptations:
    """For a plan with a target. Whatever it has no answer for, such as a head with other classes, is new."""

    def __init__(self, plan: Plan) -> None:
        assert plan.target is not None
        self._source = _Model(plan.source.records, plan.source_object)
        self._target = _Model(plan.target.records, plan.target_object)

    def of(self, key: str, shape: Shape) -> Adaptation | None:
        """What fits a tensor of this shape to the target's `key`."""
        if key not in self._target.tensors:
            return None
        wanted = self._target.tensors[key].shape
        if len(shape) != len(wanted) or shape == wanted or 0 in (*shape, *wanted):
            return None
        axes = [axis for axis in range(len(shape)) if shape[axis] != wanted[axis]]
        if is_position_table(key):
            return self._positions(shape, wanted, axes) if is_image_position_table(key, self._target.tensors) else None
        if len(axes) > 1:
            return None
        (axis,) = axes
        old, new = shape[axis], wanted[axis]
        if axis == stem_axis(key, self._target.tensors):
            verb = "summed" if new == 1 else "repeated and rescaled" if new > old else "cut and rescaled"
            return Adaptation((Channels(axis, new),), f"input channels {verb}, from {old} to {new}")
        return self._vocabulary(axis, old, new) if len(shape) <= 2 else None

    def _vocabulary(self, axis: int, old: int, new: int) -> Adaptation | None:
        """For the embedding, and for a head and its bias that have a row for each token."""
        if not any(rows == new and (old, width) in self._source_matrices for rows, width in self._target.vocabularies):
            return None
        if new > old:
            return Adaptation((Grow(axis, new),), f"vocabulary grown from {old:,} to {new:,}; new rows at the mean")
        if old - new <= _MOST_PADDING * old:
            return Adaptation((Slice(axis, 0, new),), f"vocabulary cut from {old:,} to its first {new:,} rows")
        return None

    @cached_property
    def _source_matrices(self) -> set[Shape]:
        """Its vocabularies. Where no name or class shows one, any matrix may be it."""
        return self._source.vocabularies or {record.shape for record in self._source.tensors.values()}

    def _positions(self, shape: Shape, wanted: Shape, axes: list[int]) -> Adaptation | None:
        if len(shape) == 4:
            return _two_axis_grid(shape, wanted, axes)
        if axes != [len(shape) - 2]:
            return None
        old, new = shape[-2], wanted[-2]
        stated = [new - prod(grid) for grid in self._target.grids if 0 <= new - prod(grid) < prod(grid)]
        for tokens in stated or class_tokens(old):
            before, after = self._source.grid_of(old - tokens), self._target.grid_of(new - tokens)
            if before and after:
                op = ResizeGrid(axes[0], after, tokens, None if before[0] == before[1] else before)
                return Adaptation((op,), _grid_label(before, after))
        return None


def _two_axis_grid(shape: Shape, wanted: Shape, axes: list[int]) -> Adaptation | None:
    """A table of [1, rows, columns, width], or of [1, width, rows, columns]."""
    first = 1 if 3 not in axes and shape[3] > shape[1] else 2
    if not set(axes) <= {first, first + 1}:
        return None
    before, after = (shape[first], shape[first + 1]), (wanted[first], wanted[first + 1])
    flat = Reshape((*shape[:first], -1, *shape[first + 2 :]))
    return Adaptation((flat, ResizeGrid(first, after, 0, before), Reshape(wanted)), _grid_label(before, after))


def _grid_label(before: tuple[int, int], after: tuple[int, int]) -> str:
    return "positions interpolated from {}x{} to {}x{}".format(*before, *after)

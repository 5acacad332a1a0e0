"""Weights that multiply an activation. Linear layers, einsums and convolutions are all seen as outputs by inputs."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.port.reading.addresses import Grid, Space, pushed
from ckpt_widgets.verify.tracing.tape import Convolution, Kind, Node, Tape


class Use(NamedTuple):
    node: Node
    side: int  # which of the node's inputs is the weight

    @property
    def weight(self) -> int:
        return self.node.inputs[self.side]

    @property
    def data(self) -> int:
        return self.node.inputs[1 - self.side]


@dataclass(frozen=True)
class Form:
    """How an operand lies: reshaped to `shape` and with its axes in this order, it is outputs by inputs."""

    shape: tuple[int, ...]
    repeated: tuple[int, ...]  # the operand is the same all along these
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]
    mirrored: tuple[int, ...] = ()
    groups: int = 1  # each reads its own share of the input
    taps: tuple[int, ...] = ()  # the window of a convolution

    def sizes(self, axes: tuple[int, ...]) -> list[int]:
        return [self.shape[axis] for axis in axes]

    def to_matrix(self, operand: np.ndarray) -> np.ndarray:
        turned = np.flip(operand.reshape(self.shape), self.mirrored).transpose(
            self.repeated + self.outputs + self.inputs
        )
        return turned[(0,) * len(self.repeated)].reshape(prod(self.sizes(self.outputs)), -1)

    def to_operand(self, matrix: np.ndarray) -> np.ndarray:
        axes = self.repeated + self.outputs + self.inputs
        turned = matrix.reshape(self.sizes(self.outputs + self.inputs))
        if self.repeated:
            turned = np.broadcast_to(turned, self.sizes(axes))
        return np.flip(turned.transpose(np.argsort(axes)), self.mirrored)


@dataclass(eq=False)
class Matrix:
    """A weight and the operators that multiply by it. A recurrent layer uses one at each step."""

    key: str
    form: Form
    grid: Grid  # a row for each output channel
    uses: list[Use] = field(default_factory=list)
    is_computed: bool = False  # the operand is a function of the weight, as under a weight norm

    @property
    def outputs(self) -> int:
        return len(self.grid.rows)

    @property
    def convolution(self) -> Convolution | None:
        node = self.uses[0].node
        return node.settings if node.kind is Kind.CONVOLUTION else None

    def input_rows(self, data: np.ndarray, use: Use) -> np.ndarray:
        """The activation as positions by input channels."""
        if convolution := self.convolution:
            batch, channel, *space = convolution.input_axes
            return data.transpose(batch, *space, channel).reshape(-1, data.shape[channel])
        summed, paired = use.node.settings
        pairs = zip(paired[1 - use.side], paired[use.side], strict=True)
        last = [*(ours for ours, theirs in pairs if theirs not in self.form.repeated), *summed[1 - use.side]]
        first = [axis for axis in range(data.ndim) if axis not in last]
        return data.transpose(first + last).reshape(-1, prod(data.shape[axis] for axis in last))

    def patch_rows(self, data: np.ndarray) -> np.ndarray | None:
        """The same for a convolution whose windows tile its input, as the linear layer on patches that it is."""
        convolution, taps = self.convolution, self.form.taps
        if convolution is None or prod(taps) == 1 or self.form.groups > 1:
            return None
        data = data.transpose(convolution.input_axes)
        space = data.shape[2:]
        if (taps != convolution.stride and taps != space) or any(np.mod(space, taps)):
            return None
        sizes = [each for size, tap in zip(space, taps, strict=True) for each in (size // tap, tap)]
        cut = data.reshape(*data.shape[:2], *sizes)
        return cut.transpose(0, *range(2, cut.ndim, 2), *range(1, cut.ndim, 2)).reshape(-1, data.shape[1] * prod(taps))

    def output_labels(self, tape: Tape) -> np.ndarray:
        """For each element of the first result, the number of its channel, from 1."""
        use, numbers = self.uses[0], np.arange(1, self.outputs + 1)
        shape = tape.shape(use.node.outputs[0])
        if convolution := self.convolution:
            sizes = [size if axis == convolution.output_axes[1] else 1 for axis, size in enumerate(shape)]
            return np.broadcast_to(numbers.reshape(sizes), shape)
        summed, paired = use.node.settings
        sizes = [1 if axis in self.form.repeated else self.form.shape[axis] for axis in paired[use.side]]
        for side in (0, 1):
            own = [
                n for axis, n in enumerate(tape.shape(use.node.inputs[side])) if axis not in summed[side] + paired[side]
            ]
            sizes += own if side == use.side else [1] * len(own)
        return np.broadcast_to(numbers.reshape(sizes), shape)


def find_matrices(space: Space) -> list[Matrix]:
    """In the order of their first use."""
    tape = space.tape
    products = [node for node in tape.nodes if node.kind in (Kind.MATMUL, Kind.CONVOLUTION)]
    uses = [use for node in products if (use := _use_of(space, node))]
    # Two weights multiplied are a layer on learned queries, unless they make another layer's weight.
    making = set(tape.upstream(use.weight for use in uses if not _is_static(tape, use.data)))
    found: dict[Hashable, Matrix] = {}
    by_operand: dict[Hashable, Matrix | None] = {}
    for use in uses:
        operand = use.weight, use.side, use.node.settings
        if operand not in by_operand:
            new = None if use.node in making else _matrix(space, use)
            place = new and (new.form, new.grid.rows.tobytes(), new.grid.columns.tobytes())
            by_operand[operand] = new and found.setdefault(place, new)
        if matrix := by_operand[operand]:
            matrix.uses.append(use)
    return list(found.values())


def _is_static(tape: Tape, value: int) -> bool:
    return value in tape.from_weights and value not in tape.from_inputs


def _use_of(space: Space, node: Node) -> Use | None:
    for side in (1,) if node.kind is Kind.CONVOLUTION else (1, 0):
        if _is_static(space.tape, node.inputs[side]) and _path_to_weight(space, node.inputs[side]) is not None:
            return Use(node, side)
    return None


def _path_to_weight(space: Space, value: int) -> list[int] | None:
    """The values from a moved weight to this one, along operators that keep each element in its place."""
    tape = space.tape
    if space.is_moved_weight(value):
        return [value]
    node = tape.producers.get(value)
    if node is None or node.kind in (Kind.MATMUL, Kind.CONVOLUTION) or not _is_static(tape, value):
        return None
    for each in node.inputs:
        is_alike = node.kind is Kind.MOVE or tape.shape(each) == tape.shape(value)
        if is_alike and (path := _path_to_weight(space, each)):
            return [*path, value]
    return None


def _operand_addresses(space: Space, value: int) -> np.ndarray:
    first, *rest = _path_to_weight(space, value) or [value]
    addresses = space.addresses(first)
    assert addresses is not None
    for before, after in zip([first, *rest], rest, strict=False):
        if (node := space.tape.producers[after]).kind is Kind.MOVE:
            addresses = pushed(space.tape, node, {before: addresses})[node.outputs.index(after)]
    return addresses


def _matrix(space: Space, use: Use) -> Matrix | None:
    shape, settings = space.tape.shape(use.weight), use.node.settings
    if 0 in shape:
        return None
    if use.node.kind is Kind.MATMUL and not settings.paired[use.side] and (view := space.strides(use.weight)):
        form, (start, steps) = _product_form(use, shape, ()), view
        grid = Grid(start + _offsets(form, form.outputs, steps), _offsets(form, form.inputs, steps))
    else:
        addresses = _operand_addresses(space, use.weight)
        if use.node.kind is Kind.CONVOLUTION:
            form = _convolution_form(settings, shape)
        else:
            same = [axis for axis in settings.paired[use.side] if not np.diff(addresses, axis=axis).any()]
            form = _product_form(use, shape, tuple(same))
        table = form.to_matrix(addresses)
        grid = Grid(table[:, 0].copy(), table[0] - table[0, 0])
        if not table.all() or not np.array_equal(grid.spelled_out(), table):
            return None
    return Matrix(space.tensor_at(grid.rows[0]).key, form, grid, is_computed=not space.is_moved_weight(use.weight))


def _offsets(form: Form, axes: tuple[int, ...], steps: list[int]) -> np.ndarray:
    offsets = np.zeros(1, np.int64)
    for axis in axes:
        offsets = (offsets[:, None] + np.arange(form.shape[axis]) * steps[axis]).reshape(-1)
    return offsets


def _product_form(use: Use, shape: tuple[int, ...], repeated: tuple[int, ...]) -> Form:
    summed, paired = (tuple(axes[use.side]) for axes in use.node.settings)
    grouped = tuple(axis for axis in paired if axis not in repeated)
    free = tuple(axis for axis in range(len(shape)) if axis not in summed + paired)
    return Form(shape, repeated, grouped + free, summed, groups=prod(shape[axis] for axis in grouped))


def _convolution_form(settings: Convolution, shape: tuple[int, ...]) -> Form:
    outputs, inputs, *space = settings.kernel_axes
    groups, taps = settings.groups, tuple(shape[axis] for axis in space)
    if not settings.scatters:
        return Form(shape, (), (outputs,), (inputs, *space), (), groups, taps)
    window = tuple(axis + 1 for axis in space)
    return Form((groups, shape[0] // groups, *shape[1:]), (), (0, 2), (1, *window), window, groups, taps)

"""The forms in which a source matrix can be taken: as it is stored, or with a norm folded into it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ckpt_widgets.assist.port.formulas import Applied, Formula, then
from ckpt_widgets.assist.port.layouts import arrangement
from ckpt_widgets.assist.port.matching.rows import Rows
from ckpt_widgets.assist.port.reading.addresses import Grid, Space, Tensor
from ckpt_widgets.assist.port.reading.matrices import Matrix
from ckpt_widgets.assist.port.reading.model import TracedModel
from ckpt_widgets.assist.port.reading.streams import Bias
from ckpt_widgets.assist.port.reading.vectors import GAIN, MEAN, SHIFT, VARIANCE, Group
from ckpt_widgets.rules.ops.folding import FoldNorm, FoldNormBias, Multiply, Sum, WeightNorm
from ckpt_widgets.rules.ops.layout import Pad, Reshape
from ckpt_widgets.rules.ops.numeric import Add
from ckpt_widgets.rules.ops.ordering import Identity, Prepend, Zeros


@dataclass(frozen=True, eq=False)
class Offer:
    matrix: Matrix
    grid: Grid
    biases: list[Bias]
    folded: tuple[Group | Matrix, ...] = ()  # what it has taken in
    cost: float = 0.0
    input_factor: float = 1.0


class Offers:
    """What is learned of the source is kept, since the source never changes."""

    def __init__(self, source: TracedModel) -> None:
        self._source = source
        self._inputs: dict[tuple[Matrix, bool], Rows | None] = {}
        self._group_inputs: dict[Group, Rows] = {}
        self._offers: dict[tuple[Matrix, bool, frozenset[str]], list[Offer]] = {}
        self._by_inputs: dict[tuple[int, int], list[Matrix]] = defaultdict(list)
        for matrix in source.matrices:
            self._by_inputs[len(matrix.grid.columns), matrix.form.groups].append(matrix)

    def alike(self, matrix: Matrix) -> list[Matrix]:
        """The source's matrices that take as many inputs."""
        return self._by_inputs[len(matrix.grid.columns), matrix.form.groups]

    def input_of(self, matrix: Matrix, *, as_patches: bool) -> Rows | None:
        if (matrix, as_patches) not in self._inputs:
            arrays = [(self._source.tape.array(use.data), use) for use in matrix.uses]
            parts = [matrix.patch_rows(array) if as_patches else matrix.input_rows(array, use) for array, use in arrays]
            found = [part for part in parts if part is not None]
            self._inputs[matrix, as_patches] = Rows(np.concatenate(found)) if found else None
        return self._inputs[matrix, as_patches]

    def group_input(self, group: Group) -> Rows:
        if group not in self._group_inputs and group.input is not None:
            self._group_inputs[group] = Rows(group.input_rows(self._source.tape.array(group.input)))
        return self._group_inputs[group]

    def of(self, matrix: Matrix, *, is_computed: bool, roles_after: frozenset[str]) -> list[Offer]:
        """The keywords describe the target's matrix: whether it has a weight norm, and the roles of a norm after it."""
        if (question := (matrix, is_computed, roles_after)) not in self._offers:
            plain = Offer(matrix, matrix.grid, self._source.flows[matrix].biases)
            if matrix.is_computed and not is_computed:
                plain = self._with_weight_norm(plain) or plain
            offers, follower = [plain], self._source.followers.get(matrix)
            # Folding past a batch norm of the target's would hide another epsilon, and leave that norm with no values.
            if follower and VARIANCE not in roles_after and (folded := self._with_follower(plain, follower)):
                offers = [plain, replace(folded, cost=1.5)] if roles_after else [folded, replace(plain, cost=1.5)]
            if not roles_after and (merged := self._with_branches(offers[0])):
                offers.append(merged)
            self._offers[question] = offers
        return self._offers[question]

    def _with_weight_norm(self, offer: Offer) -> Offer | None:
        space, matrix, helpers = self._source.space, offer.matrix, self._source.helpers_of(offer.matrix)
        if len(helpers) != 1:
            return None
        tensor, lengths = space.tensor_at(offer.grid.rows[0]), helpers[0].lead.tensor
        actual = matrix.form.to_matrix(space.tape.array(matrix.uses[0].weight))
        axes = [None] if lengths.size == 1 else [axis for axis, size in enumerate(tensor.shape) if size == lengths.size]
        for axis in axes:
            grid = _moved(space, offer.grid, tensor, Applied(WeightNorm(axis), (tensor.formula, lengths.formula)))
            if np.linalg.norm(space.read(grid) - actual) <= 1e-2 * np.linalg.norm(actual):
                return replace(offer, grid=grid, folded=(helpers[0],))
        return None

    def _with_follower(self, offer: Offer, group: Group) -> Offer | None:
        space = self._source.space
        tensor = space.tensor_at(offer.grid.rows[0])
        own = [space.whole(bias.addresses) for bias in offer.biases]
        axis = _output_axis(tensor, offer.grid)
        if axis is None or None in own or any(each.addresses is not None for each in group.vectors.values()):
            return None
        biases = [each.formula for each in own if each]
        parts = {
            role: then(each.tensor.formula, *([Reshape((-1,))] if len(each.tensor.shape) != 1 else []))
            for role, each in group.vectors.items()
        }
        if GAIN in parts and group.vectors[GAIN].constant:
            parts[GAIN] = then(parts[GAIN], Add(group.vectors[GAIN].constant))
        if VARIANCE in parts and MEAN in parts and len(biases) < 2:
            epsilon, zeros = float(f"{group.vectors[VARIANCE].constant:.6g}"), then(parts[MEAN], Zeros())
            gain, shift = parts.get(GAIN, then(zeros, Add(1.0))), parts.get(SHIFT, zeros)
            weight = Applied(FoldNorm(axis, epsilon), (tensor.formula, gain, parts[VARIANCE]))
            biases = [Applied(FoldNormBias(epsilon), (shift, gain, parts[MEAN], parts[VARIANCE], *biases))]
        elif GAIN in parts and parts.keys() <= {GAIN, SHIFT}:
            weight = Applied(Multiply(axis), (tensor.formula, parts[GAIN]))
            biases = [Applied(Multiply(0), (each, parts[GAIN])) for each in biases]
            biases += [parts[SHIFT]] if SHIFT in parts else []
            biases = [Applied(Sum(), tuple(biases))] if len(biases) > 1 else biases
        else:
            return None
        made = [_bias(space, each, offer.matrix) for each in biases]
        return Offer(offer.matrix, _moved(space, offer.grid, tensor, weight), made, (*offer.folded, group))

    def _with_branches(self, main: Offer) -> Offer | None:
        """As one kernel with the smaller convolutions and the batch norm that read the same input, as in RepVGG."""
        source, matrix, form = self._source, main.matrix, main.matrix.form
        if not matrix.convolution or matrix.convolution.scatters:
            return None
        data, shape = matrix.uses[0].data, _kernel_shape(matrix)
        readers = (source.matrix_at.get(node) for node in source.tape.users[data])
        others = [each for each in readers if each and each is not matrix and _fits_within(each, matrix)]
        branches = [main]
        for other in others:
            plain, follower = Offer(other, other.grid, source.flows[other].biases), source.followers.get(other)
            branches.append((follower and self._with_follower(plain, follower)) or plain)
        kernels = [_centred(source.space, branch, shape) for branch in branches]
        for group in source.groups if shape[1] * form.groups == matrix.outputs else ():
            if group.input == data and VARIANCE in group.vectors:
                unit = source.space.add(then(group.lead.tensor.formula, Identity(shape)), shape)
                grid = Grid(unit.start + _rows_of(shape), np.arange(prod(shape[1:])))
                if branch := self._with_follower(Offer(matrix, grid, []), group):
                    branches.append(branch)
                    kernels.append(source.space.tensor_at(branch.grid.rows[0]).formula)
        tensors = [source.space.whole(bias.addresses) for branch in branches for bias in branch.biases]
        if len(branches) == 1 or None in tensors:
            return None
        kernel, terms = source.space.add(Applied(Sum(), tuple(kernels)), shape), [t.formula for t in tensors if t]
        terms = [Applied(Sum(), tuple(terms))] if len(terms) > 1 else terms
        biases = [_bias(source.space, each, matrix) for each in terms]
        folded = (*others, *(each for branch in branches for each in branch.folded))
        return Offer(matrix, Grid(kernel.start + _rows_of(shape), np.arange(prod(shape[1:]))), biases, folded, 0.5)


def _kernel_shape(matrix: Matrix) -> tuple[int, ...]:
    return matrix.outputs, len(matrix.grid.columns) // prod(matrix.form.taps), *matrix.form.taps


def _rows_of(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(shape[0]) * prod(shape[1:])


def _fits_within(small: Matrix, large: Matrix) -> bool:
    ours, theirs = _kernel_shape(small), _kernel_shape(large)
    if not small.convolution or not large.convolution or small.convolution.stride != large.convolution.stride:
        return False
    return ours[:2] == theirs[:2] and all(a <= b and (b - a) % 2 == 0 for a, b in zip(ours, theirs, strict=True))


def _centred(space: Space, offer: Offer, shape: tuple[int, ...]) -> Formula:
    """The kernel with its outputs first, in the middle of a window of zeros."""
    tensor, own = space.tensor_at(offer.grid.rows[0]), _kernel_shape(offer.matrix)
    stored = Grid(offer.grid.rows - tensor.start, offer.grid.columns)
    ops = arrangement(stored, tensor.shape, Grid(_rows_of(own), np.arange(prod(own[1:]))), own)
    for axis, (size, wanted) in enumerate(zip(own, shape, strict=True)):
        if size < wanted:
            ops += [Prepend(axis, (wanted - size) // 2), Pad(axis, wanted)]
    return then(tensor.formula, *ops)


def _bias(space: Space, formula: Formula, matrix: Matrix) -> Bias:
    return Bias(space.add(formula, (matrix.outputs,)).start + np.arange(matrix.outputs), 1.0, matrix.uses[0].node)


def _moved(space: Space, grid: Grid, tensor: Tensor, formula: Formula) -> Grid:
    """The same places in a tensor of the same shape."""
    return Grid(grid.rows - tensor.start + space.add(formula, tensor.shape).start, grid.columns)


def _output_axis(tensor: Tensor, grid: Grid) -> int | None:
    for axis, size in enumerate(tensor.shape):
        if np.array_equal(grid.rows - grid.rows[0], np.arange(size) * prod(tensor.shape[axis + 1 :])):
            return axis
    return None

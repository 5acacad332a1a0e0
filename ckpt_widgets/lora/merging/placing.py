"""Placing each pair of factors on the base: which weights it changes, and which way round."""

from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from ckpt_widgets.core.computed.joins import reshaped
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.lora.merging.base import Base, Piece, Weight
from ckpt_widgets.lora.reading.adapter import AdapterIndex
from ckpt_widgets.lora.reading.modules import DENSE, PER_EXPERT, STACKED, Module
from ckpt_widgets.model.names.adapters import unwrap
from ckpt_widgets.model.names.words import PROJECTIONS, projection_of, weight_path
from ckpt_widgets.model.orientation import experts_put_inputs_first, is_named_conv1d, is_stored_as_conv1d
from ckpt_widgets.model.templates import split_expert

OK, MISSING, SHAPE_MISMATCH, AMBIGUOUS, INCOMPLETE = "ok", "missing", "shape_mismatch", "ambiguous", "incomplete"

_OUT_PROJ_MENDED_IN = (0, 22)


class Patch(NamedTuple):
    """Add `scale * left @ right` to a piece of a weight."""

    piece: Piece
    left: TensorRecord
    right: TensorRecord
    scale: float
    magnitude: TensorRecord | None  # DoRA's length for each output
    is_transposed: bool  # the weight is [in, out]


@dataclass
class Placement:
    module: Module
    status: str = OK
    hint: str = ""
    weights: list[Weight] = field(default_factory=list)  # one for each expert
    ways: set[bool] = field(default_factory=set)  # the values of "is transposed" that fit
    scale: float | None = None

    def fail(self, status: str, hint: str) -> "Placement":
        self.status, self.hint = status, hint
        return self

    def patches(self, magnitude: TensorRecord | None) -> list[Patch]:
        (is_transposed,), patches = self.ways, []
        assert self.scale is not None
        for expert, weight in enumerate(self.weights):
            a, b = (self.module.views[role].select(0, expert) for role in "AB")
            left, right = (a.permute((1, 0)), b.permute((1, 0))) if is_transposed else (b, a)
            done = 0
            for piece in weight.pieces:
                rows = left.narrow(0, done, done + piece.rows)
                lengths = magnitude
                if magnitude is not None and not is_transposed:
                    lengths = reshaped(magnitude, (magnitude.numel,)).narrow(0, done, done + piece.rows)
                patches.append(Patch(piece, rows, right, self.scale, lengths, is_transposed))
                done += piece.rows
        return patches


def place_modules(adapter: AdapterIndex, base: Base) -> list[Placement]:
    placements = [_place(module, adapter, base) for module in adapter.modules]
    # A square weight fits either way round, so it goes the way of the others of its kind.
    settled: dict[object, set[bool]] = {}
    for placement in placements:
        if placement.status == OK and len(placement.ways) == 1:
            settled.setdefault(_family(placement), set()).update(placement.ways)
    taken: dict[Piece, Module] = {}
    for placement in (each for each in placements if each.status == OK):
        if len(placement.ways) == 2:
            evidence = settled.get(_family(placement), set())
            way = next(iter(evidence)) if len(evidence) == 1 else _expected_way(placement, adapter, base)
            if way is None:
                hint = "its weight is square, and nothing says which way round the update goes; state the orientation"
                placement.fail(AMBIGUOUS, hint)
            placement.ways = {bool(way)}
        if (other := taken.setdefault(placement.weights[0].pieces[0], placement.module)) is not placement.module:
            placement.fail(AMBIGUOUS, f"{other.name} adapts the same weight; keep one of the two")
    return placements


def _family(placement: Placement) -> object:
    return placement.module.kind, placement.module.is_embedding, _has_conv1d_name(placement.weights[0])


def _has_conv1d_name(weight: Weight) -> bool:
    """The base's key tells, where kohya's flattened path would not."""
    return is_named_conv1d(weight_path(weight.pieces[0].key))


def _place(module: Module, adapter: AdapterIndex, base: Base) -> Placement:
    path, depth = unwrap(module.path)
    path = base.prefixed(path)
    if module.kind in (DENSE, PER_EXPERT):
        placement = _check(module, [_single_weight(module, path, base)], adapter)
        # PEFT used to apply the adapter of a MultiheadAttention's out_proj twice, and still loads those files so.
        is_doubled = module.path.endswith("base_layer.out_proj") and adapter.config.saved_before(_OUT_PROJ_MENDED_IN)
        if is_doubled and placement.scale:
            placement.scale *= 2
        return placement
    stacked = base.parameters(path)
    if not stacked and not module.parameter:
        container, _, projection = path.rpartition(".")
        if base.expert(inner := f"{container}.experts".lstrip("."), 0, projection):
            container = inner
        return _place_experts(module, container, projection, adapter, base)

    targeted = {target.rpartition(".")[2] for target in adapter.config.names("target_parameters")}
    candidates = [name for name in stacked if name in targeted] or stacked
    if module.parameter and (len(candidates) < 2 or all(name in PROJECTIONS for name in candidates)):
        return _place_experts(module, path, module.parameter, adapter, base)
    tried = {name: _place_experts(module, path, name, adapter, base) for name in candidates}
    fitting = [name for name in candidates if tried[name].status == OK]
    if len(fitting) > 1 and base.keeps_order and module.parameter:
        fitting = candidates[::-1][depth : depth + 1]
    elif len(fitting) > 1:
        fitting = [name for name in fitting if _expected_way(tried[name], adapter, base) in tried[name].ways] or fitting
    if len(fitting) > 1:
        hint = f"its shapes fit {' and '.join(fitting)} alike; pass the model itself as the base, for its order"
        return tried[fitting[0]].fail(AMBIGUOUS, hint)
    name = (fitting or candidates)[0]
    if not adapter.is_scale_given:
        tried[name].scale = adapter.config.scale(module.config_paths(name), module.rank)
    return tried[name]


def _single_weight(module: Module, path: str, base: Base) -> Weight | None:
    target = f"{path}.{module.parameter}".removesuffix(".weight") if module.parameter else path
    container, mark, projection = split_expert(base.unflattened_expert(target))[0].partition(".#.")
    return base.weight(target) or (base.expert(container, module.first_expert, projection) if mark else None)


def _place_experts(module: Module, container: str, projection: str, adapter: AdapterIndex, base: Base) -> Placement:
    weights = [base.expert(container, expert, projection) for expert in range(module.count + 1)]
    if weights[0] and (weights[-1] or not all(weights[:-1])):
        hint = f"it has {module.count} experts, and the base has {'more' if weights[-1] else 'fewer'}"
        return Placement(module).fail(SHAPE_MISMATCH, hint)
    placement = _check(module, weights[:-1], adapter)
    if placement.status == MISSING:
        placement.hint = f"the base has no experts with a {projection_of(projection)} in {container or 'its top'}"
    return placement


def _check(module: Module, weights: list[Weight | None], adapter: AdapterIndex) -> Placement:
    placement = Placement(module, weights=list(filter(None, weights)), scale=module.scale)
    if not placement.weights:
        return placement.fail(MISSING, "the base has no such weight")
    if module.problem:
        return placement.fail(INCOMPLETE, module.problem)
    a, b = (module.views[role].shape[1:] for role in "AB")
    update, weight = (b[0], *a[1:]), placement.weights[0]
    for way in _possible_ways(module, weight, adapter):
        shape = update[::-1] if way else update
        if (not way or len(a) == len(b) == 2) and all(_same(shape, each.shape) for each in placement.weights):
            placement.ways.add(way)
    if not placement.ways:
        hint = f"its update is {list(update)}, and {weight.pieces[0].key} needs {list(weight.shape)}"
        return placement.fail(SHAPE_MISMATCH, hint)
    return placement


def _same(update: Shape, weight: Shape) -> bool:
    """A 1×1 convolution and a Linear are the same matrix."""
    return update == weight or (update[:2] == weight[:2] and prod(update[2:]) == prod(weight[2:]) == 1)


def _possible_ways(module: Module, weight: Weight, adapter: AdapterIndex) -> tuple[bool, ...]:
    if module.is_embedding or weight.is_transposed:
        return (True,)
    if module.is_peft_fused:
        return (False, True) if (stated := adapter.layout.orientation) == "auto" else (stated == "transposed",)
    if weight.is_any_way_round:
        return (False, True)
    # PEFT overwrites fan_in_fan_out at each layer, so in a model with both kinds it only tells of the last.
    may_be_conv1d = _has_conv1d_name(weight) or adapter.config.values.get("fan_in_fan_out")
    return (False, True) if may_be_conv1d and module.kind == DENSE else (False,)


def _expected_way(placement: Placement, adapter: AdapterIndex, base: Base) -> bool | None:
    module, key = placement.module, placement.weights[0].pieces[0].key
    if module.kind == DENSE:
        if (known := is_stored_as_conv1d(key, base.records, base.config)) is not None:
            return known
        return adapter.config.is_inputs_first
    if module.is_peft_fused:
        is_old = adapter.config.takes_experts_inputs_first
        return None if is_old is None else is_old or experts_put_inputs_first(key, base.records, base.config)
    if adapter.layout.orientation == "auto":
        return (
            adapter.config.is_inputs_first
            if module.kind == STACKED and "fan_in_fan_out" in adapter.config.values
            else None
        )
    return adapter.layout.orientation == "transposed"

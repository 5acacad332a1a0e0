"""A pickled DTensor: one rank's piece, with the whole shape and the rank's place on the mesh."""

from typing import Any

from ckpt_widgets.core import limits
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.contents import Piece
from ckpt_widgets.formats.inert import Global, Inert

_CLASSES = {
    *("DTensor", "DTensorSpec", "TensorMeta", "ShardOrderEntry", "Shard", "_StridedShard", "Replicate"),
    *("DeviceMesh", "_MeshLayout", "_FlatLayout"),
}


def is_dtensor_class(named: Global) -> bool:
    return named.module.startswith("torch.distributed.") and named.name in _CLASSES


def piece_of(wrapper: Inert) -> tuple[TensorRecord, Piece] | None:
    """None for another kind of wrapper, and for a placement that is not understood, such as a partial sum."""
    if _name(wrapper) != "DTensor":
        return None
    try:
        local, spec = wrapper.attributes["_local_tensor"], wrapper.attributes["_spec"].attributes
        whole = limits.checked_shape(tuple(spec["tensor_meta"].args[0]))
        order = _order(spec, len(whole))
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    is_piece = isinstance(local, TensorRecord) and (len(local.shape) == len(whole) or not local.numel)
    return (local, Piece(order, whole)) if is_piece else None


def _order(spec: dict[str, Any], axes: int) -> tuple[tuple[int, ...], ...]:
    """For each axis, the rank's coordinates on the mesh dimensions that cut it, the coarsest cut first."""
    kinds: list[list[str]] = [[] for _ in range(axes)]
    order: list[list[int]] = [[] for _ in range(axes)]
    for placement, coordinate in zip(spec["placements"], spec["mesh"].attributes["_coordinate_on_dim"], strict=True):
        if _name(placement) != "Replicate":
            axis = placement.attributes["dim"]
            kinds[axis].append(_name(placement))
            order[axis].append(int(coordinate))
    for axis, names in enumerate(kinds):
        if names == ["_StridedShard", "Shard"]:  # FSDP cuts again what tensor parallelism has cut
            order[axis].reverse()
        elif set(names) - {"Shard"}:
            raise ValueError("the placement is not known")
        elif any(
            each.args[0] == axis and list(each.args[1]) != sorted(each.args[1])
            for each in spec.get("shard_order") or ()
        ):
            raise ValueError("the cuts are in another order")
    return tuple(map(tuple, order))


def _name(node: Inert) -> str:
    return node.maker.name if isinstance(node.maker, Global) and is_dtensor_class(node.maker) else ""

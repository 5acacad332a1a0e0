"""From a group's history to the lazy records of its tensors."""

from collections.abc import Hashable, Sequence

import numpy as np

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.model.quantization.decoding import dequantized
from ckpt_widgets.plan.engine.columns import Rows
from ckpt_widgets.plan.engine.groups import Group, Origin
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.plan.hooks import Hooked
from ckpt_widgets.rules.ops.base import Cut, Dequantize, Join, Op, TensorOp
from ckpt_widgets.rules.ops.numeric import Elementwise
from ckpt_widgets.rules.ops.quantize import Quantize


class Builder:
    """The same op on the same tensors gives the same record, so what was tied stays tied."""

    def __init__(self, source: Side, records: Sequence[TensorRecord] | None = None) -> None:
        self._source, self._records = source, source.records if records is None else records
        self._made: dict[Hashable, TensorRecord] = {}

    def records(self, group: Group, rows: Rows) -> list[TensorRecord]:
        while (origin := group.origin) is not None and origin.op is None:
            group, rows = origin.inputs[0], origin.rows_of(0, rows)
        if origin is None or origin.op is None:
            return list(map(self._records.__getitem__, group.order[rows].tolist()))
        op, source = origin.op, self._source
        if isinstance(op, Dequantize):
            keys = [source.keys[position] for position in group.order[rows].tolist()]
            return [dequantized(key, source.tensors, source.checkpoint.quantized[key]) for key in keys]
        inputs = [self.records(member, origin.rows_of(n, rows)) for n, member in enumerate(origin.inputs)]
        parts = np.broadcast_to(origin.part, group.count)[rows].tolist()
        needs_key = isinstance(op, Hooked | Elementwise | Quantize)
        return [
            self._apply(op, origin, group, members, part, group.key(source.codes, row) if needs_key else "")
            for members, part, row in zip(zip(*inputs, strict=True), parts, rows.tolist(), strict=True)
        ]

    def cast(self, op: Elementwise, record: TensorRecord, key: str) -> TensorRecord:
        return self._once(op, [record], op.apply(record, key))

    def _apply(
        self, op: Op, origin: Origin, group: Group, members: Sequence[TensorRecord], part: int, key: str
    ) -> TensorRecord:
        if isinstance(op, Hooked):
            return self._once((op, op.takes_key and key), members, op.apply(members[0], key, group.spec))
        if isinstance(op, Elementwise | Quantize):
            return self._once(op, members, op.apply(members[0], key))
        if isinstance(op, Join):
            return self._once(op, members, op.apply(members))
        if isinstance(op, Cut):
            return self._once((op, part, origin.parts), members, op.apply(members[0], part, origin.parts))
        assert isinstance(op, TensorOp)
        return self._once(op, members, op.apply(members[0]))

    def _once(self, step: Hashable, members: Sequence[TensorRecord], made: TensorRecord) -> TensorRecord:
        if made.blob is members[0].blob:  # a view
            return made
        identities = tuple(member.identity for member in members)
        return made if None in identities else self._made.setdefault((step, identities), made)

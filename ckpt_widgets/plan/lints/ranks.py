"""Fused tensors that were joined from the pieces of several ranks."""

from collections.abc import Iterator
from dataclasses import replace

from ckpt_widgets.core.wording import listed
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.table import Table
from ckpt_widgets.plan.lints.base import Notice, Result
from ckpt_widgets.rules import print_rule
from ckpt_widgets.rules.ops.layout import Permute, Transpose
from ckpt_widgets.rules.ops.parts import Split
from ckpt_widgets.rules.proposal import Proposal


def split_across_ranks(table: Table, results: list[Result]) -> Iterator[Notice]:
    """Each rank holds its share of every part, so the joined rows are gate, up, gate, up, and not two halves."""
    source, found = table.source, dict[tuple[int, int], list[Group]]()
    for group, _, _ in results if source.checkpoint.contents.joined else ():
        record = source.records[group.order[0]]
        if (joined := source.checkpoint.contents.joined.get(record)) is None:
            continue
        is_moved = False
        for line, op in group.ops:
            is_moved |= isinstance(op, Transpose | Permute)
            if isinstance(op, Split) and op.groups is None and (is_moved or op.axis % len(record.shape) == joined.axis):
                found.setdefault((line, joined.pieces), []).append(group)
    rules = {step.rule.line: step.rule for step in table.steps}
    for (line, count), groups in found.items():
        names = listed(dict.fromkeys(source.labels[source.group_ids[group.order[0]]] for group in groups))
        message = (
            f"Line {line} splits {names} into whole blocks, but it was joined from {count} ranks, each of which "
            f"usually holds a share of every part. If so, add groups={count}; if not, groups=1 says so."
        )
        ops = [
            replace(op, groups=count) if isinstance(op, Split) and op.groups is None else op for op in rules[line].ops
        ]
        fix = Proposal(f"groups={count}", print_rule(replace(rules[line].tree, ops=ops)), replaces=line)
        yield Notice("fused-order", message, line, fix=fix, groups=tuple(groups))

"""Checks for faults that shapes cannot show."""

from ckpt_widgets.plan.engine.table import Table
from ckpt_widgets.plan.lints import layouts, order, ranks, rule_text, scales, values
from ckpt_widgets.plan.lints.base import Notice, results_of

_CHECKS = (
    rule_text.unmatched,
    rule_text.swaps,
    rule_text.guessed_sizes,
    order.reordered_layers,
    layouts.transposed_twice,
    layouts.squares,
    layouts.fused_orders,
    ranks.split_across_ranks,
    layouts.uneven_stacks,
    values.norm_offsets,
    values.integer_casts,
    scales.parted_scales,
    scales.idle_rules,
    layouts.target_keys,
)


def find_notices(table: Table) -> list[Notice]:
    results = results_of(table)
    return [notice for check in _CHECKS for notice in check(table, results)]

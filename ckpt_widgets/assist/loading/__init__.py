"""The rules that load a checkpoint into a model that it almost fits. What is surest is settled first."""

from ckpt_widgets.assist.adapting import Adaptations
from ckpt_widgets.assist.loading.leftovers import for_broken_ties, for_new_head, for_other_shapes, for_unused
from ckpt_widgets.assist.loading.pairing import RESIZING, extended, prefix_rules, weight_norm_rules, with_suggestions
from ckpt_widgets.plan.plan import Plan

__all__ = ["RESIZING", "plan_for_loading"]


def plan_for_loading(plan: Plan, *, adapt: bool) -> Plan:
    """The plan with more rules, after which each key of the target fits or is missing, and no other key is left."""
    if plan.counts["error"] or plan.counts["collision"]:
        return plan
    adaptations = Adaptations(plan)
    plan = extended(plan, prefix_rules(plan))
    plan = with_suggestions(extended(plan, weight_norm_rules(plan)), adaptations)
    plan = extended(plan, for_new_head(plan))
    plan = extended(plan, for_other_shapes(plan, adaptations if adapt else None))
    plan = extended(plan, for_unused(plan))
    return extended(plan, for_broken_ties(plan))

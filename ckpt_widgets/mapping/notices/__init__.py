"""Checks for faults that shapes cannot show."""

from typing import TYPE_CHECKING

from ckpt_widgets.mapping.notices.base import Notice

if TYPE_CHECKING:
    from ckpt_widgets.mapping.plan import Plan


def find_notices(plan: "Plan") -> list[Notice]:
    return []

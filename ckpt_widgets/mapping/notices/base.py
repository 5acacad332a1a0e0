"""What a plan lets through but should say."""

from dataclasses import dataclass, field

from ckpt_widgets.mapping.engine.groups import Group


@dataclass(frozen=True)
class Notice:
    kind: str
    message: str
    line: int = 0
    level: str = "warning"  # a "note" has no evidence of a fault behind it, and raises no Python warning
    offer: str = ""  # a rule that would mend it
    replaces: bool = False  # whether the offer takes the place of `line`; else it goes at the end
    groups: tuple[Group, ...] = field(default=(), repr=False, compare=False)  # the rows whose hint repeats it

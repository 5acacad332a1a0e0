"""What the engine hands out."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Alternative:
    """Another reading of a guess, and the rule text that says it."""

    label: str
    text: str


@dataclass(frozen=True)
class Suggestion:
    """One line of rule text, and why it is offered."""

    rule: str
    evidence: str  # "values", "execution" or "structure"
    reason: str
    confidence: float  # from 0 to 1: a ranking, not a probability
    check: str  # what the evidence cannot settle; empty where it settles all
    tensors: int
    alternatives: tuple[Alternative, ...] = ()  # each replaces this line
    needs: tuple[int, ...] = ()  # the positions of the earlier suggestions that this one builds on

    @property
    def text(self) -> str:
        return f"{self.rule}  # check: {self.check}" if self.check else self.rule

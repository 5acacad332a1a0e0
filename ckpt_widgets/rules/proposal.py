"""`Proposal`: a change to the rules that is put to the user, whoever thought of it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Proposal:
    """Lines to write. With no `text`, nothing can be written until the user answers `question` with an option."""

    label: str  # what it does; for a suggested line, why
    text: str = ""  # as the printer wrote it
    replaces: int = 0  # the number of the line whose place it takes; 0 puts it at the end
    question: str = ""  # what the evidence leaves open
    options: tuple["Proposal", ...] = ()  # the answers, likeliest first; each is written instead of `text`

    # Of an option for a fused tensor.
    parts: str = ""  # their names, in this option's order
    groups: int = 0  # the number of heads, where rows are stored head by head

    # Of a suggested line.
    evidence: str = ""  # "values", "execution" or "structure"
    confidence: float = 0.0  # from 0 to 1: a ranking, not a probability
    tensors: int = 0
    needs: tuple[int, ...] = ()  # the positions of the earlier suggestions that it builds on

    def applied_to(self, rules: str) -> str:
        """The whole rule text with this change."""
        if not self.replaces:
            return appended(rules, self.text)
        lines = rules.split("\n")
        lines[self.replaces - 1] = self.text
        return "\n".join(lines)


def appended(rules: str, lines: str) -> str:
    if rules and not rules.endswith("\n"):
        rules += "\n"
    return f"{rules}{lines}\n"

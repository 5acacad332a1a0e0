"""Keys as the writer holds them: with a dot at each end, and with the parts of a fusion or stack as one segment."""

import re
from collections.abc import Sequence
from itertools import takewhile

from ckpt_widgets.assist.suggest.links import Keys
from ckpt_widgets.rules.writing import quote

SEVERAL = "\ue000"  # begins a segment that stands for several keys, and holds rule text
PLAIN_NUMBER = re.compile(r"(?<![0-9])(?:0|[1-9][0-9]{0,8})(?![0-9])")
# Inside such a segment, dots and digits are hidden so that nothing takes them for its own.
_HIDDEN = {ord(char): 0xE001 + at for at, char in enumerate(".0123456789")}
_SHOWN = {hidden: char for char, hidden in _HIDDEN.items()}
_STACKED = "\ue00f"
_BOUNDARY = re.compile(r"(?<=[._/])|(?=[._/])")


class Names:
    """Makes names from keys, and remembers what each `SEVERAL` segment stands for."""

    def __init__(self) -> None:
        self._options: dict[str, list[str]] = {}

    def of(self, keys: Keys) -> str:
        if len(keys) == len(keys[0]) == 1:
            return f".{keys[0][0]}."
        parts = [_with_stack_number(members).split(".") for members in keys]
        shortest = min(map(len, parts))
        start = next(at for at in range(shortest + 1) if at == shortest - 1 or _differs(parts, at))
        end = next(at for at in range(shortest + 1) if start + at == shortest - 1 or _differs(parts, -1 - at))
        middles = [".".join(part[start : len(part) - end]) for part in parts]
        segment = SEVERAL + braced(middles).replace(_STACKED, "{e}").translate(_HIDDEN)
        numbers = sorted({"0", str(len(keys[0]) - 1)})
        self._options[segment] = [middle.replace(_STACKED, number) for middle in middles for number in numbers]
        return ".".join(["", *parts[0][:start], segment, *parts[0][len(parts[0]) - end :], ""])

    def spelled_out(self, name: str) -> list[str]:
        """The real names that a name stands for; of a stack, the first and the last."""
        if SEVERAL not in name:
            return [name]
        segment = name[name.index(SEVERAL) :].partition(".")[0]
        return [name.replace(segment, option) for option in self._options[segment]]


def shared_length(sequences: Sequence[Sequence[str]]) -> int:
    """For how many items they all begin alike."""
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))


def shown(segment: str) -> str:
    return segment[1:].translate(_SHOWN)


def literal(text: str) -> str:
    """Text as a rule must spell it. Private characters pass through, for the caller to replace."""
    return re.sub(r"[^.\ue000-\ue2ff]+", lambda found: quote(found[0]), text)


def braced(texts: Sequence[str], *, spell: bool = True) -> str:
    """`q_proj` and `k_proj` become `{q,k}_proj`. It cuts between words only."""
    write = literal if spell else str
    if len(set(texts)) == 1:
        return write(texts[0])
    words = [[word for word in _BOUNDARY.split(text) if word] for text in texts]
    room = min(map(len, words)) - 1
    start = min(shared_length(words), room)
    end = min(shared_length([each[::-1] for each in words]), room - start)
    if any('"' in text for text in texts) and not spell:
        start = end = 0
    items = ",".join(write("".join(each[start : len(each) - end])) for each in words)
    return f"{write(''.join(words[0][:start]))}{{{items}}}{write(''.join(words[0][len(words[0]) - end :]))}"


def _differs(parts: list[list[str]], at: int) -> bool:
    return _STACKED in parts[0][at] or any(part[at] != parts[0][at] for part in parts)


def _with_stack_number(members: tuple[str, ...]) -> str:
    if len(members) == 1:
        return members[0]
    ours, theirs = (re.split("([0-9]+)", member) for member in members[:2])
    return "".join(piece if piece == other else _STACKED for piece, other in zip(ours, theirs, strict=True))

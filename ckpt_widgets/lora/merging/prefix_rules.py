"""Matching an adapter's keys to its base, where wrappers or prefixes are the only difference."""

from collections.abc import Sequence

from ckpt_widgets.lora.merging.base import Base, with_prefix
from ckpt_widgets.model.names.adapters import PEFT_PREFIX, unwrap, usual_spelling
from ckpt_widgets.model.names.words import IDEAS, WRAPPERS, words_of
from ckpt_widgets.rules import Name, Pattern, Rule, print_rule


def tower_prefixes(paths: Sequence[str], base: Base) -> dict[str, str]:
    """For each tower of the adapter that the base has under one other prefix: its own prefix, to the base's."""
    towers: dict[str, list[str]] = {}
    for path in map(_usual, paths):
        if path not in base.paths and base.key(path) is None:
            towers.setdefault(_stack_of(path), []).append(path)
    swaps = (_find_prefix(stack, members, base) for stack, members in towers.items())
    return dict(sorted(filter(None, swaps), key=lambda swap: -len(swap[0])))


def names_agree(old: str, new: str) -> bool:
    """Whether two prefixes can name one tower: `visual` and `model.vision_tower` can, `audio` and `vision` cannot."""
    ours, theirs = _ideas(old), _ideas(new)
    has_same_numbers = set(filter(str.isdigit, ours)) == set(filter(str.isdigit, theirs))
    return has_same_numbers and (ours <= theirs or theirs <= ours)


def names_a_tower(prefix: str) -> bool:
    return not _ideas(prefix).isdisjoint(("text", "vision", "audio"))


def prefix_rule(paths: Sequence[str], base: Base) -> str:
    """Rule text for the adapter's keys that makes more of `paths` match; empty if there is none."""
    best, found, rules = _matches(paths, base), [], []
    base_segments = {segment for path in base.paths for segment in path.split(".")}
    for wrapper in (name for name in WRAPPERS if name not in base_segments):
        while having := [path.split(".") for path in paths if wrapper in path.split(".")]:
            is_prefix = all(segments[0] == wrapper for segments in having)
            rules.append(Rule(Pattern(Name(wrapper), at_start=is_prefix), Name()))
            paths = [f".{path}.".replace(f".{wrapper}.", ".", 1)[1:-1] for path in paths]
    if (count := _matches(paths, base)) > best:
        best, found = count, list(rules)
    kept = PEFT_PREFIX if all(path.startswith(PEFT_PREFIX) for path in paths) else ""
    for old, new in tower_prefixes(paths, base).items():
        swapped = [with_prefix(path, {kept + old: kept + new}) for path in paths]
        if (count := _matches(swapped, base)) > best:
            rules.append(Rule(Pattern(_name(kept + old), at_start=True), _name(kept + new)))
            best, found, paths = count, list(rules), swapped
    return "\n".join(map(print_rule, found))


def _usual(path: str) -> str:
    return usual_spelling(unwrap(path)[0])


def _matches(paths: Sequence[str], base: Base) -> int:
    return sum(_usual(path) in base.paths for path in paths)


def _name(prefix: str) -> Name:
    return Name(prefix.rstrip(".")) if prefix else Name()


def _stack_of(path: str) -> str:
    """The path up to its layer's number. An ending without that number would match every other layer too."""
    segments = path.split(".")
    return ".".join(segments[: next((at for at, each in enumerate(segments) if each.isdecimal()), None)])


def _find_prefix(stack: str, members: list[str], base: Base) -> tuple[str, str] | None:
    """What is left of both sides once the longest ending under which the base has every member is set aside."""
    segments = stack.split(".")
    for start in range(len(segments) + (stack not in members)):
        old = "".join(f"{segment}." for segment in segments[:start])
        endings = [member[len(old) :] for member in members]
        found = [path.removesuffix(endings[0]) for path in base.paths if f".{path}".endswith(f".{endings[0]}")]
        found = [new for new in found if all(new + ending in base.paths for ending in endings)]
        if len(found) > 1:
            found = [new for new in found if names_agree(old, new)] or found
            found = [new for new in found if _ideas(old) == _ideas(new)] or found
        if found:
            return (old, found[0]) if len(found) == 1 else None
    return None


def _ideas(prefix: str) -> set[str]:
    return {idea for word in words_of(prefix) for idea in IDEAS.get(word, (word,))} - {"model", "block"}

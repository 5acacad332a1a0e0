"""The rule that makes an adapter's keys match its base, where wrappers or prefixes are the only difference."""

from collections import Counter
from collections.abc import Sequence

from ckpt_widgets.lora.merging.base import Base, usual_spelling
from ckpt_widgets.model.adapter_names import PEFT_PREFIX, unwrap
from ckpt_widgets.model.words import WRAPPERS
from ckpt_widgets.rules import Name, Pattern, Rule, print_rule

_VOTERS = 24


def prefix_rule(paths: Sequence[str], base: Base) -> str:
    """Rule text for the adapter's keys that makes more of `paths` match; empty if there is none."""
    best, found, rules = _matches(paths, base), [], []
    base_segments = {segment for path in base.paths for segment in path.split(".")}
    for wrapper in (name for name in WRAPPERS if name not in base_segments):
        while having := [path.split(".") for path in paths if wrapper in path.split(".")]:
            is_prefix = all(segments[0] == wrapper for segments in having)
            rules.append(Rule(Pattern(Name.key(wrapper), at_start=is_prefix), Name()))
            paths = [f".{path}.".replace(f".{wrapper}.", ".", 1)[1:-1] for path in paths]
    if (count := _matches(paths, base)) > best:
        best, found = count, rules
    if best < len(paths) and (swap := _vote_on_prefix(paths, base)):
        old, new = swap
        swapped = [new + path[len(old) :] if path.startswith(old) else path for path in paths]
        if _matches(swapped, base) > best:
            found = [
                *rules,
                Rule(
                    Pattern(Name(old.rstrip(".")) if old else Name(), at_start=True),
                    Name(new.rstrip(".")) if new else Name(),
                ),
            ]
    return "\n".join(map(print_rule, found))


def _matches(paths: Sequence[str], base: Base) -> int:
    return sum(usual_spelling(unwrap(path)[0]) in base.paths for path in paths)


def _vote_on_prefix(paths: Sequence[str], base: Base) -> tuple[str, str] | None:
    """The commonest pair of prefixes that is left once the longest ending shared with the base is set aside."""
    strays = [path for path in paths if not _matches([path], base)]
    votes: Counter[tuple[str, str]] = Counter()
    for path in strays[:: len(strays) // _VOTERS + 1]:
        kept = PEFT_PREFIX if path.startswith(PEFT_PREFIX) else ""
        segments = usual_spelling(unwrap(path)[0]).split(".")
        # An ending without the layer's number would match every other layer too.
        last = next((place for place, segment in enumerate(segments) if segment.isdecimal()), len(segments) - 1)
        for start in range(last + 1):
            ending = ".".join(segments[start:])
            if found := sorted(other for other in base.paths if f".{other}".endswith(f".{ending}")):
                old = kept + "".join(f"{segment}." for segment in segments[:start])
                votes.update((old, kept + other.removesuffix(ending)) for other in found)
                break
    ranked = votes.most_common(2)
    return ranked[0][0] if ranked and (len(ranked) == 1 or ranked[0][1] > ranked[1][1]) else None

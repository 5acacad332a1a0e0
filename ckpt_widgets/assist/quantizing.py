"""Rules that quantize a model but for some weights."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from ckpt_widgets.model.templates import filled, fold
from ckpt_widgets.rules.ops.quantize import Quantize
from ckpt_widgets.rules.printer import print_rules
from ckpt_widgets.rules.tree import Capture, Compare, Name, Pattern, Rule

_LAST = Capture("n")


def quantizing_rules(scheme: str, weights: Collection[str], kept: Collection[str]) -> str:
    """`weights` are all the keys that `quantize` would change, and `kept` are those that it must not."""
    ops = [Quantize(scheme)]
    if not kept:
        return print_rules([Rule(Pattern(Name(), at_start=True), ops=ops)])
    by_template: defaultdict[str, list[str]] = defaultdict(list)
    for key in weights:
        by_template[fold(key)].append(key)
    return print_rules(
        Rule(Pattern.whole(name), ops=ops, where=where)
        for template, keys in by_template.items()
        for name, where in _names(template, keys, set(kept))
    )


def _names(template: str, keys: list[str], kept: set[str]) -> Iterator[tuple[Name, list[Compare]]]:
    numbers = {key: [int(segment) for segment in key.split(".") if segment.isdecimal()] for key in keys}
    is_regular = all(
        len(each) == template.count("#") and filled(template, each) == key for key, each in numbers.items()
    )
    if len(keys) == 1 or not is_regular:
        yield from ((Name.key(key), []) for key in keys if key not in kept)
    elif kept.isdisjoint(keys):
        yield Name.numbered(template), []
    else:  # one rule for the keys that differ only in their last number
        runs: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
        for key in keys:
            runs[tuple(numbers[key][:-1])].append(key)
        for leading, run in runs.items():
            left_out = tuple(sorted(numbers[key][-1] for key in run if key in kept))
            if len(left_out) < len(run):
                where = [Compare(_LAST, "not in", left_out)] if left_out else []
                yield Name.numbered(template, [*leading, _LAST]), where

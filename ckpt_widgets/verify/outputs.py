"""Which outputs of two models answer to each other, and how far apart they are."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.verify.closeness import closest_layout, relative_error
from ckpt_widgets.verify.frameworks.base import members_of

# A name, a position, a dotted path of those, or a function of the model's result.
Selector = str | int | Callable[[Any], Any] | None


class OutputComparison(NamedTuple):
    error: float | None  # the worst of the pairs; None if they prove nothing
    pairs: dict[str, str]  # the source's output for each of the target's, by path
    unpaired_source: list[str]
    unpaired_target: list[str]
    obstacle: str = ""  # why there is no error


def compare_outputs(source: Mapping[str, np.ndarray], target: Mapping[str, np.ndarray]) -> OutputComparison:
    """Outputs of one name are a pair, and so are those at one place in results that are alike. The rest go by value."""
    errors = {(ours, theirs): _error(source[theirs], target[ours]) for ours in target for theirs in source}
    possible = {pair: error for pair, error in errors.items() if error is not None}
    in_order = list(zip(target, source, strict=False))
    is_alike = len(source) == len(target) and all(pair in possible for pair in in_order)
    named = [(path, path) for path in target if path in source and path and not path.replace(".", "").isdigit()]
    pairs: dict[str, str] = {}
    for ours, theirs in [*named, *(in_order if is_alike else ()), *sorted(possible, key=possible.__getitem__)]:
        if ours not in pairs and theirs not in pairs.values():
            pairs[ours] = theirs
    left = [path for path in source if path not in pairs.values()], [path for path in target if path not in pairs]
    if not pairs or any(pair not in possible for pair in pairs.items()) or (left[0] and next(iter(target)) in left[1]):
        shapes = [
            listed((f"{path} {list(each.shape)}".strip() for path, each in side.items()), 4)
            for side in (source, target)
        ]
        obstacle = f"the source gives {shapes[0] or 'no tensor'}, and the target {shapes[1] or 'no tensor'}"
        obstacle += ". Say which to compare with outputs="
        return OutputComparison(None, pairs, *left, obstacle)
    error = max(possible[pair] for pair in pairs.items())
    if error < 1 and not any(source[path].any() for path in pairs.values()):
        return OutputComparison(None, pairs, *left, "the source gives only zeros, which wrong weights may give too")
    return OutputComparison(error, pairs, *left)


def _error(reference: np.ndarray, actual: np.ndarray) -> float | None:
    """Axes may be in another order, but only where the shapes show that they are."""
    if reference.shape == actual.shape:
        return relative_error(reference, actual)
    found = closest_layout(reference, actual)
    return found[0] if found else None


def selectors(outputs: Any) -> tuple[Selector, Selector]:
    """`outputs=` for the source and for the target."""
    pair = tuple(outputs) if isinstance(outputs, tuple | list) else (outputs, outputs)
    if len(pair) != 2 or not all(each is None or isinstance(each, str | int) or callable(each) for each in pair):
        raise CheckpointError(
            f"outputs={outputs!r:.80} names no output. Give a key, a position or a function of the result, "
            "or a pair of those for the source and the target."
        )
    return pair[0], pair[1]


def select(selector: Selector, side: str, result: Any) -> Any:
    """A result that is one tensor has nothing to choose from, so one selector can serve both models."""
    is_bare = hasattr(result, "shape")
    if callable(selector):
        try:
            return selector(result)
        except Exception as error:
            if is_bare:
                return result
            raise CheckpointError(f"outputs= failed on the {side} model's result: {error!r}.") from error
    for name in [] if selector is None or is_bare else str(selector).split("."):
        members = members_of(result)
        if name in members:
            result = members[name]
        elif name.removeprefix("-").isdigit() and -len(members) <= int(name) < len(members):
            result = list(members.values())[int(name)]
        else:
            raise CheckpointError(
                f"The {side} model has no output {selector!r}: it has {listed(members, 8) or 'one tensor there'}. "
                "Name each model's own, as in outputs=('logits', 0)."
            )
    return result

"""Where the two sides share their values, puts structure's guesses to the test, and finds what neither found alone."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from ckpt_widgets.assist.links import COPY, MAIN, STRUCTURE, Grounds, Keys, Link, link
from ckpt_widgets.assist.shapes.solver import Ops, fits, only_differing_axis, resizing
from ckpt_widgets.assist.suggest.values.fingerprints import has_numbers
from ckpt_widgets.assist.suggest.values.matcher import PROVEN, ValueMatcher
from ckpt_widgets.assist.suggest.values.relations import arithmetic, changed, gives
from ckpt_widgets.rules.ops.base import Copy

_DIFFERS = Grounds(
    STRUCTURE, "The names and shapes fit.", 0.3, "the values differ from the target's, where others agree"
)
_MOST_TO_RESIZE = 200


def confirmed(matcher: ValueMatcher, guesses: list[Link]) -> list[Link]:
    """The matcher's links, with the guesses that the values bear out, and those that they only doubt marked."""
    source, target = matcher.source, matcher.target
    is_mostly_shared = len(target.used) > len(target.records) / 2
    siblings = {frozenset(_layers(each.targets)): each for each in matcher.links if each.stage == MAIN}
    prepared = {key for guess in guesses if guess.stage != MAIN for key in guess.target_keys}
    refuted = []
    for guess in guesses:
        if guess.stage != MAIN or not prepared.isdisjoint(guess.source_keys) or not _has_values(matcher, guess):
            matcher.keep([guess])
        elif found := _borne_out(matcher, guess, siblings.get(frozenset(_layers(guess.targets)))):
            matcher.keep(found)
        else:
            refuted.append(guess)
    _link_repeated(matcher, {key for guess in refuted for key in guess.target_keys})
    _link_resized(matcher)
    _link_copies(matcher)
    for guess in refuted:
        if source.used.isdisjoint(guess.source_keys) and target.used.isdisjoint(guess.target_keys):
            matcher.keep([replace(guess, grounds=_DIFFERS) if is_mostly_shared else guess])
    return matcher.links


def _layers(keys: Keys) -> list[str]:
    return [part[0].rpartition(".")[0] for part in keys]


def _has_values(matcher: ValueMatcher, guess: Link) -> bool:
    parts = matcher.source.cells(guess.sources) + matcher.target.cells(guess.targets)
    return all(has_numbers(record) for part in parts for record in part)


def _borne_out(matcher: ValueMatcher, guess: Link, sibling: Link | None) -> list[Link]:
    """`sibling` is a proven link of the same layer: a bias of zeros is cut as its weight is."""
    for each in _variants(matcher, guess, sibling):
        if gives(each.ops, matcher.source.cells(each.sources), matcher.target.cells(each.targets)):
            says_nothing = sibling is None and all(map(matcher.target.is_constant, each.target_keys))
            return [each if says_nothing else replace(each, grounds=PROVEN)]
    keys = guess.source_keys + guess.target_keys
    return matcher.proven_links(*keys) if len(keys) == 2 else []


def _variants(matcher: ValueMatcher, guess: Link, sibling: Link | None) -> Iterator[Link]:
    is_fusion = len(guess.sources + guess.targets) > 2
    if sibling and is_fusion and set(_layers(sibling.sources)) == set(_layers(guess.sources)):
        sources, targets = _ordered_like(guess.sources, sibling.sources), _ordered_like(guess.targets, sibling.targets)
        yield replace(guess, sources=sources, targets=targets, ops=sibling.ops)
    yield guess
    if len(guess.source_keys + guess.target_keys) == 2:
        ours, theirs = matcher.source.records[guess.sources[0][0]], matcher.target.records[guess.targets[0][0]]
        for fit in fits((ours.shape,), 0, (theirs.shape,), 0):
            yield from (replace(guess, ops=(*fit.ops, op)) for op in arithmetic(changed(fit.ops, ours), theirs))


def _ordered_like(keys: Keys, model: Keys) -> Keys:
    layers = _layers(model)
    return tuple(sorted(keys, key=lambda part: layers.index(_layers((part,))[0])))


def _dtypes_left(matcher: ValueMatcher) -> list[str]:
    return list(dict.fromkeys(matcher.target.records[key].dtype for key in matcher.target.left()))


def _link_repeated(matcher: ValueMatcher, refuted: set[str]) -> None:
    """Among tensors of equal values, any pairing is right."""
    for dtype in _dtypes_left(matcher):
        ours = matcher.source.by_print(dtype)
        for mark, targets in matcher.target.by_print(dtype).items():
            for source, target in zip(ours.get(mark, []), targets, strict=False):
                if target in refuted or not matcher.target.is_constant(target):
                    matcher.keep(matcher.proven_links(source, target))


def _link_resized(matcher: ValueMatcher) -> None:
    """A vocabulary that was padded with zeros, or cut short."""
    for target in matcher.target.left()[:_MOST_TO_RESIZE]:
        theirs = matcher.target.records[target]
        for source in [] if matcher.target.is_constant(target) else matcher.source.left()[:_MOST_TO_RESIZE]:
            ours = matcher.source.records[source]
            if only_differing_axis(ours.shape, theirs.shape) != 0 or not (op := resizing(ours.shape, theirs.shape)):
                continue
            if gives((), [[ours.narrow(0, 0, 1)]], [[theirs.narrow(0, 0, 1)]]) and gives((op,), [[ours]], [[theirs]]):
                matcher.keep([link(source, target, [op], grounds=PROVEN)])
                break


def _link_copies(matcher: ValueMatcher) -> None:
    """A target that repeats another which has its source."""
    target = matcher.target
    for dtype in _dtypes_left(matcher):
        for keys in target.by_print(dtype, used_too=True).values():
            original = next((key for key in keys if key in target.used), None)
            if original is None or target.is_constant(original):
                continue
            alike: dict[Ops, list[str]] = defaultdict(list)
            for key in [key for key in keys if key not in target.used]:
                if (ops := matcher.finder.relation(target.records[original], target.records[key])) is not None:
                    alike[ops].append(key)
                    target.used.add(key)
            for count, (ops, copies) in enumerate(alike.items()):
                matcher.links.append(link(original, copies, [Copy(), *ops], stage=COPY + count, grounds=PROVEN))

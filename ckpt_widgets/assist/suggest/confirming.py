"""Where the two sides share their values, puts structure's guesses to the test, and finds what neither found alone."""

from collections import defaultdict
from collections.abc import Iterator

from ckpt_widgets.assist.suggest import recipes
from ckpt_widgets.assist.suggest.fingerprints import has_numbers
from ckpt_widgets.assist.suggest.fitting import fits
from ckpt_widgets.assist.suggest.links import COPY, MAIN, STRUCTURE, Grounds, Keys, Link, flat, single
from ckpt_widgets.assist.suggest.values import PROVEN, ValueMatcher

_DIFFERS = Grounds(
    STRUCTURE, "The names and shapes fit.", 0.3, "the values differ from the target's, where others agree"
)
_MOST_TO_RESIZE = 200


def confirmed(matcher: ValueMatcher, guesses: list[Link]) -> list[Link]:
    """The matcher's links, with the guesses that the values bear out, and those that they only doubt marked."""
    is_mostly_shared = len(matcher.used[1]) > len(matcher.sides[1]) / 2
    siblings = {_layer(link.targets): link for link in matcher.links if link.stage == MAIN}
    prepared = {key for link in guesses if link.stage != MAIN for key in flat(link.targets)}
    refuted = []
    for link in guesses:
        if link.stage != MAIN or not prepared.isdisjoint(flat(link.sources)) or not _has_values(matcher, link):
            matcher.keep([link])
        elif found := _borne_out(matcher, link, siblings.get(_layer(link.targets))):
            matcher.keep(found)
        else:
            refuted.append(link)
    _link_repeated(matcher, {key for link in refuted for key in flat(link.targets)})
    _link_resized(matcher)
    _link_copies(matcher)
    for link in refuted:
        if matcher.used[0].isdisjoint(flat(link.sources)) and matcher.used[1].isdisjoint(flat(link.targets)):
            matcher.keep([Link(link.sources, link.targets, link.ops, _DIFFERS if is_mostly_shared else link.grounds)])
    return matcher.links


def _layer(keys: Keys) -> frozenset[str]:
    return frozenset(part[0].rpartition(".")[0] for part in keys)


def _has_values(matcher: ValueMatcher, link: Link) -> bool:
    return all(
        has_numbers(matcher.sides[side][key])
        for side, keys in enumerate((link.sources, link.targets))
        for key in flat(keys)
    )


def _borne_out(matcher: ValueMatcher, link: Link, sibling: Link | None) -> list[Link]:
    """`sibling` is a proven link of the same layer: a bias of zeros is cut as its weight is."""
    for sources, targets, ops in _readings(matcher, link, sibling):
        if recipes.gives(ops, matcher.cells(0, sources), matcher.cells(1, targets)):
            says_nothing = sibling is None and all(map(matcher.is_constant, flat(targets)))
            return [Link(sources, targets, ops, link.grounds if says_nothing else PROVEN)]
    ours, theirs = flat(link.sources), flat(link.targets)
    return matcher.link(ours[0], theirs[0]) if len(ours) == len(theirs) == 1 else []


def _readings(matcher: ValueMatcher, link: Link, sibling: Link | None) -> Iterator[tuple[Keys, Keys, recipes.Ops]]:
    ours, theirs = matcher.cells(0, link.sources), matcher.cells(1, link.targets)
    if sibling and len(ours + theirs) > 2 and _layer(sibling.sources) == _layer(link.sources):
        yield _ordered_like(link.sources, sibling.sources), _ordered_like(link.targets, sibling.targets), sibling.ops
    yield link.sources, link.targets, link.ops
    if len(flat(link.sources) + flat(link.targets)) == 2:
        for fit in fits((ours[0][0].shape,), 0, (theirs[0][0].shape,), 0):
            for more in recipes.arithmetic(recipes.run(fit.ops, ours, theirs)[0][0], theirs[0][0]):
                yield link.sources, link.targets, fit.ops + more


def _ordered_like(keys: Keys, model: Keys) -> Keys:
    layers = [part[0].rpartition(".")[0] for part in model]
    return tuple(sorted(keys, key=lambda part: layers.index(part[0].rpartition(".")[0])))


def _left(matcher: ValueMatcher, side: int) -> list[str]:
    return [key for key, record in matcher.sides[side].items() if key not in matcher.used[side] and has_numbers(record)]


def _link_repeated(matcher: ValueMatcher, refuted: set[str]) -> None:
    """Among tensors of equal values, any pairing is right."""
    for dtype in dict.fromkeys(matcher.sides[1][key].dtype for key in _left(matcher, 1)):
        ours = matcher.by_print(0, dtype)
        for mark, targets in matcher.by_print(1, dtype).items():
            for source, target in zip(ours.get(mark, []), targets, strict=False):
                if target in refuted or not matcher.is_constant(target):
                    matcher.keep(matcher.link(source, target))


def _link_resized(matcher: ValueMatcher) -> None:
    """A vocabulary that was padded with zeros, or cut short."""
    for target in _left(matcher, 1)[:_MOST_TO_RESIZE]:
        theirs = matcher.sides[1][target]
        for source in _left(matcher, 0)[:_MOST_TO_RESIZE] if theirs.shape and not matcher.is_constant(target) else ():
            ours, rows = matcher.sides[0][source], theirs.shape[0]
            if ours.shape and ours.shape[1:] == theirs.shape[1:] and ours.shape[0] != rows:
                ops = (f"pad 0 {rows}" if ours.shape[0] < rows else f"slice 0 0:{rows}",)
                starts_alike = recipes.gives((), [[ours.narrow(0, 0, 1)]], [[theirs.narrow(0, 0, 1)]])
                if starts_alike and recipes.gives(ops, [[ours]], [[theirs]]):
                    matcher.keep([single(source, target, ops, PROVEN)])
                    break


def _link_copies(matcher: ValueMatcher) -> None:
    """A target that repeats another which has its source."""
    for dtype in dict.fromkeys(matcher.sides[1][key].dtype for key in _left(matcher, 1)):
        for keys in matcher.by_print(1, dtype, used_too=True).values():
            filled = [key for key in keys if key in matcher.used[1]]
            if not filled or len(filled) == len(keys) or matcher.is_constant(filled[0]):
                continue
            original = matcher.sides[1][filled[0]]
            alike: dict[recipes.Ops, list[tuple[str]]] = defaultdict(list)
            for key in (key for key in keys if key not in filled):
                if (ops := matcher.finder.relation(original, matcher.sides[1][key])) is not None:
                    alike[ops].append((key,))
                    matcher.used[1].add(key)
            for count, (ops, copies) in enumerate(alike.items()):
                matcher.links.append(Link(((filled[0],),), tuple(copies), ("copy", *ops), PROVEN, COPY + count))

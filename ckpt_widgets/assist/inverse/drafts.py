"""Rule text that may undo a line, from the shortest to the most exact."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from ckpt_widgets.assist.inverse.undoing import Undo
from ckpt_widgets.plan.engine.columns import Numbers, partition
from ckpt_widgets.plan.engine.matching import Hit, distinct_captures
from ckpt_widgets.plan.engine.running import Step
from ckpt_widgets.rules.expressions import NUMBER, TEXT, Expression
from ckpt_widgets.rules.fields import RuleError
from ckpt_widgets.rules.ops.base import Copy, Cut, Join, NoInverseError, OpError
from ckpt_widgets.rules.ops.parts import Stack, Unstack
from ckpt_widgets.rules.patterns import SLOT, Text
from ckpt_widgets.rules.syntax import Rule
from ckpt_widgets.rules.templates import Slot, Template, fill, parse_template
from ckpt_widgets.rules.tokens import BRACES, DOT, Spelling
from ckpt_widgets.rules.writing import number_names, quote

_MOST_LINES = 1000
_ASIDE = '"~"'  # a prefix under which keys wait, so that no later line of a draft takes them for its own
_STARS = {NUMBER: "", TEXT: "*"}


def drafts(step: Step, undo: Undo, codes: Numbers) -> Iterator[list[str]]:
    rule = step.rule
    if len(set(undo.texts)) == 1 and (names := _turned_round(rule)) is not None:
        yield [names + "".join(f" | where {each.text}" for each in rule.conditions) + undo.texts[0]]
        yield [names + undo.texts[0]]
    for is_exact, has_shape in ((False, False), (False, True), (True, False)):
        moves = dict.fromkeys(move for hit in step.hits for move in _moves(hit, rule, undo, codes, is_exact, has_shape))
        if len(moves) <= _MOST_LINES:
            yield [
                f"^{left}$" + (f" -> {right}" if right not in ("", left) else "") + ops
                for left, right, ops in moves
                if ops or left != right
            ]
            yield [*(f"^{left}$ -> {_ASIDE}.{right or left}{ops}" for left, right, ops in moves), f"^{_ASIDE} ->"]


def _turned_round(rule: Rule) -> str | None:
    """The rule's two sides changed over, with its arithmetic undone."""
    pattern, template = rule.pattern, rule.template
    if template is None:
        return pattern.field.text
    if pattern.is_regex:
        return None
    kinds = pattern.kinds | {op.name: NUMBER for op in rule.ops if isinstance(op, Unstack)}
    lefts, undone = [], dict[object, str | None]()
    for spelling, parts in zip(template.spellings, template.choices, strict=True):
        names = [part.captures[0] if isinstance(part, Expression) and part.captures else part for part in parts]
        undone |= {name: _solved(part) for name, part in zip(names, parts, strict=True) if isinstance(part, Expression)}
        fills = [f"{_STARS.get(kinds[name], '**')}{name}" for name in names if isinstance(name, str)]
        if None in undone.values():
            return None
        lefts.append(_written(spelling, fills))
    left = "^" * pattern.anchors[0] + _as_list(lefts) + "$" * pattern.anchors[1]
    if any(isinstance(op, Copy) for op in rule.ops):
        return left
    captured = [[token.text.lstrip("* ") for token in each if token.kind == BRACES] for each in pattern.spellings]
    rights = [
        _written(each, [undone.get(n) or n for n in ns]) for each, ns in zip(pattern.spellings, captured, strict=True)
    ]
    return f"{left} -> {_as_list(rights)}".strip()


def _solved(expression: Expression) -> str | None:
    """For `a*i+b`, the arithmetic that gives i back."""
    if len(expression.captures) != 1:
        return None
    (name,) = expression.captures
    for start in (10**6, 0):  # far out, i-1 is not negative; at 0, 3-i is not
        try:
            first, second = (expression.number({name: str(value)}) for value in (start, start + 1))
        except OpError:
            continue
        factor = second - first
        shift = first - factor * start
        shifted = f"{shift}-{name}" if factor < 0 else f"{name}{-shift:+}" if shift else name
        if abs(factor) > 1:
            return f"({shifted})//{abs(factor)}" if shift else f"{name}//{factor}"
        return shifted if factor else None
    return None


def _written(spelling: Spelling, fills: list[str]) -> str:
    inside = iter(fills)
    return "".join(
        f"{{{next(inside)}}}" if token.kind == BRACES else "." if token.kind == DOT else quote(token.text)
        for token in spelling
    )


def _as_list(names: Sequence[str]) -> str:
    """One name, or a brace list around the segments that differ."""
    if len(names) == 1:
        return names[0]
    if any('"' in name for name in names):
        return f"{{{','.join(names)}}}"
    split = [name.split(".") for name in names]
    head = _shared_length([each[:-1] for each in split])
    tail = _shared_length([each[head + 1 :][::-1] for each in split])
    middles = ",".join(".".join(each[head : len(each) - tail]) for each in split)
    return ".".join([*split[0][:head], f"{{{middles}}}", *split[0][len(split[0]) - tail :]])


def _shared_length(lists: list[list[str]]) -> int:
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))


def _moves(
    hit: Hit, rule: Rule, undo: Undo, codes: Numbers, is_exact: bool, has_shape: bool
) -> Iterator[tuple[str, str, str]]:
    """Whole new keys, whole old keys and ops. Numbers stay captures where they came through as they were."""
    group, match = hit
    named = {
        dict(match.captures)[op.name].slots[0]: op.name
        for op in rule.ops
        if isinstance(op, Stack) and op.name in rule.pattern.kinds
    }
    for number, op in enumerate((op for op in rule.ops if isinstance(op, Unstack)), len(group.numbers)):
        match, named = (
            match._replace(captures=(*match.captures, (op.name, Text(SLOT, (number,))))),
            named | {number: op.name},
        )
    whole = (group.template, tuple(range(len(group.numbers))))
    is_copy = any(isinstance(op, Copy) for op in rule.ops)
    is_cut = is_copy or any(isinstance(op, Cut) and not isinstance(op, Unstack) for op in rule.ops)
    is_joined = any(isinstance(op, Join) and not isinstance(op, Stack) for op in rule.ops)
    news: list[tuple[str, Sequence[Slot]]] = [whole]
    olds = news
    if rule.template:
        choices = range(len(rule.template.choices)) if is_cut else [match.choice]
        news = [fill(rule.template, match._replace(choice=choice)) for choice in choices]
    if is_joined:
        olds = [
            fill(_pattern_as_template(rule), match._replace(choice=each)) for each in range(len(rule.pattern.spellings))
        ]
    expressions = [slot for _, slots in news for slot in slots if isinstance(slot, Expression)]
    read = {
        slot for name, text in match.captures for slot in text.slots if any(name in e.captures for e in expressions)
    }
    if read & named.keys():
        raise NoInverseError("it does arithmetic on the number that it unstacks. Give that a line of its own")
    free = set() if is_exact else set.intersection(*({*slots} for _, slots in news)) - read
    fixed = [column for slot, column in enumerate(group.numbers) if slot not in free and slot not in named]
    parts = partition([undo.ids[group.order], *fixed], group.count)
    for rows in parts[: _MOST_LINES + 1]:
        one, unused = group.take(rows[:1]), (name for name in number_names() if name not in named.values())
        words: dict[Slot, str] = {slot: f"{{{name}}}" for slot, name in named.items()}
        for slot, column in enumerate(group.numbers):
            is_free = slot in free and not isinstance(column, int)
            words.setdefault(slot, f"{{{next(unused)}}}" if is_free else codes.at(column, rows[0]))
        for each in expressions:
            words[each] = str(each.number(distinct_captures(Hit(one, match), each.captures, codes)[1][0]))
        number = undo.ids[group.order[rows[0]]]
        ops = f" | where shape={list(undo.shapes[number])}" * (has_shape and not is_cut) + undo.texts[number]
        left, right = (_as_list([_spelled(*name, words) for name in names]) for names in (news, olds))
        yield left, "" if is_copy else right, ops


def _pattern_as_template(rule: Rule) -> Template:
    pattern = rule.pattern
    field = pattern.field.part(pattern.anchors[0], len(pattern.field.text) - pattern.anchors[1]).stripped()
    try:
        return parse_template(field, pattern.kinds, after_regex=False)
    except RuleError:
        raise NoInverseError("it joins keys through a capture with no name. Name it") from None


def _spelled(template: str, slots: Sequence[Slot], words: dict[Slot, str]) -> str:
    numbers = iter(words.get(slot) or str(slot) for slot in slots)
    segments = [segment.split(SLOT) for segment in template.split(".")]
    return ".".join(
        "".join((next(numbers) if position else "") + (text and quote(text)) for position, text in enumerate(texts))
        or '""'
        for texts in segments
    )

"""From links to short rules. Only lines whose plan is what the links say are kept."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain

from ckpt_widgets.assist.links import COPY, DROP, MAIN, STRUCTURE, Grounds, Link, link
from ckpt_widgets.assist.writing.merging import merged
from ckpt_widgets.assist.writing.names import key_of
from ckpt_widgets.assist.writing.passes import Line, Style, write
from ckpt_widgets.assist.writing.start import Start
from ckpt_widgets.assist.writing.trees import rule_of
from ckpt_widgets.model.templates import fold_all
from ckpt_widgets.plan.plan import FITTING, Plan
from ckpt_widgets.rules import RuleError, print_rules

FAULTS = ("error", "collision", "shape_mismatch")

_MOST_ATTEMPTS = 4
_MOST_KEYS_UNSAMPLED = 5000
_FEW_LINES = 3
_WIDEST_LINE = 250
_HOOKED = Grounds(STRUCTURE, "The hook puts it in place.", 1.0)


@dataclass(frozen=True)
class Written:
    lines: list[Line]
    plan: Plan  # of the typed rules, then the lines


def rules_for(plan: Plan, links: Iterable[Link]) -> str:
    """The plan's rules, and below them lines that carry out the links. A link that no line can carry is left out."""
    return written(Start(plan), list(links)).plan.text


def with_lines(plan: Plan, lines: Iterable[Line]) -> Plan:
    return plan.with_rules(print_rules((rule_of(line.drafts, line.ops, line.check) for line in lines), after=plan.text))


def written(start: Start, links: list[Link], more: Callable[[list[Link]], list[Link]] = lambda _: []) -> Written:
    """`more` gives links for the keys that are left over once some links have been given up."""
    style = Style()
    for _ in range(_MOST_ATTEMPTS):
        lines = _shortest(start, links, style)
        try:
            plan = with_lines(start.plan, lines)
        except RuleError as error:  # a key that no line of rule text can hold
            typed = print_rules([], after=start.plan.text).count("\n")
            failed = set(map(key_of, lines[error.line - typed - 1].results))
            links = [each for each in links if failed.isdisjoint(each.target_keys)]
            continue
        failed, is_safe = _audit(start, plan, links)
        if is_safe and (not failed or style.in_one_step):
            return Written(lines, plan)
        if style.in_one_step:
            links = [each for each in links if failed.isdisjoint(each.target_keys)]
            links += more(links)
        style = Style(in_one_step=True, thin=len(start.records) > _MOST_KEYS_UNSAMPLED)
    return Written([], start.plan)


def _shortest(start: Start, links: list[Link], style: Style) -> list[Line]:
    """The most readable lines, unless they are more than the target has templates."""
    linked = {key for each in links for key in each.source_keys} if start.hooked else set()
    links = links + [link(key, key, grounds=_HOOKED) for key in start.hooked if key not in linked]
    drafted = write(links, start.records, start.target.records, style)
    lines = merged(drafted)
    if len(lines) <= _FEW_LINES or len(lines) <= (most := len(set(fold_all(list(start.target))))):
        return lines
    direct = write(links, start.records, start.target.records, replace(style, in_one_step=True))
    options = [merged(direct), merged(drafted, eagerly=True), merged(direct, eagerly=True)]
    wide = (merged(each, eagerly=True, width=_WIDEST_LINE) for each in (drafted, direct))
    return next((option for option in chain(options, wide) if len(option) <= most), min(options, key=len))


def _audit(start: Start, plan: Plan, links: list[Link]) -> tuple[set[str], bool]:
    """The target keys that did not come out as their links say, and whether the plan is safe all the same."""
    expected, made = _expected(start, links), plan.origins(FITTING, ties=False)
    unequal = (key for key, origin in expected.items() if made.get(key) != origin)
    failed = {key for key in unequal if key in start.target.records and set(made.get(key, ())) != set(expected[key])}
    wrong = failed & made.keys()
    if unasked := made.keys() - expected.keys():
        wrong |= unasked - start.plan.origins(FITTING).keys() - {key for keys in start.ties() for key in keys}
    return failed, not wrong and all(plan.counts[fault] <= start.plan.counts[fault] for fault in FAULTS)


def _expected(start: Start, links: list[Link]) -> dict[str, tuple[str, ...]]:
    """For each target key, the stored keys that it should be made of."""
    origins, expected = dict(start.origins), dict[str, tuple[str, ...]]()
    for each in sorted(links, key=lambda each: each.stage):
        if each.ops == DROP or (MAIN < each.stage < COPY and each.sources == each.targets):
            continue
        before = expected if each.stage > MAIN else origins
        made_of = tuple([stored for key in each.source_keys for stored in before.get(key, ())])
        (origins if each.stage < MAIN else expected).update(dict.fromkeys(each.target_keys, made_of))
    return expected

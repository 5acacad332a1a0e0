"""Rules that do not do what they seem to."""

from collections.abc import Iterator

from ckpt_widgets.plan.engine.columns import Numbers
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.table import Table
from ckpt_widgets.plan.lints.base import Notice, Result
from ckpt_widgets.rules import Regex, walk
from ckpt_widgets.rules.compiled import CompiledRule
from ckpt_widgets.rules.ops.base import Drop
from ckpt_widgets.rules.ops.parts import Split
from ckpt_widgets.rules.patterns import SLOT, CompiledPattern, Match, match_key


def unmatched(table: Table, results: list[Result]) -> Iterator[Notice]:
    shown = {line for each in results if each.group.role.is_implied for line in each.group.lines}
    for step in table.steps:
        rule = step.rule
        if not step.hits:
            cause = _why_unmatched(table, rule, step.groups)
        elif rule.line not in shown and all(hit.group.role.is_implied for hit in step.hits) and Drop() not in rule.ops:
            cause = " The source leaves that key out, because it is tied. To write it out, use copy."
        else:
            continue
        yield Notice(
            "unmatched", f"Line {rule.line} ({rule.typed.pattern_field.text}) matches no key.{cause}", rule.line
        )


def _why_unmatched(table: Table, rule: CompiledRule, groups: list[Group]) -> str:
    pattern, codes = rule.pattern, table.codes
    alike = [group for group in groups if not group.is_dropped and pattern.may_match(group.template)]
    if rule.tree.where and any(_match(pattern, group, codes) for group in alike):
        return " Its where excludes every key that the pattern finds."
    if any(_match(pattern, group, codes) for group in table.source.groups):
        return " A rule above has already renamed or dropped the keys that it would match."
    tree = rule.tree.pattern
    if isinstance(tree, Regex):
        return ""
    if any(isinstance(node, str) and "#" in node for node in walk(tree)):
        return " For a number, write {i} in place of #."
    if alike and not (tree.at_start or tree.at_end) and pattern.signature is None:
        return " A pattern matches whole segments; for part of one, add {*name}."
    return ""


def _match(pattern: CompiledPattern, group: Group, codes: Numbers, row: int = 0) -> Match | None:
    if pattern.is_regex or not pattern.may_match(group.template):  # a regex could be slow on keys it never saw
        return None
    try:
        return match_key(pattern, group.key(codes, row))
    except TimeoutError:
        return None


def swaps(table: Table, results: list[Result]) -> Iterator[Notice]:
    """`a -> b` and then `b -> a` leaves both called a."""
    renaming = {step.rule.line for step in table.steps if step.hits and _renames(step.rule)}
    for step in table.steps:
        line = step.rule.line
        if line not in renaming or len(step.hits) < 2 or min(renaming) == line or step.rule.pattern.is_regex:
            continue
        earlier = {each for each in renaming if each < line}
        givers: dict[int, set[int]] = {}  # for each item of the brace lists, which is a name of its own
        for group, match in step.hits:
            giver = 0 if earlier.isdisjoint(group.lines) else _giver(group, match, step.rule.pattern, table.codes)
            givers.setdefault(match.choice, set()).add(giver)
        if (giver := max((max(lines) for lines in givers.values() if len(lines) > 1), default=0)) in renaming:
            touched = tuple(each.group for each in results if giver in each.group.lines and line in each.group.lines)
            message = (
                f"Line {line} renames again the keys that line {giver} renamed, along with others that already had "
                "that name. To swap names, use one rule, as in {a,b} -> {b,a}; otherwise put it first."
            )
            yield Notice("swap", message, line, groups=touched)


def _renames(rule: CompiledRule) -> bool:
    return rule.template is not None and all(rule.template.choices) and not rule.pattern.is_empty


def _giver(group: Group, match: Match, pattern: CompiledPattern, codes: Numbers) -> int:
    """The line that wrote just what the pattern matches into the group's first key, or 0."""
    row = 0
    while (origin := group.origin) is not None:
        earlier, row = origin.inputs[0], row if origin.rows is None else int(origin.rows[row, 0])
        may_be_renamed = origin.line and (earlier.template != group.template or SLOT in group.template)
        if may_be_renamed and not _match(pattern, earlier, codes, row):
            old, before, after = earlier.template, match.before.template, match.after.template
            is_all = old.startswith(before) and old.endswith(after) and len(old) > len(before) + len(after)
            return origin.line if is_all else 0
        group = earlier
    return 0


def guessed_sizes(table: Table, results: list[Result]) -> Iterator[Notice]:
    for step in table.steps:
        line = step.rule.line
        split = tuple(
            each.group
            for each in (results if step.guessed_sizes else [])
            if any(
                at == line and isinstance(op, Split) and (each.target < 0 or not op.sizes) for at, op in each.group.ops
            )
        )
        if split:
            lack = "There is no target" if table.target is None else "The target does not have its parts"
            message = (
                f"Line {line} splits evenly. {lack} to take the sizes from, and q, k and v differ under "
                "grouped-query attention. To be sure, state them, as in split 0 4096 1024 1024."
            )
            yield Notice("even-split", message, line, groups=split)

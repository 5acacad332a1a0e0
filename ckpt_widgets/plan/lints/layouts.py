"""Tensors of the right shape whose elements may be in the wrong order."""

from collections.abc import Iterator
from dataclasses import replace

from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.wording import listed
from ckpt_widgets.model.config import Config, config_of
from ckpt_widgets.model.fused import BLOCKS, BY_HEAD, INTERLEAVED, QKV, fused_layout, fused_parts, head_counts
from ckpt_widgets.model.names.roles import is_bias
from ckpt_widgets.model.orientation import Siblings, is_lookup, is_transposed
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.plan.engine.status import DTYPE_MISMATCH, SHAPE_MISMATCH
from ckpt_widgets.plan.engine.table import Table
from ckpt_widgets.plan.lints.base import Notice, Result, added_ops
from ckpt_widgets.rules import print_rule
from ckpt_widgets.rules.compiled import CompiledRule
from ckpt_widgets.rules.ops.base import Op
from ckpt_widgets.rules.ops.layout import Permute, Transpose
from ckpt_widgets.rules.ops.parts import Concat, Deinterleave, Interleave, Split, Stack
from ckpt_widgets.rules.proposal import Proposal


def _swaps_axes(op: Op) -> bool:
    return isinstance(op, Transpose) or (isinstance(op, Permute) and op.axes in ((1, 0), (0, 2, 1)))


def transposed_twice(table: Table, results: list[Result]) -> Iterator[Notice]:
    found: dict[tuple[int, ...], list[Group]] = {}
    for group, _, _ in results:
        if len(group.ops) > 1 and len(lines := tuple(line for line, op in group.ops if _swaps_axes(op))) > 1:
            found.setdefault(lines, []).append(group)
    for lines, groups in found.items():
        names = listed(dict.fromkeys(group.label(table.codes) for group in groups))
        where = " and ".join(f"line {line}" for line in dict.fromkeys(lines))
        message = f"{names}: transposed twice, by {where}. Narrow one rule, or use one permute if both are meant."
        yield Notice("transposed-twice", message, lines[-1], groups=tuple(groups))


def squares(table: Table, results: list[Result]) -> Iterator[Notice]:
    """A square weight fits either way round, so its nearest relatives that are not square must tell."""
    weights = [each for each in results if len(each.group.spec.shape) in (2, 3) and is_floating(each.group.spec.dtype)]
    needs = {each.group: _needs_transpose(table, each) for each in weights}
    if not any(needs.values()):
        return
    weights = [each for each in weights if needs[each.group] or not _is_embedding(table, each.group)]
    siblings = Siblings()
    for group, _, _ in weights:
        if (need := needs[group]) is not None:
            siblings.add(group.template, need, len(group.spec.shape))
    suspects = []
    for each in weights:
        group, (rows, columns) = each.group, each.group.spec.shape[-2:]
        is_decided = each.is_hooked or any(isinstance(op, Transpose | Permute) for _, op in group.ops)
        if rows == columns > 1 and each.status >= DTYPE_MISMATCH and not is_decided and not group.role.is_helper:
            tally = siblings.nearest(group.template, len(group.spec.shape))
            if tally.transposed >= max(tally.plain, 1) and not is_bias(group.template):  # Flax's are [heads, width]
                suspects.append(group)
    for label, fix, groups in added_ops(table, suspects, Transpose()):
        message = (
            f"{label} is square and is not transposed, though its siblings need transpose: its shape would hide the "
            f"fault. Add {fix.text if fix else 'a transpose'}, or permute with the axes in order "
            "if it is right as it is."
        )
        yield Notice("square", message, fix=fix, groups=groups)


def _needs_transpose(table: Table, result: Result) -> bool | None:
    """None where the result says nothing either way."""
    shape, target = result.group.spec.shape, table.target
    is_turned = sum(_swaps_axes(op) for _, op in result.group.ops) % 2 == 1
    if target and result.status == SHAPE_MISMATCH:
        return not is_turned if is_transposed(shape, target.records[result.target].shape) else None
    if is_turned:  # one that was square from the start shows no need
        return len(set(table.source.records[result.group.order[0]].shape[-2:])) > 1 or None
    return False if result.status >= DTYPE_MISMATCH and shape[-1] != shape[-2] and 1 not in shape else None


def _is_embedding(table: Table, group: Group) -> bool:
    source, samples, position = table.source, table.samples, int(group.order[0])
    if (question := ("is an embedding", position)) not in samples:
        samples[question] = is_lookup(source.keys[position], source.tensors)
    return bool(samples[question])


def fused_orders(table: Table, results: list[Result]) -> Iterator[Notice]:
    """A plain split or concat has the right shapes whichever way the fused rows are ordered."""
    source = table.source
    found: dict[tuple[int, bool], dict[Group, str]] = {}
    for group, _, _ in results:
        for line, op in group.ops:
            if isinstance(op, Split | Concat) and op.groups is None:
                is_split = isinstance(op, Split)
                name = source.labels[source.group_ids[group.order[0]]] if is_split else group.label(table.codes)
                is_from_ranks = source.records[group.order[0]] in source.checkpoint.contents.joined
                if fused_parts(name) and not (is_split and is_from_ranks):  # that has a lint of its own
                    found.setdefault((line, is_split), {})[group] = name
    rules = {step.rule.line: step.rule for step in table.steps}
    for (line, is_split), names in found.items():
        yield _fused_notice(rules[line], names, is_split, source if is_split else table.target)


def _fused_notice(rule: CompiledRule, names: dict[Group, str], is_split: bool, side: Side | None) -> Notice:
    """`side` is the one that has the fused tensor."""
    group, name = next(iter(names.items()))
    config = config_of(side.checkpoint) if side else Config()
    op = next(op for op in rule.ops if isinstance(op, Split if is_split else Concat))
    assert isinstance(op, Split | Concat)
    layout = fused_layout(name, config, _rows_of_parts(group, type(op)), side.labels if side else ())
    is_likely = layout.order != BLOCKS
    other: Op | None
    if fused_parts(name) == QKV:
        heads = layout.groups if is_likely and layout.is_stated else next(iter(head_counts(config)), None)
        order, other = f"stored {BY_HEAD}", replace(op, groups=heads) if heads else None
    else:
        order, other = f"{INTERLEAVED}, gate and up in turn", Deinterleave(op.axis) if is_split else Interleave(op.axis)
    message = (
        f"Line {rule.line} takes {name} as whole blocks, but it {'is usually' if is_likely else 'may be'} {order}, "
        f"which gives the same shapes. If so, write {other or f'{op} groups=N, with the number of heads'}; "
        "if not, groups=1 says so."
    )
    fix = None
    if other:
        fixed = replace(rule.tree, ops=[other if each is op else each for each in rule.ops])
        fix = Proposal(str(other), print_rule(fixed), replaces=rule.line)
    return Notice("fused-order", message, rule.line, "warning" if is_likely else "note", fix, tuple(names))


def _rows_of_parts(group: Group, kind: type[Op]) -> list[int]:
    """The size of each part in the last split or concat on the group's way."""
    while origin := group.origin:
        if isinstance(origin.op, Split) and kind is Split:
            return [part.shape[origin.op.axis] for part in origin.op.plan(origin.inputs[0].spec, origin.parts)]
        if isinstance(origin.op, Concat) and kind is Concat:
            return [part.spec.shape[origin.op.axis] for part in origin.inputs]
        group = origin.inputs[0]
    return []


def uneven_stacks(table: Table, results: list[Result]) -> Iterator[Notice]:
    """With no target, only its siblings can show that a stack lacks its last member."""
    if table.target:
        return
    siblings: dict[str, list[Group]] = {}
    for group, _, _ in results:
        if group.ops and isinstance(group.ops[-1][1], Stack):
            siblings.setdefault(group.template.removesuffix(".weight").rpartition(".")[0], []).append(group)
    for groups in siblings.values():
        lengths = {
            group.template: {each.spec.shape[0] for each in groups if each.template == group.template}
            for group in groups
        }
        if len({frozenset(each) for each in lengths.values()}) > 1:
            stated = listed(dict.fromkeys(f"{each.label(table.codes)} has {each.spec.shape[0]}" for each in groups), 6)
            message = f"Stacks of one module differ in length, so a last member may be absent: {stated}."
            yield Notice("uneven-stacks", message, groups=tuple(groups))


def target_keys(table: Table, results: list[Result]) -> Iterator[Notice]:
    """transformers renames and fuses some weights as it loads them, so one model has two sets of keys."""
    if table.target is None:
        return
    target = table.target.checkpoint
    if hasattr(table.target_object, "save_pretrained"):
        message = (
            "The target's keys are those of the model in memory, which load_state_dict takes. "
            "save_pretrained may write others; to aim at those, give a saved folder as the target."
        )
        yield Notice("target-keys", message, level="note")
    elif target.contents.files and config_of(target).model_type:
        message = (
            "The target's keys are those saved on disk, which from_pretrained reads. "
            "The model in memory may have others; for load_state_dict, give the model as the target."
        )
        yield Notice("target-keys", message, level="note")

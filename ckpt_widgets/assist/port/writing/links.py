"""Formulas to links: as few as the rule language allows, in passes, with a copy wherever a tensor is needed twice."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from string import ascii_lowercase

from msgspec import structs

from ckpt_widgets.assist.links import COPY, DROP, FINISH, MAIN, Keys, Link, link
from ckpt_widgets.assist.port.formulas import Applied, Filled, Formula, Stored
from ckpt_widgets.rules.ops.base import Copy, Op
from ckpt_widgets.rules.ops.parts import Stack, Unstack


@dataclass(eq=False)
class _Step:
    inputs: list[Formula]
    ops: list[Op]
    outputs: list[Formula]
    level: int = 0  # how many passes before the main one
    copies: bool = False
    depth: int = 1  # how many of its inputs, or of its outputs, make one stack

    @property
    def is_simple(self) -> bool:
        return len(self.inputs) == len(self.outputs) == 1


def links_for(formulas: Mapping[str, Formula], source_keys: Collection[str]) -> list[Link]:
    """`Filled(key)` names the result of a key's formula. Source keys that no formula reads get no link."""
    steps = _fused(_steps(formulas))
    late = [step for step in steps if isinstance(step.inputs[0], Filled)]
    steps = [step for step in steps if step not in late]
    finishing = _finishing(steps)
    steps = _scheduled([step for step in steps if step not in finishing])
    links, names, taken = [], dict[Formula, str](), set(source_keys)
    for step in sorted(steps, key=lambda each: -each.level):
        sources = [each.key if isinstance(each, Stored) else names[each] for each in step.inputs]
        targets = [each.key if isinstance(each, Filled) else "" for each in step.outputs]
        if step.level:
            targets = (
                sources[:1] if len(targets) == 1 and not step.copies else _spare_names(sources[0], len(targets), taken)
            )
        names.update(zip(step.outputs, targets, strict=True))
        plain = link(sources, targets, [Copy(), *step.ops] if step.copies else step.ops, stage=MAIN - step.level)
        links.append(structs.replace(plain, sources=_in_stacks(sources, step), targets=_in_stacks(targets, step)))
    consumed = {each for step in steps if not step.copies for each in step.inputs}
    for formula in dict.fromkeys(each for step in steps for each in step.inputs if each not in consumed):
        key = formula.key if isinstance(formula, Stored) else names[formula]
        links.append(link(key, key, DROP))
    links += [link(_key(step.outputs), _key(step.outputs), step.ops, stage=FINISH) for step in finishing if step.ops]
    passes: Counter[str] = Counter()  # before a key is there, and free to be copied
    for step in sorted(late, key=lambda each: bool(each.ops)):
        origin, key = _key(step.inputs), _key(step.outputs)
        links.append(link(origin, key, [Copy(), *step.ops], stage=COPY + passes[origin]))
        passes[origin] = passes[key] = passes[origin] + 1
    return links


def _in_stacks(keys: list[str], step: _Step) -> Keys:
    return tuple(tuple(keys[start : start + step.depth]) for start in range(0, len(keys), step.depth))


def _key(formulas: list[Formula]) -> str:
    assert not isinstance(formulas[0], Applied)
    return formulas[0].key


def _steps(formulas: Mapping[str, Formula]) -> list[_Step]:
    """A step for each op."""
    steps: dict[object, _Step] = {}
    firsts: dict[Formula, str] = {}

    def add(formula: Formula) -> None:
        if isinstance(formula, Applied) and (work := replace(formula, part=0)) not in steps:
            for each in formula.inputs:
                add(each)
            parts: list[Formula] = [replace(formula, part=part) for part in range(formula.parts)]
            steps[work] = _Step(list(formula.inputs), [formula.op], parts)
            if isinstance(formula.op, Stack | Unstack):
                steps[work].depth = max(len(formula.inputs), formula.parts)

    for key, formula in formulas.items():
        if (base := _base(formula)) is not None:  # made of another target key: each has its own chain
            steps[key] = _Step([base], _chain(formula), [Filled(key)])
        elif (first := firsts.setdefault(formula, key)) != key:
            steps[key] = _Step([Filled(first)], [], [Filled(key)])
        else:
            add(formula)
            steps[key] = _Step([formula], [], [Filled(key)])
    return list(steps.values())


def _base(formula: Formula) -> Filled | None:
    while isinstance(formula, Applied) and len(formula.inputs) == 1:
        formula = formula.inputs[0]
    return formula if isinstance(formula, Filled) else None


def _chain(formula: Formula) -> list[Op]:
    return [*_chain(formula.inputs[0]), formula.op] if isinstance(formula, Applied) else []


def _readers(steps: list[_Step]) -> dict[Formula, list[_Step]]:
    readers = defaultdict(list)
    for step in steps:
        for each in step.inputs:
            readers[each].append(step)
    return readers


def _fused(steps: list[_Step]) -> list[_Step]:
    """A line can hold a chain of ops, and those that all parts of a join or a cut share. Steps come in order."""
    readers, makers, gone = _readers(steps), {each: step for step in steps for each in step.outputs}, set()
    for step in steps:
        before = [makers[each] for each in step.inputs if isinstance(each, Applied) and len(readers[each]) == 1]
        if len(before) < len(step.inputs) or any(len(each.outputs) > 1 for each in before):
            continue
        is_chain = len(before) == 1 and (len(before[0].inputs) == 1 or len(step.outputs) == 1)
        is_shared = all(len(each.inputs) == each.depth and each.ops == before[0].ops for each in before)
        if is_chain or (is_shared and len({each.inputs[0] for each in before}) == len(before)):
            step.inputs, step.ops = [each for maker in before for each in maker.inputs], before[0].ops + step.ops
            step.depth = max(step.depth, before[0].depth)
            gone.update(before)
    steps = [step for step in steps if step not in gone]
    readers = _readers(steps)
    for step in (each for each in steps if len(each.outputs) > 1):
        after = [readers[each][0] for each in step.outputs if len(readers[each]) == 1 and readers[each][0].is_simple]
        while len(after) == len(step.outputs) and all(each.ops and each.ops[0] == after[0].ops[0] for each in after):
            step.ops.append([each.ops.pop(0) for each in after][0])  # noqa: RUF015
    return steps


def _finishing(steps: list[_Step]) -> set[_Step]:
    """A cut whose parts are all target keys names them at once. What each part still needs is done in place."""
    readers, finishing = _readers(steps), set()
    for step in (each for each in steps if len(each.outputs) > 1):
        after = [readers[each][0] for each in step.outputs if len(readers[each]) == 1]
        if len(after) == len(step.outputs) and all(
            each.is_simple and isinstance(each.outputs[0], Filled) for each in after
        ):
            step.outputs = [each.outputs[0] for each in after]
            finishing.update(after)
    return finishing


def _scheduled(steps: list[_Step]) -> list[_Step]:
    """Of the steps that read a tensor, the last takes it and the others copy. Only the main pass fills the target."""
    readers, earlier = _readers(steps), defaultdict[_Step, list[_Step]](list)
    depths: dict[Formula, int] = {}
    for step in steps:
        depths.update(dict.fromkeys(step.outputs, 1 + max(depths.get(each, 0) for each in step.inputs)))
    order = sorted(steps, key=lambda step: (depths[step.outputs[0]], len(step.inputs)))
    places = {step: place for place, step in enumerate(order)}
    for sharing in readers.values():
        sharing.sort(key=places.__getitem__)
        for step, following in pairwise(sharing):
            step.copies = True
            earlier[step].append(following)
    renames = []
    for step in reversed(order):
        later = [*earlier[step], *(reader for each in step.outputs for reader in readers.get(each, ()))]
        step.level = max((each.level + 1 for each in later), default=0)
        for number, output in enumerate(step.outputs):
            if step.level and isinstance(output, Filled):
                step.outputs[number] = Applied(Copy(), (output,))  # stands for the tensor under its spare name
                renames.append(_Step([step.outputs[number]], [], [output]))
    return steps + renames


def _spare_names(key: str, count: int, taken: set[str]) -> list[str]:
    path, dot, leaf = key.rpartition(".")
    words = ["new"] if count == 1 else [f"part_{_letters(number)}" for number in range(count)]
    while not taken.isdisjoint(names := [f"{path}{dot}{word}.{leaf}" for word in words]):
        words = [f"other_{word}" for word in words]
    taken.update(names)
    return names


def _letters(number: int) -> str:
    return ascii_lowercase[number % 26] * (number // 26 + 1)

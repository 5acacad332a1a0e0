"""From the pieces that a search found to rule text, with the keys that no pass reads."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ckpt_widgets.assist.links import COPY, DROP, Link, link
from ckpt_widgets.assist.port.formulas import Applied, Filled, Formula, Stored, keys_in, then
from ckpt_widgets.assist.port.matching.state import Piece, State, rounded
from ckpt_widgets.assist.port.writing.assembly import formulas_for
from ckpt_widgets.assist.port.writing.links import links_for
from ckpt_widgets.assist.suggest import suggested_rules
from ckpt_widgets.assist.writing import FAULTS, rules_for
from ckpt_widgets.assist.writing.drafts import Draft
from ckpt_widgets.assist.writing.names import name_of
from ckpt_widgets.assist.writing.passes import ASIDE
from ckpt_widgets.assist.writing.trees import rule_of
from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.values import read_array
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.plan.plan import FITTING, Plan
from ckpt_widgets.rules import Comment, print_rules
from ckpt_widgets.rules.ops.layout import Squeeze
from ckpt_widgets.rules.ops.numeric import Cast, Scale
from ckpt_widgets.rules.ops.ordering import Zeros


def rules_from(plan: Plan, state: State, pieces: list[Piece]) -> str:
    """`plan` has no rules, and the tapes name each tensor as its two sides do."""
    assert plan.target is not None
    source, target = plan.source.records, plan.target.records
    anchors = _Anchors(state, pieces)
    formulas = formulas_for(pieces, state.source.space, state.target.space, anchors.of)
    formulas = {key: formulas[key] for key in target if key in formulas}
    formulas = {key: each for key, each in formulas.items() if _is_grounded(each, formulas)}
    formulas = {key: _as_stored(key, each, state) for key, each in formulas.items()}
    formulas |= _counters(formulas, source, target)
    filled = {target[key].identity or key for key in formulas}
    unfilled = [key for key, each in target.items() if (each.identity or key) not in filled and is_floating(each.dtype)]
    read = {key for formula in formulas.values() for key in keys_in(formula)}
    unused = [key for key in source if key not in read]
    # A source tensor that might belong in an unfilled place is not dropped, so the plan shows that it is open.
    sizes, used = {target[key].numel for key in unfilled}, {source[key].identity for key in read} - {None}
    tape, matrices = state.target.tape, {matrix.key for matrix in state.target.matrices}
    has_gap = not matrices.isdisjoint(tape.keys_behind(list(tape.outputs.values())[:1]).intersection(unfilled))
    undecided = {key for key in unused if (has_gap or source[key].numel in sizes) and source[key].identity not in used}
    links = links_for(formulas, source) + [link(key, key, DROP) for key in unused if key not in undecided]
    text = rules_for(plan, links)
    made = plan.with_rules(text).origins(FITTING)
    if copies := [each for each in links if each.stage >= COPY and each.target_keys[0] not in made]:
        text = _spelled_out(copies, after=text)
    if not _carries_out(plan.with_rules(text), formulas, len(undecided)):
        text = _spelled_out(links)
    if undecided and not tape.keys_behind(list(tape.outputs.values())).issuperset(unfilled):
        text = suggested_rules(plan.with_rules(text))  # for layers that the inputs never reached, names have to do
    return text or print_rules([Comment("The keys and the layouts of the two models are the same.")])


class _Anchors:
    """Zeros are made from some tensor. It is the weight of the same layer where there is one, so that rules fold."""

    def __init__(self, state: State, pieces: Iterable[Piece]) -> None:
        self._by_layer: dict[str, tuple[str, str]] = {}
        for piece in pieces:
            if piece.source is not None:
                origin = state.source.space.tensor_at(piece.source.rows[0])
                key = state.target.space.tensor_at(piece.target.rows[0]).key
                for layer in _layers(key) if keys_in(origin.formula) else ():
                    self._by_layer.setdefault(layer, (key, origin.key))

    def of(self, key: str, is_whole: bool) -> Formula:
        ours, theirs = next((self._by_layer[layer] for layer in _layers(key) if layer in self._by_layer), ("", ""))
        return Filled(ours) if is_whole or not theirs else Stored(theirs)


def _layers(key: str) -> list[str]:
    """The nearest first."""
    segments = key.split(".")
    return [".".join(segments[:depth]) for depth in reversed(range(len(segments)))]


def _is_grounded(formula: Formula, formulas: Mapping[str, Formula]) -> bool:
    if isinstance(formula, Applied):
        return all(map(partial(_is_grounded, formulas=formulas), formula.inputs))
    return isinstance(formula, Stored) or formula.key in formulas


def _as_stored(key: str, formula: Formula, state: State) -> Formula:
    """With the constants that a model's code multiplies its weights by."""

    def scaled(part: Formula) -> Formula:
        if isinstance(part, Applied):
            return replace(part, inputs=tuple(map(scaled, part.inputs)))
        factor = state.source.tape.scales.get(part.key) if isinstance(part, Stored) else None
        return then(part, Scale(factor)) if factor else part

    own = state.target.tape.scales.get(key)
    formula = scaled(formula) if state.source.tape.scales else formula
    return then(formula, Scale(rounded(1 / own))) if own else formula


def _counters(formulas: Mapping[str, Formula], source: Tensors, target: Tensors) -> dict[str, Formula]:
    """Tensors of whole numbers are no part of the search: a batch norm's count, a table of positions."""
    origins, siblings = defaultdict[str, list[str]](list), dict[str, str]()
    for key, formula in formulas.items():
        origins[_layers(key)[0]] += [_layers(each)[0] for each in keys_in(formula)]
        if keys_in(formula):
            siblings[_layers(key)[0]] = key  # the last is a statistic, whose name no other kind of layer has
    spare, found = {key: each for key, each in source.items() if not is_floating(each.dtype)}, dict[str, Formula]()
    for key, own in target.items():
        if is_floating(own.dtype):
            continue
        layer, leaf = _layers(key)[0], key.rpartition(".")[2]
        alike = [name for name, each in spare.items() if (each.shape, each.dtype) == (own.shape, own.dtype)]
        near = [name for name in alike if _layers(name)[0] in origins[layer]]
        if own.shape and own.blob:  # the pass may read it, so only an equal one will do
            named = [name for name in alike if name.rpartition(".")[2] == leaf]
            near = [name for name in near or named[:1] if np.array_equal(read_array(spare[name]), read_array(own))]
        if near:
            found[key] = Stored(near[0])
            del spare[near[0]]
        elif not own.shape and layer in siblings and not (own.blob and read_array(own).any()):
            found[key] = then(Filled(siblings[layer]), Zeros((1,)), Squeeze(), Cast(own.dtype))
    return found


def _carries_out(plan: Plan, formulas: Mapping[str, Formula], undecided: int) -> bool:
    made = plan.origins(FITTING)
    is_whole = all(key in made and set(made[key]) >= set(keys_in(formula)) for key, formula in formulas.items())
    return is_whole and not any(plan.counts[fault] for fault in FAULTS) and plan.counts["unexpected"] <= undecided


def _spelled_out(links: list[Link], after: str = "") -> str:
    """A line for each link, for names in which the writer found no pattern that it could use."""
    rules = []
    for stage in sorted({each.stage for each in links}):
        chosen = [each for each in links if each.stage == stage and (each.ops or each.sources != each.targets)]
        waiting, is_aside = {key for each in chosen for key in each.source_keys}, False
        for each in sorted(chosen, key=lambda each: each.ops != DROP):
            waiting.difference_update(each.source_keys)
            template = name_of(each.targets)
            if not waiting.isdisjoint(each.target_keys):  # a later line would take it for the key that it replaces
                template, is_aside = (ASIDE, *template), True
            rules.append(rule_of([Draft(name_of(each.sources), template, at_start=True, at_end=True)], each.ops))
        if is_aside:
            rules.append(rule_of([Draft((ASIDE,), (), at_start=True)]))
    return print_rules(rules, after=after)

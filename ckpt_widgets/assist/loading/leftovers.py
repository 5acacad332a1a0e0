"""Rules for the tensors that do not fit once all names are settled."""

from collections.abc import Iterable, Iterator, Sequence

from ckpt_widgets.assist.adapting import Adaptations
from ckpt_widgets.assist.shapes.solver import only_differing_axis
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.names.meanings import meaning_of
from ckpt_widgets.model.names.words import weight_path
from ckpt_widgets.model.templates import fold
from ckpt_widgets.model.ties import differ, embedding_of, shared_storage
from ckpt_widgets.plan.plan import FITTING, USABLE, Plan
from ckpt_widgets.rules import Name, Pattern, Rule
from ckpt_widgets.rules.ops.base import Drop, Op

_MOST_IN_A_LIST = 24


def for_new_head(plan: Plan) -> Iterator[Rule]:
    """A head with other classes may have another name too. Once it has the model's, the report can say why it stays."""
    assert plan.target is not None
    missing = {key: plan.target.records[key] for key in plan.origins(["missing"]) if key in plan.target}
    old, new = (
        _classifiers(plan.tensors(["unexpected"]), plan.source.records),
        _classifiers(missing, plan.target.records),
    )
    if len(old) == len(new) == 1:
        (theirs, shape), (ours, wanted) = old.popitem(), new.popitem()
        if only_differing_axis(shape, wanted) is not None:
            yield Rule(Pattern(Name.key(theirs), at_start=True), Name.key(ours))


def _classifiers(tensors: Tensors, model: Tensors) -> dict[str, Shape]:
    """By layer. One with a row for each token is another kind of head."""
    table = model[key].shape if (key := embedding_of(model)) else None
    matrices = {weight_path(key): each.shape for key, each in tensors.items() if weight_path(key) != key}
    return {
        layer: shape
        for layer, shape in matrices.items()
        if len(shape) == 2 and shape != table and "head" in meaning_of(layer, 2, False).ideas
    }


def for_other_shapes(plan: Plan, adaptations: Adaptations | None) -> Iterator[Rule]:
    rows = [row for row in plan.folded if row.status == "shape_mismatch"]
    keys = set(plan.origins(USABLE, ties=False)) if rows else set()
    for row in rows:
        assert row.shape is not None and row.target_shape is not None
        ops: Sequence[Op] = [Drop()]
        why = f"it is {list(row.shape)}, and the model has {list(row.target_shape)}"
        if adaptations and (adaptation := adaptations.of(row.example, row.shape)):
            ops, why = adaptation
        own = row.keys()
        for name in _names(own, keys.difference(own) if row.count > 1 else ()):
            yield Rule(Pattern.whole(name), ops=ops, comment=why)


def for_unused(plan: Plan) -> Iterator[Rule]:
    """A line for each whole module that the model does not have."""
    if not plan.counts["unexpected"]:
        return
    used = {module for key in plan.origins(FITTING) for module in _modules(key)}
    outermost = [
        next((each for each in _modules(key) if each not in used), key) for key in plan.origins(["unexpected"])
    ]
    modules = [module for module in dict.fromkeys(outermost) if module not in used]
    patterns = [Pattern(name, at_start=True) for name in _names(modules, used)]
    patterns += [Pattern.whole(Name.key(key)) for key in outermost if key in used]  # a key that is a module's name too
    yield from (Rule(pattern, ops=[Drop()], comment="not in the model") for pattern in patterns)


def for_broken_ties(plan: Plan) -> Iterator[Rule]:
    """Where the model has one tensor and the source has two, the first is loaded, and the report says so."""
    assert plan.target is not None
    if tied := shared_storage(plan.target.records):
        tensors = plan.tensors(FITTING, ties=False)
        for key, first in tied.items():
            if key in tensors and first in tensors and differ(tensors[key], tensors[first]):
                why = f"the model ties {key} to {first}, though the source has other values for it"
                yield Rule(Pattern.whole(Name.key(key)), ops=[Drop()], comment=why, check=True)


def _modules(key: str) -> list[str]:
    """From the outermost to the key itself."""
    segments = key.split(".")
    return [".".join(segments[:count]) for count in range(1, len(segments) + 1)]


def _names(keys: Iterable[str], others: Iterable[str]) -> Iterator[Name]:
    """Few names that match the keys, and none of the others."""
    families: dict[str, list[str]] = {}
    for key in sorted(keys, key=natural_order):
        families.setdefault(fold(key), []).append(key)
    taken = set(map(fold, others))
    for template, members in families.items():
        if len(members) > 1 and template not in taken and "#" not in members[0]:
            yield Name.numbered(template)
        else:
            for start in range(0, len(members), _MOST_IN_A_LIST):
                yield Name.one_of([Name.key(key) for key in members[start : start + _MOST_IN_A_LIST]])

"""Pairing keys for a load. Nobody reviews these rules before they run, so Suggest is held to what is likely."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from operator import eq

from ckpt_widgets.assist.adapting import Adaptations
from ckpt_widgets.assist.suggest import suggested_rules
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.config_fit.head import is_in_head
from ckpt_widgets.model.names.roles import is_recomputed
from ckpt_widgets.model.names.words import LEAVES, ideas_of, split_leaf, words_of
from ckpt_widgets.model.templates import fold
from ckpt_widgets.plan.plan import FITTING, Plan
from ckpt_widgets.rules import Name, Pattern, Rule, parse, print_rules, replace_line
from ckpt_widgets.rules.ops.adapting import Adapting
from ckpt_widgets.rules.ops.base import Copy, Drop
from ckpt_widgets.rules.ops.folding import WeightNorm
from ckpt_widgets.rules.ops.layout import Pad, Slice

RESIZING = (Adapting, Pad, Slice)

_NAMED = (*FITTING, "shape_mismatch")  # the target has a key of this name
_DEEPEST_PREFIX = 4
_SAME_CODE = 0.5  # where this share of the smaller side fits by name, the rest is a changed part of one model
_RELATED = 0.25  # where suggestions fit less than this share, they are chance
_MOST_ROUNDS = 3


def extended(plan: Plan, rules: Iterable[Rule]) -> Plan:
    lines = list(rules)
    return plan.with_rules(print_rules(lines, after=plan.text)) if lines else plan


def prefix_rules(plan: Plan) -> list[Rule]:
    """The one change of prefix that gives most keys their name, if there is one."""
    if not (plan.target and plan.counts["missing"] and plan.counts["unexpected"]):
        return []
    wanted: dict[str, list[tuple[str, Shape]]] = {}
    for key, record in plan.target.records.items():
        for prefix, rest in _cuts(key):
            wanted.setdefault(rest, []).append((prefix, record.shape))
    by_name: Counter[tuple[str, str]] = Counter()
    by_shape: Counter[tuple[str, str]] = Counter()
    for key, record in plan.tensors(["unexpected"]).items():
        for old, rest in _cuts(key):
            for new, shape in wanted.get(rest, []):
                if len(shape) == len(record.shape) and ("." in rest or not old or not new):
                    by_name[old, new] += 1
                    by_shape[old, new] += shape == record.shape
    votes = {pair: (count, by_shape[pair]) for pair, count in by_name.items()}
    if (most := max(votes.values(), default=(0, 0)))[0] <= _SAME_CODE * _smaller_side(plan):
        return []
    # Of equals the first is the shortest. One that is not just a longer form of it is a rival.
    (old, new), *equals = (pair for pair in votes if votes[pair] == most)
    rival = next((f"{a or 'no prefix'} onto {b or 'no prefix'}" for a, b in equals if a == old or b == new), "")
    pattern = Pattern(Name.key(old) if old else Name(), at_start=True)
    rule = Rule(pattern, Name.key(new) if new else Name(), comment=rival and f"{rival} fits as well", check=bool(rival))
    after = extended(plan, [rule])
    does_harm = (
        after.counts["collision"] or after.counts["error"] or plan.origins(FITTING).keys() - after.origins(FITTING)
    )
    return [] if does_harm else [rule]


def weight_norm_rules(plan: Plan) -> Iterator[Rule]:
    """For layers whose weight norm the model has removed. A direction alone has the weight's shape, not its values."""
    if not (plan.target and plan.counts["missing"] and plan.counts["unexpected"]):
        return
    spare = {key: record.shape for key, record in plan.tensors(["unexpected"]).items()}
    for key in filter(plan.target.__contains__, plan.origins(["missing"])):
        stem, _, leaf = key.rpartition(".")
        numbered = [f"parametrizations.{leaf}.original{number}" for number in (1, 0)]
        for parts, doubt in (([f"{leaf}_v", f"{leaf}_g"], ""), (numbered, "taken for a weight norm")):
            direction, lengths = names = [f"{stem}.{part}".lstrip(".") for part in parts]
            if lengths not in spare or spare.get(direction) != (shape := plan.target.records[key].shape):
                continue
            axis = next((axis for axis, size in enumerate(spare[lengths]) if size > 1), None)
            if spare[lengths] in ((), tuple(size if each == axis else 1 for each, size in enumerate(shape))):
                pattern = Pattern.whole(Name.one_of([Name.key(name) for name in names]))
                yield Rule(pattern, Name.key(key), ops=[WeightNorm(axis)], comment=doubt, check=bool(doubt))


def with_suggestions(plan: Plan, adaptations: Adaptations) -> Plan:
    has_both = plan.counts["missing"] and plan.counts["unexpected"]
    if not (has_both or plan.counts["shape_mismatch"] or plan.source.quantized):
        return plan
    is_same_code = _fitting(plan) >= _SAME_CODE * _smaller_side(plan)
    for _ in range(_MOST_ROUNDS):
        after = _suggested(plan, adaptations)
        if _fitting(after) < _RELATED * _smaller_side(plan):
            break
        unlike = _unlike_pairs(plan, after) if is_same_code else {}
        drops = dict.fromkeys(_paired_by_chance(after, unlike), "it has the shape of a new layer, but another name")
        drops |= dict.fromkeys(_displaced(plan, after) if is_same_code else (), "the model has it in another shape")
        if not drops:
            return _with_marks(after, unlike.values(), first_line=max(plan.rules, default=0) + 1)
        plan = extended(plan, (Rule(Pattern.whole(Name.key(key)), ops=[Drop()], comment=drops[key]) for key in drops))
    return plan


def _cuts(key: str) -> Iterator[tuple[str, str]]:
    """Each prefix that holds no layer's number, with the rest."""
    segments = key.split(".")
    for count in range(min(_DEEPEST_PREFIX + 1, len(segments))):
        yield ".".join(segments[:count]), ".".join(segments[count:])
        if count and segments[count].isdigit():
            return


def _fitting(plan: Plan) -> int:
    return sum(plan.counts[status] for status in _NAMED)


def _smaller_side(plan: Plan) -> int:
    return min(len(plan.source), plan.coverage[1])


def _suggested(plan: Plan, adaptations: Adaptations) -> Plan:
    """With suggested names and layouts, but nothing that changes a size or fills one layer from another."""
    text = suggested_rules(plan.with_sides(plan.source, _in_old_sizes(plan, adaptations)))
    rules = []
    for rule in [line for line in parse(text) if isinstance(line, Rule)][len(plan.rules) :]:
        ops = [op for op in rule.ops if not isinstance(op, RESIZING)]
        if (ops or rule.template is not None) and not (rule.check and rule.has(Copy)):
            rules.append(replace(rule, ops=ops))
    # Drops are written later, with their reasons, unless one makes way for another key.
    for candidate in ([rule for rule in rules if not rule.has(Drop)], rules):
        after = extended(plan, candidate)
        if not after.counts["collision"] and not after.counts["error"]:
            return after
    return plan


def _in_old_sizes(plan: Plan, adaptations: Adaptations) -> Checkpoint:
    """The target as it would be with the source's vocabulary, image size and channels, so that shapes can pair keys."""
    assert plan.target is not None
    records, mismatched = dict(plan.target.records), plan.tensors(["shape_mismatch"])
    missing = [key for key in plan.origins(["missing"]) if key in records]
    spare = Counter(record.shape for record in plan.tensors(["unexpected"]).values())
    spare.subtract(records[key].shape for key in missing)
    candidates = {key: [record.shape] for key, record in mismatched.items()}
    candidates |= {key: list(+spare) for key in missing if spare[records[key].shape] < 0}
    old_shapes = {}
    for key, shapes in candidates.items():
        if len(fitting := [shape for shape in shapes if adaptations.of(key, shape)]) == 1:
            old_shapes[records[key].identity or key] = fitting[0]
    for key, record in records.items():
        if (mark := record.identity or key) in old_shapes:  # tied keys get one alias, and so stay tied
            records[key] = TensorRecord(record.dtype, old_shapes[mark], alias=hash(mark), backend=record.backend)
    return Checkpoint(replace(plan.target.contents, groups={plan.target.group: records}))


def _unlike_pairs(before: Plan, after: Plan) -> dict[str, str]:
    """Each key outside the repeated blocks that the suggestions send to a layer of quite another name, to that key."""
    old_keys = {sources: key for key, sources in before.origins(["unexpected"]).items()}
    pairs = ((old_keys.get(sources), key) for key, sources in after.origins(_NAMED, ties=False).items())
    return {old: new for old, new in pairs if old and fold(old) == old and not _are_alike(_layer(old), _layer(new))}


def _paired_by_chance(plan: Plan, unlike: dict[str, str]) -> list[str]:
    """Keys of an old head that went into a new one, as a masked language model's transform fits a pooler.

    A pair is believed only if it makes the model whole, or if its layer has a shape that no other has.
    """
    spare = plan.tensors(["unexpected"])
    if not unlike or (not plan.counts["missing"] and all(is_recomputed(key, spare[key].shape) for key in spare)):
        return []
    shapes, tensors = Counter(record.shape for record in plan.source.records.values()), plan.tensors(_NAMED)
    believed = {_layer(old) for old, new in unlike.items() if shapes[tensors[new].shape] == 1}
    believed -= {_layer(old) for old, new in unlike.items() if is_in_head(old) and is_in_head(new)}
    return [old for old in unlike if _layer(old) not in believed]


def _displaced(before: Plan, after: Plan) -> list[str]:
    """Keys that only changed size, where one was cut up to fill the other's place too, as with fewer heads."""
    own, now = before.origins(["shape_mismatch"]), after.origins(FITTING, ties=False)
    keys, used = {sources: key for key, sources in own.items()}, set(now.values())
    pairs = [(key, keys[now[key]]) for key in own if now.get(key) in keys and own[key] not in used]
    return list(dict.fromkeys(key for pair in pairs for key in pair))


def _with_marks(plan: Plan, keys: Iterable[str], first_line: int) -> Plan:
    """The suggested lines that made these keys are guesses."""
    text = plan.text
    for line in {line for key in keys if (row := plan.find(key)) for line in row.rules if line >= first_line}:
        if not (rule := plan.rules[line]).check:
            text = replace_line(text, line, [replace(rule, comment="the names are not alike", check=True)])
    return plan.with_rules(text)


def _layer(key: str) -> str:
    """A bare parameter, such as a class token, stands for itself."""
    module, leaf = split_leaf(key)
    return module if leaf in LEAVES else key


def _are_alike(first: str, second: str) -> bool:
    """Whether the segments in which two layers differ share a word or an idea, or one side has none."""
    ours, theirs = first.split("."), second.split(".")
    for _ in ("start", "end"):
        shared = len(list(takewhile(bool, map(eq, ours, theirs))))
        ours, theirs = ours[shared:][::-1], theirs[shared:][::-1]
    return not ours or not theirs or bool(_meanings(ours) & _meanings(theirs))


def _meanings(segments: list[str]) -> set[str]:
    """Any two heads share the idea of a head, so that says nothing."""
    name = ".".join(segments)
    return {*words_of(name), *ideas_of(name)} - {"head", "linear"}

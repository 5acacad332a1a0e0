"""`load`: one call that puts a checkpoint into a model, and says what it did."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

import pandas as pd

from ckpt_widgets.assist.loading import RESIZING, plan_for_loading
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.model.names.roles import is_recomputed
from ckpt_widgets.model.templates import fold
from ckpt_widgets.plan.plan import FITTING, FoldedRow, Plan
from ckpt_widgets.plan.refusal import refuse_incomplete
from ckpt_widgets.plan.warning import warn_caller
from ckpt_widgets.rules.ops.numeric import Cast
from ckpt_widgets.verify.frameworks import is_live_model
from ckpt_widgets.verify.in_place import load_conversion

if TYPE_CHECKING:
    from ckpt_widgets.widgets.editor import KeyMappingEditor

LOADED, ADAPTED, KEPT = "loaded", "adapted", "kept"

_MOST_NAMED, _MOST_ROWS = 5, 60


def load(
    model: Any,
    source: Any,
    rules: str | os.PathLike[str] = "",
    *,
    group: str | None = None,
    adapt: bool = True,
    strict: bool = False,
) -> "LoadReport":
    """Load `source`, which is anything that `Checkpoint` opens, into a live model, in place.

    Keys that `rules` leave unmatched get suggested rules. With `adapt`, a vocabulary, an image's position table and a
    stem are fitted to the model's sizes. Other keys keep their values, and a warning names all of this. `strict`
    refuses unless everything loads as it is. After any error the model is unchanged.
    """
    if not is_live_model(model):
        raise CheckpointError(
            f"The model is a {type(model).__name__}. Call load(model, source) with a torch, Paddle, Keras 3 or "
            "Flax NNX model first."
        )
    given = Converter(source if group is None else Checkpoint(source, group), model, rules).as_plan()
    if group is None and (whole := _all_groups(given)):
        given = Converter(whole, given.target_object, rules).as_plan()
    refuse_incomplete(given.source)
    plan = plan_for_loading(given, adapt=adapt)
    conversion = plan.convert(missing="skip", unexpected="drop", dtype="target", warn=False)
    report = LoadReport(plan)
    if not conversion.records:
        raise CheckpointError(
            f"Nothing in {plan.source.name} [{plan.source.group}] fits the model. It has {listed(plan.source)}, and "
            f"the model has {listed(report.frame.index)}. Check the file and the group, or pass rules."
        )
    if strict:
        _refuse_unless_whole(report, given)
    # Before the model changes, since a warning may be set to raise.
    for message in [*conversion.warnings, *report._warnings()]:
        warn_caller(message)
    load_conversion(model, conversion)
    return report


def _all_groups(plan: Plan) -> Checkpoint | None:
    """A model may hold what opens as several groups, such as its `model` and its `ema`."""
    source, wanted = plan.source, plan.target or ()
    if isinstance(plan.source_object, Checkpoint):
        return None
    others = {
        name: record
        for group, tensors in source.contents.groups.items()
        for key, record in (tensors.items() if group != source.group else ())
        for name in (f"{group}.{key}", f"{group}.{key.partition('.')[2]}")
        if name in wanted and name not in source
    }
    if not others:
        return None
    own = {f"{source.group}.{key}" if key not in wanted else key: record for key, record in source.records.items()}
    own = own if any(key in wanted and key not in source for key in own) else source.records
    return Checkpoint(replace(source.contents, groups={source.group: own | others}))


class LoadReport:
    """What `load` did. Matching names and shapes do not prove that the model computes what the source did."""

    frame: pd.DataFrame  # by the model's keys: status, source, how
    unused: list[str]  # the source's keys that went nowhere
    rules: str  # the text that repeats it

    def __init__(self, plan: Plan) -> None:
        assert plan.target is not None
        self._plan, self.rules = plan, plan.text
        rows = dict.fromkeys(plan.target, (KEPT, "", "the source has nothing for it"))
        used: set[str] = set()
        for row in plan.folded:
            if row.status == "dropped":
                why = plan.rules[row.rules[-1]].comment or "a rule drops it"
                for key in rows.keys() & row.keys():
                    if rows[key][0] == KEPT:
                        rows[key] = KEPT, "", why
            elif row.status in FITTING:
                status, how = _outcome(plan, row)
                for key, sources in zip(row.keys(), row.sources(), strict=True):
                    if key in rows:
                        rows[key] = status, ", ".join(sources), how or ("as it is" if key in sources else "renamed")
                        used.update(sources)
        index = pd.Index(list(rows), dtype=object, name="key")
        self.frame = pd.DataFrame(list(rows.values()), index, ["status", "source", "how"], dtype=object)
        self.unused = [key for key in plan.source if key not in used]

    @cached_property
    def editor(self) -> "KeyMappingEditor":
        """The editor on these rules. To load what you make of them, pass `report.editor.rules` to `load`."""
        from ckpt_widgets.widgets.editor import KeyMappingEditor

        return KeyMappingEditor(Converter(self._plan.source_object, self._plan.target_object, self.rules))

    def __repr__(self) -> str:
        return "\n  ".join([self._headline(), *self._warnings()])

    def _repr_html_(self) -> str:
        from ckpt_widgets.widgets.base.static import table_html

        rows = list(self._folded())
        more = f"<p>And {len(rows) - _MOST_ROWS:,} more rows in <code>.frame</code>.</p>" if rows[_MOST_ROWS:] else ""
        return (
            f"<p><b>{escape(self._headline())}</b></p>"
            + table_html(["status", "key", "keys", "source", "how"], rows[:_MOST_ROWS])
            + more
            + "<p>Names and shapes fit; outputs were not compared. <code>.editor</code> opens the rules.</p>"
        )

    def _keys(self, status: str) -> list[str]:
        return list(self.frame.index[self.frame["status"] == status])

    def _headline(self) -> str:
        counts = [f"{len(keys):,} {status}" for status in (LOADED, ADAPTED, KEPT) if (keys := self._keys(status))]
        unused = f"; {counted(len(self.unused), 'source key')} unused" if self.unused else ""
        return f"{self._plan.source.name}: {', '.join(counts)}{unused}"

    def _warnings(self) -> Iterator[str]:
        if adapted := self._keys(ADAPTED):
            named = listed((f"{key} ({self.frame.at[key, 'how']})" for key in adapted), _MOST_NAMED)
            yield f"Adapted {counted(len(adapted), 'tensor')} to the model's sizes: {named}."
        if kept := self._keys(KEPT):
            yield (
                f"Kept the model's own values, which may be random, for {counted(len(kept), 'tensor')}: "
                f"{listed(kept, _MOST_NAMED)}."
            )
        # A guess that only made way for a kept tensor has been told of already.
        idle = {row.rules[-1] for row in self._plan.folded if row.status == "dropped" and row.example in kept}
        guesses = [(line, rule) for line, rule in self._plan.rules.items() if rule.check and line not in idle]
        if guesses:
            named = listed((f"line {line} ({rule.comment or 'marked check'})" for line, rule in guesses), _MOST_NAMED)
            yield f"Guessed {counted(len(guesses), 'rule')}, to check in the report's .rules: {named}."

    def _folded(self) -> Iterator[tuple[object, ...]]:
        """What needs a look comes first, and keys that loaded under their own names are one row."""
        alike: dict[tuple[str, ...], list[tuple[str, str]]] = {}
        for key, status, source, how in self.frame.itertuples():
            likeness = (status, "", "", how) if how == "as it is" else (status, fold(key), fold(source), how)
            alike.setdefault(likeness, []).append((key, source))
        for key in self.unused:
            alike.setdefault(("unused", "", fold(key), ""), []).append(("", key))
        order = (KEPT, ADAPTED, "unused", LOADED)
        for (status, key, source, how), members in sorted(alike.items(), key=lambda item: order.index(item[0][0])):
            if len(members) == 1:
                key, source = members[0]
            yield status, key, f"{len(members):,}", source, how


def _outcome(plan: Plan, row: FoldedRow) -> tuple[str, str]:
    """The status, and how it came about if that is more than a new name."""
    rules = [plan.rules[line] for line in row.rules]
    is_adapted = any(isinstance(op, RESIZING) for op in row.ops)
    steps = [str(op) for op in row.ops]
    if is_adapted and (reasons := [rule.comment for rule in rules if rule.has(*RESIZING) and rule.comment]):
        steps = reasons
    if row.dtype != row.target_dtype:
        steps.append(str(Cast(row.target_dtype or "")))
    if row.is_tie:
        steps.append("tied")
    if any(rule.check for rule in rules):
        steps.append("guessed")
    return ADAPTED if is_adapted else LOADED, ", ".join(steps)


def _refuse_unless_whole(report: LoadReport, given: Plan) -> None:
    """What the user's own rules drop or resize is meant."""
    meant, records, fitted = given.origins(["dropped"]), given.source.records, given.origins(FITTING)
    kept, dropped = report._keys(KEPT), report._plan.origins(["dropped"])
    # A source key that was dropped in the place of a kept one is the same fault, and is named once.
    told = {source for key in (*meant, *kept) for source in meant.get(key) or dropped.get(key, ())}
    faults = {
        "not in the source": [key for key in kept if key not in dropped],
        "of another shape": [key for key in kept if key in dropped and key not in meant]
        + [key for key in report._keys(ADAPTED) if key not in fitted],
        "not in the model": [
            key for key in report.unused if not (key in told or is_recomputed(key, records[key].shape))
        ],
    }
    if found := [f"{counted(len(keys), 'key')} {fault} ({listed(keys)})" for fault, keys in faults.items() if keys]:
        raise CheckpointError(
            f"{given.source.name} does not load whole, so the model is unchanged: {'; '.join(found)}. "
            "Pass rules for these keys, or leave out strict=True."
        )

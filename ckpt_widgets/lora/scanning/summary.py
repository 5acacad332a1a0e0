"""The scan in sentences, worst first."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from ckpt_widgets.core.keys import format_ranges
from ckpt_widgets.core.scanning.scan import stats_frame
from ckpt_widgets.core.strides import classify
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.lora.reading.adapter import AdapterIndex
from ckpt_widgets.lora.reading.modules import DENSE, ERROR, FUSED, INFO, STACKED, WARNING, Level, Module, Note
from ckpt_widgets.lora.scanning.assumptions import may_hold_experts
from ckpt_widgets.lora.scanning.flags import DEAD, NON_FINITE, OUTLIER, UNTRAINED
from ckpt_widgets.model.names.roles import is_mask
from ckpt_widgets.model.templates import split_layer

_MOST_PROBLEMS = 10
_VIEWS = {"transposed": "a transposed view", "slice": "a slice of a larger storage", "broadcast": "a broadcast"}


def summarize(adapter: AdapterIndex, table: pd.DataFrame) -> list[Note]:
    flagged = table[table["flag"] != ""]
    # BA is flagged with its factors, so it is worth a sentence only where they are not.
    is_factor = flagged["matrix"] != "BA"
    flagged = flagged[is_factor | ~flagged["cell"].isin(flagged["cell"][is_factor])]
    non_finite = flagged[flagged["flag"] == NON_FINITE]
    faults = [
        *_about_experts(adapter, non_finite, ERROR),
        *non_finite_notes(adapter),
        *problem_notes(adapter.modules),
        *_about_experts(adapter, flagged[flagged["flag"].isin([OUTLIER, DEAD])], WARNING),
    ]
    untrained = list(_about_untrained(table))
    if not faults and not untrained:
        unit = "module" if table["expert"].isna().all() else "expert"
        faults = [Note(INFO, f"No {unit} is non-finite, dead or an outlier")]
    return [*faults, *untrained, *_about_memory(adapter, non_finite), *_about_settings(adapter)]


def problem_notes(modules: Sequence[Module]) -> list[Note]:
    problems = [module.problem for module in modules if module.problem]
    rest = len(problems) - _MOST_PROBLEMS
    more = [f"{rest:,} more of the pairs cannot be used either"] if rest > 0 else []
    return [Note(ERROR, text) for text in problems[:_MOST_PROBLEMS] + more]


def rank_notes(adapter: AdapterIndex, level: Level) -> Iterator[Note]:
    if odd := list(filter(adapter.is_rank_in_doubt, adapter.modules)):
        yield Note(
            level,
            f"The config gives rank {odd[0].stated_rank} for {odd[0].name}, but its factors have rank {odd[0].rank} "
            f"({counted(len(odd), 'such pair')}), so the scale is in doubt. Check the config, or state the scale",
        )


def _about_experts(adapter: AdapterIndex, rows: pd.DataFrame, level: Level) -> Iterator[Note]:
    """One sentence for each finding, shared by the layers in which it is the same."""
    findings: dict[tuple[str, str], list[int]] = {}
    for (label, fault), (module, experts, ratios) in _gather(adapter, rows).items():
        is_many = len(experts) > 1 and not label.endswith("experts)")
        predicate = _predicate(fault, is_many, ratios)
        if module.kind == DENSE or label.endswith("experts)"):
            text = f" {predicate}"
        else:
            text = f": expert{'s' * is_many} {format_ranges(experts)} {predicate}"
        template, layer = split_layer(label)
        findings.setdefault((template, text), []).extend([] if layer is None else [layer])
    for (template, text), layers in findings.items():
        span = format_ranges(layers)
        label = template.replace("*", span if len(layers) == 1 else f"{{{span}}}", 1) if layers else template
        yield Note(level, label + text)


def _gather(adapter: AdapterIndex, rows: pd.DataFrame) -> dict[tuple[str, str], tuple[Module, list[int], list[float]]]:
    has_nan, has_inf = rows["nan"] > 0, rows["inf"] > 0
    faults = np.select(
        [has_nan & has_inf, has_nan, has_inf, rows["flag"] == DEAD, rows["ratio"] > 1, rows["ratio"] < 1],
        ["NaN and infinity", "NaN", "infinity", DEAD, "larger", "smaller"],
        "absurd",
    )
    gathered: dict[tuple[str, str], tuple[Module, list[int], list[float]]] = {}
    columns = (rows["owner"], rows["matrix"], rows["expert"].fillna(0).astype(int), rows["ratio"], faults.tolist())
    for owner, role, expert, ratio, fault in zip(*columns, strict=True):
        module = adapter.modules[owner]
        _, experts, ratios = gathered.setdefault((_label(module, role), fault), (module, [], []))
        experts.append(expert)
        ratios.append(ratio)
    return gathered


def _label(module: Module, role: str) -> str:
    if role in ("W", "BA"):
        return module.name if role == "W" else f"The update of {module.name}"
    ending = module.keys[role].removeprefix(module.path).removesuffix(".weight")
    label = module.name + ending if module.path and ending != module.keys[role] else module.keys[role]
    return f"{label} (shared by all experts)" if module.shared == role else label


def _predicate(fault: str, is_many: bool, ratios: list[float]) -> str:
    be, hold = ("are", "hold") if is_many else ("is", "holds")
    if fault == DEAD:
        return f"{be} dead (all zero)"
    outlier = f"{be} {'outliers' if is_many else 'an outlier'}"
    if fault == "absurd":
        return f"{outlier}, with values too large for a trained weight"
    if fault in ("larger", "smaller"):
        times = max(ratios) if fault == "larger" else 1 / min(ratios)
        return f"{outlier}, {'up to ' * is_many}{float(f'{times:.2g}'):,.6g}× {fault} than usual"
    return f"{hold} {fault}"


def non_finite_notes(adapter: AdapterIndex) -> Iterator[Note]:
    """Saved heads, DoRA's magnitudes, biases and alphas have no cell in the heatmap, but one NaN spoils a model."""
    records = adapter.checkpoint.records
    keys = [key for each in adapter.changes for role, key in each.keys.items() if role not in ("A", "B", "W")]
    saved = [key for key, record in adapter.saved.items() if not is_mask(key, record.shape)]
    if not (readable := {key: records[key] for key in (*keys, *saved) if records[key].blob}):
        return
    stats = stats_frame(readable)
    if bad := stats.index[(stats["nan"] + stats["inf"] > 0) & stats.index.isin(keys)].tolist():
        yield Note(ERROR, f"{listed(bad)} {'hold' if len(bad) > 1 else 'holds'} NaN or infinity")
    for column, fault in (("nan", "NaN"), ("inf", "infinity")):
        if bad := stats.index[(stats[column] > 0) & stats.index.isin(saved)].tolist():
            yield Note(ERROR, f"There is {fault} in {listed(bad)}, which the adapter holds whole")


def _about_untrained(table: pd.DataFrame) -> Iterator[Note]:
    untrained = table[(table["flag"] == UNTRAINED) & (table["matrix"] != "BA")]
    if untrained.empty:
        return
    zero = f"{' or '.join(untrained['matrix'].unique())} is all zero, as it is before the first step"
    updates = table[table["matrix"] == "BA"]
    if (updates["flag"] == "").any():
        idle = untrained["module"].unique()
        yield Note(WARNING, f"{listed(idle)} {'are' if len(idle) > 1 else 'is'} untrained, unlike the rest: {zero}")
    else:
        rest = "" if (updates["flag"] == UNTRAINED).all() else "rest of the "
        yield Note(INFO, f"The {rest}adapter is untrained: {zero}")


def _about_memory(adapter: AdapterIndex, non_finite: pd.DataFrame) -> Iterator[Note]:
    """Whether a kernel that takes the raw pointer would see other values than indexing gives."""
    records = adapter.checkpoint.records
    stacks = [module for module in adapter.modules if module.kind in (STACKED, FUSED)]
    strided: dict[str, list[str]] = {}
    for key in (module.keys[role] for module in stacks for role in "ABW" if role in module.keys):
        if not records[key].is_contiguous:
            strided.setdefault(classify(records[key].shape, records[key].strides), []).append(key)
    for verdict, keys in strided.items():
        yield Note(
            WARNING,
            f"{listed(keys)} {'is' if len(keys) == 1 else 'are each'} {_VIEWS[verdict]}: C code that takes its pointer "
            "reads other values than indexing gives. Call .contiguous() first",
        )
    bad = [key for key in non_finite["key"].unique() if key]
    if bad and stacks and all(records[key].is_contiguous for key in bad):
        subject = f"{bad[0]} is" if len(bad) == 1 else f"All {len(bad):,} tensors with non-finite values are"
        yield Note(INFO, f"{subject} contiguous, so memory layout is not to blame: the bad values are in the data")


def _about_settings(adapter: AdapterIndex) -> Iterator[Note]:
    if adapter.is_plain:
        checkpoint, keys = adapter.checkpoint, [module.keys["W"] for module in adapter.modules]
        if packed := [key for key in keys if key in checkpoint.quantized and checkpoint.quantized[key].refusal]:
            yield Note(WARNING, f"{listed(packed)} cannot be dequantized, so the figures are of the stored elements")
        if hollow := [key for key in keys if not (checkpoint.records[key].blob and checkpoint.records[key].numel)]:
            yield Note(WARNING, f"There are no values in {listed(hollow)}: empty, or on the meta device")
        return
    usable = [module for module in adapter.modules if not module.problem]
    yield from rank_notes(adapter, WARNING)
    if unsplit := [module.name for module in usable if may_hold_experts(module)]:
        yield Note(WARNING, f"{listed(unsplit)} may hold fused experts, but nothing says how many. Pass experts=")
    if adapter.config.changes_formula:
        yield Note(INFO, "This variant's update is not a multiple of BA. The figures are of the plain product")
    elif unknown := sum(module.scale is None for module in usable):
        which = "" if unknown == len(usable) else f" for {counted(unknown, 'pair')}"
        yield Note(INFO, f"No config or alpha{which}: scale unknown, so the norms of BA are unscaled")

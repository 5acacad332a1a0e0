"""Measuring every expert of an adapter, into one frame."""

from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
import pandas as pd

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.core.tasks import Progress, run_tasks
from ckpt_widgets.lora.reading.adapter import AdapterIndex
from ckpt_widgets.lora.reading.layout import Views
from ckpt_widgets.lora.reading.modules import DENSE, INFO, Module, Note
from ckpt_widgets.lora.reading.plain import weight_view
from ckpt_widgets.lora.scanning.assumptions import layout_assumptions
from ckpt_widgets.lora.scanning.flags import flag_experts
from ckpt_widgets.lora.scanning.measure import COUNTS, FIGURES, Batch, measure
from ckpt_widgets.lora.scanning.summary import summarize

_TASK_BYTES = 64 * 2**20
_PUBLIC_COLUMNS = ["module", "matrix", "expert", *FIGURES, "rank", "scale", "key", "flag"]


@dataclass(frozen=True)
class ExpertScan:
    adapter: AdapterIndex
    table: pd.DataFrame  # the frame with plain number columns, `owner` (a position in adapter.modules) and `ratio`

    @cached_property
    def frame(self) -> pd.DataFrame:
        return self.table[_PUBLIC_COLUMNS].astype(dict.fromkeys(("expert", *COUNTS, "rank"), "Int64"))

    @cached_property
    def findings(self) -> list[Note]:
        return summarize(self.adapter, self.table)

    @property
    def notes(self) -> list[Note]:
        """The findings, then the column order that they rest on, if any do."""
        assumed = layout_assumptions(self.adapter)
        return [*self.findings, Note(INFO, assumed.text)] if "order" in assumed.choices else self.findings


def scan_experts(
    adapter: AdapterIndex, *, executor: Executor | None = None, progress: Progress | None = None
) -> ExpertScan:
    modules = adapter.modules
    if not modules:
        method = adapter.variants[0].method if adapter.variants else adapter.config.method
        cause = f"is a {method} adapter, with no LoRA factors" if method != "LORA" else "has no LoRA factors or experts"
        raise CheckpointError(
            f"{adapter.checkpoint.name} {cause}: no key is like lora_A, lora_down, gate_lora_a or experts.0.w1. If "
            "they are in another group, pass Checkpoint(source, group=...); for other tensors use Checkpoint.stats()."
        )
    starts = np.cumsum([0, *(module.count for module in modules)])
    views = [views_of(adapter, module) for module in modules]
    figures = {role: np.full((starts[-1], len(FIGURES)), np.nan) for role in modules[0].roles}
    members, batches = _plan(modules, views)
    with closing(run_tasks(measure, batches, executor)) as results:
        for done, (position, measured) in enumerate(results, 1):
            cells = np.concatenate([np.arange(starts[index], starts[index + 1]) for index in members[position]])
            for role, array in measured.items():
                figures[role][cells[: len(array)]] = array
            if progress:
                progress(done, len(batches))
    table = pd.concat([_role_table(adapter, views, role, array) for role, array in figures.items()], ignore_index=True)
    table["flag"], table["ratio"] = flag_experts(table)
    return ExpertScan(adapter, _in_reading_order(table))


def views_of(adapter: AdapterIndex, module: Module) -> Views:
    return weight_view(adapter.checkpoint, module) if adapter.is_plain else module.views


def _plan(modules: list[Module], views: list[Views]) -> tuple[list[list[int]], list[Batch]]:
    """Gather modules of equal shapes into tasks. The first list has each task's modules."""
    open_tasks: dict[object, list[int]] = {}
    members: list[list[int]] = []
    for index, (module, own) in enumerate(zip(modules, views, strict=True)):
        if not own:
            continue
        # A faulty stack's factors may differ in length, so it shares its task with no other.
        likeness = index if module.problem else tuple((role, view.dtype, view.shape) for role, view in own.items())
        task = open_tasks.get(likeness)
        if task is None or len(task) * sum(view.nbytes for view in own.values()) >= _TASK_BYTES:
            task = open_tasks[likeness] = []
            members.append(task)
        task.append(index)
    has_update = [len(views[task[0]]) == 2 and not modules[task[0]].problem for task in members]
    return members, [Batch([views[i] for i in task], both) for task, both in zip(members, has_update, strict=True)]


def _role_table(adapter: AdapterIndex, views: list[Views], role: str, figures: np.ndarray) -> pd.DataFrame:
    modules = adapter.modules
    owner = np.repeat(np.arange(len(modules)), [module.count for module in modules])
    is_mica = adapter.config.values.get("init_lora_weights") == "mica"
    each = pd.DataFrame(
        {
            "module": pd.Series([module.name for module in modules], dtype=object),
            "expert": [np.nan if module.kind == DENSE else module.first_expert for module in modules],
            "rank": [module.ranks.get(role, module.rank) or np.nan for module in modules],
            "scale": np.array([module.scale for module in modules], float),
            "key": pd.Series([module.keys.get(role, "") for module in modules], dtype=object),
            "elements": [_elements(own, role) for own in views],
            "starts_at_zero": [role == ("A" if module.is_embedding or is_mica else "B") for module in modules],
            "is_incomplete": [role == "BA" and bool(module.problem) for module in modules],
        }
    )
    table = each.iloc[owner].reset_index(drop=True)
    table["expert"] += table.groupby(owner).cumcount()
    table[list(FIGURES)] = figures
    if role == "BA":
        table["norm"] *= table["scale"].abs().fillna(1)
    else:
        table["is_incomplete"] = table["zero"].isna()
    return table.assign(matrix=pd.Series(role, table.index, object), owner=owner, cell=table.index)


def _elements(views: Views, role: str) -> int:
    if role == "BA" and len(views) == 2:
        return prod(views["A"].shape[2:]) * views["B"].shape[1]
    return prod(views[role].shape[1:]) if role in views else 1


def _in_reading_order(table: pd.DataFrame) -> pd.DataFrame:
    """Layers in numeric order, which a sorted file loses; within a layer, the file's order."""
    codes, modules = pd.factorize(table["module"])
    layers = [natural_order(name)[:-1] for name in modules]
    places = np.argsort(sorted(range(len(modules)), key=layers.__getitem__))
    order = np.lexsort((table["expert"], pd.factorize(table["matrix"])[0], places[codes]))
    return table.iloc[order].reset_index(drop=True)

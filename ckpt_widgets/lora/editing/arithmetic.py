"""Adapters whose updates follow from other adapters': a weighted sum, or the nearest of another rank."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ckpt_widgets.core.dtypes import NUMPY, is_floating
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.lora.editing.draft import Draft, in_memory, with_factors
from ckpt_widgets.lora.editing.low_rank import of_product, relative_error
from ckpt_widgets.lora.editing.styles import parts_of
from ckpt_widgets.lora.reading.config import AdapterConfig
from ckpt_widgets.lora.reading.modules import Module
from ckpt_widgets.model.names.adapters import is_base_weight, key_in_base, unwrap
from ckpt_widgets.model.ties import differ

Term = tuple[Module, float]  # a module, and its adapter's weight in the sum


def resized(name: str, draft: Draft, rank: int) -> tuple[Draft, dict[str, float]]:
    """The draft at that rank, and by each module's path the error as a share of its update's norm."""
    modules, errors = [], {}
    for module in draft.modules:
        a, b = (_values(module, role, "float64") for role in "AB")
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise CheckpointError(
                f"{name} cannot be resized: {module.name} holds NaN or infinity. Zero it with without()."
            )
        spectra = [
            of_product(b[at].reshape(b.shape[1], -1), a[at].reshape(a.shape[1], -1)) for at in range(module.count)
        ]
        lefts, rights = zip(*(spectrum.factors(rank) for spectrum in spectra), strict=True)
        dtype = _wide_dtype([module])
        a = np.stack(rights).reshape(module.count, rank, *a.shape[2:]).astype(dtype)
        b = np.stack(lefts).reshape(*b.shape[:2], rank, *b.shape[3:]).astype(dtype)
        modules.append(with_factors(module, in_memory(a), in_memory(b), module.scale))
        errors[module.path] = relative_error(spectra, rank)
    return replace(draft, modules=modules), errors


def combined(names: Sequence[str], drafts: Sequence[Draft], weights: Sequence[float]) -> Draft:
    """The factors stand side by side, so the ranks add up and nothing is lost."""
    terms: dict[tuple[str, str, str], list[Term]] = {}
    for name, draft, weight in zip(names, drafts, weights, strict=True):
        if any(module.keys.keys() & {"magnitude", "bias"} for module in draft.modules):
            raise CheckpointError(
                f"{name} cannot be combined: it has DoRA or a bias, and those do not add up. Merge in turn."
            )
        for module, (part, path) in zip(draft.modules, parts_of(draft), strict=True):
            terms.setdefault((part, unwrap(path)[0].replace(".", "_"), module.parameter), []).append((module, weight))
    with_fused = [draft.settings for draft in drafts if any(module.is_peft_fused for module in draft.modules)]
    if len({AdapterConfig(each, "", is_peft=True).takes_experts_inputs_first for each in with_fused}) > 1:
        raise CheckpointError(
            f"{listed(names)} cannot be combined: PEFT turned its fused updates round in 0.19, and they come from "
            "both sides of that. Load and save the older ones with today's PEFT."
        )
    settings = {**drafts[0].settings, **(with_fused[0] if with_fused else {}), "use_rslora": False}
    modules = [_sum_of(names, own) for own in terms.values()]
    return Draft(modules, _summed_tensors(names, drafts, weights), settings, drafts[0].origin)


def _sum_of(names: Sequence[str], terms: list[Term]) -> Module:
    modules = [module for module, _ in terms]
    sides = {(each.count, each.is_embedding, each.views["A"].shape[2:], each.views["B"].shape[1]) for each in modules}
    if len(sides) > 1:
        raise CheckpointError(
            f"{listed(names)} cannot be combined: {modules[0].name} differs in shape. They are for different bases."
        )
    dtype = _wide_dtype(modules)
    a = np.concatenate([_values(module, "A", dtype) for module in modules], axis=1)
    b = np.concatenate(
        [_values(module, "B", dtype) * (weight * (module.scale or 0)) for module, weight in terms], axis=2
    )
    return with_factors(modules[0], in_memory(a), in_memory(b), 1.0)


def _summed_tensors(names: Sequence[str], drafts: Sequence[Draft], weights: Sequence[float]) -> Tensors:
    """A whole tensor is the base's plus an update, so the base cancels only in a mean of all of them."""
    frozen = _frozen_tensors(names, drafts)
    trained = [{key: record for key, record in each.others.items() if key not in frozen} for each in drafts]
    tables = [{key_in_base(key): record for key, record in each.items()} for each in trained]
    if not any(tables):
        return frozen
    outlines = [{key: record.shape for key, record in table.items()} for table in tables]
    if any(outline != outlines[0] for outline in outlines) or not np.isclose(sum(weights), 1):
        raise CheckpointError(
            f"{listed(names)} cannot be combined: {listed(next(filter(None, tables)))} is held whole, which can be "
            "summed only if every adapter holds it and the weights add up to 1. Drop it with a rule, or merge first."
        )
    summed = {}
    for key, (plain, first) in zip(trained[0], tables[0].items(), strict=True):
        total = sum(
            weight * read_array(table[plain]).astype(np.float64) for table, weight in zip(tables, weights, strict=True)
        )
        summed[key] = in_memory(np.asarray(total).astype(NUMPY[first.dtype])) if is_floating(first.dtype) else first
    return frozen | summed


def _frozen_tensors(names: Sequence[str], drafts: Sequence[Draft]) -> Tensors:
    frozen: Tensors = {}
    for key, record in (item for draft in drafts for item in draft.others.items()):
        if is_base_weight(key) and differ(frozen.setdefault(key, record), record):
            raise CheckpointError(f"{listed(names)} cannot be combined: {key} differs. They are for different bases.")
    return frozen


def _values(module: Module, role: str, dtype: str) -> np.ndarray:
    return read_array(module.views[role]).astype(dtype)


def _wide_dtype(modules: list[Module]) -> str:
    return "float64" if any(view.dtype == "float64" for each in modules for view in each.views.values()) else "float32"

"""Repairing chosen experts or modules: zeroing them, or taking them from another step."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from ckpt_widgets.core.computed.joins import stacked
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.keys import format_ranges
from ckpt_widgets.lora.editing.draft import Draft, zeros_like
from ckpt_widgets.lora.reading.modules import DENSE, Module
from ckpt_widgets.model.names.adapters import is_base_weight, key_in_base
from ckpt_widgets.model.names.pipeline_parts import is_flattened

Choice = Mapping[str, Collection[int]]  # by a module's path, its experts; a dense module is its own expert 0


def left_out(name: str, draft: Draft, experts: Iterable[int] | None, modules: Iterable[str] | None) -> Draft:
    """Without these experts in these modules. A module is named by its row in the table, or by whole segments of it."""
    found, whole = draft.modules, []
    if modules is not None:
        wanted = [modules] if isinstance(modules, str) else list(modules)
        found = [module for module in found if any(_is_named(module, each) for each in wanted)]
        trained = [key for key in draft.whole_keys if not is_base_weight(key)]
        whole = [key for key in trained if experts is None and any(_has_segments(key, each) for each in wanted)]
        for each in wanted:
            if not any(_is_named(module, each) for module in found) and not any(_has_segments(k, each) for k in whole):
                raise CheckpointError(f"{name} has no module {each!r}. The names are in adapter.modules.")
    choice = {module.path: module.experts for module in found} if experts is None else _experts_in(name, found, experts)
    return _without_tensors(repaired(name, draft, choice), whole)


def _without_tensors(draft: Draft, keys: list[str]) -> Draft:
    """The base's own tensors then stay. PEFT wants every tensor of a module that it is told to save."""
    others = {key: record for key, record in draft.others.items() if key not in keys}
    settings = dict(draft.settings)
    if keys and (names := settings.get("modules_to_save")):
        saved = (key_in_base(key) for key in others if any(f"{name}." in key for name in names))
        settings["modules_to_save"] = sorted({key.rpartition(".")[0] for key in saved}) or None
    return replace(draft, others=others, settings=settings)


def _experts_in(name: str, found: list[Module], experts: Iterable[int]) -> Choice:
    numbers = {int(experts)} if isinstance(experts, int | np.integer) else set(map(int, experts))
    found = [module for module in found if module.kind != DENSE]
    present = {number for module in found for number in module.experts}
    if numbers - present:
        has = f"Its experts are {format_ranges(present)}" if present else "It has no experts; name modules= instead"
        raise CheckpointError(f"{name} has no expert {format_ranges(numbers - present)}. {has}.")
    return {module.path: numbers.intersection(module.experts) for module in found}


def repaired(name: str, draft: Draft, choice: Choice, donor: Draft | None = None) -> Draft:
    """The chosen experts become the donor's, or zero. Both factors are zeroed, as 0 times NaN is NaN."""
    donated = {module.path: module for module in donor.modules} if donor else {}
    modules, others = [], dict(draft.others)
    for module in draft.modules:
        chosen = choice.get(module.path, ())
        extras = [module.keys[role] for role in ("magnitude", "bias") if role in module.keys]
        if not chosen:
            modules.append(module)
        elif donor:
            theirs = _counterpart(name, module, donated.get(module.path), is_whole=len(chosen) == module.count)
            modules.append(_spliced(module, chosen, theirs))
            others |= {key: donor.others[key] for key in extras}
        elif "magnitude" in module.keys:  # DoRA changes a weight even when BA is zero, so the module has to go
            others = {key: record for key, record in others.items() if key not in extras}
        else:
            modules.append(_spliced(module, chosen, None))
            others |= {key: zeros_like(others[key]) for key in extras}
    return replace(draft, modules=modules, others=others)


def _is_named(module: Module, name: str) -> bool:
    if is_flattened(module.path):
        return f"_{name.replace('.', '_')}_" in f"_{module.path}_"
    return _has_segments(module.name, name) or _has_segments(module.path, name)


def _has_segments(path: str, segments: str) -> bool:
    return f".{segments}." in f".{path}."


def _counterpart(name: str, module: Module, theirs: Module | None, *, is_whole: bool) -> Module:
    def outline(each: Module) -> object:
        return [(view.shape, view.dtype) for view in each.views.values()], each.keys.keys(), each.scale, each.shared

    if theirs is None or outline(theirs) != outline(module):
        cause = "lacks it" if theirs is None else "has another shape, dtype or scale there"
        raise CheckpointError(
            f"{name}: {module.name} cannot be replaced, as the other adapter {cause}. Use a step of the same run."
        )
    if module.shared and not is_whole:
        raise CheckpointError(
            f"{name}: all experts of {module.name} share {module.shared}, so some cannot come from another step. "
            "Take the whole module, or zero those experts."
        )
    return theirs


def _spliced(module: Module, chosen: Collection[int], donor: Module | None) -> Module:
    views = {}
    for role, view in module.views.items():
        other = donor.views[role] if donor else zeros_like(view)
        if len(chosen) == module.count:
            views[role] = other
        elif module.shared == role:
            views[role] = view
        else:
            sources = (other if expert in chosen else view for expert in module.experts)
            views[role] = stacked([source.select(0, place) for place, source in enumerate(sources)])
    return replace(module, views=views)

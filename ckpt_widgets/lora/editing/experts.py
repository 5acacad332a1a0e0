"""Repairing chosen experts or modules: zeroing them, or taking them from another step."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from ckpt_widgets.core.computed.joins import stacked
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.keys import format_ranges
from ckpt_widgets.lora.editing.draft import Draft, zeros_like
from ckpt_widgets.lora.reading.modules import DENSE, Module

Choice = Mapping[str, Collection[int]]  # by a module's path, its experts; a dense module is its own expert 0


def choose(name: str, draft: Draft, experts: Iterable[int] | None, modules: Iterable[str] | None) -> Choice:
    """These experts in these modules. A module is named by its row in the table, or by whole segments of that."""
    found = draft.modules
    if modules is not None:
        wanted = [modules] if isinstance(modules, str) else list(modules)
        found = [module for module in found if any(_is_named(module, each) for each in wanted)]
        if absent := [each for each in wanted if not any(_is_named(module, each) for module in found)]:
            raise CheckpointError(f"{name} has no module {absent[0]!r}. The names are in lora_experts(adapter).")
    if experts is None:
        return {module.path: module.experts for module in found}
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
    return any(f".{name}." in f".{spelling}." for spelling in (module.name, module.path))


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

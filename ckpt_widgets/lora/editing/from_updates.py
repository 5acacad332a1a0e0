"""From updates of a model's weights to the modules of an adapter for it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.computed.joins import reshaped
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.lora.editing.draft import VERSION_BY_ORIENTATION, Draft, in_memory, with_factors
from ckpt_widgets.lora.editing.low_rank import Spectrum, of_difference
from ckpt_widgets.lora.merging.fit import fit_adapter
from ckpt_widgets.lora.merging.placing import OK
from ckpt_widgets.lora.reading.adapter import parameter_order, read_adapter
from ckpt_widgets.lora.reading.modules import DENSE, FUSED, STACKED, Module
from ckpt_widgets.model.config import config_of
from ckpt_widgets.model.library import Loaded
from ckpt_widgets.model.names.adapters import PEFT_PREFIX, is_numbered_expert
from ckpt_widgets.model.names.words import names_experts, weight_path
from ckpt_widgets.model.orientation import experts_put_inputs_first, is_lookup, is_stored_as_conv1d
from ckpt_widgets.model.ties import heads
from ckpt_widgets.plan.warning import warn_caller


class Update(NamedTuple):
    """`scale * left @ right` for each matrix of a weight, the way round that the weight is stored."""

    left: TensorRecord  # [experts, rows, rank]; a matrix or a convolution is one expert
    right: TensorRecord  # [experts, rank, columns, ...]
    scale: float
    is_stack: bool = False
    extras: Mapping[str, TensorRecord] = {}  # DoRA's magnitude and the bias of B, by role


def is_stack(key: str, shape: tuple[int, ...]) -> bool:
    """Three axes are a stack of experts, except in the weight of a Conv1d."""
    return len(shape) == 3 and (names_experts(weight_path(key)) or weight_path(key) == key)


def spectra_of(after: TensorRecord, before: TensorRecord, rank: int, *, is_stack: bool) -> list[Spectrum]:
    if not is_stack:
        return [of_difference(after, before, rank)]
    return [of_difference(after.select(0, at), before.select(0, at), rank) for at in range(after.shape[0])]


def update_of(spectra: list[Spectrum], like: TensorRecord, rank: int, scale: float, *, is_stack: bool) -> Update:
    lefts, rights = zip(*(spectrum.factors(rank, scale) for spectrum in spectra), strict=True)
    right = np.stack(rights).reshape(len(spectra), rank, *like.shape[1 + is_stack :])
    dtype = "float64" if like.dtype == "float64" else "float32"
    return Update(in_memory(np.stack(lefts).astype(dtype)), in_memory(right.astype(dtype)), scale, is_stack)


def draft_for(
    model: Checkpoint,
    updates: Mapping[str, Update],
    whole: Tensors,
    settings: Mapping[str, Any],
    prefix: str = PEFT_PREFIX,
) -> tuple[Draft, dict[str, str]]:
    """The adapter, and the weight of each module's path. It is fitted to the model, to see that it reads as meant."""
    ways = {key: is_inputs_first(key, update, model) for key, update in updates.items()}
    has_conv1d = any(is_stored_as_conv1d(key, model.records, config_of(model)) for key in updates)
    settings = {**settings, "fan_in_fan_out": has_conv1d, "peft_version": VERSION_BY_ORIENTATION["standard"]}
    parameters = _parameters(updates)
    modules: dict[str, Module] = {}
    others: Tensors = {}
    for key, update in updates.items():
        modules[key] = _module(key, update, prefix, parameters, is_turned=ways[key], is_table=_is_table(key, model))
        others |= {modules[key].keys[role]: record for role, record in update.extras.items()}
    adapted = {weight_path(key) for key in updates}
    for key, record in whole.items():
        module, _, leaf = key.rpartition(".")
        wrappers = (module in adapted) + len(parameters.get(module, ()))
        others[prefix + (f"{module}{'.base_layer' * wrappers}.{leaf}" if wrappers else key)] = record
    draft = Draft(list(modules.values()), others, settings)
    _check_fit(draft, model, ways)
    return draft, {module.path: key for key, module in modules.items()}


def warn_of_reworked(loaded: Loaded | None, keys: Iterable[str]) -> None:
    """PEFT joins the factors of experts by itself, and no others."""
    if lost := [key for key in keys if loaded and key in loaded.reworked and not is_numbered_expert(key)]:
        warn_caller(
            f"transformers joins, cuts or transposes {listed(lost)} as it loads them, so PEFT may not find their "
            "layers. For PEFT, give the loaded model in place of its files."
        )


def _is_table(key: str, model: Checkpoint) -> bool:
    is_matrix = len(model.records[key].shape) == 2 and key.endswith(".weight")
    return is_matrix and is_lookup(key, model.records) and not heads([key])


def is_inputs_first(key: str, update: Update, model: Checkpoint) -> bool:
    record, config = model.records[key], config_of(model)
    if update.is_stack:
        return weight_path(key) == key and experts_put_inputs_first(key, model.records, config)
    is_linear_turned = record.backend == "paddle" or bool(is_stored_as_conv1d(key, model.records, config))
    return len(record.shape) == 2 and (is_linear_turned or _is_table(key, model))


def _parameters(updates: Mapping[str, Update]) -> dict[str, list[str]]:
    """The bare parameters of each module, from PEFT's outermost wrapper in."""
    found: dict[str, list[str]] = {}
    for key in updates:
        if weight_path(key) == key and "." in key and not key.endswith(".in_proj_weight"):
            module, _, name = key.rpartition(".")
            found.setdefault(module, []).append(name)
    return {
        module: sorted(names, key=lambda name: (parameter_order(name), name))[::-1] for module, names in found.items()
    }


def _module(
    key: str, update: Update, prefix: str, parameters: dict[str, list[str]], *, is_turned: bool, is_table: bool
) -> Module:
    owner, _, name = key.rpartition(".")
    parameter = name if name in parameters.get(owner, ()) else ""
    path = weight_path(key).removesuffix(".in_proj_weight")
    if parameter:
        path = owner + ".base_layer" * parameters[owner].index(name)
    path = prefix + path
    keys = {role: f"{path}.lora_embedding_{role}" if is_table else f"{path}.lora_{role}.weight" for role in "AB"}
    names = {"magnitude": f"{path}.lora_magnitude_vector", "bias": f"{path}.lora_B.bias"}
    keys |= {role: names[role] for role in update.extras}
    kind = DENSE if not update.is_stack else FUSED if parameter else STACKED
    module = Module(path, weight_path(key), kind, keys, count=update.left.shape[0])
    a, b = (
        (update.left.permute((0, 2, 1)), update.right.permute((0, 2, 1))) if is_turned else (update.right, update.left)
    )
    b = reshaped(b, (*b.shape[:3], *(1 for _ in a.shape[3:])))
    return replace(with_factors(module, a, b, update.scale), parameter=parameter, is_embedding=is_table)


def _check_fit(draft: Draft, model: Checkpoint, ways: dict[str, bool]) -> None:
    fit = fit_adapter(read_adapter(Checkpoint(draft.contents("The new adapter")), base=model), model)
    causes = list(fit.errors)
    for placement in (each for each in fit.placements if each.status == OK):
        key = placement.weights[0].pieces[0].key
        if placement.ways != {ways.get(key)}:
            causes.append(f"the update of {key} would be read the other way round")
    if causes:
        raise CheckpointError(
            f"No adapter can be written for {model.name}: {'; '.join(causes)}. Keep the merged model instead."
        )

"""`combine`: a weighted sum of checkpoints, for the mean of the last steps, model soups and task arithmetic."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.computed.sums import weighted_sum
from ckpt_widgets.core.errors import CheckpointError, CheckpointWarning
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE
from ckpt_widgets.model.names.roles import is_recomputed
from ckpt_widgets.model.quantization.weight import is_real
from ckpt_widgets.model.ties import differ, implied_keys, shared_storage


class Combination(Checkpoint):
    """It remembers its terms, so that the editor can write the call again."""

    sources: list[Checkpoint]
    weights: list[float]


def combine(sources: Iterable[Any], weights: Iterable[float] | None = None) -> Checkpoint:
    """The weighted sum of the sources, by default their mean. No value is read until the result's is.

    Sums are taken in float32, and rounded once to the first source's dtypes. That source also gives the integers,
    the masks, the config and the other files.
    """
    if isinstance(sources, str | bytes | os.PathLike | Mapping) or not isinstance(sources, Iterable):
        raise CheckpointError('combine takes a list of sources, as in combine(["step-100", "step-200"]).')
    models = [as_checkpoint(source) for source in sources]
    factors = _checked_weights(weights, len(models))
    first, labels = models[0], [f"source {number} ({model.name})" for number, model in enumerate(models, 1)]
    for model, label in zip(models, labels, strict=True):
        _check_whole_and_plain(model, label)
    sides = [first.records]
    sides += [_like(first, model, label) for model, label in zip(models[1:], labels[1:], strict=True)]
    problems = list(first.problems)
    if ADAPTER_CONFIG_FILE in first.contents.sidecars:
        problems.append(
            f"{first.name} is an adapter, and a sum of factors is not the sum of their products. For that, use "
            "Adapter.combine."
        )
        warnings.warn(problems[-1], CheckpointWarning, stacklevel=2)

    records: Tensors = {}
    ties = shared_storage(first.records)
    for key, record in first.records.items():
        if key in ties and not any(differ(side[key], side[ties[key]]) for side in sides):
            records[key] = records[ties[key]]
        elif _kind(record) != "other" and not is_recomputed(key, record.shape):
            records[key] = weighted_sum(key, [side[key] for side in sides], factors)
        else:
            records[key] = record
    name = f"{first.name} and {len(models) - 1:,} more, combined" if len(models) > 1 else f"{first.name}, scaled"
    groups = {first.group: records}
    # Its own stamp, or it would compare equal to the first source.
    contents = replace(first.contents, groups=groups, name=name, problems=problems, stamps=[object()])
    contents.made_of = tuple(each for model in models for each in (*model.contents.made_of, model.records))
    combination = Combination(contents)
    combination.sources, combination.weights = models, list(factors)
    return combination


def _checked_weights(weights: Iterable[float] | None, count: int) -> Sequence[float]:
    if not count:
        raise CheckpointError("combine needs at least one source, and the list is empty.")
    if weights is None:
        return [1 / count] * count
    try:
        factors = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        factors = [math.nan]
    if isinstance(weights, str | Mapping) or not all(map(math.isfinite, factors)):
        raise CheckpointError(f"weights must be a list of finite numbers, as in [1, 1, -1], not {weights!r:.80}.")
    if len(factors) != count:
        raise CheckpointError(
            f"combine has {counted(count, 'source')} and {counted(len(factors), 'weight')}. Give one each."
        )
    return factors


def _check_whole_and_plain(model: Checkpoint, label: str) -> None:
    if model.contents.gaps:
        raise CheckpointError(f"Cannot combine {label}, which is incomplete. {listed(model.contents.gaps)}")
    if model.quantized:
        raise CheckpointError(
            f"Cannot combine {label}: {listed(model.quantized)} is quantized, and codes do not add up. "
            'Pass Converter(source, rules="^ | dequantize").checkpoint() in its place.'
        )


def _like(first: Checkpoint, model: Checkpoint, label: str) -> Tensors:
    """The model's records under the first's keys. One format stores a tied key where another leaves it out."""
    implied = implied_keys(model, guess_head=True)
    records = model.records | {key: model.records[kept] for key, kept in implied.items()}
    own_implied = implied_keys(first, guess_head=True)
    lacking = [key for key in first.records if key not in records]
    extra = [
        key
        for key, record in model.records.items()
        if key not in first.records
        and (own_implied.get(key) not in records or differ(record, records[own_implied[key]]))
    ]
    if lacking or extra:
        facts = [f"{verb} {listed(keys)}" for verb, keys in (("lacks", lacking), ("has the extra", extra)) if keys]
        raise CheckpointError(
            f"Cannot combine {first.name} with {label}, which {' and '.join(facts)}. "
            "Map its keys with a Converter, and pass that converter's checkpoint()."
        )
    unlike = [
        f"{key} is {records[key].dtype} {list(records[key].shape)}, not {record.dtype} {list(record.shape)}"
        for key, record in first.records.items()
        if records[key].shape != record.shape or _kind(records[key]) != _kind(record)
    ]
    if unlike:
        raise CheckpointError(
            f"Cannot combine {first.name} with {label}, where {listed(unlike)}. Give models of one architecture."
        )
    return records


def _kind(record: TensorRecord) -> str:
    if is_real(record.dtype):
        return "real"
    return "complex" if record.dtype in ("complex64", "complex128") else "other"

"""The commands that write rules or checkpoints: suggest, convert and combine."""

import json
import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import pandas as pd

from ckpt_widgets.analysis import combining
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.cli.sources import rules_of, source_of
from ckpt_widgets.cli.terminal import FOUND, OK, Outcome, name_flags, table
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError, CheckpointWarning
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.export import ExportReport
from ckpt_widgets.plan.plan import REFUSED, Plan


def suggest(options: Namespace) -> Outcome:
    if options.output and options.output.exists() and not options.overwrite:
        raise CheckpointError(f"{options.output} exists. Name another file, or pass --overwrite.")
    converter = _converter(options)
    converter.rules = converter.suggest()
    frame = converter.as_plan().frame
    unmapped = frame.loc[frame["status"].isin(REFUSED), "key"].tolist()
    if unmapped:
        _warn(f"The rules leave {counted(len(unmapped), 'key')} unmapped: {listed(unmapped)}.")
    lines = converter.rules.splitlines()
    if options.output:
        options.output.write_text(converter.rules, encoding="utf-8")
        guesses = sum(rule.check for rule in converter.as_plan().rules.values())
        lines = [f"Saved the rules to {options.output}; {counted(guesses, 'is', 'are')} marked # check."]
    return Outcome(lines, {"rules": converter.rules, "unmapped": unmapped}, status=FOUND if unmapped else OK)


def convert(options: Namespace) -> Outcome:
    converter = _converter(
        options, **{name: getattr(options, name) for name in ("adapter", "adapter_scale", "adapter_untie")}
    )
    plan = converter.as_plan()
    refused = [status for status in REFUSED if plan.counts[status] and not getattr(options, status, None)]
    if refused or options.dry_run:
        for message in converter.warnings:
            _warn(message)
        counts = {status: count for status, count in plan.counts.items() if count}
        lines = table(_folded(plan, REFUSED if refused and not options.dry_run else tuple(counts)))
        lines.append(", ".join(f"{count:,} {status}" for status, count in counts.items()) + ". Nothing was written.")
        lines += [f"Fix the rules, or pass --{status}." for status in refused if status in ("missing", "unexpected")]
        return Outcome(lines, {"counts": counts}, plan.frame, FOUND if refused else OK)
    names = ("overwrite", "max_shard_size", "missing", "unexpected", "dtype", "format")
    chosen = {name: getattr(options, name) for name in names}
    if options.config:
        chosen["config"] = dict(map(_config_field, options.config))
    if options.whole:
        chosen["whole"] = True
    return reported(lambda: converter.export(options.destination, **chosen))


def combine(options: Namespace) -> Outcome:
    others = [Checkpoint(other, options.group, join=options.join) for other in options.others]
    converter = Converter(combining.combine([source_of(options), *others], options.weights))
    chosen = {name: getattr(options, name) for name in ("overwrite", "max_shard_size", "dtype")}
    return reported(lambda: converter.export(options.output, **chosen))


def reported(export: Callable[[], ExportReport]) -> Outcome:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CheckpointWarning)  # the report repeats them
        report = export()
    return Outcome(name_flags(str(report)).split("\n"), asdict(report))


def _converter(options: Namespace, **adapter_options: Any) -> Converter:
    source = source_of(options)
    for problem in source.problems:
        _warn(problem)
    return Converter(source, options.target, rules_of(options), **adapter_options)


def _config_field(text: str) -> tuple[str, object]:
    """The value is JSON where it reads as that, and text otherwise."""
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise CheckpointError(f"--config {text} sets nothing. Write FIELD=VALUE, as in --config num_hidden_layers=6.")
    try:
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name, value


def _folded(plan: Plan, statuses: tuple[str, ...]) -> pd.DataFrame:
    rows = [
        (row.status, row.template, row.count, row.shape, row.target_shape, row.hint)
        for row in plan.folded
        if row.status in statuses
    ]
    return pd.DataFrame(rows, columns=["status", "key", "count", "shape", "target_shape", "hint"])


def _warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=2)

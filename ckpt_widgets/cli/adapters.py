"""The commands that write an adapter: adapter and extract."""

from argparse import Namespace
from dataclasses import replace

from ckpt_widgets.adapter import Adapter
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.cli.converting import reported
from ckpt_widgets.cli.sources import rules_of, source_of
from ckpt_widgets.cli.terminal import Outcome, table
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError


def adapter(options: Namespace) -> Outcome:
    rules = rules_of(options)
    if (rules or options.target) and not options.base:
        raise CheckpointError("Rules and --target are for the adapter's base. Name it with --base.")
    if options.weights and not options.add:
        raise CheckpointError("--weights needs more adapters. Name them with --add.")
    result = Adapter(source_of(options), scale=options.scale)
    if options.without_experts or options.without_modules:
        result = result.without(options.without_experts, modules=options.without_modules)
    if options.add:
        result = Adapter.combine([result, *options.add], options.weights)
    if options.base:
        result = result.through(Converter(options.base, options.target, rules))
    return _saved(result if options.rank is None else result.resize(options.rank), options)


def extract(options: Namespace) -> Outcome:
    tuned = Checkpoint(options.tuned, options.group, join=options.join)
    return _saved(Adapter.extract(source_of(options), tuned, options.rank), options)


def _saved(result: Adapter, options: Namespace) -> Outcome:
    style = None if options.style == "own" else options.style
    outcome = reported(lambda: result.export(options.destination, style, overwrite=options.overwrite))
    errors = table(result.modules) if result.modules["error"].notna().any() else []
    return replace(outcome, lines=[*errors, *outcome.lines], rows=result.modules)

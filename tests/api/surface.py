"""What programs may rely on. `python -m tests.api.surface` records it in released.json, when a release adds to it."""

import argparse
import dataclasses
import inspect
import json
import tempfile
from pathlib import Path

import torch
import traitlets

import ckpt_widgets as cw
from ckpt_widgets.cli.arguments import build_parser

RELEASED = Path(__file__).with_name("released.json")
# For the widgets alone. No page of the manual names them, so they are no promise.
INTERNAL = {"as_plan", "watch", "with_source", "with_target", "alarms", "models", "proven_keys", "stale"}


def parameters(function):
    """As in a `def`: `*` stands before the keyword-only ones, and a default follows `=`."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    words = [str(each) for each in bare]
    keywords = [at for at, each in enumerate(bare) if each.kind == each.KEYWORD_ONLY]
    if keywords and not any(each.kind == each.VAR_POSITIONAL for each in bare):
        words.insert(keywords[0], "*")
    return ", ".join(words)


def own_members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("ckpt_widgets")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names - INTERNAL if not name.startswith("_"))


def describe_class(name, cls):
    found = {}
    for member in own_members(cls):
        value = inspect.getattr_static(cls, member, None)
        if isinstance(value, traitlets.ObserveHandler | traitlets.ValidateHandler):
            continue
        is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
        found[f"{name}.{member}"] = parameters(getattr(cls, member)) if is_method else None
    return found


def describe_names():
    public = {name: getattr(cw, name) for name in cw.__all__}
    for module in (cw.plots, cw.samples):
        public |= {f"{module.__name__.rpartition('.')[2]}.{name}": getattr(module, name) for name in module.__all__}
    found = {}
    for name, value in public.items():
        is_class = inspect.isclass(value) and not issubclass(value, BaseException)
        found[name] = (
            parameters(value.__init__ if is_class else value) if is_class or inspect.isfunction(value) else None
        )
        if is_class:
            found |= describe_class(name, value)
    return found


def describe_results(folder):
    """The columns of each frame, and the members of each report."""
    source, adapter = cw.Checkpoint(cw.samples.transformer()), cw.samples.moe_lora()
    converter, layer = cw.Converter(source), torch.nn.Linear(2, 2)
    verification = cw.Converter(layer, layer).verify(layer, layer, torch.ones(1, 2))
    loaded = cw.load(layer, layer.state_dict())
    frames = {
        "Checkpoint.frame": source.frame,
        "Checkpoint.files": source.files,
        "Checkpoint.stats": source.stats(),
        "Converter.plan": converter.plan,
        "check_dimensions": cw.check_dimensions(adapter),
        "diff": cw.diff(source, source),
        "findings": cw.findings(source),
        "layout_frame": cw.layout_frame(source),
        "lora_experts": cw.lora_experts(adapter),
        "Footprint.frame": cw.Footprint(source).frame,
        "ShapeHistogram.frame": cw.ShapeHistogram(source).frame,
        "ParameterTree.frame": cw.ParameterTree(source).frame,
        "LoraExpertHeatmap.fit": cw.LoraExpertHeatmap(adapter, base=source).fit,
        "Verification.frame": verification.frame,
        "LoadReport.frame": loaded.frame,
        "Footprint.measure": cw.Footprint(layer).measure("int8"),
        "timeline": cw.timeline([layer, layer]),
    }
    reports = {"ExportReport": converter.export(f"{folder}/out.safetensors"), "Verification": verification}
    reports["LoadReport"] = loaded
    found = {name: [f"index {frame.index.name}", *frame.columns] for name, frame in frames.items()}
    return found | {name: own_members(type(report)) for name, report in reports.items()}


def describe_commands():
    (commands,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    return {
        name: [flag for action in command._actions for flag in action.option_strings or [action.dest]]
        for name, command in commands.choices.items()
    }


def describe():
    with tempfile.TemporaryDirectory() as folder:
        return {"names": describe_names(), "results": describe_results(folder), "commands": describe_commands()}


if __name__ == "__main__":
    RELEASED.write_text(json.dumps(describe(), indent=2) + "\n")

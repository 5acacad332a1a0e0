"""A conversion as a cell of Python that repeats it without a widget."""

import os
from collections.abc import Mapping
from typing import Any

from ckpt_widgets.analysis.combining import Combination
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.converter import Converter
from ckpt_widgets.rules import read_rules
from ckpt_widgets.widgets.editor.draft import HOOKS


class _Speller:
    """Models, hooks and subclasses cannot be written out, so they go by their names in the user's notebook."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        self._names = {id(held): name for name, held in reversed(list(names.items())) if not name.startswith("_")}
        self.undefined: list[str] = []

    def name(self, value: object) -> str | None:
        return self._names.get(id(value))

    def spell(self, value: Any, fallback: str) -> str:
        """`fallback` stands for a value that has no name."""
        if isinstance(value, str | int | float | None):
            return repr(value)
        if name := self.name(value):
            return name
        if isinstance(value, os.PathLike):
            return f"Path({os.fspath(value)!r})"
        if isinstance(value, Combination):
            terms = (self.spell(each, f"{fallback}_{number}") for number, each in enumerate(value.sources, 1))
            return f"cw.combine([{', '.join(terms)}], {value.weights!r})"
        if isinstance(value, Checkpoint) and value.contents.files and not value.contents.made_of:
            return f"cw.Checkpoint({value.name!r}, group={value.group!r})"
        if (type(value).__module__, type(value).__name__) == ("torch", "dtype"):
            return repr(str(value).removeprefix("torch."))
        if _is_plain(value):
            return repr(value)
        self.undefined.append(fallback)
        return fallback


def as_python(
    converter: Converter, given: Converter, rules: str, path: str, options: Mapping[str, Any], names: Mapping[str, Any]
) -> str:
    """`given` is the converter that the user made. `converter` differs from it after a change of group or target."""
    speller = _Speller(names)
    if type(converter).__init__ is Converter.__init__:
        making = [_usual_call(converter, speller)]
    else:
        making = _own_call(converter, given, speller)
    export_arguments = [repr(path), *(f"{name}={speller.spell(value, name)}" for name, value in options.items())]
    lines = ["import ckpt_widgets as cw", "", f"rules = {_literal(rules)}"]
    if any("Path(" in line for line in making):
        lines.insert(0, "from pathlib import Path")
    if speller.undefined:
        lines.append(f"# Define first: {', '.join(dict.fromkeys(speller.undefined))}")
    return "\n".join([*lines, *making, f"converter.export({', '.join(export_arguments)})", ""])


def _usual_call(converter: Converter, speller: _Speller) -> str:
    plan, kind = converter.as_plan(), type(converter)
    arguments = [speller.spell(plan.source_object, "source")]
    if plan.target is not None:
        arguments.append(speller.spell(plan.target_object, "target"))
    arguments.append("rules=rules")
    for keyword, field in HOOKS.items():
        hook = getattr(plan.hooks, field)
        if hook is not None and not _is_own_method(hook, converter, keyword):
            arguments.append(f"{keyword}={speller.spell(hook, keyword)}")
    if functions := plan.hooks.functions:
        entries = (f"{name!r}: {speller.spell(function, name)}" for name, function in functions.items())
        arguments.append(f"functions={{{', '.join(entries)}}}")
    for keyword, value in converter.adapter_options.items():
        arguments.append(
            f"{keyword}={speller.spell(read_rules(value) if keyword == 'adapter_rules' else value, keyword)}"
        )
    constructor = "cw.Converter" if kind is Converter else speller.spell(kind, kind.__name__)
    return f"converter = {constructor}({', '.join(arguments)})"


def _own_call(converter: Converter, given: Converter, speller: _Speller) -> list[str]:
    """A subclass with an `__init__` of its own is made as the user made it, and then brought up to date."""
    kind, (positional, keywords) = type(given), given._arguments
    arguments = [speller.spell(value, f"argument_{number}") for number, value in enumerate(positional, 1)]
    arguments += [f"{keyword}={speller.spell(value, keyword)}" for keyword, value in keywords.items()]
    made = f"{speller.spell(kind, kind.__name__)}({', '.join(arguments)})"
    if speller.undefined and (name := speller.name(given)):
        speller.undefined.clear()
        made = name
    plan, first = converter.as_plan(), given.as_plan()
    if plan.source_object is not first.source_object:
        made += f".with_source({speller.spell(plan.source_object, 'source')})"
    if plan.target_object is not first.target_object:
        made += f".with_target({speller.spell(plan.target_object, 'target')})"
    lines = [f"converter = {made}", "converter.rules = rules"]
    for keyword, field in HOOKS.items():
        hook = getattr(plan.hooks, field)
        if keyword in vars(converter) and not _is_own_method(hook, converter, keyword):
            if hook is None or speller.name(hook):
                lines.append(f"converter.{keyword} = {speller.spell(hook, keyword)}")
            elif made != speller.name(given):
                lines.append(f"# Assign converter.{keyword} here, unless {kind.__name__} does so itself.")
    return lines


def _is_own_method(hook: object, converter: Converter, name: str) -> bool:
    return getattr(hook, "__func__", None) is getattr(type(converter), name)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)


def _literal(text: str) -> str:
    """One rule to a line, with every character as it was."""
    escaped = "".join(c if c in "\n\"'" or (c.isprintable() and c != "\\") else repr(c)[1:-1] for c in text)
    if '"""' in escaped or escaped.endswith('"'):
        escaped = escaped.replace('"', '\\"')
    return f'"""\\\n{escaped}"""'

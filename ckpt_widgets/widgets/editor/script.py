"""A conversion as a cell of Python that repeats it without a widget."""

import os
from collections.abc import Mapping
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.converter import Converter, planner_of
from ckpt_widgets.rules.syntax import read_rules

_HOOKS = {"source2target_rule": "rename", "transfer_weight": "transfer"}


def as_python(converter: Converter, rules: str, path: str, options: Mapping[str, Any], names: Mapping[str, Any]) -> str:
    """Models, hooks and subclasses cannot be written out, so they go by their names among the user's `names`."""
    planner = planner_of(converter)
    undefined: list[str] = []

    def name_of(value: object, fallback: str) -> str:
        name = next((name for name, held in list(names.items()) if held is value and not name.startswith("_")), "")
        undefined.extend([] if name else [fallback])
        return name or fallback

    def side(given: object, opened: Checkpoint, fallback: str) -> str:
        if isinstance(given, str | os.PathLike):
            return repr(os.fspath(given))
        is_named = any(held is given and not name.startswith("_") for name, held in list(names.items()))
        if is_named or not opened.contents.files:
            return name_of(given, fallback)
        return f"cw.Checkpoint({opened.name!r}, group={opened.group!r})"

    arguments = [side(planner.source_object, planner.source, "source")]
    if planner.target is not None:
        arguments.append(side(planner.target_object, planner.target, "target"))
    arguments.append("rules=rules")
    for keyword, field in _HOOKS.items():
        hook = getattr(planner.hooks, field)
        if hook is not None and getattr(hook, "__self__", None) is not converter:
            arguments.append(f"{keyword}={name_of(hook, keyword)}")
    if functions := planner.hooks.functions:
        entries = (f"{name!r}: {name_of(function, name)}" for name, function in functions.items())
        arguments.append(f"functions={{{', '.join(entries)}}}")
    for keyword, value in converter._adapter_options.items():
        plain = os.fspath(value) if keyword == "adapter" and isinstance(value, os.PathLike) else value
        plain = read_rules(value) if keyword == "adapter_rules" else plain
        is_literal = keyword != "adapter" or isinstance(plain, str)
        arguments.append(f"{keyword}={repr(plain) if is_literal else name_of(value, keyword)}")
    kind = type(converter)
    constructor = "cw.Converter" if kind is Converter else name_of(kind, kind.__name__)
    export_arguments = [repr(path), *(f"{name}={value!r}" for name, value in options.items())]
    lines = [
        "import ckpt_widgets as cw",
        "",
        f"rules = {_literal(rules)}",
        *([f"# Define first: {', '.join(undefined)}"] if undefined else []),
        f"converter = {constructor}({', '.join(arguments)})",
        f"converter.export({', '.join(export_arguments)})",
    ]
    return "\n".join(lines) + "\n"


def _literal(text: str) -> str:
    """One rule to a line, with every character as it was."""
    escaped = "".join(c if c in "\n\"'" or (c.isprintable() and c != "\\") else repr(c)[1:-1] for c in text)
    if '"""' in escaped or escaped.endswith('"'):
        escaped = escaped.replace('"', '\\"')
    return f'"""\\\n{escaped}"""'

"""Writes js/messages/<panel>.generated.ts from the panels' annotations: for all of them, or for those named.

An `@answers` method gives a request's name, arguments and reply. A trait tagged `sync=True` gives a setting.
"""

import inspect
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Generic, Literal, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict

import numpy as np
import traitlets

import ckpt_widgets.widgets.explorer  # noqa: F401 - defines every panel
from ckpt_widgets.widgets.base import Panel, Table
from ckpt_widgets.widgets.base.view import ViewState

FOLDER = Path(__file__).parents[1] / "js" / "messages"
_SCALARS = {str: "string", int: "number", float: "number", bool: "boolean", NoneType: "null", object: "unknown"}
_TRAITS = {traitlets.Unicode: str, traitlets.Int: int, traitlets.Float: float, traitlets.Bool: bool}


class Translator:
    """Spells Python types as the browser gets them from `wire.encode`, and collects the records that it meets."""

    def __init__(self) -> None:
        self.interfaces: dict[type, str] = {}

    def spell(self, hint: Any) -> str:
        origin, arguments = get_origin(hint) or hint, get_args(hint)
        if hint in _SCALARS:
            return _SCALARS[hint]
        if isinstance(hint, TypeVar):
            return hint.__name__
        if origin is Literal:
            return " | ".join(map(json.dumps, arguments))
        if origin in (Union, UnionType):
            return " | ".join(dict.fromkeys(map(self.spell, arguments)))
        if origin is np.ndarray:
            return "ArrayLike<number>"
        if origin in (list, set, frozenset, Sequence, Table) or (origin is tuple and ... in arguments):
            item = self.spell(arguments[0])
            return f"({item})[]" if " | " in item else f"{item}[]"
        if origin is tuple:
            return f"[{', '.join(map(self.spell, arguments))}]"
        if origin in (dict, Mapping):
            return f"Record<string, {self.spell(arguments[1])}>"
        if is_dataclass(origin) or is_typeddict(origin):
            self._declare(origin)
            return origin.__name__ + (f"<{', '.join(map(self.spell, arguments))}>" if arguments else "")
        if hasattr(origin, "_fields"):  # a NamedTuple travels as a list
            return f"[{', '.join(f'{name}: {self.spell(each)}' for name, each in get_type_hints(origin).items())}]"
        raise TypeError(f"{hint} says too little for a message. Use a dataclass, a TypedDict or Table[Row].")

    def request(self, method: Any) -> str:
        hints = get_type_hints(method)
        params = [
            f"{name}{'' if each.default is each.empty else '?'}: {self.spell(hints[name])}"
            for name, each in list(inspect.signature(method).parameters.items())[1:]
        ]
        listed = f"{{ {'; '.join(params)} }}" if params else "Record<string, never>"
        return f"{{ params: {listed}; reply: {self.spell(hints['return'])} }}"

    def setting(self, trait: Any) -> str:
        if isinstance(trait, traitlets.Enum):
            spelled = " | ".join(map(json.dumps, trait.values or ()))
        else:
            spelled = self.spell(next((kind for base, kind in _TRAITS.items() if isinstance(trait, base)), object))
        return f"{spelled} | null" if trait.allow_none else spelled

    def _declare(self, record: Any) -> None:
        if record in self.interfaces:
            return
        if record.__name__ in [each.__name__ for each in self.interfaces]:
            raise TypeError(f"Two records of one panel are named {record.__name__}. Rename one.")
        self.interfaces[record] = ""  # a record may hold others of its kind
        head, hints = record.__name__, get_type_hints(record)
        if variables := getattr(record, "__parameters__", ()):
            head += f"<{', '.join(map(self.spell, variables))}>"
        for base in vars(record).get("__orig_bases__", ()):
            if get_origin(base) not in (None, Generic):
                head += f" extends {self.spell(base)}"
                hints = {name: hint for name, hint in hints.items() if name not in get_type_hints(get_origin(base))}
        optional = getattr(record, "__optional_keys__", ())
        lines = [f"  {name}{'?' if name in optional else ''}: {self.spell(hint)};\n" for name, hint in hints.items()]
        self.interfaces[record] = f"export interface {head} {{\n{''.join(lines)}}}\n\n"


def generate(panel: type[Panel]) -> str:
    translator = Translator()
    if panel.name == "header":
        translator.spell(ViewState)
    requests = []
    for name, method in inspect.getmembers(panel, lambda member: getattr(member, "answers_requests", False)):
        try:
            requests.append(f'    "{panel.name}.{name}": {translator.request(method)};\n')
        except TypeError as error:
            raise TypeError(f"{panel.__name__}.{name}: {error}") from None
    traits = sorted(panel.class_traits(sync=True).items())
    settings = [f"      {name}: {translator.setting(trait)};\n" for name, trait in traits]
    return (
        f"// Made by scripts/messages.py from {panel.__name__}. Do not edit.\n\n"
        f"{''.join(translator.interfaces.values()) or 'export {};'}declare global {{\n"
        f"  interface KernelRequests {{\n{''.join(requests)}  }}\n"
        f"  interface KernelSettings {{\n    {panel.name}: {{\n{''.join(settings)}    }};\n  }}\n}}\n"
    )


def panels(base: type[Panel] = Panel) -> Iterator[type[Panel]]:
    for panel in base.__subclasses__():
        if "name" in vars(panel) and panel.__module__.startswith("ckpt_widgets."):
            yield panel
        yield from panels(panel)


def file_of(panel: type[Panel]) -> Path:
    return FOLDER / f"{panel.name}.generated.ts"


if __name__ == "__main__":
    for each in panels():
        if each.name in sys.argv[1:] or len(sys.argv) == 1:
            file_of(each).write_text(generate(each), encoding="utf-8")

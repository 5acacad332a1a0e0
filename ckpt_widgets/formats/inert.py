"""What stands in for the classes and objects that a pickle names. Nothing is imported and nothing is called."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

# The only ones that a defaultdict keeps as its factory. A pickle of protocol 2 calls int "long".
FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (list, dict, set, int, float, str)} | {"long": int}


@dataclass(frozen=True)
class Global:
    """The name of a class or function."""

    module: str
    name: str

    @cached_property
    def path(self) -> str:
        return f"{self.module}{':' if '.' in self.name else '.'}{self.name}"

    def __str__(self) -> str:
        return self.path


@dataclass(eq=False, repr=False, slots=True)
class Inert:
    """A call that the pickle asked for, and what it then did to the result."""

    maker: Any
    args: Any = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)
    is_new: bool = False  # the pickle asked for `maker.__new__`, and not for a call

    @property
    def class_name(self) -> str:
        return self.maker.path if isinstance(self.maker, Global) else "object"

    @property
    def attributes(self) -> dict[Any, Any]:
        """The `__dict__` and slots that the object would have had."""
        parts = self.state if isinstance(self.state, tuple) and len(self.state) == 2 else (self.state,)
        tables = [part for part in parts if isinstance(part, dict)] or [{}]
        return tables[0] if len(tables) == 1 else tables[0] | tables[1]

    def __repr__(self) -> str:
        return f"<{self.class_name}>"

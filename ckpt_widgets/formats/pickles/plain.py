"""Stand-ins for the standard library's calls, and which globals a checkpoint usually names."""

import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.inert import FACTORIES, Global, Inert
from ckpt_widgets.formats.pickles.machine import Builder, hashable

_USUAL_MODULES = ("torch.nn.modules.", "torch.jit._pickle.", "numpy.dtypes.", "__torch__.", "pathlib.")
_USUAL_NAMES = {
    *(f"builtins.{name}" for name in ("dict", "list", "tuple", "int", "long", "float", "str", "bool", "object")),
    *("argparse.Namespace", "numpy.ndarray", "numpy.dtype", "torch.Tensor", "torch.nn.parameter.Parameter"),
    *(f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")),
    *(f"ml_dtypes.{name}" for name in ITEMSIZE),
    *(f"numpy.{core}.numeric._frombuffer" for core in ("core", "_core")),
}


def _mapping(pairs: Any) -> dict[Any, Any]:
    return {hashable(key): value for key, value in (pairs.items() if isinstance(pairs, dict) else pairs)}


def _defaultdict(factory: Any = None) -> dict[Any, Any]:
    """It keeps its factory only where that is a plain type."""
    is_plain = isinstance(factory, Global) and factory.module == "builtins" and factory.name in FACTORIES
    return defaultdict(FACTORIES[factory.name]) if is_plain else {}


def _encode(text: Any, encoding: str = "latin1") -> Any:
    return text.encode("latin-1" if encoding == "latin1" else "utf-8") if isinstance(text, str) else text


def _bytes(content: Any = b"", *encoding: Any) -> Any:
    # bytes(n) would allocate n bytes.
    return Inert("bytes", (content,)) if isinstance(content, int) else _encode(content)


def _set(items: Any = ()) -> set[Any]:
    return set(map(hashable, items))


def _reconstructed(cls: Any, _base: Any, state: Any) -> Inert:
    return Inert(cls, (), items=state if isinstance(state, dict) else {}, is_new=True)


BUILDERS: dict[str, Builder] = {
    "collections.OrderedDict": lambda pairs=(): OrderedDict(_mapping(pairs)) if pairs else OrderedDict(),
    "collections.Counter": lambda pairs=(): Counter(_mapping(pairs)),
    "collections.defaultdict": _defaultdict,
    "builtins.set": _set,
    "builtins.frozenset": _set,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.complex": lambda real, imaginary=0: complex(float(real), float(imaginary)),
    "_codecs.encode": _encode,
    "copyreg._reconstructor": _reconstructed,
    "copyreg.__newobj__": lambda cls, *args: Inert(cls, args, is_new=True),
}


def describe_unusual(file: str, named: Iterable[str], usual: Iterable[str]) -> list[str]:
    """A problem that lists the globals that `pickle.load` would import, beyond those of ordinary checkpoints."""
    known = _USUAL_NAMES.union(usual)
    # Protocol 4 follows dots in a name, so a usual module can lead anywhere; `Global` prints those with a colon.
    unusual = [name for name in named if name not in known and (":" in name or not name.startswith(_USUAL_MODULES))]
    if not unusual:
        return []
    # The functions of os pickle under the name of the module that implements them.
    shown = [re.sub(r"^(posix|nt)\.(.*)", r"os.\2 (as \1.\2)", name) for name in unusual]
    return [
        f"{file} names code beyond the usual: {listed(shown, 100)}. None of it was imported or run here, "
        "but pickle.load and torch.load(weights_only=False) would do so."
    ]

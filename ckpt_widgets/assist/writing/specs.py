"""The shapes and dtypes that tensors have between one line and the next, which is what a `where` asks about."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from ckpt_widgets.assist.links import DROP, Link
from ckpt_widgets.assist.shapes.solver import Ops
from ckpt_widgets.rules.ops.base import Cut, Dequantize, Join, OpError, Spec, TensorOp
from ckpt_widgets.rules.ops.parts import Stack, Unstack

NO_SPEC = Spec((), "")


def traits_of(spec: Spec) -> dict[str, int | str]:
    return {"ndim": len(spec.shape), "dtype": spec.dtype}


def specs_made(links: Iterable[Link], specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """For each key that the links make. They are all of one stage, and `specs` holds the keys before it."""
    made: dict[str, Spec] = {}
    for link in links:
        if link.ops != DROP:
            sources = tuple([specs[part[0]] for part in link.sources])
            results = _results(link.ops, sources, len(link.sources[0]), len(link.targets))
            made.update((key, spec) for part, spec in zip(link.targets, results, strict=True) for key in part)
    return made


@lru_cache(maxsize=4096)
def _results(ops: Ops, sources: tuple[Spec, ...], depth: int, count: int) -> tuple[Spec, ...]:
    """A spec for each of `count` parts. One member stands for all of a stack, of which there are `depth`."""
    parts = list(sources)
    try:
        for op in ops:
            if isinstance(op, Stack):
                parts = [op.plan([part] * depth) for part in parts]
            elif isinstance(op, Unstack):
                parts = [part.shaped(part.shape[1:]) for part in parts]
            elif isinstance(op, Join):
                parts = [op.plan(parts)]
            elif isinstance(op, Cut):
                parts = op.plan(parts[0], count)
            elif isinstance(op, TensorOp):
                parts = [op.plan(part) for part in parts]
            elif isinstance(op, Dequantize):
                parts = [part._replace(dtype="float32") for part in parts]
    except OpError:  # the plan of the written rules will show it, and the link is then given up
        pass
    return tuple(parts) if len(parts) == count else (parts[0],) * count

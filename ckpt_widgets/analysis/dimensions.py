"""Tensor shapes against the sizes that the file itself states, in its metadata or its config."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.keys import format_ranges
from ckpt_widgets.model.config_fit.stated_axes import Stated, sized_axes, stated_sizes
from ckpt_widgets.model.templates import fold_all, split_expert


class Check(NamedTuple):
    tensors: str
    total: int  # how many tensors the row stands for
    name: str
    stated: int
    found: int
    ok: bool
    message: str


def size_checks(checkpoint: Checkpoint) -> list[Check]:
    stated = stated_sizes(checkpoint.meta)
    return [*_check_shapes(checkpoint, stated), *_check_experts(checkpoint, stated)]


def _check_shapes(checkpoint: Checkpoint, stated: dict[str, list[Stated]]) -> Iterator[Check]:
    if not stated:
        return
    packed = checkpoint.quantized
    shapes = [packed[key].shape if key in packed else record.shape for key, record in checkpoint.records.items()]
    templates = fold_all(list(checkpoint))
    examples = dict(zip(zip(templates, shapes, strict=True), checkpoint, strict=True))
    for (template, shape), count in Counter(zip(templates, shapes, strict=True)).items():
        if shape is None:
            continue
        tensors = examples[template, shape] if count == 1 else template
        for symbol, axis in sized_axes(template, shape, stated):
            # The nearest of several widths is the one that was meant.
            size = min(stated[symbol], key=lambda each: abs(each.value - shape[axis]))
            is_shared = symbol == "E" and shape[axis] == 1 and "lora" in template
            ok = size.value == shape[axis] or is_shared
            verdict = "shared by all experts" if is_shared else f"{'as' if ok else 'but'} {size.name} is {size.value:,}"
            message = f"Axis {axis} of {list(shape)} is {shape[axis]:,}, {verdict}."
            yield Check(tensors, count, size.name, size.value, shape[axis], ok, message)


def _check_experts(checkpoint: Checkpoint, stated: dict[str, list[Stated]]) -> Iterator[Check]:
    if "E" not in stated:
        return
    experts = stated["E"][0]
    found = [
        number for key in checkpoint if "shared_expert" not in key and (number := split_expert(key)[1]) is not None
    ]
    if numbers := set(found):
        ok = len(numbers) == experts.value == max(numbers) + 1
        link = "as" if ok else "but"
        message = f"The keys number experts {format_ranges(numbers)}, {link} {experts.name} is {experts.value:,}."
        yield Check("experts.#", len(found), experts.name, experts.value, len(numbers), ok, message)
    for chosen in stated.get("K", [])[:1]:
        ok = chosen.value <= experts.value
        message = f"{chosen.name} is {chosen.value:,}, {'within' if ok else 'more than'} the {experts.value:,} experts."
        yield Check("", 0, chosen.name, chosen.value, experts.value, ok, message)

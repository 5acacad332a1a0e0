"""How many elements along each axis share one scale: its cover."""

from functools import lru_cache
from math import prod

from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.quantization.weight import NotUnderstood

_USUAL_BLOCKS = (128, 64, 32, 16, 256)


def cover_of(shape: Shape, counts: Shape, stated: tuple[Shape, ...] = ()) -> Shape:
    """For scales of shape `counts`. `stated` are the blocks that the config allows, over the last axes."""
    if cover := _cover_of(shape, counts, stated):
        return cover
    allowed = "the blocks that the config states" if stated else "one for the tensor, for each row or for each block"
    raise NotUnderstood(f"scales of shape {list(counts)} for values of shape {list(shape)} are not {allowed}")


@lru_cache(maxsize=1024)
def _cover_of(shape: Shape, counts: Shape, stated: tuple[Shape, ...]) -> Shape | None:
    if prod(counts) == 1:
        return shape
    if len(counts) > len(shape) or 0 in counts:
        return None
    counts += (1,) * (len(shape) - len(counts))
    if all(count in (1, size) for size, count in zip(shape, counts, strict=True)):
        is_stated = not stated or any(_fitted(shape, counts, block) for block in stated) or len(shape) > 2
        return tuple(size // count for size, count in zip(shape, counts, strict=True)) if is_stated else None
    if stated:
        covers = {_fitted(shape, counts, block) for block in stated} - {None}
        return covers.pop() if len(covers) == 1 else None
    return _guessed(shape, counts) if len(shape) > 1 else None


def _guessed(shape: Shape, counts: Shape) -> Shape | None:
    """Square blocks, or groups along one axis. The last may be short, so the size does not follow from the count."""
    (height, width), (down, across) = shape[-2:], counts[-2:]
    if height != down and width != across:
        sizes = [*_USUAL_BLOCKS, *([height // down] if height % down == 0 and across > 1 else [])]
        return next((cover for size in sizes if (cover := _fitted(shape, counts, (size, size)))), None)
    length, count = (width, across) if height == down else (height, down)
    sizes = [*_USUAL_BLOCKS, *([length // count] if length % count == 0 else [])]
    covers = {_fitted(shape, counts, (1, size) if height == down else (size, 1)) for size in sizes} - {None}
    return covers.pop() if len(covers) == 1 else None


def _fitted(shape: Shape, counts: Shape, block: Shape) -> Shape | None:
    """The cover, if blocks of this size over the last axes give just these counts."""
    leading = [size if count == 1 else 1 for size, count in zip(shape[: -len(block)], counts, strict=False)]
    cover = tuple(map(min, shape, (*leading, *block)))
    fits = len(block) <= len(shape) and counts == tuple(
        -(-size // step) for size, step in zip(shape, cover, strict=True)
    )
    return cover if fits else None

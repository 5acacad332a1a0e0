"""What the rules did to the weights, as whatever mirrors them needs to know it."""

from collections import Counter
from functools import cached_property

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.export.request import Request
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.rules.ops.base import Op


class Changes:
    def __init__(self, request: Request, source: Checkpoint) -> None:
        self.source, self.target, self.tensors = source, request.target, request.tensors
        self.sources, self._conversion = request.sources, request.conversion

    def ops_of(self, key: str) -> tuple[Op, ...]:
        return () if self._conversion is None else self._conversion.ops_of(key)

    def repeat_on(self, tensors: Tensors) -> Tensors:
        """The same rules on other tensors under the source's keys."""
        return tensors if self._conversion is None else self._conversion.repeat_on(tensors)

    @cached_property
    def altered(self) -> set[str]:
        """The source's keys that are more than renamed: transformed, joined, cut, copied or dropped."""
        uses = Counter(source for sources in self.sources.values() for source in sources)
        with_ops = {source for key, sources in self.sources.items() if self.ops_of(key) for source in sources}
        tied = {self.sources[key][0] for key in self._conversion.tied} if self._conversion else set()
        return with_ops | {key for key in self.source.records if uses[key] != 1 and key not in tied}

    @cached_property
    def is_nothing(self) -> bool:
        return not self.altered and all(sources == (key,) for key, sources in self.sources.items())

    def refusal(self, cause: str, way_out: str = "") -> CheckpointError:
        way_out = f"{way_out} Or leave" if way_out else "Leave"
        return CheckpointError(
            f"{self.source.name} cannot be exported whole: {cause}. {way_out} whole=True out for the weights alone."
        )

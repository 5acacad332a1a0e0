"""What structure has to go on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.contents import Joined, Tensors
from ckpt_widgets.model.config import Config
from ckpt_widgets.model.names.aliases import aliases_of
from ckpt_widgets.model.orientation import framework_puts_inputs_first


@dataclass(frozen=True)
class Call:
    """What one run of a model showed of a layer."""

    time: int  # equal for layers that were given the same input
    kinds: frozenset[str]  # two layers with none in common are unlikely partners
    has_inputs_first: bool | None = None  # for a linear layer


@dataclass
class Side:
    """All that is known of the source or of the target."""

    records: Tensors
    calls: Mapping[str, Call] = field(default_factory=dict)  # by key
    is_ordered: bool = False  # whether the keys are in the model's own order, rather than sorted
    config: Config = field(default_factory=Config)
    joined: Mapping[TensorRecord, Joined] = field(default_factory=dict)  # the tensors that were put together from ranks

    @cached_property
    def aliases(self) -> dict[str, str]:
        return aliases_of(self.records)

    def habit(self, key: str) -> bool:
        """Whether the key's framework stores a linear layer with its inputs first."""
        return framework_puts_inputs_first(self.aliases.get(key, key), self.records[key])


@dataclass
class Problem:
    """The source as the typed rules leave it, and the target."""

    source: Side
    target: Side
    typed: Collection[str] = ()  # the keys that typed rules have touched
    turned: Collection[str] = ()  # those that they have transposed
    is_across_gguf: bool = False

"""What the heatmap reads: a module's matrices, one for each of its experts."""

from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple

from ckpt_widgets.lora.reading.layout import Views
from ckpt_widgets.model.names.adapters import unwrap

DENSE, PER_EXPERT, STACKED, FUSED = "dense", "per-expert", "stacked", "fused"

Level = Literal["error", "warning", "info"]
ERROR: Final = "error"
WARNING: Final = "warning"
INFO: Final = "info"


class Note(NamedTuple):
    level: Level
    text: str


@dataclass(slots=True)
class Module:
    """A pair of factors, or a plain expert weight (the role "W")."""

    path: str  # as the file spells it
    name: str  # its row: without PEFT's wrappers, and with # for an expert's number
    kind: str
    keys: dict[str, str]  # by role
    views: Views = field(default_factory=dict)  # a factor that cannot be read is absent
    first_expert: int = 0
    count: int = 1
    rank: int = 0
    scale: float | None = None
    stated_rank: int | None = None  # by the config
    ranks: dict[str, int] = field(default_factory=dict)  # of each factor
    parameter: str = ""  # the parameter that PEFT adapted, where it is not the module's weight
    former_path: str = ""  # before rules renamed it, which is how the config knows it
    is_embedding: bool = False
    shared: str = ""  # the role of the factor that all experts use
    turned: str = ""  # the roles of the factors that are stored transposed
    problem: str = ""  # why the pair gives no update, in a sentence

    @property
    def experts(self) -> range:
        return range(self.first_expert, self.first_expert + self.count)

    @property
    def is_peft_fused(self) -> bool:
        return self.kind == FUSED and all(self.keys[role].endswith(".weight") for role in self.views)

    def config_paths(self, parameter: str) -> list[str]:
        """The spellings under which the config's patterns may know it."""
        paths = (unwrap(path)[0] for path in filter(None, (self.former_path, self.path)))
        return [f"{path}.{parameter}" if parameter else path for path in paths]

    @property
    def roles(self) -> tuple[str, ...]:
        return ("W",) if "W" in self.keys else ("A", "B", "BA")

"""The tensors as the typed rules leave them, which is where new rules begin."""

from collections.abc import Mapping

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.model.ties import config_ties_head, tie_classes
from ckpt_widgets.plan.plan import FITTING, Plan


class Start:
    def __init__(self, plan: Plan) -> None:
        if plan.target is None:
            raise CheckpointError(
                "Suggestions need a target to aim at. Give the Converter one: Converter(source, target)."
            )
        self.plan = plan
        self.target: Checkpoint = plan.target
        has_hooks = plan.hooks.rename or plan.hooks.transfer
        self.before_hooks = plan.without_hooks() if has_hooks else plan
        self.records: Mapping[str, TensorRecord]
        self.origins: Mapping[str, tuple[str, ...]]  # the stored keys that each is made of
        if plan.rules:
            self.records, self.origins = self.before_hooks.tensors(ties=False), self.before_hooks.origins(ties=False)
        else:
            self.records, self.origins = plan.source.records, {key: (key,) for key in plan.source.records}
        settled = plan.origins((*FITTING, "dropped"), ties=False) if has_hooks else {}
        places = {origin: key for key, origin in settled.items()}
        # The keys that a hook puts in place or drops, each to its name after that.
        self.hooked = {key: places[origin] for key, origin in self.origins.items() if origin in places}

    def ties(self) -> list[list[str]]:
        """The sets of the target's keys that are one tensor."""
        return tie_classes(self.target.records, ties_head=config_ties_head(self.target))

"""NaN and infinity in a step's other groups. A resumed run takes them along, however sound the weights are."""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.model.optimizer import UNKNOWN, optimizer_groups
from ckpt_widgets.runs.measuring import INF, NAN, measure
from ckpt_widgets.runs.steps import Step

Faults = dict[int, str]  # by the position of each step that was read; empty for a sound one


def read_back(steps: Sequence[Step], known: Faults, executor: Executor | None) -> Faults:
    """From the last step back to the first sound one. A moment that is not finite stays so, so that is enough."""
    faults = dict(known)
    for position in reversed(range(len(steps))):
        if position not in faults and steps[position].exists:
            faults[position] = _fault(steps[position].checkpoint, executor)
        if faults.get(position) == "":
            break
    return faults


def other_networks(checkpoint: Checkpoint) -> list[str]:
    """The groups such as an EMA or a discriminator, if the weights are the open one."""
    (main, _), *others = checkpoint.contents.groups.items()
    if checkpoint.group != main:
        return []
    optimizers = optimizer_groups(checkpoint.contents)
    names = (name for name, tensors in others if any(key.endswith(("weight", "kernel")) for key in tensors))
    return [name for name in names if name not in optimizers]


def _fault(checkpoint: Checkpoint, executor: Executor | None) -> str:
    for name in (each for each in optimizer_groups(checkpoint.contents) if each != checkpoint.group):
        with suppress(CheckpointError):  # deleted meanwhile
            state = checkpoint.groups[name]
            parts, (figures,) = measure([state], executor)
            for column, word in ((NAN, "NaN"), (INF, "infinite values")):
                if keys := [part.key for part, count in zip(parts, figures[:, column], strict=True) if count]:
                    owners = state.frame["parameter"][keys]
                    names = (key if owner == UNKNOWN else owner for key, owner in owners.items())
                    return f"the optimizer's state had {word} for {listed(dict.fromkeys(names))}"
    for name in other_networks(checkpoint):
        with suppress(CheckpointError):
            parts, (figures,) = measure([checkpoint.groups[name]], executor)
            if keys := [part.key for part, count in zip(parts, figures[:, NAN], strict=True) if count and part.shape]:
                return f"{name} had NaN in {listed(dict.fromkeys(keys))}"
    return ""

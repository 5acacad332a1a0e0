"""The tensors that hold many experts, so that a run can be followed expert by expert."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.lora import read_adapter


def expert_stacks(steps: Sequence[Checkpoint]) -> Iterator[dict[str, TensorRecord]]:
    """For each step, a view with the experts along the first axis, for each stacked or fused tensor."""
    layout, stacks = None, dict[str, TensorRecord]()
    for checkpoint in steps:
        records = checkpoint.records
        # The steps of a run are nearly always laid out alike, so they are worked out once.
        own = {key: (record.shape, record.stride, record.offset) for key, record in records.items()}
        if own != layout:
            layout, stacks = own, _stacks(checkpoint)
        yield {
            key: replace(records[key], shape=view.shape, stride=view.stride, offset=view.offset)
            for key, view in stacks.items()
        }


def _stacks(checkpoint: Checkpoint) -> dict[str, TensorRecord]:
    try:
        modules = read_adapter(checkpoint, scale=1.0).modules
    except CheckpointError:  # its tensors are still followed, each as a whole
        return {}
    stacks = {}
    for module in modules:
        if module.count > 1 and not module.problem:
            views = {"W": checkpoint.records[module.keys["W"]]} if "W" in module.keys else module.views
            for role, view in views.items():
                record = checkpoint.records[module.keys[role]]
                if role != module.shared and view.shape[0] == module.count and view.numel == record.numel > 0:
                    stacks[module.keys[role]] = view
    return stacks

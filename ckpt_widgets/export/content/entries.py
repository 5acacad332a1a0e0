"""Carrying what a torch state dict holds beside its tensors, or naming it."""

from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.ledger import Ledger
from ckpt_widgets.export.request import Request
from ckpt_widgets.formats.writers.writer import Writer
from ckpt_widgets.model.saved_state import SavedState, saved_state


def carried_state(request: Request, writer: Writer, ledger: Ledger, *, is_sharded: bool) -> SavedState:
    if request.source is None:
        return SavedState()
    target = request.target if writer.keeps_trees else None
    state = saved_state(request.source, target, request.sources, takes_any_entry=True)
    versioned = [path or "the model" for path, each in state.versions.items() if each != {"version": 1}]
    if versioned and not writer.keeps_trees:
        ledger.note(f"{writer.name} has no place for the module versions in _metadata, of {listed(versioned)}.")
    if state.objects:
        ledger.entries.leave(map(str, state.objects), "only their own code could rebuild them")
    if state.entries and (is_sharded or not writer.keeps_trees):
        names = listed(map(str, state.entries), 20)
        ledger.note(
            f"Only a single torch file holds entries that are no tensors, so load_state_dict will not get {names}."
        )
        state.entries, state.origins = {}, {}
    ledger.entries.carry(map(str, state.origins.values()))
    return state if writer.keeps_trees else SavedState()

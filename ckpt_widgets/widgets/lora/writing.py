"""What the Experts tab writes: a merged model, or a repaired adapter."""

import os
from collections.abc import Callable
from pathlib import Path

from ckpt_widgets.adapter import Adapter
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.wording import counted
from ckpt_widgets.export import DestinationExistsError
from ckpt_widgets.export.report import needs_a_look
from ckpt_widgets.lora.editing.draft import draft_of
from ckpt_widgets.lora.editing.experts import repaired
from ckpt_widgets.lora.editing.styles import export_styled
from ckpt_widgets.lora.reading.adapter import AdapterIndex, read_adapter
from ckpt_widgets.lora.reading.modules import ERROR
from ckpt_widgets.lora.scanning.detail import Expert
from ckpt_widgets.lora.scanning.flags import OUTLIER
from ckpt_widgets.lora.scanning.scan import scan_experts
from ckpt_widgets.widgets.base.options import name_controls
from ckpt_widgets.widgets.lora.messages import Written


def write_or_ask(path: str, write: Callable[[], Written], inputs: dict[str, Checkpoint | None]) -> Written:
    """`inputs` are what the result is made of, by what the question calls them."""
    try:
        return write()
    except DestinationExistsError:
        text = f"{path} exists already."
        for role, checkpoint in inputs.items():
            if checkpoint is not None and _holds(path, checkpoint):
                text = f"{path} is the {role} itself. Replace puts the result in place of the {role}."
        return {"exists": path, "text": text, "tone": "warning"}


def save_merged(converter: Converter, path: str, dtype: str | None, progress: Progress, *, overwrite: bool) -> Written:
    report = converter.export(path.strip(), dtype=dtype, overwrite=overwrite, progress=progress)
    return {"exists": "", "text": name_controls(str(report)), "tone": "warning" if needs_a_look(report) else "ok"}


def save_repaired(
    adapter: AdapterIndex, experts: list[Expert], earlier: str, path: str, style: str | None, *, overwrite: bool
) -> Written:
    """The result is scanned too, since an earlier step may be bad as well, or a fault may not have been chosen."""
    name, choice = adapter.checkpoint.name, dict[str, set[int]]()
    for expert in experts:
        choice.setdefault(expert.module.path, set()).add(expert.module.first_expert + expert.index)
    draft, donor = draft_of(adapter, "saved", needs_scale=style is not None), None
    if earlier.strip() and choice:
        step = read_adapter(Adapter(earlier.strip()), adapter.layout, scale=adapter.config.given_scale)
        donor = draft_of(step, "used", needs_scale=False)
    draft = repaired(name, draft, choice, donor)
    scan = scan_experts(read_adapter(Checkpoint(draft.contents(name))))
    is_flagged = scan.findings[0].level == ERROR or (scan.table["flag"] == OUTLIER).any()
    report = export_styled(name, draft, path.strip(), style, overwrite=overwrite, progress=False)
    verdict = (
        f"It is still flagged: {scan.findings[0].text}." if is_flagged else "It holds no NaN, infinity or outlier."
    )
    if is_flagged and "holds whole" in verdict:
        verdict += " To leave that module out, use Adapter(path).without(modules=[name]) in a cell."
    if experts:
        updates = counted(len(experts), "update")
        verdict = f"Took {updates} from {earlier.strip()}. {verdict}" if donor else f"Zeroed {updates}. {verdict}"
    needs_look = is_flagged or needs_a_look(report)
    return {"exists": "", "text": name_controls(f"{report}\n{verdict}"), "tone": "warning" if needs_look else "ok"}


def _holds(path: str, checkpoint: Checkpoint) -> bool:
    """Whether the path is one of the checkpoint's files, or the folder that they are in."""
    place, blobs = (
        Path(os.path.realpath(Path(path.strip()).expanduser())),
        {each.blob for each in checkpoint.records.values()},
    )
    files = [Path(os.path.abspath(blob.name)) for blob in blobs if blob and blob.name]
    return (
        any(place in (file.resolve(), file.parent.resolve()) for file in files)
        or place == Path(checkpoint.name).resolve()
    )

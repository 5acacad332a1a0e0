"""`check_dimensions`: a checkpoint's shapes against what it says about itself."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from ckpt_widgets.analysis.dimensions import Check, size_checks
from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.lora import rank_checks
from ckpt_widgets.model.templates import fold_all


def check_dimensions(source: Any) -> pd.DataFrame:
    """A row for each size that could be checked, mismatches first. Tensors of one template and shape share a row."""
    checkpoint = as_checkpoint(source)
    rows = sorted([*size_checks(checkpoint), *_check_ranks(checkpoint)], key=lambda row: row.ok)
    frame = pd.DataFrame(rows, columns=["tensors", "count", "name", "stated", "found", "ok", "message"])
    return frame.astype({"ok": bool})


def _check_ranks(checkpoint: Checkpoint) -> Iterator[Check]:
    pairs = rank_checks(checkpoint)
    pairs["template"] = fold_all(list(pairs["b_key"]))
    for _, group in pairs.groupby(["template", "a_rank", "b_rank"], sort=False):
        template, a_rank, b_rank = group[["template", "a_rank", "b_rank"]].iloc[0]
        ok = a_rank == b_rank
        message = f"B's rank is {b_rank:,}, {'as' if ok else 'but'} A's is {a_rank:,}."
        yield Check(
            group["b_key"].iloc[0] if len(group) == 1 else template, len(group), "rank", a_rank, b_rank, ok, message
        )

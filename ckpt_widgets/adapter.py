"""`Adapter`: a LoRA adapter that knows its modules, scales and layout."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from html import escape
from numbers import Integral, Real
from typing import Any

import pandas as pd

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import counted
from ckpt_widgets.export import ExportReport
from ckpt_widgets.lora.editing.arithmetic import combined, resized
from ckpt_widgets.lora.editing.draft import Draft, draft_of, settings_of
from ckpt_widgets.lora.editing.experts import left_out
from ckpt_widgets.lora.editing.extracting import extracted
from ckpt_widgets.lora.editing.porting import ported
from ckpt_widgets.lora.editing.styles import export_styled
from ckpt_widgets.lora.reading.adapter import AdapterIndex, read_adapter
from ckpt_widgets.lora.reading.whole_model import adapter_half, holds_base
from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE

MAX_RANK = 8192
_ROWS_SHOWN = 20


class Adapter(Checkpoint):
    """A LoRA adapter, in any style. It is a `Checkpoint`, so it goes wherever one does. Each change gives a new one.

    `source` is anything that `Checkpoint` opens, or a PEFT model. `scale` replaces every module's alpha / rank.
    """

    def __init__(self, source: Any, *, scale: float | None = None) -> None:
        checkpoint = as_checkpoint(source)
        if holds_base(checkpoint):
            checkpoint = adapter_half(checkpoint)
        index, contents = read_adapter(checkpoint, scale=scale), checkpoint.contents
        if index.is_plain:
            raise CheckpointError(
                f"{checkpoint.name} is no adapter: no key is like lora_A, lora_down or gate_lora_a. To make one from "
                "a tuned model, use Adapter.extract(base, tuned, rank)."
            )
        if scale is not None:
            config = settings_of(index) | {"scale": scale}
            contents = replace(contents, sidecars={ADAPTER_CONFIG_FILE: config}, stamps=[object()])
        super().__init__(contents, checkpoint.group)
        self._errors: Mapping[str, float] = {}

    @cached_property
    def modules(self) -> pd.DataFrame:
        """A row for each module: experts, rank, scale, and the error that `resize` or `extract` left in its update."""
        modules = self._index.modules
        rows = [(each.count, each.rank, each.scale, self._errors.get(each.path)) for each in modules]
        names = pd.Index([each.name.replace("#", str(each.first_expert)) for each in modules], name="module")
        frame = pd.DataFrame(rows, names, ["experts", "rank", "scale", "error"])
        return frame.astype({"scale": float, "error": float})

    def through(self, converter: Converter) -> "Adapter":
        """The adapter for the model that `converter` makes of the base: merging it there gives the ported merge."""
        if not isinstance(converter, Converter) or converter.adapter_options:
            raise CheckpointError(
                "through() takes a Converter on the base, with no adapter: Converter(base, target, rules)."
            )
        return _made(ported(self._index, converter.as_plan()), f"{self.name}, ported")

    def resize(self, rank: int) -> "Adapter":
        """The nearest adapter of that rank, at the same scale. `modules` has each one's error."""
        draft = draft_of(self._index, "resized", needs_scale=False)
        draft, errors = resized(self.name, draft, _checked_rank(rank))
        return _made(draft, f"{self.name}, at rank {rank}", errors)

    def without(self, experts: Iterable[int] | None = None, *, modules: Iterable[str] | None = None) -> "Adapter":
        """With a zero update for these experts, these modules, or these experts of these modules."""
        if experts is None and modules is None:
            raise CheckpointError("Say what to leave out: without(experts=[17, 18]) or without(modules=['q_proj']).")
        draft = draft_of(self._index, "repaired", needs_scale=False)
        return _made(left_out(self.name, draft, experts, modules), f"{self.name}, repaired")

    @staticmethod
    def combine(adapters: Iterable[Any], weights: Iterable[float] | None = None) -> "Adapter":
        """The adapter whose update is the weighted sum of these adapters' updates; by default their mean."""
        is_one = isinstance(adapters, str | os.PathLike | Mapping)
        opened = [] if is_one else [each if isinstance(each, Adapter) else Adapter(each) for each in adapters]
        if not opened:
            raise CheckpointError("combine() takes a list of adapters, or of their paths.")
        factors = [1 / len(opened)] * len(opened) if weights is None else list(weights)
        if len(factors) != len(opened) or not all(isinstance(each, Real) and math.isfinite(each) for each in factors):
            raise CheckpointError(f"weights must be {counted(len(opened), 'finite number')}, one for each adapter.")
        names, drafts = [each.name for each in opened], [draft_of(each._index, "combined") for each in opened]
        return _made(combined(names, drafts, list(map(float, factors))), " + ".join(names))

    @staticmethod
    def extract(base: Any, tuned: Any, rank: int) -> "Adapter":
        """The adapter of that rank that takes `base` nearest to `tuned`. `modules` has each one's error."""
        base, tuned = as_checkpoint(base), as_checkpoint(tuned)
        draft, errors = extracted(base, tuned, _checked_rank(rank))
        return _made(draft, f"{tuned.name} − {base.name}", errors)

    def export(
        self, path: str | os.PathLike[str], style: str | None = "peft", *, overwrite: bool = False
    ) -> ExportReport:
        """Write it for "peft", "diffusers" or "kohya", with its scales. None keeps its own keys and layout."""
        draft = draft_of(self._index, "exported", needs_scale=style is not None)
        return export_styled(self.name, draft, path, style, overwrite=overwrite)

    def __repr__(self) -> str:
        frame = self.modules
        facts = [counted(len(frame) + len(self._index.variants), "module")]
        for column in ("rank", "scale", "error"):
            if len(values := frame[column].dropna()):
                facts.append(
                    f"{column} " + " to ".join(dict.fromkeys(f"{each:.3g}" for each in (values.min(), values.max())))
                )
        if frame["scale"].isna().any():
            facts.append("scale unknown")
        if self._index.saved:
            facts.append(f"{counted(len(self._index.saved), 'tensor')} held whole")
        return f"<Adapter {self.name}: {', '.join(facts)}>"

    def _repr_html_(self) -> str:
        table = self.modules.dropna(axis=1, how="all").to_html(max_rows=_ROWS_SHOWN)
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(repr(self)[1:-1])}</p>{table}</div>'

    @cached_property
    def _index(self) -> AdapterIndex:
        return read_adapter(self)


def _made(draft: Draft, name: str, errors: Mapping[str, float] | None = None) -> Adapter:
    if not draft.modules:
        raise CheckpointError(f"No module would be left in {name}. Use the base as it is.")
    adapter = Adapter(draft.contents(name))
    adapter._errors = errors or {}
    return adapter


def _checked_rank(rank: object) -> int:
    if not isinstance(rank, Integral) or isinstance(rank, bool) or not 1 <= int(rank) <= MAX_RANK:
        raise CheckpointError(f"rank={rank!r} is no rank. Give a whole number from 1 to {MAX_RANK:,}.")
    return int(rank)

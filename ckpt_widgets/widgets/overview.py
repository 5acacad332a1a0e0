"""Totals, breakdowns, files, problems and metadata."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import pandas as pd

from ckpt_widgets.analysis.metadata import metadata_frame
from ckpt_widgets.analysis.summary import breakdown
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.wording import format_bytes
from ckpt_widgets.widgets.base import FIRST_PAGE, Page, Panel, Table, Tone, View, answers, as_scope
from ckpt_widgets.widgets.base.options import name_controls
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.static import table_html

_MAX_PROBLEMS = 50
_STATIC_ROWS = 12


class Part(TypedDict):
    name: str
    tensors: int
    params: int
    nbytes: int
    share: float


@dataclass
class Summary:
    kind: Table[Part]
    dtype: Table[Part]
    quantized: int
    formats: list[str]
    files: int
    problems: list[str]


class FileRow(TypedDict):
    file: str
    format: str
    nbytes: int
    tensors: int
    error: str | None


class MetadataRow(TypedDict):
    name: str
    value: str


class OverviewPanel(Panel):
    name, title = "overview", "Overview"

    def breakdown(self, by: str) -> pd.DataFrame:
        return self.scope.derive(breakdown, by, by=by)

    @answers
    def summary(self) -> Summary:
        checkpoint = self.scope.checkpoint
        return Summary(
            kind=Table(Part, self.breakdown("kind").rename_axis("name")),
            dtype=Table(Part, self.breakdown("dtype").rename_axis("name")),
            quantized=len(checkpoint.quantized),
            formats=list(dict.fromkeys(entry.format for entry in checkpoint.contents.files if entry.format)),
            files=len(checkpoint.contents.files),
            problems=[name_controls(problem) for problem in checkpoint.problems[:_MAX_PROBLEMS]],
        )

    @answers
    def files(self, start: int, stop: int) -> Page[FileRow]:
        """The files, each with the number of the open group's tensors that it holds."""
        checkpoint = self.scope.checkpoint
        files = checkpoint.files
        if len(files) == 1:
            files = files.assign(tensors=len(checkpoint))
        elif len(checkpoint.contents.groups) > 1 or checkpoint.group not in checkpoint.contents.groups:
            files = files.assign(tensors=_tensors_by_file(checkpoint))
        return Page.of(FileRow, files, start, stop)

    @answers
    def metadata(self, start: int, stop: int) -> Page[MetadataRow]:
        return Page.of(MetadataRow, self._metadata, start, stop)

    def first_screen(self) -> Iterable[Request]:
        return [("summary", {}), ("files", FIRST_PAGE), ("metadata", FIRST_PAGE)]

    saved_requests = first_screen

    def tab_badge(self) -> tuple[str, Tone] | None:
        problems = self.scope.checkpoint.problems
        return (str(len(problems)), "warning") if problems else None

    def summary_html(self) -> str:
        checkpoint = self.scope.checkpoint
        tables = [table_html(["Problems"], [[problem] for problem in checkpoint.problems[:_STATIC_ROWS]])]
        for by, title in (("kind", "Layer kind"), ("dtype", "Dtype")):
            rows = (
                (value, f"{tensors:,}", f"{params:,}", f"{share:.1%}", format_bytes(nbytes))
                for value, tensors, params, nbytes, share in self.breakdown(by).itertuples(name=None)
            )
            tables.append(table_html([title, "Tensors", "Parameters", "Share", "Size"], rows))
        tables.append(table_html(["Metadata", "Value"], self._metadata.head(_STATIC_ROWS).to_numpy()))
        return "\n".join(filter(None, tables))

    def checkpoint_changed(self) -> None:
        vars(self).pop("_metadata", None)

    @cached_property
    def _metadata(self) -> pd.DataFrame:
        return metadata_frame(self.scope.checkpoint.meta)


def _tensors_by_file(checkpoint: Checkpoint) -> list[int]:
    counts = checkpoint.frame["file"].value_counts()
    return [int(counts.get(file, 0)) for file in checkpoint.files["file"]]


class Overview(View):
    """Parameters, tensors, bytes, files and metadata, with breakdowns by layer kind and by dtype."""

    def __init__(self, source: Any, *, group: str | None = None, **options: Any) -> None:
        self._panel = OverviewPanel(as_scope(source, group))
        super().__init__([self._panel], **options)

    @property
    def frame(self) -> pd.DataFrame:
        """Tensors, params, nbytes and share, indexed by the breakdown ("kind" or "dtype") and its value."""
        return pd.concat({by: self._panel.breakdown(by) for by in ("kind", "dtype")}, names=["by", "value"])

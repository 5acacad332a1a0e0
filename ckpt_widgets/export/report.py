"""What an export did."""

from dataclasses import InitVar, dataclass
from html import escape
from pathlib import Path

from ckpt_widgets.core.wording import counted, format_bytes


@dataclass(frozen=True)
class MergeReport:
    modules: int
    replaced: int
    rounding_loss: float  # the norm of the rounding error, as a share of the update's
    notes: list[str]
    tensors: int = 0  # how many the merge changed


@dataclass(frozen=True, repr=False)
class ExportReport:
    path: Path  # what to open: the file, the index of the shards, or the folder
    format: str
    files: tuple[Path, ...]
    tensors: int
    nbytes: int  # of all files
    renamed: int
    transformed: int
    dropped: int
    filled: int
    resumed: int  # shards that an interrupted export had finished
    notes: tuple[str, ...]
    merge: MergeReport | None = None  # where an adapter was merged in
    alarms: InitVar[tuple[str, ...]] = ()  # the notes that were also given as warnings

    def __post_init__(self, alarms: tuple[str, ...]) -> None:
        vars(self)["_alarms"] = alarms

    def __repr__(self) -> str:
        return "\n".join([self._summary(), *(f"- {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        notes = "".join(f"<li>{escape(note)}</li>" for note in self.notes)
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self._summary())}</p><ul>{notes}</ul></div>'

    def _summary(self) -> str:
        files = f" in {len(self.files):,} files" if len(self.files) > 1 else ""
        resumed = f"; {counted(self.resumed, 'shard')} resumed" if self.resumed else ""
        merged = (
            f"{self.merge.tensors or self.merge.modules + self.merge.replaced:,} changed by the adapter, "
            if self.merge
            else ""
        )
        return (
            f"Exported {counted(self.tensors, 'tensor')} to {self.path} "
            f"({self.format}, {format_bytes(self.nbytes)}{files}): {merged}{self.renamed:,} renamed, "
            f"{self.transformed:,} transformed, {self.dropped:,} dropped, {self.filled:,} filled{resumed}."
        )


def needs_a_look(report: ExportReport) -> list[str]:
    """The notes to act on before the output is used."""
    return list(vars(report)["_alarms"])

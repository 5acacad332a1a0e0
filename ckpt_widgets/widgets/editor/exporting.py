"""The Export form: what it was last set to, and the work behind its button."""

import os
from pathlib import Path
from typing import Any

from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.tasks import CancelledError, Progress
from ckpt_widgets.export import DestinationExistsError, ExportReport
from ckpt_widgets.export.report import needs_a_look
from ckpt_widgets.widgets.base.options import name_controls
from ckpt_widgets.widgets.editor.messages import Exported

_NOT_REPEATED = ("executor", "progress", "overwrite")  # they change nothing that is written


class ExportForm:
    def __init__(self) -> None:
        self.path = "converted.safetensors"
        self.options: dict[str, Any] = {}
        self._written: set[Path] = set()

    def choose(self, path: str | os.PathLike[str], options: dict[str, Any]) -> None:
        self.path = os.fspath(path)
        self.options = {name: value for name, value in options.items() if name not in _NOT_REPEATED}

    def repeating(self) -> dict[str, Any]:
        """The options for a cell. It may replace what this form wrote, and nothing else."""
        is_ours = Path(self.path).expanduser().absolute() in self._written
        return self.options | {"overwrite": True} if is_ours else self.options

    def export(self, converter: Converter, path: str | os.PathLike[str], options: dict[str, Any]) -> ExportReport:
        report = converter.export(path, **options)
        self._written.add(Path(path).expanduser().absolute())
        return report

    def run(self, converter: Converter, path: str, options: dict[str, Any], progress: Progress) -> Exported:
        try:
            report = self.export(converter, path, options | {"progress": progress})
        except DestinationExistsError:
            return Exported(exists=path)
        except CancelledError:
            raise
        except CheckpointError as error:
            return Exported(error=name_controls(str(error)), asks_about_missing='missing="skip"' in str(error))
        return Exported(report=name_controls(str(report)), needs_a_look=bool(needs_a_look(report)))

"""The file that the rules were last loaded from or saved to."""

import os
import secrets
import shutil
from pathlib import Path

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.export import DestinationExistsError
from ckpt_widgets.rules import read_rules


class RulesFile:
    def __init__(self) -> None:
        self.path: Path | None = None
        self.text: str | None = None  # what it holds; None where it is no longer ours to replace

    def load(self, path: str | os.PathLike[str]) -> str:
        self.text = read_rules(file := Path(path).expanduser())
        self.path = file.resolve()
        return self.text

    def save(self, text: str, path: str | os.PathLike[str], *, overwrite: bool) -> Path:
        """It replaces its own file freely, unless something else has changed that since."""
        file = Path(path).expanduser().resolve()
        if file.is_dir():
            raise CheckpointError(f"{file} is a folder. Name a file, such as {file / 'mapping.rules'}.")
        if file.exists() and not overwrite and not self._is_as_left(file):
            raise DestinationExistsError(f"{file} holds something else. Pass overwrite=True to replace it.")
        partial = file.with_name(f".{secrets.token_hex(4)}.partial")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_text(text, encoding="utf-8", newline="\n")
                if file.exists():
                    shutil.copymode(file, partial)
                partial.replace(file)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise CheckpointError(f"{file} cannot be written: {error.strerror}. Save somewhere else.") from error
        self.path, self.text = file, text
        return file

    def _is_as_left(self, file: Path) -> bool:
        try:
            return file == self.path and read_rules(file) == self.text
        except CheckpointError:
            return False

"""Rule text while it is being typed: it may not parse, and it may belong to a file."""

import os
import secrets
import shutil
from pathlib import Path

from ckpt_widgets.converter import Converter, planner_of
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.export import DestinationExistsError
from ckpt_widgets.plan.engine.status import REFUSED
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.rules.syntax import RuleError, read_rules


class Draft:
    """Hands each text that plans to the converter, and keeps the last such plan while the text has errors."""

    def __init__(self, converter: Converter) -> None:
        self.converter = converter
        self.good_text = converter.rules
        self.error: CheckpointError | None = None
        self._plan: Plan | None = None

    def write(self, text: str) -> None:
        # Should planning be interrupted, the rules before must not pass for these.
        self.error = CheckpointError("These rules were not planned to the end. Edit them, or set them again.")
        try:
            plan = planner_of(self.converter).plan(read_rules(text), wait=False)
        except CheckpointError as error:
            self.error = error
            return
        self.error, self._plan, self.good_text = None, plan, plan.text
        self.converter.rules = plan.text

    @property
    def plan(self) -> Plan:
        """The plan of the last text that had no error."""
        planner = planner_of(self.converter)
        if self._plan is None or self._plan.pending:
            try:
                self._plan = planner.plan(self.good_text, wait=False)
            except RuleError as error:  # a runaway regular expression, which parsing alone does not find
                self.error, self._plan = self.error or error, planner.plan("", wait=False)
        return self._plan

    def problem_count(self) -> int:
        """The keys that stand in the way of an export, as far as is known without planning."""
        return sum(self._plan.counts[status] for status in REFUSED) if self._plan else 0

    def mistakes(self) -> list[dict[str, object]]:
        if not isinstance(self.error, RuleError):
            return [{"line": 1, "column": 1, "endColumn": 1, "cause": str(self.error)}] if self.error else []
        return [
            {"line": each.line, "column": each.column, "endColumn": each.end_column, "cause": each.cause}
            for each in self.error.errors
        ]

    def require_sound(self) -> None:
        """Nothing is done with the last good rules in place of those that the user sees."""
        if self.error:
            raise self.error


class RulesFile:
    """The file that the rules were last loaded from or saved to."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.text = ""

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

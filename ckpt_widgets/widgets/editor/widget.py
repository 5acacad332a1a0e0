"""`KeyMappingEditor`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import traitlets

from ckpt_widgets.converter import Converter
from ckpt_widgets.widgets.base import Scope, View, as_scope
from ckpt_widgets.widgets.editor.panel import EditorPanel

if TYPE_CHECKING:
    from ckpt_widgets.export import ExportReport


class KeyMappingEditor(View):
    """Edit the rules that map `source` onto `target`, watch the plan change, and export the result.

    `source` may be a `Converter`, with its hooks; the editor then edits that converter's rules.
    `rules` is text or a `pathlib.Path`. The `rules` trait follows the typing, and can be set to either.
    Where both sides are live models, Suggest, Port and Verify run them on `example_inputs`.
    """

    rules = traitlets.Union([traitlets.Unicode(), traitlets.Instance(os.PathLike)]).tag(sync=True)

    def __init__(
        self,
        source: Any,
        target: Any = None,
        rules: str | os.PathLike[str] = "",
        *,
        example_inputs: Any = None,
        group: str | None = None,
        **options: Any,
    ) -> None:
        if isinstance(source, Converter):
            if target is not None:
                raise TypeError("A Converter has its target already. Call KeyMappingEditor(converter).")
            converter, scope = source, Scope(source.source)
        elif isinstance(source, View) or group is not None:
            converter = Converter((scope := as_scope(source, group)).checkpoint, target)
        else:
            scope = Scope((converter := Converter(source, target)).source)
        self._panel = EditorPanel(scope, converter, rules, is_lazy=False)
        scope.open_group(group or scope.checkpoint.group)
        if example_inputs is not None:
            self._panel.prover.example_inputs = example_inputs
        super().__init__([self._panel], searchable=False, rules=self._panel.rules, **options)
        traitlets.link((self._panel, "rules"), (self, "rules"))

    @traitlets.validate("rules")
    def _read_rules(self, proposal: dict[str, Any]) -> str:
        return self._panel.read(proposal["value"])

    @property
    def converter(self) -> Converter:
        """The converter, with the last rules that had no error."""
        return self._panel.converter

    @property
    def plan(self) -> pd.DataFrame:
        """The plan on screen, one row per key."""
        return self._panel.draft.converter.plan

    def export(self, path: str | os.PathLike[str], **options: Any) -> "ExportReport":
        """`Converter.export` with the rules as typed. It refuses while they have an error."""
        return self._panel.export(path, **options)

    def save_rules(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the rules as typed. Setting `rules` to the returned path loads them again."""
        return self._panel.save_rules(path, overwrite=overwrite)

    def to_python(self) -> str:
        """A cell that repeats the conversion without a widget."""
        return self._panel.script()

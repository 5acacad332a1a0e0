"""The requests of the bar above the panels: search, filters, and the choice of group."""

from dataclasses import dataclass

import pandas as pd
import traitlets

from ckpt_widgets.analysis.search import match_keys
from ckpt_widgets.analysis.summary import Totals, totals
from ckpt_widgets.widgets.base.panel import Panel, answers

_MAX_GROUPS = 200


@dataclass
class Chip:
    facet: str
    label: str
    value: object


@dataclass
class HeaderState:
    name: str
    group: str
    groups: list[tuple[str, int]]  # each with its number of tensors
    backends: list[str]
    problems: int
    whole: Totals
    selected: Totals
    filters: list[Chip]


class HeaderPanel(Panel):
    name = "header"

    tab = traitlets.Unicode().tag(sync=True)

    @answers
    def search(self, text: str, mode: str = "auto") -> None:
        if text.strip():
            frame = self.scope.checkpoint.frame
            mask = match_keys(frame.index, text, mode)
            if "parameter" in frame:  # an optimizer's keys are only numbers
                mask |= match_keys(frame["parameter"].fillna(""), text, mode)
            self.scope.select("search", text, mask, {"text": text, "mode": mode})
        else:
            self.scope.clear("search")

    @answers
    def pick(self, column: str, value: object) -> None:
        """Keep the rows with this value in a column of the frame. Picking it again lets go."""
        value = tuple(value) if isinstance(value, list) else value
        if column in self.scope.filters and self.scope.filters[column].value == value:
            self.scope.clear(column)
            return
        label = (" × ".join(map(str, value)) or "scalar") if isinstance(value, tuple) else value
        chosen = self.scope.checkpoint.frame[column].isin({value}).to_numpy()
        self.scope.select(column, f"{column}: {label}", chosen, value)

    @answers
    def clear(self, facets: list[str]) -> None:
        self.scope.clear(*facets)

    @answers
    def open_group(self, group: str) -> None:
        self.scope.open_group(group)

    @answers
    def poll(self) -> None:
        """Nothing but the state that comes with every reply."""

    def describe(self) -> HeaderState:
        scope, checkpoint = self.scope, self.scope.checkpoint
        groups = list(checkpoint.contents.groups.items())[:_MAX_GROUPS]
        return HeaderState(
            name=checkpoint.name,
            group=checkpoint.group,
            groups=list(({name: len(each) for name, each in groups} | {checkpoint.group: len(checkpoint)}).items()),
            backends=scope.derive(_backends, *scope.filters),
            problems=len(checkpoint.problems),
            whole=scope.derive(totals, *scope.filters),
            selected=scope.derive(totals),
            filters=[Chip(facet, each.label, each.value) for facet, each in scope.filters.items()],
        )


def _backends(frame: pd.DataFrame) -> list[str]:
    return list(frame["backend"].unique())

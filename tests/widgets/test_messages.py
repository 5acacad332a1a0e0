from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import pandas as pd
import pytest

from ckpt_widgets.widgets.base import Page, Table
from ckpt_widgets.widgets.base.wire import encode
from scripts.messages import Translator, file_of, generate, panels


class Row(TypedDict):
    key: str
    state: Literal["a", "b"] | None


@dataclass
class Rows(Page[Row]):
    spans: list[tuple[int, float]]


@pytest.mark.parametrize("panel", list(panels()), ids=lambda panel: panel.name)
def test_the_typescript_types_are_current(panel):
    assert file_of(panel).read_text("utf-8") == generate(panel), f"Run: python scripts/messages.py {panel.name}"


def test_records_become_interfaces():
    translator = Translator()
    assert translator.spell(Rows | None) == "Rows | null"
    assert translator.interfaces[Rows].startswith(
        "export interface Rows extends Page<Row> {\n  spans: [number, number][];"
    )
    assert 'state: "a" | "b" | null;' in translator.interfaces[Row]


@pytest.mark.parametrize("vague", [Any, dict[str, Any], pd.DataFrame])
def test_a_vague_type_is_refused(vague):
    with pytest.raises(TypeError, match="says too little"):
        Translator().spell(vague)


def test_a_table_sends_the_columns_that_it_declares():
    frame = pd.DataFrame({"key": ["w"], "state": ["a"], "other": ["x"]}).set_index("key")
    assert encode(Table(Row, frame), [])["columns"] == {"key": ["w"], "state": ["a"]}
    with pytest.raises(KeyError, match="state"):
        encode(Table(Row, frame[["other"]]), [])

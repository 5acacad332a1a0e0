import numpy as np

from ckpt_widgets.assist.editing.listing import Filter, list_rows, list_unmatched
from ckpt_widgets.plan.plan import Plan

SOURCE = {f"blocks.{i}.{name}": np.zeros(2) for i in range(30) for name in ("w", "b")} | {"step": np.zeros(1)}
PLAN = Plan(SOURCE, {f"layers.{i}.w": np.zeros(2) for i in range(30)}, "blocks.{i}.w -> layers.{i}.w")


def labels(wanted=None, unfolded=(), start=0, stop=100):
    total, rows = list_rows(PLAN, wanted or Filter(), unfolded, start, stop)
    return total, [row.label for row in rows]


def test_rows_are_folded_with_problems_first():
    assert labels() == (3, ["blocks.#.b", "step", "layers.#.w"])


def test_a_window_runs_from_an_unfolded_row_into_the_next():
    name = list_rows(PLAN, Filter(), (), 0, 1)[1][0].name
    assert labels(unfolded={name}, start=29, stop=32) == (33, ["blocks.28.b", "blocks.29.b", "step"])


def test_filters():
    assert labels(Filter(status="ok")) == labels(Filter(line=1)) == (1, ["layers.#.w"])
    assert labels(Filter(search="BLOCKS.#.w")) == (1, ["layers.#.w"])
    assert labels(Filter(search="blocks.17.")) == (2, ["blocks.17.b", "layers.17.w"])
    assert labels(Filter(selection=np.array([key == "blocks.4.w" for key in SOURCE]))) == (1, ["layers.4.w"])


def test_unmatched_keys_are_grouped_by_prefix():
    total, lines = list_unmatched(PLAN, "unexpected", Filter(), (), 0, 100)
    assert [(line.label, line.count) for line in lines if line.kind == "prefix"] == [("blocks", 30), ("step", 1)]
    assert (total, lines[1].label, lines[1].key, lines[1].numbers) == (4, "blocks.#.b", "blocks.0.b", "0–29")
    total, lines = list_unmatched(PLAN, "unexpected", Filter(), {lines[1].name, "step"}, 31, 100)
    assert (total, [line.label for line in lines]) == (33, ["blocks.29.b", "step"])


def test_a_clicked_row_is_found_again_after_a_rename():
    assert PLAN.find("blocks.7.w", "blocks.7.w").key == "layers.7.w"
    assert PLAN.find("gone") is None

import numpy as np
import pytest

from ckpt_widgets.assist.editing.completion import completions
from ckpt_widgets.plan.plan import Plan

SOURCE = [f"blocks.{i}.{name}.weight" for i in range(3) for name in ("attn.query", "attn.key", "mlp.fc")]
PLAN = Plan(dict.fromkeys(SOURCE, np.zeros(1)), {f"layers.{i}.q.weight": np.zeros(1) for i in range(3)})


def labels(typed, above=""):
    return [option.label for option in completions(PLAN.with_rules(above), typed)[1]]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("attn.q", ["query", "query.weight"]),
        ("blocks.{n}.m", ["mlp", "mlp.fc", "mlp.fc.weight"]),
        ("blocks.2.attn.k", ["key", "key.weight"]),
        ("attn.{query,k", ["key"]),
        ("blocks.{n} -> lay", ["layers", "layers.{n}.q", "layers.{n}.q.weight"]),
        ("blocks.{n} → layers.{n}.", ["q", "q.weight"]),
        ("blocks -> lay", ["layers"]),
        ("fc | tr", ["transpose"]),
        ("^att", []),
        ("fc | split ", []),
        ("fc -> q # att", []),
        ("/att", []),
    ],
)
def test_what_can_follow(typed, expected):
    assert labels(typed) == expected


def test_a_line_completes_the_keys_that_the_lines_above_leave():
    assert labels("feed", above="mlp -> feed_forward")[0] == "feed_forward"
    assert labels("ml", above="mlp -> feed_forward") == []

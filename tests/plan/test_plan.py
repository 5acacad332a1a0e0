from copy import deepcopy

import numpy as np
import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.plan.plan import Plan


def layers(template, *counts, shape=(2, 2)):
    """Sorted as text, as files on the Hub are."""
    return {key: np.zeros(shape) for key in sorted(template.format(*numbers) for numbers in np.ndindex(*counts))}


def test_tensors_are_asked_for_by_key():
    source = {key: np.full(2, value) for value, key in enumerate(["junk", "a.w", "b.w"])}
    plan = Plan(source, rules="junk | drop\na -> x")
    assert plan.origins() == {"x.w": ("a.w",), "b.w": ("b.w",)}
    assert plan.tensors() == {"x.w": plan.source.records["a.w"], "b.w": plan.source.records["b.w"]}
    assert plan.with_rules("a -> y").find("x.w", "a.w").key == "y.w"
    assert plan.find("absent") is None


def test_members_come_in_natural_order():
    (row,) = Plan(layers("h.{}.w", 12), rules="h -> t").folded
    assert row.keys() == [f"t.{number}.w" for number in range(12)]
    assert [(each.key, each.sources) for each in row.members([2])] == [("t.2.w", ("h.2.w",))]
    assert row.source_positions[:3].tolist() == [0, 1, 4]


@pytest.mark.parametrize(
    ("source", "rules", "numbers"),
    [
        (layers("h.{}.w", 12), "h -> t", "0–11 → 0–11"),
        (layers("h.{}.w", 12), "h.{i} -> t.{(i+10)%12}", "0–1 → 10–11, 2–11 → 0–9"),
        (layers("h.{}.w", 3), "h.{i} -> t.{2-i}", "0 → 2, 1 → 1, 2 → 0"),
        (layers("h.{}.e.{}.w", 2, 3), "e.{j} -> e.{j+1}", "0–1 → 0–1 · 0–2 → 1–3"),
        (layers("h.{}.e.{}.w", 2, 3), "h.{i}.e.{j} -> t.{3*i+j}", "0–1 · 0–2 → 0–5"),
        (layers("layer1.{}.w", 3), "layer1 -> stages.2", "1 → 2 · 0–2 → 0–2"),
        (layers("layer1.{}.bn1.w", 3), "layer1 -> stage1", "0–2 → 0–2"),
        (layers("h.{}.w", 12), "h | drop", "0–11"),
    ],
)
def test_a_folded_row_says_which_numbers_go_where(source, rules, numbers):
    assert [row.numbers for row in Plan(source, rules=rules).folded] == [numbers]


def test_unlike_shapes_are_never_folded():
    keys = layers("h.{}.w", 4) | layers("h.{}.w", 2, shape=(3, 3))
    rows = Plan(keys, {f"t.{key}": value for key, value in keys.items()}).folded
    assert sorted((row.status, row.shape or row.target_shape, row.key_numbers) for row in rows) == [
        (status, *rest) for status in ("missing", "unexpected") for rest in (((2, 2), "2–3"), ((3, 3), "0–1"))
    ]


@pytest.mark.parametrize(
    ("source", "rules", "is_shuffled"),
    [
        (layers("h.{}.w", 12), "h.{i} -> t.{i-10} | where i>=10\nh.{i} -> t.{i+2}", True),
        (layers("h.{}.w", 6), "h.{2,3} -> h.{3,2}", True),
        (layers("block{}.fc.w", 4), "block{1,2} -> block{2,1}", True),
        (layers("h.{}.e.{}.w", 2, 4), "e.{j} -> e.{(j+1)%4}", True),
        (layers("h.{}.e.{}.w", 4, 2), "h.{i}.e.{e} -> h.{(i+1)%4} | stack e", True),
        (layers("h.{}.w", 4), "h.{i} -> h.{(i+1)%4}.e.{e} | unstack e", True),
        (layers("h.{}.w", 12), "h.{i} -> t.{i+3}", False),
        (layers("h.{}.w", 12), "h.{i} -> t.{11-i}", False),
        (layers("h.{}.w", 12), "h.{i} | where i%3=1 | drop\nh.{i} -> h.{i-(i+1)//3}", False),
        (layers("h.{}.w", 12), "h.{i} -> up.{3-i//3}.{i%3}", False),
        (layers("h.{}.w", 12), "h.{i} -> tower.{i%2}.{i//2}", False),
        (layers("h.{}.e.{}.w", 3, 4), "h.{i}.e.{j} -> t.{4*i+j}", False),
        (layers("h.{}.e.{}.w", 3, 4), "h.{i}.e.{j} -> e.{j}.h.{2-i}", False),
        (layers("h.{}.w{}.weight", 3, 3), "{w1,w2} -> {w2,w1}", False),
        (layers("h.{}.w", 6), "h.{i} -> h.{i+4} | where i>=2 | copy\nh.{i} | where i>11 | drop", False),
    ],
)
def test_layers_that_change_order_are_warned_of(source, rules, is_shuffled):
    plan = Plan(source, rules=rules)
    assert not plan.counts["error"] and not plan.counts["collision"]
    assert any(notice.kind == "reordered" for notice in plan.notices) == is_shuffled


def test_a_hook_that_shuffles_layers_is_warned_of():
    converter = cw.Converter(layers("h.{}.w", 4), source2target_rule=lambda key: f"t.{'0213'[int(key[2])]}.w")
    assert "change order (0 → 0, 1 → 2, 2 → 1, 3 → 3)" in converter.warnings[0]


class Scaled(cw.Converter):
    def __init__(self, source, factor):
        super().__init__(source)
        self.factors = [factor]

    def transfer_weight(self, key, weight):
        return weight * self.factors[0]


def test_a_deep_copy_plans_and_has_its_own_state():
    converter = Scaled({"w": torch.ones(1)}, 2)
    twin = deepcopy(converter)
    twin.factors[0], twin.rules = 3, "w -> v"
    assert list(twin.plan["key"]) == ["v"]
    assert (converter.state_dict()["w"].item(), twin.state_dict()["v"].item()) == (2, 3)


def test_a_hook_that_is_set_again_or_removed_tells_every_watcher():
    class Watcher(list):
        def see(self):
            self.append(converter.state_dict()["w"].item())

    converter, seen = Scaled({"w": torch.ones(1)}, 2), Watcher()
    converter.watch(seen.see)
    converter.transfer_weight = lambda key, weight: weight * 5
    converter.transfer_weight = lambda key, weight: weight * 7
    converter.transfer_weight = None
    del converter.transfer_weight
    assert seen == [5, 7, 1, 2]
    with pytest.raises(cw.CheckpointError, match="must be a function"):
        converter.transfer_weight = 3


def test_hooks_and_rules_go_along_to_another_source():
    converter = cw.Converter({"a": torch.ones(1)}, rules="b -> c", source2target_rule=str.upper)
    assert list(converter.with_source({"b": torch.ones(1)}).state_dict()) == ["C"]


@pytest.mark.parametrize("option", [{"adapter_scale": 0}, {"adapter_rules": "a -> b"}, {"adapter_layout": {}}])
def test_an_adapter_option_needs_an_adapter(option):
    with pytest.raises(cw.CheckpointError, match=f"{next(iter(option))}= does nothing without an adapter"):
        cw.Converter({"w": torch.ones(1)}, **option)

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ckpt_widgets import CheckpointError
from ckpt_widgets.assist.fixes import pair_fixes, row_fixes
from ckpt_widgets.core.values import read_array
from ckpt_widgets.plan.hooks import Hooks
from ckpt_widgets.plan.plan import Plan


def tensors(keys, shape=(2, 3)):
    return {key: np.zeros(shape, np.float32) for key in keys}


def picked_rule(pairs, pick=0, source_extras=(), target_extras=()):
    """The rule for one of the true pairs, and the pairs that it makes."""
    plan = Plan(tensors([*pairs, *source_extras]), tensors([*pairs.values(), *target_extras]))
    (fix,) = pair_fixes(plan, *list(pairs.items())[pick])
    rule = fix.text
    frame = plan.with_rules(rule).frame
    return rule, {row.sources[0]: row.key for row in frame[frame.status == "ok"].itertuples() if row.rules}


def fixes_of(plan, key, rules=""):
    plan = plan.with_rules(rules)
    return row_fixes(plan, plan.find(key).folded, key)


def values(plan, rules):
    plan = plan.with_rules(rules)
    assert plan.coverage[0] == plan.coverage[1]
    return {key: read_array(record) for key, record in plan.tensors().items()}


SEGMENTS = st.sampled_from(["a", "b", "0", "1", "2", "01", "w1", "w2", "x y", "#", "{i}", "k:0", '"', "é"])
KEYS = st.sets(st.lists(SEGMENTS, min_size=1, max_size=3).map(".".join), min_size=1, max_size=12)
LEAVES = ("weight", "bias")


@pytest.mark.parametrize("pick", [0, -1])
@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        (
            {f"blocks.{i}.ln.{leaf}": f"layers.{i}.norm.{leaf}" for i in range(12) for leaf in LEAVES},
            "blocks.{i}.ln -> layers.{i}.norm",
        ),
        ({f"module.{key}": key for key in ("a.weight", "b.0.bias")}, "^module ->"),
        ({key: f"model.{key}" for key in ("a.weight", "b.0.bias")}, "^ -> model"),
        ({f"enc.{i}.ln.gamma": f"enc.{i}.ln.weight" for i in range(3)}, "gamma -> weight"),
        (
            {f"layer{i + 1}.{j}.w": f"stages.{i}.layers.{j}.w" for i, n in enumerate([3, 4, 6, 3]) for j in range(n)},
            "layer{i} -> stages.{i-1}.layers",
        ),
        ({f"a.{i}.b.{j}.w": f"c.{i}.d.{j}.v" for i in range(3) for j in range(3)}, "a.{i}.b.{j}.w -> c.{i}.d.{j}.v"),
        ({f"expert_{i}.k": f"experts.{i}.w" for i in range(20)}, "expert_{i}.k -> experts.{i}.w"),
        ({f"seq.{2 * i}.w": f"fc{i + 1}.w" for i in range(3)}, "seq.{i} -> fc{i//2+1} | where i%2=0"),
        ({f"dense_{i}/kernel:0": f"fc.{i}.w eight" for i in range(3)}, 'dense_{i}/kernel:0 -> fc.{i}."w eight"'),
    ],
)
def test_one_pair_gives_the_rule_for_all_siblings(pairs, expected, pick):
    assert picked_rule(pairs, pick) == (expected, pairs)


def test_a_flat_list_fills_one_stage_only():
    stage = {f"blocks.{2 + j}.w": f"stages.1.blocks.{j}.w" for j in range(3)}
    others = [f"stages.{i}.blocks.{j}.w" for i in (0, 2, 3) for j in range(2)]
    assert picked_rule(stage, 0, [f"blocks.{i}.w" for i in (0, 1, 5, 6, 7, 8)], others)[1] == stage


def test_a_rule_for_the_encoder_leaves_the_decoder_alone():
    pairs = {f"encoder.{i}.norm2.w": f"encoder.{i}.final_norm.w" for i in range(2)}
    decoder = [[f"decoder.{i}.{name}.w" for i in range(2)] for name in ("norm2", "final_norm")]
    assert picked_rule(pairs, 0, *decoder)[1] == pairs


def test_a_number_that_names_a_role_is_not_shifted():
    pair = {"w1.weight": "linear2.weight"}
    assert picked_rule(pair, 0, ["w2.weight", "w3.weight"], ["linear1.weight", "linear3.weight"])[1] == pair


def test_a_rule_does_not_move_keys_that_match_already():
    pair = {"old.a.weight": "new.a.weight"}
    assert picked_rule(pair, 0, ["old.b.weight"], ["old.b.weight"])[1] == pair


def test_the_upper_layers_move_and_the_lower_ones_stay():
    upper, lower = {f"h.{i + 3}.w": f"decoder.{i}.w" for i in range(3)}, [f"h.{i}.w" for i in range(3)]
    assert picked_rule(upper, 0, lower, lower) == ("h.{i} -> decoder.{i-3} | where i>=3 and i<=5", upper)


def test_a_pick_that_a_hook_would_undo_is_refused():
    plan = Plan(tensors("a"), tensors("b"), hooks=Hooks(rename=str.upper))
    with pytest.raises(CheckpointError, match="before source2target_rule"):
        pair_fixes(plan, "A", "b")


@given(KEYS, KEYS, st.data())
def test_any_pick_lands_and_keeps_what_matched(source, target, data):
    plan = Plan(tensors(source), tensors(target))
    assume(source - target and target - source)
    key, wanted = (data.draw(st.sampled_from(sorted(keys))) for keys in (source - target, target - source))
    after = plan.with_rules(pair_fixes(plan, key, wanted)[0].text).frame
    landed = {row.sources[0]: row.key for row in after[after.status == "ok"].itertuples()}
    assert landed[key] == wanted
    assert all(landed[same] == same for same in source & target)


def test_a_key_that_is_matched_cannot_be_picked():
    plan = Plan(tensors("ab"), tensors("ac"))
    with pytest.raises(CheckpointError, match="a is no longer unmatched"):
        pair_fixes(plan, "a", "c")


def test_a_fix_reaches_the_siblings_and_spares_a_namesake():
    keys = [f"h.{i}.{module}.proj.weight" for module in ("mlp", "attn") for i in range(3)]
    plan = Plan(tensors(keys), tensors(keys[:3], (3, 2)) | tensors(keys[3:]))
    assert fixes_of(plan, keys[1])[0].text == "mlp.proj.weight | transpose"


def test_a_fix_with_sizes_is_kept_to_its_shape():
    source = {"s.0.w": np.zeros((2, 2, 3)), "s.1.w": np.zeros((2, 2, 5))}
    plan = Plan(source, {"s.0.w": np.zeros((4, 3)), "s.1.w": np.zeros((4, 5))})
    counts = plan.with_rules(fixes_of(plan, "s.0.w")[0].text).counts
    assert (counts["ok"], counts["shape_mismatch"], counts["error"]) == (1, 1, 0)


def test_a_kernel_that_fits_several_ways_asks():
    plan = Plan(tensors(["conv.w"], (3, 3, 4, 8)), tensors(["conv.w"], (8, 4, 3, 3)))
    fix = fixes_of(plan, "conv.w")[0]
    assert fix.question
    assert [option.label for option in fix.options] == ["permute 3 2 0 1", "permute 3 2 1 0"]


def test_drop_takes_only_the_clicked_template():
    plan = Plan(tensors(["a.0.attn.mask", "a.1.attn.mask", "b.attn.mask"]), tensors(["c"]))
    assert plan.with_rules(fixes_of(plan, "a.0.attn.mask")[0].text).counts["dropped"] == 2


@pytest.mark.parametrize(("key", "rules"), [("attn.qkv.weight", ""), ("attn.q.weight", "qkv -> q\n")])
def test_a_fused_qkv_asks_which_order(key, rules):
    parts = {f"attn.{name}.weight": np.random.default_rng(ord(name)).normal(size=(8, 8)) for name in "qkv"}
    by_head = np.stack([part.reshape(2, 4, 8) for part in parts.values()], axis=1).reshape(24, 8)
    target = {key: np.zeros((8, 8)) for key in sorted([*parts, "attn.o.weight"])}
    plan = Plan({"attn.qkv.weight": by_head, "attn.out.weight": np.zeros((8, 8))}, target)

    fix = fixes_of(plan, key, rules)[0]

    assert "order" in fix.question
    assert fix.replaces == (1 if rules else 0)
    assert fix.options[0].parts == "q, k, v"
    right = [
        (option.parts, option.groups)
        for option in fix.options
        for found in [values(plan, f"{option.text}\nout -> o")]
        if all(np.array_equal(found[name], part) for name, part in parts.items())
    ]
    assert right == [("q, k, v", 2)]


def test_a_part_renamed_to_the_whole_is_joined_with_the_rest():
    source = {f"mlp.{name}.w": np.full((2, 3), value) for name, value in (("up", 2.0), ("gate", 1.0))}
    plan = Plan(source, {"ffn.fused.w": np.zeros((4, 3))})
    fix = fixes_of(plan, "ffn.fused.w", "# port\nmlp.up -> ffn.fused\n")[0]
    assert fix.replaces == 2
    assert values(plan, fix.options[0].text)["ffn.fused.w"][:, 0].tolist() == [1, 1, 2, 2]


def test_a_fused_tensor_under_its_first_parts_name_is_split_and_not_cut():
    plan = Plan(tensors(["q.w"], (36, 4)), tensors(["q.w"], (32, 4)) | tensors(["k.w", "v.w"], (2, 4)))
    assert [fix.label.split()[0] for fix in fixes_of(plan, "q.w")] == ["split", "slice"]


def test_grouped_query_parts_join_in_the_usual_order():
    source = {f"{name}_proj.w": np.full((rows, 3), float(rows)) for name, rows in zip("kqv", (2, 8, 2), strict=True)}
    plan = Plan(source, {"qkv.w": np.zeros((12, 3))})
    fix = pair_fixes(plan, "k_proj.w", "qkv.w")[0]
    assert values(plan, fix.options[0].text)["qkv.w"][:, 0].tolist() == [8] * 8 + [2] * 4


def test_experts_are_joined_and_stacked_and_taken_apart_again():
    rng = np.random.default_rng(0)
    apart = {f"l.{i}.e.{e}.{w}.weight": rng.normal(size=(2, 5)) for i in (0, 1) for e in range(3) for w in ("w1", "w3")}
    fused = {
        f"l.{i}.e.gate_up": np.array(
            [[*apart[f"l.{i}.e.{e}.w1.weight"], *apart[f"l.{i}.e.{e}.w3.weight"]] for e in range(3)]
        )
        for i in (0, 1)
    }
    for source, target in [(apart, fused), (fused, apart)]:
        plan = Plan(source, target)
        fix = pair_fixes(plan, next(iter(source)), next(iter(target)))[0]
        np.testing.assert_equal(values(plan, fix.options[0].text), target)


SHAPES = st.sampled_from([(), (2,), (4,), (2, 2), (2, 4), (4, 2), (2, 2, 2), (0, 2)])


@settings(max_examples=40)
@given(st.data(), KEYS, KEYS, st.sampled_from([None, "p.{}".format]))
def test_whatever_is_offered_for_folded_keys_or_a_row_does_no_harm(data, source, target, hook):
    sides = ({key: np.zeros(data.draw(SHAPES)) for key in sorted(keys)} for keys in (source, target))
    plan = Plan(*sides, hooks=Hooks(rename=hook))
    loose, missing = (sorted(plan.origins([status])) for status in ("unexpected", "missing"))
    found = [fix for row in plan.folded[:3] for fix in row_fixes(plan, row, row.example)]
    if loose and missing:
        with suppress(CheckpointError):
            found += pair_fixes(plan, loose[0], missing[-1], families=True)
    for option in (option for fix in found for option in fix.options[:3] or [fix]):
        after = plan.with_rules(option.applied_to(plan.text))
        assert after.counts["error"] == after.counts["collision"] == 0
        assert after.origins(["ok"]).items() >= plan.origins(["ok"]).items()

import numpy as np
import pytest

from ckpt_widgets import CheckpointError
from ckpt_widgets.core.values import read_array
from ckpt_widgets.mapping.editing.lookup import find_row
from ckpt_widgets.mapping.editing.remedies import pair_remedies, row_remedies
from ckpt_widgets.mapping.planner import Planner


def tensors(keys, shape=(2, 3)):
    return {key: np.zeros(shape, np.float32) for key in keys}


def picked_rule(pairs, pick=0, source_extras=(), target_extras=()):
    """The rule for one of the true pairs, and the pairs that it makes."""
    planner = Planner(tensors([*pairs, *source_extras]), tensors([*pairs.values(), *target_extras]))
    (remedy,) = pair_remedies(planner.plan(""), *list(pairs.items())[pick])
    rule = remedy.options[0].rule
    frame = planner.plan(rule).frame
    return rule, {row.sources[0]: row.key for row in frame[frame.status == "ok"].itertuples() if row.rules}


def remedies_of(planner, key, rules=""):
    plan = planner.plan(rules)
    return row_remedies(plan, find_row(plan, key, "")[0], key)


def values(planner, rules):
    plan = planner.plan(rules)
    assert plan.coverage[0] == plan.coverage[1]
    return dict(zip(plan.keys(plan.ids), map(read_array, plan.records(plan.ids)), strict=True))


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
        ({f"dense_{i}/kernel:0": f"fc.{i}.w eight" for i in range(3)}, 'dense_{i}"/kernel:0" -> fc.{i}."w eight"'),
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


def test_a_key_that_is_matched_cannot_be_picked():
    plan = Planner(tensors("ab"), tensors("ac")).plan("")
    with pytest.raises(CheckpointError, match="a is no longer unmatched"):
        pair_remedies(plan, "a", "c")


def test_a_fix_reaches_the_siblings_and_spares_a_namesake():
    keys = [f"h.{i}.{module}.proj.weight" for module in ("mlp", "attn") for i in range(3)]
    planner = Planner(tensors(keys), tensors(keys[:3], (3, 2)) | tensors(keys[3:]))
    assert remedies_of(planner, keys[1])[0].options[0].rule == "mlp.proj.weight | transpose"


def test_a_fix_with_sizes_is_kept_to_its_shape():
    source = {"s.0.w": np.zeros((2, 2, 3)), "s.1.w": np.zeros((2, 2, 5))}
    planner = Planner(source, {"s.0.w": np.zeros((4, 3)), "s.1.w": np.zeros((4, 5))})
    counts = planner.plan(remedies_of(planner, "s.0.w")[0].options[0].rule).counts
    assert (counts["ok"], counts["shape_mismatch"], counts["error"]) == (1, 1, 0)


def test_a_kernel_that_fits_several_ways_asks():
    planner = Planner(tensors(["conv.w"], (3, 3, 4, 8)), tensors(["conv.w"], (8, 4, 3, 3)))
    remedy = remedies_of(planner, "conv.w")[0]
    assert remedy.question
    assert [option.label for option in remedy.options] == ["permute 3 2 0 1", "permute 3 2 1 0"]


def test_drop_takes_only_the_clicked_template():
    planner = Planner(tensors(["a.0.attn.mask", "a.1.attn.mask", "b.attn.mask"]), tensors(["c"]))
    assert planner.plan(remedies_of(planner, "a.0.attn.mask")[0].options[0].rule).counts["dropped"] == 2


@pytest.mark.parametrize(("key", "rules"), [("attn.qkv.weight", ""), ("attn.q.weight", "qkv -> q\n")])
def test_a_fused_qkv_asks_which_order(key, rules):
    parts = {f"attn.{name}.weight": np.random.default_rng(ord(name)).normal(size=(8, 8)) for name in "qkv"}
    by_head = np.stack([part.reshape(2, 4, 8) for part in parts.values()], axis=1).reshape(24, 8)
    target = {key: np.zeros((8, 8)) for key in sorted([*parts, "attn.o.weight"])}
    planner = Planner({"attn.qkv.weight": by_head, "attn.out.weight": np.zeros((8, 8))}, target)

    remedy = remedies_of(planner, key, rules)[0]

    assert "order" in remedy.question
    assert remedy.options[0].parts == "q, k, v"
    right = [
        (option.parts, option.groups)
        for option in remedy.options
        for found in [values(planner, f"{rules}{option.rule}\nout -> o")]
        if all(np.array_equal(found[name], part) for name, part in parts.items())
    ]
    assert right == [("q, k, v", 2)]


def test_grouped_query_parts_join_in_the_usual_order():
    source = {f"{name}_proj.w": np.full((rows, 3), float(rows)) for name, rows in zip("kqv", (2, 8, 2), strict=True)}
    planner = Planner(source, {"qkv.w": np.zeros((12, 3))})
    remedy = pair_remedies(planner.plan(""), "k_proj.w", "qkv.w")[0]
    assert values(planner, remedy.options[0].rule)["qkv.w"][:, 0].tolist() == [8] * 8 + [2] * 4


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
        planner = Planner(source, target)
        remedy = pair_remedies(planner.plan(""), next(iter(source)), next(iter(target)))[0]
        np.testing.assert_equal(values(planner, remedy.options[0].rule), target)

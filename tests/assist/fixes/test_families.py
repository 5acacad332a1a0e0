"""A click on two folded keys. Hub files sort their keys as text, so `h.10` comes before `h.2`."""

import re
from itertools import product

import pytest

import ckpt_widgets as cw
from ckpt_widgets.assist.fixes import pair_fixes, row_fixes
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents
from ckpt_widgets.model.templates import fold
from ckpt_widgets.plan.hooks import Hooks
from ckpt_widgets.plan.plan import Plan


def checkpoint(shapes):
    records = {key: TensorRecord("float32", shapes[key]) for key in sorted(shapes)}
    return cw.Checkpoint(Contents({MAIN_GROUP: records}))


def plan_of(pairs, shape=lambda key: (4,), **options):
    return Plan(*(checkpoint({pair[side]: shape(pair[0]) for pair in pairs.items()}) for side in (0, 1)), **options)


def made(plan, fix):
    after = plan.with_rules(fix.applied_to(plan.text))
    return {sources[0]: key for key, sources in after.origins(["ok"], ties=False).items()}


def click_through(plan, truth, order):
    """Clicks each family that is still unmatched, with unrelated examples, and takes the first answer."""
    for template in order:
        loose = {key: source for key, (source,) in plan.origins(["unexpected"]).items() if fold(source) == template}
        if loose:
            wanted = truth[loose[min(loose)]]
            example = max(key for key in plan.origins(["missing"]) if fold(key) == fold(wanted))
            (fix,) = pair_fixes(plan, min(loose), example, families=True)
            plan = plan.with_rules(next(iter(fix.options), fix).applied_to(plan.text))
    return {sources[0]: key for key, sources in plan.origins(["ok"], ties=False).items()}


def resnet_name(key):
    if not (found := re.fullmatch(r"layer(\d)\.(\d)\.(conv|bn)(\d)\.(.*)", key)):
        return None
    stage, block, kind, place, leaf = found.groups()
    kind = {"conv": "convolution", "bn": "normalization"}[kind]
    return f"resnet.encoder.stages.{int(stage) - 1}.layers.{block}.layer.{int(place) - 1}.{kind}.{leaf}"


@pytest.fixture
def resnet():
    blocks = [(stage, block) for stage, depth in enumerate([3, 4, 6, 3], 1) for block in range(depth)]
    keys = [f"layer{s}.{b}.bn{n}.{leaf}" for (s, b), n, leaf in product(blocks, (1, 2, 3), ("weight", "bias"))]
    truth = {key: resnet_name(key) for key in keys}
    return plan_of(truth, lambda key: (2 ** int(key[5]) * (4 if "bn3" in key else 1),)), truth


@pytest.mark.parametrize(("ours", "theirs"), [(10, 0), (0, 10), (2, 11)])
def test_the_numbers_of_the_examples_count_for_nothing(ours, theirs):
    truth = {f"h.{i}.ln_{n}.weight": f"transformer.h.{i}.ln_{n}.weight" for i in range(12) for n in (1, 2)}
    plan = plan_of(truth)
    (fix,) = pair_fixes(plan, f"h.{ours}.ln_1.weight", f"transformer.h.{theirs}.ln_1.weight", families=True)
    assert not fix.question
    assert made(plan, fix) == truth


@pytest.mark.parametrize("first", ["layer1.0.bn2.weight", "layer3.0.bn1.weight", "layer4.2.bn3.bias"])
def test_stages_and_norms_pair_in_order_whichever_is_clicked_first(resnet, first):
    plan, truth = resnet
    assert click_through(plan, truth, dict.fromkeys([fold(first), *map(fold, truth)])) == truth


def test_norms_of_one_shape_make_a_question(resnet):
    plan, truth = resnet
    (fix,) = pair_fixes(plan, "layer1.0.bn2.weight", truth["layer1.0.bn1.weight"], families=True)
    assert (bool(fix.question), fix.text) == (True, "")
    assert [re.search(r"layer\.(\d)", option.label)[1] for option in fix.options] == ["1", "0"]
    assert made(plan, fix.options[1])["layer1.2.bn2.bias"] == truth["layer1.2.bn1.bias"]


def test_a_deeper_source_asks_which_layers():
    source, target = ({f"{name}.{i}.w": (4,) for i in range(count)} for name, count in (("h", 12), ("layers", 4)))
    (fix,) = pair_fixes(Plan(checkpoint(source), checkpoint(target)), "h.10.w", "layers.0.w", families=True)
    assert [option.label for option in fix.options] == ["h.(0–3) → layers.(0–3)", "h.(8–11) → layers.(0–3)"]


@pytest.mark.parametrize(
    "name",
    [
        lambda n: f"stages.{n + 1}.w",
        lambda n: f"stages.{11 - n}.w",
        lambda n: f"stages.{2 * n}.w",
        lambda n: f"stages.{n // 3}.{n % 3}.w",
        lambda n: f"stages.0.{n}.w" if n < 5 else f"stages.1.{n - 5}.w",
    ],
)
def test_shapes_show_how_two_families_are_numbered(name):
    forward = {f"h.{n}.w": name(n) for n in range(12)}
    sizes = {key: (n + 1,) for n, pair in enumerate(forward.items()) for key in pair}
    for truth in (forward, {new: old for old, new in forward.items()}):
        plan = plan_of(truth, sizes.get)
        (fix,) = pair_fixes(plan, min(truth), max(truth.values()), families=True)
        assert made(plan, fix) == truth


def test_folded_experts_are_stacked_layer_by_layer():
    source = {f"h.{i}.experts.{e}.w2": (2, 3) for i in range(12) for e in range(20)}
    plan = Plan(checkpoint(source), checkpoint({f"blk.{i}.down": (20, 2, 3) for i in range(12)}))
    (fix,) = pair_fixes(plan, "h.10.experts.11.w2", "blk.0.down", families=True)
    assert made(plan, fix) == {f"h.{i}.experts.0.w2": f"blk.{i}.down" for i in range(12)}


HOOKS = [
    lambda key: f"model.{key}",
    lambda key: key.replace("h.", "layers."),
    lambda key: "net." + key.replace("h.", "blocks.").replace("weight", "kernel"),
    lambda key: key.removeprefix("h."),
    lambda key: key[2:],
]


@pytest.mark.parametrize("hook", HOOKS)
def test_two_clicks_beside_a_rename_hook_give_a_rule(hook):
    truth = {f"h.{i}.ln.weight": hook(f"h.{i}.norm.weight") for i in range(12)}
    plan = plan_of(truth, hooks=Hooks(rename=hook))
    (fix,) = pair_fixes(plan, hook("h.10.ln.weight"), hook("h.0.norm.weight"), families=True)
    assert fix.text == "ln -> norm"
    assert made(plan, fix) == truth


@pytest.mark.parametrize("hook", HOOKS)
def test_a_fix_beside_a_rename_hook_names_the_keys_as_rules_see_them(hook):
    source = {"h.0.fc.weight": (2, 3), "h.0.qkv.weight": (9, 2), "h.0.mask": (1,)}
    target = {"h.0.fc.weight": (3, 2)} | {f"h.0.{name}.weight": (3, 2) for name in "qkv"}
    plan = Plan(checkpoint(source), checkpoint({hook(key): target[key] for key in target}), hooks=Hooks(rename=hook))
    for key in map(hook, source):
        fix = row_fixes(plan, plan.find(key).folded, key)[0]
        plan = plan.with_rules(next(iter(fix.options), fix).applied_to(plan.text))
    assert {status: count for status, count in plan.counts.items() if count} == {"ok": 4, "dropped": 1}


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("first", ["layer1.#.bn2.weight", "layer3.#.bn1.weight"])
def test_timms_resnet_onto_that_of_transformers(first):
    plan = Plan("hf://timm/resnet50.a1_in1k/model.safetensors", "hf://microsoft/resnet-50/model.safetensors")
    truth = {key: name for key in plan.source.records if (name := resnet_name(key))}
    assert click_through(plan, truth, dict.fromkeys([first, *map(fold, truth)])) == truth


@pytest.mark.hub
def test_the_hub_file_of_gpt2_onto_its_model():
    source = cw.Checkpoint("hf://openai-community/gpt2/model.safetensors")
    truth = {key: f"transformer.{key}" for key in source.records if not key.endswith(".attn.bias")}
    target = {name: source.records[key] for key, name in truth.items()}
    plan = Plan(source, cw.Checkpoint(Contents({MAIN_GROUP: target})))
    (fix,) = pair_fixes(plan, "h.10.ln_1.weight", "transformer.h.0.ln_1.weight", families=True)
    assert made(plan, fix) == truth

import pytest
import torch
from torch import nn

import ckpt_widgets as cw
from ckpt_widgets.assist.suggest import alternatives, suggestions

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.CheckpointWarning")


@pytest.fixture
def pair(tensors):
    layers = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 16), "ln_1": (8,), "ln_2": (8,)}
    source = tensors({f"h.{{i}}.{name}.weight": shape for name, shape in layers.items()})
    names = {"attn.c_proj": "attn.o_proj", "mlp.c_fc": "mlp.up_proj", "ln_1": "norm_before", "ln_2": "norm_after"}
    expected = {}
    for n in range(3):
        expected |= {f"layers.{n}.{new}.weight": source[f"h.{n}.{old}.weight"].t() for old, new in names.items()}
        parts = source[f"h.{n}.attn.c_attn.weight"].T.chunk(3)
        expected |= {f"layers.{n}.attn.{name}_proj.weight": part for name, part in zip("qkv", parts, strict=True)}
    return source, expected


def fresh(expected):
    return {key: torch.randn(tensor.shape) for key, tensor in expected.items()}


@pytest.mark.parametrize(
    "typed",
    ["^h -> layers", "# mine\n^h -> blocks\n\n", "c_fc -> up_proj | transpose\n^h -> layers\n", "c_proj | transpose"],
)
def test_typed_rules_are_kept_and_extended(pair, port, typed):
    result = port(*pair, rules=typed)
    assert result.rules.startswith(typed)
    assert not result.wrong
    assert result.converter.suggest() == result.rules


def test_a_typed_choice_is_not_overruled(pair, port):
    result = port(*pair, rules="^h -> layers\nln_{1,2} -> norm_{after,before}")
    assert result.wrong == {key for key in pair[1] if "norm" in key}


def test_keys_that_a_hook_places_are_left_to_it(pair, port):
    def hook(key):
        return key.replace("ln_1", "norm_before").replace("h.", "layers.") if "ln_1" in key else key

    assert not port(*pair, source2target_rule=hook).wrong


def test_a_typed_collision_does_not_stop_the_rest(pair):
    converter = cw.Converter(pair[0], fresh(pair[1]), rules="ln_{i} -> ln")
    converter.rules = converter.suggest()
    plan = converter.plan
    assert set(plan[plan["key"].str.contains("_proj")]["status"]) == {"ok"}


def test_each_suggestion_has_its_evidence_and_works_with_what_it_needs(pair):
    converter = cw.Converter(pair[0], fresh(pair[1]))
    found = suggestions(converter.as_plan())
    assert "".join(f"{each.text}\n" for each in found) == converter.suggest()
    assert {each.evidence for each in found} == {"structure"}
    assert max(each.confidence for each in found if each.question) < min(
        each.confidence for each in found if not each.question
    )
    for each in found:
        converter.rules = "\n".join([*(found[at].text for at in each.needs), each.text])
        assert sum(len(each.needs) + 1 in lines for lines in converter.plan["rules"]) == each.tensors
        assert each.label
        assert bool(each.options) == bool(each.question)
    assert {(each.evidence, each.confidence) for each in suggestions(cw.Converter(*pair).as_plan())} == {
        ("values", 1.0)
    }


def test_the_alternatives_of_a_guess_hold_the_truth(pair):
    source, expected = pair
    by_head = dict(expected)
    for n in range(3):
        for at, name in enumerate("qkv"):
            rows = source[f"h.{n}.attn.c_attn.weight"].T.reshape(2, 3, 4, 8)[:, at]
            by_head[f"layers.{n}.attn.{name}_proj.weight"] = rows.reshape(8, 8)
    swapped = {
        key.replace("before", "x").replace("after", "before").replace("_x", "_after"): t for key, t in expected.items()
    }
    converter = cw.Converter(source, fresh(expected))
    converter.rules = converter.suggest()
    marked = [number for number, line in enumerate(converter.rules.splitlines(), 1) if "# check" in line]
    results = [
        cw.Converter(source, fresh(expected), each.applied_to(converter.rules)).state_dict()
        for n in marked
        for each in alternatives(converter.as_plan(), n)
    ]
    for truth in (by_head, swapped):
        assert any(all(torch.equal(result[key], tensor) for key, tensor in truth.items()) for result in results)
    with pytest.raises(cw.CheckpointError, match="no line 99"):
        alternatives(converter.as_plan(), 99)


class Chain(nn.Module):
    """Layers that are declared in alphabetical order and called in the order given."""

    def __init__(self, **layers):
        super().__init__()
        self.order = list(layers)
        for name in sorted(layers):
            self.add_module(name, layers[name])

    def forward(self, x):
        for name in self.order:
            x = getattr(self, name)(x).tanh()
        return x


def test_the_order_of_calls_settles_what_names_cannot():
    def chain(*names):
        kinds = [lambda: nn.BatchNorm1d(4), lambda: nn.Linear(4, 4)] * 2
        model = Chain(**{name: kind() for name, kind in zip(names, kinds, strict=True)})
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        return model

    source, target, inputs = chain("red", "pine", "blue", "oak"), chain("cat", "iron", "dog", "zinc"), torch.randn(3, 4)
    converter = cw.Converter(source, target)
    assert "# check" in converter.suggest()
    found = suggestions(converter.as_plan(), example_inputs=inputs)
    assert {(each.evidence, each.question) for each in found} == {("execution", "")}
    assert source.training
    assert source.red.num_batches_tracked == 0
    converter.rules = converter.suggest(example_inputs=inputs)
    target.load_state_dict(converter.state_dict())
    assert torch.equal(target(inputs), source(inputs))


@pytest.mark.slow
def test_layer_types_settle_a_square_weight_with_no_sibling():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    converter = cw.Converter(Chain(proj=conv1d(4, 4)), Chain(proj=nn.Linear(4, 4)))
    assert converter.suggest(example_inputs=(torch.randn(2, 4),)).endswith("| transpose\n")


@pytest.mark.slow
def test_torch_onto_paddle_by_running_both():
    paddle = pytest.importorskip("paddle")
    source = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    target, inputs = paddle.nn.TransformerEncoderLayer(8, 2, 8), torch.randn(1, 3, 8)
    converter = cw.Converter(source, target)
    converter.rules = converter.suggest(example_inputs=inputs)
    target.set_state_dict({key: tensor.numpy() for key, tensor in converter.state_dict().items()})
    target.eval()
    torch.testing.assert_close(torch.tensor(target(paddle.to_tensor(inputs.numpy())).numpy()), source(inputs))


def test_example_inputs_need_models_that_take_them(pair):
    with pytest.raises(cw.CheckpointError, match="the source is a dict"):
        cw.Converter(*pair).suggest(example_inputs=torch.ones(1))
    with pytest.raises(cw.CheckpointError, match="source model failed on example_inputs"):
        cw.Converter(Chain(a=nn.Linear(4, 4)), Chain(b=nn.Linear(4, 4))).suggest(example_inputs=torch.ones(3))

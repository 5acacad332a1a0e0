import copy
import random
from itertools import count
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import ckpt_widgets as cw
from ckpt_widgets.assist.port import Models, port_rules
from tests.assist.port.models import Decoder, Lambda, Recurrent, assert_ports, noise, tokens, trained

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.core.errors.CheckpointWarning")

IMAGES = noise(2, 3, 8, 8)


@pytest.mark.parametrize(
    ("source", "target", "op"),
    [
        ({"qkv": "heads"}, {}, "split 0 groups=3"),
        ({}, {"qkv": "blocks"}, "concat 0"),
        ({"rotary": "complex"}, {}, "rope_to_halves 3"),
        ({"qkv": "heads"}, {"qkv": "blocks", "rotary": "pairs"}, "rope_to_pairs 3"),
        ({"gate": "last"}, {}, "reorder 0 1 0"),
        ({"gate": "interleaved"}, {"gate": "last"}, "up"),
        ({"bias": False}, {"qkv": "blocks"}, "zeros 72"),
        ({"gain_offset": 1}, {}, "add 1"),
        ({"attention_scale": 1}, {"attention_scale": 0.25, "qkv": "heads"}, "scale 4"),
        ({"embedding_scale": 2, "is_tied": True}, {"is_tied": True}, "scale 0.5"),
        ({}, {"first_position": 2}, "prepend 0 2"),
        ({"first_position": 2}, {}, "slice 0 2:18"),
    ],
)
def test_a_convention_of_language_models_is_found(source, target, op):
    assert op in assert_ports(trained(Decoder(**source)), Decoder(**target), tokens).rules


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "layer", "cause"),
    [
        ({"activation": "gelu"}, "blocks.0.down", "is GELU, and the source's is SiLU"),
        ({"epsilon": 1e-3}, "blocks.0.norm1", "epsilon is 0.001"),
        ({"is_causal": False}, "blocks.0.out", "mask"),
        ({"theta": 1000.0}, "blocks.0.out", "rope theta"),
    ],
)
def test_code_that_differs_is_refused_and_named_and_the_rules_are_whole(change, layer, cause):
    source, target = trained(Decoder(qkv="heads")), Decoder(**change)
    converter = cw.port(source, target, tokens(0))
    report = converter.verification
    assert not report and report.first_divergence == layer and not report.proven_keys
    assert "weights are right" in report.notes[0] and cause in report.notes[0]
    assert cw.Converter(source, Decoder(), converter.rules).verify(source, Decoder(), tokens(1)).ok
    again = converter.verify(source, target, tokens(0))
    assert again.proposal is None and again.notes[0] == report.notes[0]


def test_another_stride_is_named():
    def net(first, second):
        return nn.Sequential(nn.Conv2d(3, 4, 1, first), nn.ReLU(), nn.Conv2d(4, 4, 3, second, 1))

    report = cw.port(trained(net(1, 2)), net(2, 1), IMAGES(0)).verification
    assert not report and report.first_divergence == "0" and "stride is [2, 2]" in report.notes[0]


def test_another_epsilon_is_not_hidden_by_folding_the_norm():
    source, target = (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, eps), nn.ReLU(), nn.Conv2d(4, 4, 1)) for eps in (1e-5, 1e-2)
    )
    report = cw.port(trained(source), target, IMAGES(0)).verification
    assert not report and report.first_divergence == "1" and "epsilon is 0.01" in report.notes[0]


def test_names_and_their_order_may_mean_nothing():
    class Shuffled(nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.names = random.Random(seed).sample("abcdef", 6)
            self.parts = nn.ModuleDict({name: nn.Linear(8, 8) for name in sorted(self.names)})

        def forward(self, x):
            for gate, up, down in (self.names[:3], self.names[3:]):
                x = x + self.parts[down](self.parts[gate](x).tanh() * self.parts[up](x))
            return x

    assert_ports(trained(Shuffled(0)), Shuffled(1), noise(5, 8))


def test_the_order_of_a_flatten_is_solved_past_dead_channels():
    def net(*turn):
        return nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU(), *turn, nn.Flatten(), nn.Linear(180, 4))

    rules = assert_ports(trained(net()), net(Lambda(lambda x: x.permute(0, 2, 3, 1))), IMAGES).rules
    assert "permute" in rules and "reorder" not in rules


def test_patches_may_be_a_linear_layer_or_a_convolution():
    cut = Lambda(lambda x: x.reshape(2, 3, 2, 4, 2, 4).permute(0, 2, 4, 3, 5, 1).reshape(2, 4, 48))
    linear = nn.Sequential(cut, nn.Linear(48, 5))
    convolution = nn.Sequential(nn.Conv2d(3, 5, 4, 4), Lambda(lambda x: x.flatten(2).mT))
    assert_ports(trained(linear), convolution, IMAGES)
    assert_ports(trained(convolution), linear, IMAGES)


def test_batch_norms_and_weight_norms_fold():
    def net(wrap=lambda layer: layer, norm=nn.Identity):
        first, second = wrap(nn.Conv2d(3, 4, 3)), wrap(nn.ConvTranspose2d(4, 4, 2, 2))
        return nn.Sequential(first, norm(4), nn.ReLU(inplace=True), second, norm(4))

    assert "fold_norm_bias" in assert_ports(trained(net(norm=nn.BatchNorm2d)), net(), IMAGES).rules
    assert "weight_norm 0" in assert_ports(trained(net(weight_norm)), net(), IMAGES).rules
    assert "lengths 0" in assert_ports(trained(net()), net(weight_norm), IMAGES).rules
    assert_ports(trained(net(weight_norm, nn.BatchNorm2d)), net(), IMAGES)


def test_a_frozen_norm_folds_and_a_bias_moves_into_a_mean():
    class Frozen(nn.BatchNorm2d):
        def forward(self, x):
            factor = self.weight * (self.running_var + self.eps).rsqrt()
            shift = self.bias - self.running_mean * factor
            return x * factor[:, None, None] + shift[:, None, None]

    assert_ports(trained(nn.Sequential(nn.Conv2d(3, 4, 3), Frozen(4))), nn.Conv2d(3, 4, 3), IMAGES)
    source, target = (nn.Sequential(nn.Conv2d(3, 4, 3, bias=each), nn.BatchNorm2d(4)).eval() for each in (True, False))
    assert "scale -1" in assert_ports(trained(source), target, IMAGES).rules


def test_a_layer_that_runs_twice_is_copied():
    shared = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    target = nn.TransformerEncoder(shared, 2).eval()
    assert "copy" in assert_ports(trained(nn.Sequential(shared, shared)), target, noise(2, 5, 8)).rules


def test_parallel_branches_merge_into_one_convolution():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            convolutions = (nn.Conv2d(3, 3, size, padding=size // 2, bias=False) for size in (1, 3))
            self.paths = nn.ModuleList(
                [*(nn.Sequential(each, nn.BatchNorm2d(3)) for each in convolutions), nn.BatchNorm2d(3)]
            )

        def forward(self, x):
            return sum(path(x) for path in self.paths)

    merged = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 3, 3, padding=1))
    assert (
        "identity 3 3 3 3"
        in assert_ports(trained(nn.Sequential(Branches(), nn.Tanh(), Branches())), merged, IMAGES).rules
    )


class Cell(nn.Module):
    """An LSTM with one matrix for its input and its state, one bias, and its gates in another order."""

    def __init__(self):
        super().__init__()
        self.gates, self.out = nn.Linear(6 + 8, 32), nn.Linear(8, 3)

    def forward(self, x):
        state = memory = torch.zeros(len(x), 8)
        states = torch.zeros(len(x), x.shape[1], 8)
        for step in range(x.shape[1]):
            output, new, forget, keep = self.gates(torch.cat([x[:, step], state], -1)).chunk(4, -1)
            memory = forget.sigmoid() * memory + keep.sigmoid() * new.tanh()
            states[:, step] = state = output.sigmoid() * memory.tanh()
        return self.out(states)


def test_gates_are_reordered_and_biases_are_added_up_or_made():
    assert "sum" in assert_ports(trained(Recurrent(nn.LSTM)), Cell(), noise(2, 5, 6)).rules
    assert "zeros" in assert_ports(trained(Cell()), Recurrent(nn.LSTM), noise(2, 5, 6)).rules


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.pooler, self.spare = nn.Linear(4, 6), nn.Linear(6, 2), nn.Linear(6, 3)

    def forward(self, x):
        return {"hidden": (hidden := self.body(x)), "pooled": self.pooler(hidden)}


def test_a_source_layer_with_no_counterpart_is_dropped():
    converter = cw.port(trained(TwoHeads()), nn.Sequential(nn.Linear(4, 6)), torch.randn(3, 4))
    assert converter.verification.ok and "only the source gives it: the output pooled" in str(converter.verification)
    assert list(converter.state_dict()) == ["0.weight", "0.bias"]


def test_a_proof_says_what_it_did_not_cover():
    source, target = trained(TwoHeads()), TwoHeads()
    converter = cw.port(source, target, torch.randn(3, 4), outputs="hidden")
    assert converter.verification.proven_keys == {"body.weight", "body.bias"}
    assert "does not cover 4 tensors" in converter.verification.notes[0]
    assert torch.equal(converter.state_dict()["spare.weight"], source.spare.weight)
    converter.rules += "\nbody | scale 2"
    assert not converter.verification.ok


def test_agreement_on_the_example_alone_is_no_proof():
    example = torch.randn(3, 4)
    source = trained(nn.Sequential(nn.Linear(4, 4)))
    target = nn.Sequential(Lambda(lambda x: x if torch.equal(x, example) else -x), nn.Linear(4, 4))
    assert not cw.port(source, target, example).verification


def test_an_example_of_one_value_proves_nothing_by_itself():
    source = trained(nn.Sequential(nn.Flatten(), nn.Linear(6, 4)))
    target = nn.Sequential(Lambda(lambda x: x.mT), nn.Flatten(), nn.Linear(6, 4))
    assert_ports(source, target, lambda seed: noise(5, 2, 3)(seed) if seed else torch.ones(5, 2, 3))
    plain = nn.Sequential(nn.Flatten(), nn.Linear(6, 4))
    report = cw.port(source, plain, torch.ones(5, 2, 3), target_inputs=torch.ones(5, 3, 2)).verification
    assert not report and "varied inputs" in report.notes[0]


def test_unrelated_models_are_not_proven():
    converter = cw.port(nn.Linear(4, 3), nn.Sequential(nn.Conv1d(2, 5, 2)), torch.randn(3, 2, 4))
    assert not converter.verification and converter.verification._repr_html_()
    with pytest.raises(cw.CheckpointError, match="cannot be run"):
        cw.port({"weight": torch.ones(2)}, nn.Linear(4, 3), torch.randn(3, 4))


def test_both_models_are_left_as_they_were_even_when_cancelled():
    models = trained(Decoder(qkv="heads")).train(), Decoder(is_tied=True)
    before, seen = copy.deepcopy(models), []

    def cancel(done, total):
        seen.append(done / total)
        if done > total / 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        port_rules(cw.Converter(*models).as_plan(), Models(*models, tokens(0)), progress=cancel)
    assert len(set(seen)) > 5 and seen == sorted(seen)
    assert "ties it to words.weight" in cw.port(*models, tokens(0)).verification.notes[0]
    for model, original in zip(models, before, strict=True):
        torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
        assert all(layer.training and not layer._forward_hooks for layer in model.modules())


def test_the_time_limit_ends_the_search():
    report = cw.port(trained(Decoder(qkv="heads")), Decoder(), tokens(0), time_limit=0).verification
    assert not report and "time limit" in report.notes[0]


def test_a_target_that_holds_the_weights_already_does_not_prove_rules_with_gaps():
    source, target = trained(Decoder(qkv="heads")), Decoder()
    cw.port(source, target, tokens(0)).load_into(target)
    calls = count()
    with mock.patch("ckpt_widgets.assist.port.clock.time", monotonic=lambda: next(calls)):
        converter = cw.port(source, target, tokens(0), time_limit=6)
    assert converter.verification.output_error < 1e-5 and not converter.verification
    assert "drop" not in converter.rules


def test_half_precision_and_a_meta_target_port():
    with torch.device("meta"):
        target = Decoder()
    assert cw.port(trained(Decoder(qkv="heads")).bfloat16(), Decoder().bfloat16(), tokens(0)).verification.ok
    assert cw.port(trained(Decoder(qkv="heads")), target, tokens(0)).verification.ok and target.head.weight.is_meta


class Mixture(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.router, self.out = form, nn.Linear(6, 4), nn.Linear(6, 3)
        if form == "stacked":
            self.up, self.down = nn.Parameter(torch.randn(4, 6, 10)), nn.Parameter(torch.randn(4, 10, 6))
        else:
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(6, 10, bias=False), nn.GELU(), nn.Linear(10, 6, bias=False)) for _ in range(4)
            )

    def forward(self, x):
        weights, picks = self.router(x).softmax(-1).topk(2)
        gates = torch.zeros(len(x), 4).scatter(1, picks, weights)
        if self.form == "stacked":
            results = torch.bmm(nn.functional.gelu(torch.bmm(x.expand(4, -1, -1), self.up)), self.down)
            return self.out((results * gates.T[..., None]).sum(0))
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (picks == number).any(-1).nonzero()[:, 0] if self.form == "routed" else torch.arange(len(x))
            total.index_add_(0, rows, expert(x[rows]) * gates[rows, number, None])
        return self.out(total)


@pytest.mark.parametrize("form", ["routed", "dense"])
def test_experts_may_be_a_list_or_a_stack(form):
    assert "| stack" in assert_ports(trained(Mixture(form)), Mixture("stacked"), noise(12, 6)).rules
    assert "unstack" in assert_ports(trained(Mixture("stacked")), Mixture(form), noise(12, 6)).rules


class ForgetfulCell(nn.Module):
    """TensorFlow's LSTM, which adds 1 to the forget gate in its code."""

    def __init__(self):
        super().__init__()
        self.gates, self.out = nn.Linear(14, 32), nn.Linear(8, 3)

    def forward(self, steps):
        state = memory = steps.new_zeros(len(steps), 8)
        states = []
        for step in steps.unbind(1):
            enter, new, forget, leave = self.gates(torch.cat([step, state], 1)).chunk(4, 1)
            memory = memory * (forget + 1).sigmoid() + enter.sigmoid() * new.tanh()
            states.append(state := memory.tanh() * leave.sigmoid())
        return self.out(torch.stack(states, 1))


def test_a_constant_in_one_models_code_goes_into_the_others_bias():
    assert "add -1" in assert_ports(trained(Recurrent(nn.LSTM)), ForgetfulCell(), noise(2, 5, 6)).rules
    assert "add 1" in assert_ports(trained(ForgetfulCell()), Recurrent(nn.LSTM), noise(2, 5, 6)).rules


def test_batch_norms_are_joined_and_cut_with_their_convolutions():
    class Branches(nn.Module):
        def __init__(self, *widths):
            super().__init__()
            self.first = nn.ModuleList(nn.Sequential(nn.Conv2d(3, n, 1), nn.BatchNorm2d(n), nn.ReLU()) for n in widths)
            self.wide, self.narrow = nn.Conv2d(4, 5, 3, padding=1), nn.Conv2d(4, 5, 1)

        def forward(self, x):
            a, b = torch.cat([each(x) for each in self.first], 1).chunk(2, 1)
            return self.wide(a).relu() * self.narrow(b)

    assert "concat 0" in assert_ports(trained(Branches(4, 4)), Branches(8).eval(), IMAGES).rules
    assert "split 0" in assert_ports(trained(Branches(8)), Branches(4, 4).eval(), IMAGES).rules


def test_a_table_that_all_layers_share_is_copied_to_each():
    class Biased(nn.Module):
        def __init__(self, tables):
            super().__init__()
            self.tables = nn.ModuleList(nn.Embedding(5, 6) for _ in range(tables))
            self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))

        def forward(self, x):
            for number, layer in enumerate(self.layers):
                x = layer(x * self.tables[number % len(self.tables)](torch.arange(5))).tanh()
            return x

    assert "copy" in assert_ports(trained(Biased(1)), Biased(2), noise(2, 5, 6)).rules


@pytest.mark.parametrize(("source", "target"), [("halves", "pairs"), ("pairs", "halves")])
def test_the_rotary_order_is_found_behind_a_norm_of_each_head(source, target):
    made = (Decoder(rotary=rotary, norms_heads=True) for rotary in (source, target))
    assert f"rope_to_{target} 3" in assert_ports(trained(next(made)), next(made), tokens).rules


def test_identity_branches_of_different_shapes_each_get_their_kernel():
    class Unit(nn.Module):
        def __init__(self, size, groups):
            super().__init__()
            self.conv, self.identity = nn.Conv2d(3, 3, size, padding=size // 2, groups=groups), nn.BatchNorm2d(3)

        def forward(self, x):
            return self.conv(x) + self.identity(x)

    source = nn.Sequential(Unit(3, 3), nn.Tanh(), Unit(1, 1))
    target = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, groups=3), nn.Tanh(), nn.Conv2d(3, 3, 1))
    assert assert_ports(trained(source), target, IMAGES).rules.count("| identity") == 2


def test_a_proof_settles_the_plans_doubts():
    source, target = trained(Decoder(qkv="blocks")), Decoder()
    converter = cw.Converter(source, target, "qkv -> {q,k,v} | split 0")
    converter.rules += "\nup.weight | transpose\nup.weight | transpose"
    assert any("transposed twice" in warning for warning in converter.warnings)
    assert converter.verify(source, target, tokens(0)).ok
    assert not any("transposed twice" in warning for warning in converter.warnings)
    converter.rules += "\nup.bias | scale 2"
    assert any("transposed twice" in warning for warning in converter.warnings)


def test_constants_that_the_code_multiplies_weights_by():
    class Equalized(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight * 0.25, self.bias * 0.5)

    def net(kind):
        return nn.Sequential(kind(6, 8), nn.Tanh(), nn.Linear(8, 3))

    assert "scale 0.25" in assert_ports(trained(net(Equalized)), net(nn.Linear), noise(4, 6)).rules
    assert "scale 4" in assert_ports(trained(net(nn.Linear)), net(Equalized), noise(4, 6)).rules
    assert "scale" not in assert_ports(trained(net(Equalized)), net(Equalized), noise(4, 6)).rules


def test_a_convolution_of_two_joined_images_is_two_convolutions():
    class Skip(nn.Module):
        def __init__(self, is_joined):
            super().__init__()
            self.first, self.last = nn.Conv2d(3, 5, 1), nn.Conv2d(8 if is_joined else 5, 4, 3)
            self.skip = None if is_joined else nn.Conv2d(3, 4, 3, bias=False)

        def forward(self, x):
            deep = self.first(x).relu()
            return self.last(deep) + self.skip(x) if self.skip else self.last(torch.cat([x, deep], 1))

    assert "split 1 3 5" in assert_ports(trained(Skip(True)), Skip(False), IMAGES).rules
    assert "concat 1" in assert_ports(trained(Skip(False)), Skip(True), IMAGES).rules


def test_layers_in_a_loop_that_feeds_their_result_back():
    class Loop(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.score, self.update = nn.Linear(6, 5), nn.Linear(5, 4), nn.Linear(4, 6)

        def forward(self, x):
            for _ in range(4):
                x = self.update(self.score(self.query(x).tanh()).relu()).tanh()
            return x

    target = Loop()
    target.query, target.score, target.update = (nn.Sequential(each) for each in target.children())
    assert_ports(trained(Loop()), target, noise(4, 6))


def test_another_slope_is_named():
    source, target = (nn.Sequential(nn.Linear(6, 8), nn.LeakyReLU(slope), nn.Linear(8, 3)) for slope in (0.2, 0.01))
    report = cw.port(trained(source), target, noise(4, 6)(0)).verification
    assert "is leaky ReLU of slope 0.01, and the source's is leaky ReLU of slope 0.2" in report.notes[0]


def test_two_activations_in_another_order_are_not_blamed():
    class Gated(nn.Module):
        def __init__(self, is_plain):
            super().__init__()
            self.is_plain, self.both, self.out = is_plain, nn.Linear(6, 12), nn.Linear(6, 3)

        def forward(self, x):
            value, gate = self.both(x).chunk(2, 1)
            return self.out(
                gate.sigmoid() * value.relu() + x if self.is_plain else value.relu() * gate.sigmoid() + x * x
            )

    report = cw.port(trained(Gated(True)), Gated(False), noise(4, 6)(0)).verification
    assert not report and "activation" not in report.notes[0]

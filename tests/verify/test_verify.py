import copy
import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckpt_widgets as cw
from tests.verify.models import RULES, FusedBlock, SeparateBlock, build

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.core.errors.CheckpointWarning")

TOKENS = torch.arange(12).reshape(2, 6)
# The fault as a change to the rules, the layer at which it shows, and the layer that has it.
FAULTS = {
    "swapped k and v": (("{q,k,v}", "{q,v,k}"), "blocks.0.attn.out", "blocks.0.attn.k"),
    "missed square transpose": ((" | transpose", ""), "blocks.0.attn.out", "blocks.0.attn.out"),
    "plain split of a per-head qkv": ((" groups=4", ""), "blocks.0.attn.out", "blocks.0.attn.q"),
    "swapped norms": (("ln_a -> norm1\nln_b -> norm2", "ln_a -> norm2\nln_b -> norm1"), *["blocks.0.norm1"] * 2),
}


@pytest.fixture
def models():
    torch.manual_seed(0)
    return build("layers", FusedBlock), build("blocks", SeparateBlock)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_right_port_agrees(models, isolate):
    report = cw.Converter(*models, RULES).verify(*models, TOKENS, isolate=isolate)
    assert report and report.first_divergence is None and report.output_error < 1e-5
    assert set(report.frame["status"]) == {"agrees"} and len(report.frame) == 18
    assert report.frame["layer"].tolist()[:3] == ["embed", "blocks.0.norm1", "blocks.0.attn.q"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_located_and_mended(models, fault):
    change, shows_at, culprit = FAULTS[fault]
    converter = cw.Converter(*models, RULES.replace(*change))
    report = converter.verify(*models, TOKENS)
    assert not report and report.first_divergence == shows_at and culprit in report.suspects
    assert shows_at in str(report) and "makes the port agree" in str(report)
    assert converter.rules == RULES.replace(*change)
    mended, right = (cw.Converter(*models, rules).state_dict() for rules in (report.proposal, RULES))
    assert all(torch.equal(mended[key], right[key]) for key in right)


def test_two_faults_are_mended_in_turn(models):
    rules = RULES.replace(*FAULTS["swapped norms"][0]).replace(*FAULTS["swapped k and v"][0])
    report = cw.Converter(*models, rules).verify(*models, TOKENS)
    assert cw.Converter(*models, report.proposal).verify(*models, TOKENS).ok


def test_isolation_keeps_an_error_from_compounding(models):
    converter = cw.Converter(*models, RULES + "blocks.0.ffn.0.weight | scale 2")
    compounded, isolated = (
        converter.verify(*models, TOKENS, isolate=each, repair=False).frame for each in (False, True)
    )
    assert (compounded["status"] == "diverges").sum() > 5
    assert isolated.query("status == 'diverges'")["layer"].tolist() == ["blocks.0.ffn.0"]
    assert isolated.query("status == 'diverges'")["rules"].tolist() == [(1, 7)]


def test_a_bare_square_parameter_is_marked_and_then_found():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.projection = nn.Parameter(torch.randn(8, 8))

        def forward(self, x):
            return x @ self.projection

    source, target = Bare(), nn.Sequential(nn.Linear(8, 8, bias=False))
    converter = cw.Converter(source, target)
    converter.rules = converter.suggest()
    assert "# check" in converter.rules
    converter.rules = "projection -> 0.weight"
    converter.rules = converter.verify(source, target, torch.randn(3, 8)).proposal
    assert torch.equal(converter.state_dict()["0.weight"], source.projection.T)


def test_the_models_are_left_as_found_even_after_a_failure(models):
    for model in models:
        model.head.add_module("unused", nn.BatchNorm1d(2).eval())
    before, seed = copy.deepcopy(models), torch.get_rng_state()
    converter = cw.Converter(*models, RULES.replace(" groups=4", ""))
    converter.verify(*models, TOKENS, isolate=True)
    with pytest.raises(cw.CheckpointError, match="target model failed"):
        converter.verify(*models, TOKENS, target_inputs=TOKENS + 100)
    assert torch.equal(seed, torch.get_rng_state())
    for model, original in zip(models, before, strict=True):
        torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
        assert [each.training for each in model.modules()] == [each.training for each in original.modules()]
        assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
        assert model.head.weight is model.embed.weight


def test_a_meta_target_is_run_as_a_copy(models):
    with torch.device("meta"):
        target = build("blocks", SeparateBlock)
    assert cw.Converter(models[0], target, RULES).verify(models[0], target, TOKENS).ok
    assert target.embed.weight.is_meta


def test_a_source_file_may_have_a_prefix_but_other_values_are_noted(models):
    saved = {f"module.{key}": value.clone() for key, value in models[0].state_dict().items()}
    converter = cw.Converter(saved, models[1], "^module ->\n" + RULES)
    assert len(converter.verify(*models, TOKENS).frame) == 18
    saved["module.layers.1.ln_a.weight"] += 1
    assert "holds other values" in str(converter.verify(*models, TOKENS))


def test_a_recording_stands_in_for_the_source_model(models, tmp_path):
    path = cw.record_outputs(models[0], {"input": TOKENS}, tmp_path / "outputs.safetensors")
    assert cw.Converter(*models, RULES).verify(path, models[1]).ok
    report = cw.Converter(*models, RULES.replace(" groups=4", "")).verify(str(path), models[1])
    assert report.first_divergence == "blocks.0.attn.out" and "groups=4" in report.proposal


def test_a_version_1_recording_opens(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    nn.init.eye_(model[0].weight)
    description = {"version": 1, "inputs": [{"$tensor": "0"}], "outputs": ["1"], "calls": {"0": [["0", "1"]]}}
    description["weights"] = {
        "0.weight": {"dtype": "float32", "ndim": 2, "fingerprint": "a666c95f0822c64e", "tied_to": None}
    }
    tensors = {"0": torch.tensor([[1.0, 2.0]]), "1": torch.tensor([[1.0, 2.0]])}
    save_file(tensors, tmp_path / "v1", {"ckpt_widgets.recording": json.dumps(description)})
    report = cw.Converter(model, model).verify(tmp_path / "v1", model)
    assert report.ok and len(report.frame) == len(report.notes) == 1
    save_file(tensors, tmp_path / "v2", {"ckpt_widgets.recording": '{"version": 2}'})
    save_file(tensors, tmp_path / "weights")
    for name, cause in {"v2": "newer release", "weights": "is no recording"}.items():
        with pytest.raises(cw.CheckpointError, match=cause):
            cw.Converter(model, model).verify(tmp_path / name, model)


def test_the_report_draws_its_plot_and_keeps_names_as_text():
    source, target = (nn.Sequential() for _ in range(2))
    for model in (source, target):
        model.add_module("<b>$x^$", nn.Linear(4, 4))
    report = cw.Converter(source, target, "weight | transpose").verify(source, target, torch.randn(3, 4))
    assert "<b>$x^$" in report.plot().get_title("left")
    assert "<img" in report._repr_html_() and "<b>$" not in report._repr_html_()


def test_torch_attention_is_compared_with_paddle_as_a_block():
    paddle = pytest.importorskip("paddle")
    torch.manual_seed(0)
    source = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True)
    target = paddle.nn.TransformerEncoderLayer(16, 4, 24)
    before = target.linear1.weight.numpy().copy()
    rules = "in_proj_{*kind} -> {q,k,v}_proj.{kind} | split 0\nweight$ | transpose"
    assert cw.Converter(source, target, rules).verify(source, target, torch.randn(2, 5, 16)).ok
    report = cw.Converter(source, target, rules.replace("k,v", "v,k")).verify(source, target, torch.randn(2, 5, 16))
    assert report.first_divergence == "self_attn" and "makes the port agree" in str(report)
    assert target.training and (target.linear1.weight.numpy() == before).all()
    back = cw.Converter(target, source, cw.Converter(source, target, rules).inverse())
    assert back.verify(target, source, paddle.randn([2, 5, 16])).ok


def test_fused_projections_and_experts_of_real_models_agree(tmp_path):
    import transformers

    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "initializer_range": 0.3}
    llama, phi, mixtral = (
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **sizes, eos_token_id=1))
        for name in ("llama", "phi3", "mixtral")
    )
    rules = "{q,k,v}_proj -> qkv_proj | concat 0\n{gate,up}_proj -> gate_up_proj | concat 0"
    assert cw.Converter(llama, phi, rules).verify(llama, phi, {"input_ids": TOKENS}).ok
    report = cw.Converter(llama, phi, rules.replace("gate,up", "up,gate")).verify(llama, phi, TOKENS)
    assert report.first_divergence == "model.layers.0.mlp.down_proj" and "{gate,up}" in report.proposal
    report = cw.Converter(mixtral, mixtral, "1.mlp.experts.down_proj | scale 2").verify(mixtral, mixtral, TOKENS)
    assert report.first_divergence == "model.layers.1.mlp.experts"


@pytest.mark.parametrize("source_dtype", [torch.float32, torch.bfloat16])
def test_half_precision_does_not_hide_a_fault_in_small_weights(models, source_dtype):
    for parameter in models[0].parameters():
        nn.init.normal_(parameter, std=0.2)
    source, target = models[0].to(source_dtype), models[1].bfloat16()
    before = copy.deepcopy(target.state_dict())
    assert cw.Converter(source, target, RULES).verify(source, target, TOKENS).ok
    report = cw.Converter(source, target, RULES.replace("{q,k,v}", "{k,q,v}")).verify(source, target, TOKENS)
    assert report.first_divergence == "blocks.0.attn.out" and report.tolerance == 1e-4
    torch.testing.assert_close(target.state_dict(), before, rtol=0, atol=0)
    assert source.embed.weight.dtype == source_dtype and target.head.weight is target.embed.weight


def test_rounding_that_cannot_be_undone_is_no_fault(models):
    source, target = models[0], models[1].bfloat16()
    assert cw.Converter(source, target, RULES + "weight | cast bfloat16").verify(source, target, TOKENS).ok
    rounded = copy.deepcopy(source).bfloat16()
    assert cw.Converter(source, target, RULES).verify(rounded, target, TOKENS).ok
    target.embed.register_forward_hook(lambda _, __, result: result.bfloat16())  # it cannot run in float32
    assert cw.Converter(source, target, RULES).verify(source, target, TOKENS).ok


def test_a_target_that_is_loaded_already_does_not_prove_partial_rules(models):
    models[1].load_state_dict(cw.Converter(*models, RULES).state_dict())
    report = cw.Converter(*models, "").verify(*models, TOKENS)
    assert not report and "incomplete" in report.notes[0]


def test_a_recording_is_a_file_whatever_its_name(models, tmp_path):
    path = cw.record_outputs(models[0], TOKENS, tmp_path / "outputs")
    assert path.is_file() and cw.Converter(*models, RULES).verify(path, models[1]).ok


def test_one_live_model_may_be_the_source_and_the_target():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    before = copy.deepcopy(model.state_dict())
    report = cw.Converter(model, model, "0.weight | transpose").verify(model, model, torch.randn(3, 4))
    assert report.first_divergence == "0" and "makes the port agree" in str(report)
    mended = cw.Converter(model, model, report.proposal).state_dict()
    assert all(torch.equal(each[key], before[key]) for each in (mended, model.state_dict()) for key in before)

"""Adapters that PEFT really writes, merged here and by its own merge_and_unload."""

import copy
import json

import peft
import pytest
import torch
import transformers
from torch import nn

import ckpt_widgets as cw
from ckpt_widgets.lora import read_adapter, scan_experts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SMALL = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
FUSED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def causal(model_type, **settings):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 40} if model_type == "gpt2" else SMALL
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def trained(model, config):
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return adapted


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | settings)


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=1e-5, atol=1e-6)


MIXTRAL = {"num_local_experts": 4}
CASES = {
    "plain": ("llama", {}, {"target_modules": "all-linear"}),
    "rslora and patterns": (
        "llama",
        {},
        {"use_rslora": True, "rank_pattern": {"v_proj": 4}, "alpha_pattern": {r"1\.self_attn\.q_proj": 20}},
    ),
    "dora": ("llama", {}, {"use_dora": True, "target_modules": ["q_proj", "down_proj", "embed_tokens"]}),
    "biases": ("llama", {"attention_bias": True}, {"lora_bias": True}),
    "trained biases": ("llama", {"attention_bias": True}, {"bias": "all"}),
    "modules to save": ("llama", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied, head saved": ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
    "tied, embedding saved": ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"]}),
    "tied, both adapted": ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied, head adapted": ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
    "tying ensured": (
        "llama",
        {"tie_word_embeddings": True},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "conv1d": ("gpt2", {}, {"target_modules": ["attn.c_proj", "lm_head"]}),
    "conv1d dora": ("gpt2", {}, {"target_modules": "all-linear", "use_dora": True}),
    "fused": ("mixtral", MIXTRAL, FUSED),
    "fused, square": ("mixtral", MIXTRAL | {"intermediate_size": 8}, {"target_parameters": ["experts.gate_up_proj"]}),
    "fused by old names": ("mixtral", MIXTRAL, {"target_modules": ["w1", "w2", "w3", "gate", "v_proj"]}),
    "fused, qwen": ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 8}, FUSED),
    "fused, transposed": ("gpt_oss", MIXTRAL | {"intermediate_size": 16, "head_dim": 8}, FUSED),
    "fused, transposed and square": (
        "gpt_oss",
        MIXTRAL | {"intermediate_size": 16, "head_dim": 8},
        {"target_modules": [], "target_parameters": ["experts.down_proj"]},
    ),
}


@pytest.mark.parametrize(("model_type", "sizes", "settings"), CASES.values(), ids=CASES)
def test_a_merge_equals_pefts(tmp_path, model_type, sizes, settings):
    model = causal(model_type, **sizes)
    model.save_pretrained(tmp_path / "base")
    adapted = trained(model, lora(**settings))
    adapted.save_pretrained(tmp_path / "adapter")
    assert set(cw.lora_experts(tmp_path / "adapter")["flag"]) == {""}
    from_live_adapter = cw.Converter(model, adapter=adapted).state_dict()
    expected = adapted.merge_and_unload().state_dict()

    assert_same(from_live_adapter, expected)
    assert_same(cw.Converter(model, adapter=tmp_path / "adapter").state_dict(), expected)
    cw.Converter(tmp_path / "base", adapter=tmp_path / "adapter").export(tmp_path / "merged", progress=False)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict(), expected)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.plane, self.point = nn.Conv1d(3, 5, 3), nn.Conv2d(3, 5, 3), nn.Conv2d(4, 4, 1)
        self.volume, self.attention = nn.Conv3d(2, 3, 2), nn.MultiheadAttention(8, 2)
        self.experts = nn.ModuleList(nn.ModuleDict({"w1": nn.Linear(6, 6)}) for _ in range(3))
        self.bank = nn.Module()
        self.bank.second, self.bank.first = (nn.Parameter(torch.randn(3, 4, 6)) for _ in range(2))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["line", "plane", "point", "volume", "attention", "w1"], "rank_pattern": {"1.w1": 3}},
        {"target_modules": ["line", "plane", "point", "volume", "w1"], "use_dora": True},
        {"target_modules": [], "target_parameters": ["bank.first", "bank.second"], "alpha_pattern": {"first": 1}},
    ],
)
def test_other_layers_merge_as_in_peft(tmp_path, settings):
    torch.manual_seed(0)
    model = Layers()
    adapted = trained(model, lora(**settings))
    adapted.save_pretrained(tmp_path)
    assert_same(cw.Converter(model, adapter=tmp_path).state_dict(), adapted.merge_and_unload().state_dict())


def test_an_old_attention_adapter_counts_twice_as_in_peft(tmp_path):
    model = Layers()
    trained(model, lora(target_modules=["attention"])).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"peft_version": "0.18.0"}))
    expected = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path).merge_and_unload().state_dict()
    assert_same(cw.Converter(model, adapter=tmp_path).state_dict(), expected)


def test_a_live_adapter_merges_at_the_scale_that_it_has_now():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    adapted = trained(model, lora(target_modules=["0", "1"], use_rslora=True))
    adapted.base_model.model[1].scale_layer(0.25)
    merged = cw.Converter(model, adapter=adapted).state_dict()
    assert_same(merged, adapted.merge_and_unload().state_dict())


def test_a_grown_vocabulary_is_carried_over(tmp_path):
    model = causal("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(44, mean_resizing=False)
    adapted = trained(model, lora(target_modules=["q_proj", "embed_tokens"]))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    cw.Converter(tmp_path / "base", adapter=tmp_path / "adapter").export(tmp_path / "merged", progress=False)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same(loaded.state_dict(), adapted.merge_and_unload().state_dict())


def test_each_fused_experts_figures_are_those_of_pefts_update(tmp_path):
    adapted = trained(causal("mixtral", **MIXTRAL), lora(**FUSED))
    adapted.save_pretrained(tmp_path)
    frame = cw.lora_experts(tmp_path).query("matrix == 'BA'")
    outer = adapted.base_model.model.model.layers[1].mlp.experts
    for wrapper in (outer, outer.base_layer):
        rows = frame[frame["module"] == f"model.layers.1.mlp.experts.{wrapper.parameter_name}"]
        expected = wrapper.get_delta_weight("default").flatten(1).norm(dim=1)
        assert rows["norm"].tolist() == pytest.approx(expected.tolist(), rel=1e-5)


def test_a_fresh_adapter_is_untrained_and_not_merged():
    model = causal("mixtral", **MIXTRAL)
    adapted = peft.get_peft_model(copy.deepcopy(model), lora(**FUSED | {"target_modules": ["embed_tokens"]}))
    assert scan_experts(read_adapter(adapted)).notes[0].text.startswith("The adapter is untrained")
    with pytest.raises(cw.CheckpointError, match="would change nothing"):
        cw.Converter(
            model, adapter=peft.get_peft_model_state_dict(adapted, save_embedding_layers=False), adapter_scale=1
        )
    with pytest.raises(cw.CheckpointError, match="would change nothing"):
        cw.Converter(model, adapter=adapted)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lora(init_lora_weights="pissa"), "PiSSA"),
        (lora(alora_invocation_tokens=[1], task_type="CAUSAL_LM"), "aLoRA"),
        (peft.AdaLoraConfig(total_step=10), "ADALORA"),
        (peft.OFTConfig(target_modules=["q_proj"], oft_block_size=4), "OFT"),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, config, name):
    model = causal("llama")
    trained(model, config).save_pretrained(tmp_path)
    with pytest.raises(cw.CheckpointError, match=name):
        cw.Converter(model, adapter=tmp_path)

"""transformers renames many models' keys as it loads them. Adapters have the names in memory, and bases the file's."""

import copy

import peft
import pytest
import torch
import transformers

import ckpt_widgets as cw
from ckpt_widgets.export.report import needs_a_look
from ckpt_widgets.model.config import Config
from ckpt_widgets.model.library import empty_model
from tests.lora.test_merge_peft import lora, trained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT, VISION = SIZES | {"vocab_size": 40}, SIZES | {"image_size": 8, "patch_size": 4}
MOE = TEXT | {"num_local_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 2}
SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
SEQ2SEQ = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIDES.items()}
SEQ2SEQ |= {"vocab_size": 40, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 0}
TOWERS = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION | {"model_type": "clip_vision_model"}}
SETTINGS = {
    "ViTForImageClassification": VISION,
    "LlavaForConditionalGeneration": TOWERS | {"image_token_index": 39},
    "GPTNeoXForCausalLM": TEXT,
    "GraniteMoeForCausalLM": MOE,
    "GptOssForCausalLM": MOE | {"head_dim": 8},
    "T5ForConditionalGeneration": {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1},
    "BartForConditionalGeneration": SEQ2SEQ,
    "MarianMTModel": SEQ2SEQ,
    "RobertaForMaskedLM": TEXT,
    "BertForMaskedLM": TEXT,
    "ModernBertForMaskedLM": TEXT | {"pad_token_id": 0},
}


def saved(name, folder):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    kind(kind.config_class(**copy.deepcopy(SETTINGS[name]))).save_pretrained(folder)
    return kind.from_pretrained(folder)


def logits(model):
    tokens = torch.arange(3, 9)[None]
    if model.main_input_name == "pixel_values":
        return model.eval()(pixel_values=torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)).logits
    return model.eval()(
        input_ids=tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    ).logits


def assert_same_logits(found, expected):
    torch.testing.assert_close(logits(found), logits(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViTForImageClassification", {"target_modules": ["q_proj", "fc1"]}),
        ("LlavaForConditionalGeneration", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        ("GPTNeoXForCausalLM", {"target_modules": ["dense", "lm_head"]}),
    ],
)
def test_an_adapter_merges_into_the_file_and_is_ported_for_peft(tmp_path, name, settings):
    model = saved(name, base := tmp_path / "base")
    adapted = trained(model, lora(**settings))
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    merged = cw.Converter(base, adapter=adapter).export(tmp_path / "merged").path
    assert set(cw.Checkpoint(merged)) == set(cw.Checkpoint(base))
    assert_same_logits(type(model).from_pretrained(merged), adapted)
    ported = cw.Adapter(adapter).through(cw.Converter(base)).export(tmp_path / "ported").path
    assert_same_logits(peft.PeftModel.from_pretrained(model, ported), adapted)
    bare = cw.Converter(cw.Converter(base).state_dict(), adapter=cw.Adapter(adapter).through(cw.Converter(base)))
    torch.testing.assert_close(dict(bare.state_dict()), dict(cw.Checkpoint(merged)))


def test_the_names_that_rules_give_are_not_taken_back(tmp_path):
    adapter = cw.Adapter(trained(saved("GPTNeoXForCausalLM", tmp_path), lora(target_modules=["dense"])))
    ported = adapter.through(cw.Converter(tmp_path, rules="embed_out | drop\n^gpt_neox ->"))
    assert list(ported.modules.index) == ["layers.0.attention.dense"]


@pytest.mark.parametrize("name", list(SETTINGS)[:7])
def test_peft_loads_what_is_extracted_from_files(tmp_path, name):
    model = saved(name, tmp_path / "base")
    tuned = copy.deepcopy(model)
    for parameter in tuned.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    tuned.save_pretrained(tmp_path / "tuned")
    adapter = cw.Adapter.extract(tmp_path / "base", tmp_path / "tuned", 48).export(tmp_path / "adapter").path
    assert_same_logits(peft.PeftModel.from_pretrained(model, adapter), tuned)
    merged = cw.Converter(tmp_path / "base", adapter=adapter).export(tmp_path / "merged").path
    assert_same_logits(type(tuned).from_pretrained(merged), tuned)


@pytest.mark.parametrize(
    ("name", "target", "whole"),
    [
        ("BartForConditionalGeneration", "v_proj", None),
        ("MarianMTModel", "v_proj", ["embed_tokens", "lm_head"]),
        ("RobertaForMaskedLM", "value", ["word_embeddings", "decoder"]),
        ("ModernBertForMaskedLM", "Wqkv", None),
    ],
)
def test_a_grown_vocabulary_takes_its_biases_along(tmp_path, name, target, whole):
    model = saved(name, tmp_path / "base")
    model.resize_token_embeddings(44, mean_resizing=False)
    adapted = trained(model, lora(target_modules=[target], modules_to_save=whole))
    adapted.save_pretrained(tmp_path / "adapter")
    report = cw.Converter(tmp_path / "base", adapter=tmp_path / "adapter").export(tmp_path / "merged")
    assert not needs_a_look(report)
    assert_same_logits(type(model).from_pretrained(report.path), adapted)


def test_a_layer_that_neither_the_base_nor_the_adapter_holds_is_named(tmp_path):
    saved("BertForMaskedLM", tmp_path / "base")
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    trained(model, lora(target_modules=["value"], task_type="SEQ_CLS")).save_pretrained(tmp_path / "adapter")
    with pytest.warns(cw.CheckpointWarning, match="has bert.pooler.dense.weight, bert.pooler.dense.bias, which"):
        cw.Converter(tmp_path / "base", adapter=tmp_path / "adapter").export(tmp_path / "merged")


def test_a_config_with_endless_layers_is_not_built():
    config = TEXT | {"architectures": ["BertModel"], "id2label": {0: "no", 1: "yes"}}
    assert empty_model(Config(config)) is not None
    assert empty_model(Config(config | {"num_hidden_layers": 10**9})) is None

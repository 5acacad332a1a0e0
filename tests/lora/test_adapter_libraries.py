"""Adapters that go to or come from PEFT, diffusers and LyCORIS, judged by those libraries."""

import copy
from itertools import product

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import ckpt_widgets as cw
from tests.lora.test_merge_peft import FUSED, MIXTRAL, assert_same, causal, lora, trained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TOKENS = torch.arange(12).reshape(2, 6)


def assert_same_outputs(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def logits_with(model, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()(TOKENS).logits


@pytest.fixture(scope="module")
def unet_run():
    """A UNet, its adapter with mixed ranks and alphas, and a function that runs either."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [8], "cross_attention_dim": 8, "attention_head_dim": 2, "norm_num_groups": 2}
    unet = diffusers.UNet2DConditionModel(sample_size=8, layers_per_block=1, **blocks, **sizes).eval()
    patterns = {"rank_pattern": {"to_k": 3}, "alpha_pattern": {"conv1": 1}}
    adapted = trained(unet, lora(target_modules=["to_q", "to_k", "to_out.0", "conv1"], use_rslora=True, **patterns))
    inputs = torch.randn(1, 4, 8, 8), 5, torch.randn(1, 3, 8)
    return unet, adapted, lambda model: model(*inputs).sample


def loaded(unet, path, style):
    from diffusers.loaders import StableDiffusionLoraLoaderMixin as Loader

    unet = copy.deepcopy(unet)
    if style == "peft":
        return peft.PeftModel.from_pretrained(unet, path)
    tensors, alphas, metadata = Loader.lora_state_dict(str(path), return_lora_metadata=True)
    Loader.load_lora_into_unet(tensors, alphas, unet, metadata=metadata)
    return unet


@pytest.mark.parametrize(("first", "second"), list(product(("peft", "diffusers", "kohya"), repeat=2)))
def test_every_style_converts_to_every_other(tmp_path, unet_run, first, second):
    unet, adapted, run = unet_run
    adapter = cw.Adapter(cw.Adapter(adapted).export(tmp_path / "first", first).path)
    if first == "kohya" != second:
        with pytest.raises(cw.CheckpointError, match=r"through\(Converter\(base\)\)"):
            adapter.export(tmp_path / "second", second)
        adapter = adapter.through(cw.Converter(unet))
    path = adapter.export(tmp_path / "second", second).path
    assert_same_outputs(run(loaded(unet, path, second)), run(adapted))
    merged = copy.deepcopy(unet)
    merged.load_state_dict(cw.Converter(unet, adapter=path).state_dict())
    assert_same_outputs(run(merged), run(adapted))


def test_peft_loads_an_adapter_that_was_ported_to_fused_projections(tmp_path):
    llama = causal("llama", pad_token_id=0)
    phi = causal("phi3", pad_token_id=0, rms_norm_eps=llama.config.rms_norm_eps)
    adapted = trained(
        llama, lora(target_modules=["q_proj", "v_proj", "up_proj", "o_proj"], modules_to_save=["lm_head"])
    )
    rules = "{q,k,v}_proj -> qkv_proj | concat 0 groups=1\n{gate,up}_proj -> gate_up_proj | concat 0 groups=1"
    converter = cw.Converter(llama, phi, rules)
    phi.load_state_dict(converter.state_dict())
    cw.Adapter(adapted).through(converter).export(tmp_path)
    assert_same_outputs(logits_with(phi, tmp_path), adapted(TOKENS).logits)


@pytest.mark.parametrize(
    ("model_type", "sizes", "settings"),
    [
        ("llama", {}, {"target_modules": ["q_proj", "embed_tokens"]}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"]}),
        ("mixtral", MIXTRAL, FUSED),
        ("gpt_oss", MIXTRAL | {"intermediate_size": 16, "head_dim": 8}, FUSED),
    ],
)
def test_peft_loads_what_is_combined_resized_ported_and_extracted(tmp_path, model_type, sizes, settings):
    model = causal(model_type, **sizes).eval()
    adapted = trained(model, lora(**settings)).eval()
    adapter, expected = cw.Adapter(adapted), adapted(TOKENS).logits
    made = {
        "combined": cw.Adapter.combine([adapter, adapter], [3, -2]).resize(2),
        "ported": adapter.through(cw.Converter(model)),
        "extracted": cw.Adapter.extract(model, copy.deepcopy(adapted).merge_and_unload(), 2),
    }
    for name, each in made.items():
        assert_same_outputs(logits_with(model, each.export(tmp_path / name).path), expected)


@pytest.mark.parametrize("targets", ["all-linear", ["v_proj"]])
def test_dora_follows_a_fusion_and_the_split_that_undoes_it(tmp_path, targets):
    llama = causal("llama").eval()
    phi = causal("phi3", pad_token_id=0, rms_norm_eps=llama.config.rms_norm_eps).eval()
    adapted = trained(llama, lora(target_modules=targets, use_dora=True)).eval()
    rules = "{q,k,v}_proj -> qkv_proj | concat 0 groups=1\n{gate,up}_proj -> gate_up_proj | concat 0 groups=1"
    converter = cw.Converter(llama, phi, rules)
    phi.load_state_dict(converter.state_dict())
    fused = cw.Adapter(adapted).through(converter)
    assert_same_outputs(logits_with(phi, fused.export(tmp_path / "fused").path), adapted(TOKENS).logits)
    apart = fused.through(cw.Converter(phi, llama, converter.inverse())).export(tmp_path / "apart")
    assert_same_outputs(logits_with(llama, apart.path), adapted(TOKENS).logits)


def test_dora_follows_a_transpose_only_where_the_outputs_stay_outputs():
    gpt2 = causal("gpt2")
    adapted = trained(gpt2, lora(target_modules=["c_fc", "attn.c_proj"], use_dora=True))
    adapter, rules = cw.Adapter(adapted), "c_fc -> fc1 | transpose"
    ported = cw.Converter(gpt2, rules=rules)
    merged = cw.Converter(ported.state_dict(), adapter=adapter.through(ported))
    assert_same(merged.state_dict(), cw.Converter(adapted.merge_and_unload(), rules=rules).state_dict())
    with pytest.raises(cw.CheckpointError, match="do not keep the outputs whole"):
        adapter.through(cw.Converter(gpt2, rules="attn.c_proj | transpose"))


def test_dora_on_a_convolution_follows_its_outputs(tmp_path):
    model = convolutions()[:1]
    adapted = trained(model, lora(target_modules=["0"], use_dora=True))
    converter, images = cw.Converter(model, rules="0 | flip 0"), torch.randn(1, 8, 5, 5)
    cw.Adapter(adapted).through(converter).export(tmp_path)
    flipped = copy.deepcopy(model)
    flipped.load_state_dict(converter.state_dict())
    assert_same_outputs(peft.PeftModel.from_pretrained(flipped, tmp_path)(images), adapted(images).flip(1))


def test_peft_loads_the_vectors_and_tied_weights_that_extract_holds_whole(tmp_path):
    model = causal("gpt2").eval()
    tuned = copy.deepcopy(model)
    for parameter in tuned.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    cw.Adapter.extract(model, tuned, 16).export(tmp_path)
    assert_same_outputs(logits_with(model, tmp_path), tuned(TOKENS).logits)


def convolutions():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 1), nn.Linear(24, 36), nn.Linear(36, 36))


ALL = {"target_modules": ["0", "1", "2", "3"]}
PEFT_VARIANTS = {
    "loha": peft.LoHaConfig(r=2, alpha=3, alpha_pattern={"2": 7}, **ALL),
    "loha with a core": peft.LoHaConfig(r=2, alpha=3, use_effective_conv2d=True, **ALL),
    "lokr": peft.LoKrConfig(r=1, alpha=3, **ALL),
    "lokr, whole": peft.LoKrConfig(r=8, alpha=3, **ALL),
    "lokr, both factored": peft.LoKrConfig(r=1, alpha=3, decompose_both=True, use_effective_conv2d=True, **ALL),
    "ia3": peft.IA3Config(feedforward_modules=["1", "3"], **ALL),
}


@pytest.mark.parametrize("config", PEFT_VARIANTS.values(), ids=PEFT_VARIANTS)
def test_pefts_variants_merge_as_in_peft(tmp_path, config):
    model = convolutions()
    adapted = trained(model, config)
    adapted.save_pretrained(tmp_path)
    assert_same(cw.Converter(model, adapter=tmp_path).state_dict(), adapted.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gpt2", peft.IA3Config()),
        ("llama", peft.IA3Config()),
        ("llama", lora(trainable_token_indices=[7, 3])),
        ("gpt2", lora(trainable_token_indices={"wte": [5]})),
        ("llama", peft.TrainableTokensConfig(token_indices=[1, 39])),
    ],
)
def test_gains_and_tokens_merge_as_in_peft(tmp_path, model_type, config):
    model = causal(model_type)
    adapted = trained(model, config)
    adapted.save_pretrained(tmp_path)
    assert_same(cw.Converter(model, adapter=tmp_path).state_dict(), adapted.merge_and_unload().state_dict())


@pytest.mark.parametrize("dora", [{}, {"dora_wd": True}, {"dora_wd": True, "wd_on_output": False}])
@pytest.mark.parametrize(("algo", "rank"), [("lora", 2), ("loha", 2), ("lokr", 1), ("lokr", 64)])
def test_kohyas_files_merge_as_lycoris_runs_them(tmp_path, algo, rank, dora):
    lycoris = pytest.importorskip("lycoris")
    model = convolutions()
    tuned = copy.deepcopy(model)
    network = lycoris.create_lycoris(tuned, 1.0, rank, 3, conv_dim=rank, conv_alpha=3, algo=algo, **dora)
    network.apply_to()
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    network.save_weights(str(tmp_path / "a.safetensors"), torch.float32, {})
    assert any("dora_scale" in key for key in load_file(tmp_path / "a.safetensors")) == bool(dora)
    images = torch.randn(1, 8, 5, 26)
    model.load_state_dict(cw.Converter(model, adapter=tmp_path / "a.safetensors").state_dict())
    assert_same_outputs(model(images), tuned(images))


def test_a_file_with_both_base_and_adapter_merges_with_itself(tmp_path):
    adapted = trained(causal("llama"), lora(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    torch.save(adapted.state_dict(), path := tmp_path / "pytorch_model.bin")
    merged = cw.Converter(path, adapter=path, adapter_scale=3).state_dict()
    assert_same(merged, adapted.merge_and_unload().state_dict())


def test_a_tied_head_warns_and_untying_gives_the_trained_model(tmp_path):
    model = causal("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "base")
    adapted = trained(model, lora(target_modules=["lm_head"]))
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.warns(cw.CheckpointWarning, match="changes both.*adapter_untie=True"):
        cw.Converter(tmp_path / "base", adapter=tmp_path / "adapter")
    cw.Converter(tmp_path / "base", adapter=tmp_path / "adapter", adapter_untie=True).export(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same_outputs(merged(TOKENS).logits, adapted(TOKENS).logits)


QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "head_dim": 8}


@pytest.mark.parametrize(("model_type", "sizes"), [("mixtral", MIXTRAL), ("qwen3_moe", QWEN_MOE)])
@pytest.mark.parametrize("settings", [{}, {"use_rslora": True, "rank_pattern": {"q_proj": 4, "down_proj": 8}}])
def test_peft_loads_a_pair_for_each_expert_into_fused_experts(tmp_path, model_type, sizes, settings):
    model = causal(model_type, **sizes).eval()
    parameters = [*FUSED["target_parameters"], "gate.weight"]
    adapted = trained(model, lora(**FUSED | settings | {"target_parameters": parameters})).eval()
    model.save_pretrained(base := tmp_path / "base")
    copy.deepcopy(adapted).merge_and_unload().save_pretrained(tmp_path / "tuned")
    assert any("experts.3." in key for key in cw.Checkpoint(base))
    kohya = cw.Adapter(cw.Adapter(adapted).export(tmp_path / "kohya", "kohya").path)
    made = {
        "ported": cw.Adapter(adapted).through(cw.Converter(base)),
        "extracted": cw.Adapter.extract(base, tmp_path / "tuned", 8),
        "from kohya": kohya.through(cw.Converter(base)),
        "from kohya, fused": kohya.through(cw.Converter(model)),
    }
    for name, each in made.items():
        assert_same_outputs(logits_with(model, each.export(tmp_path / name).path), adapted(TOKENS).logits)


def test_an_expert_that_never_changed_keeps_its_place(tmp_path):
    model = causal("mixtral", **MIXTRAL).eval()
    tuned = copy.deepcopy(model)
    for parameter in tuned.model.layers[1].mlp.experts.parameters():
        parameter.data[[0, 2]] += 0.3 * torch.randn_like(parameter[:2])
    for name, each in {"base": model, "tuned": tuned}.items():
        each.save_pretrained(tmp_path / name)
    cw.Adapter.extract(tmp_path / "base", tmp_path / "tuned", 12).export(tmp_path / "adapter")
    assert_same_outputs(logits_with(model, tmp_path / "adapter"), tuned(TOKENS).logits)


def test_kohyas_names_for_gpt2_are_resolved(tmp_path):
    model = causal("gpt2").eval()
    adapted = trained(model, lora(target_modules=["c_attn", "c_proj"])).eval()
    kohya = cw.Adapter(cw.Adapter(adapted).export(tmp_path / "kohya", "kohya").path)
    kohya.through(cw.Converter(model)).export(tmp_path / "peft")
    assert_same_outputs(logits_with(model, tmp_path / "peft"), adapted(TOKENS).logits)
    kept = kohya.without(modules=["h.1"])
    assert {key.split("_h_")[1][0] for key in kept if "lora_up" in key and kept[key].any()} == {"0"}


@pytest.mark.parametrize("targets", [["c_attn", "c_proj"], ["attn.c_proj"]])
def test_an_adapter_follows_gpt2_onto_linear_layers_of_the_same_names(tmp_path, targets):
    model = causal("gpt2").eval()
    adapted = trained(model, lora(target_modules=targets)).eval()
    linear = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, transformers.Conv1D):
            linear.set_submodule(name, nn.Linear(*layer.weight.shape))
    converter = cw.Converter(model, rules="\n".join(f"c_{name}.weight | transpose" for name in ("attn", "proj", "fc")))
    linear.load_state_dict(converter.state_dict())
    ported = cw.Adapter(adapted).through(converter)
    assert_same_outputs(logits_with(linear, ported.export(tmp_path).path), adapted(TOKENS).logits)
    linear.load_state_dict(cw.Converter(converter.checkpoint(), adapter=ported).state_dict())
    assert_same_outputs(linear(TOKENS).logits, adapted(TOKENS).logits)


def test_a_saved_head_can_be_left_out(tmp_path):
    model = causal("llama").eval()
    adapted = trained(model, lora(modules_to_save=["lm_head", "input_layernorm"])).eval()
    cw.Adapter(adapted).without(modules=["lm_head", "layers.0.input_layernorm"]).export(tmp_path)
    expected = adapted.merge_and_unload()
    expected.lm_head, expected.model.layers[0].input_layernorm = model.lm_head, model.model.layers[0].input_layernorm
    assert_same_outputs(logits_with(model, tmp_path), expected(TOKENS).logits)


def test_the_table_that_peft_saves_beside_an_embeddings_factors_is_not_summed(tmp_path):
    model = causal("llama").eval()
    adapted = trained(model, lora(target_modules=["q_proj", "embed_tokens"])).eval()
    adapted.save_pretrained(tmp_path / "one")
    assert any(key.endswith("base_layer.weight") for key in cw.Checkpoint(tmp_path / "one"))
    adapters = [tmp_path / "one", tmp_path / "one", trained(model, lora())]
    cw.Adapter.combine(adapters, [3, -2, 0]).export(tmp_path / "sum")
    assert_same_outputs(logits_with(model, tmp_path / "sum"), adapted(TOKENS).logits)


def test_the_original_unets_names_merge_where_diffusers_puts_them(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    from diffusers.loaders import StableDiffusionXLLoraLoaderMixin as Loader

    blocks = {
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    }
    sizes = {"block_out_channels": [8, 8], "cross_attention_dim": 8, "attention_head_dim": 2, "norm_num_groups": 2}
    unet = diffusers.UNet2DConditionModel(**blocks, **sizes)
    windows = dict.fromkeys(["input_blocks_2_0_in_layers_2", "input_blocks_3_0_op", "output_blocks_2_2_conv"], (3, 3))
    windows |= {"middle_block_2_out_layers_3": (3, 3), "middle_block_1_transformer_blocks_0_attn1_to_q": ()}
    windows |= {f"{block}_1_transformer_blocks_0_attn2_to_v": () for block in ("input_blocks_5", "output_blocks_1")}
    tensors = {}
    for name, window in windows.items():
        tensors[f"lora_unet_{name}.lora_down.weight"] = torch.randn(2, 8, *window)
        tensors[f"lora_unet_{name}.lora_up.weight"] = torch.randn(8, 2, *[1] * len(window))
        tensors[f"lora_unet_{name}.alpha"] = torch.tensor(1.0)
    merged = cw.Converter(unet, adapter=tensors).state_dict()
    Loader.load_lora_into_unet(*Loader.lora_state_dict(dict(tensors), unet_config=unet.config), unet)
    unet.fuse_lora()
    unet.unload_lora()
    assert_same(merged, unet.state_dict())


def test_kohyas_text_encoder_merges_without_the_towers_prefix():
    name, base = (
        "lora_te_text_model_encoder_layers_0_fc",
        {"text_encoder.encoder.layers.0.fc.weight": torch.zeros(3, 2)},
    )
    factors = {"lora_down.weight": torch.ones(1, 2), "lora_up.weight": torch.ones(3, 1), "alpha": torch.tensor(2.0)}
    merged = cw.Converter(base, adapter={f"{name}.{role}": each for role, each in factors.items()}).state_dict()
    assert_same(merged, {key: each + 2 for key, each in base.items()})


def test_the_norms_that_lycoris_trains_merge(tmp_path):
    lycoris = pytest.importorskip("lycoris")
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    tuned = copy.deepcopy(model)
    network = lycoris.create_lycoris(tuned, 1.0, 2, 3, algo="lora", train_norm=True)
    network.apply_to()
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    network.save_weights(str(path := tmp_path / "a.safetensors"), torch.float32, {})
    assert any(key.endswith("w_norm") for key in load_file(path))
    model.load_state_dict(cw.Converter(model, adapter=path).state_dict())
    assert_same_outputs(model(rows := torch.randn(3, 8)), tuned(rows))


@pytest.mark.parametrize(
    ("path", "has_dora", "words"),
    [
        ("unet.mid_block.to_q", True, "ignores the dora_scale"),
        ("transformer.blocks.0.to_q", False, "may not load"),
        ("text_encoder.encoder.layers.0.self_attn.q_proj", False, "has no out_proj"),
    ],
)
def test_what_diffusers_gets_wrong_in_a_kohya_file_is_named(tmp_path, path, has_dora, words):
    tensors = {f"{path}.lora_A.weight": torch.ones(1, 2), f"{path}.lora_B.weight": torch.ones(2, 1)}
    tensors |= {f"{path}.lora_magnitude_vector": torch.ones(2)} if has_dora else {}
    with pytest.warns(cw.CheckpointWarning, match=words):
        cw.Adapter(tensors, scale=1).export(tmp_path / "a.safetensors", "kohya")


def test_an_adapter_that_replaces_its_own_file_keeps_it(tmp_path):
    trained(causal("llama"), lora()).save_pretrained(tmp_path)
    before = (tmp_path / "adapter_model.safetensors").read_bytes()
    cw.Adapter(tmp_path).resize(1).export(tmp_path, overwrite=True)
    assert before in [file.read_bytes() for file in tmp_path.glob("*.replaced")]
    assert set(cw.Adapter(tmp_path).modules["rank"]) == {1}


def test_a_merge_takes_the_modules_that_sentence_transformers_trained(tmp_path):
    for folder in ("base", "adapter"):
        (tmp_path / folder / "2_Dense").mkdir(parents=True)
        (tmp_path / folder / "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
        save_file({"linear.weight": torch.randn(2, 2)}, tmp_path / folder / "2_Dense/model.safetensors")
    (model := causal("llama")).save_pretrained(tmp_path / "base")
    trained(model, lora()).save_pretrained(tmp_path / "adapter")
    cw.Converter(tmp_path / "base", adapter=tmp_path / "adapter").export(tmp_path / "merged")
    assert_same(*(load_file(tmp_path / each / "2_Dense/model.safetensors") for each in ("merged", "adapter")))

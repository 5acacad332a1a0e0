import json
import warnings

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

import ckpt_widgets as cw
from ckpt_widgets.assist.quantizing import quantizing_rules
from ckpt_widgets.model.config import Config
from ckpt_widgets.model.quantization.writing.config import loading_limit

SCHEMES = ["int8", "float8", "int4"]
USUAL_ERROR = {"int8": 0.008, "float8": 0.027, "int4": 0.11}  # on normal values


def layers(shape=(200, 384), dtype=torch.bfloat16):
    torch.manual_seed(0)
    tensors = {f"layers.{n}.fc.weight": 0.02 * torch.randn(shape) for n in range(3)}
    tensors |= {"layers.0.fc.bias": torch.randn(shape[0]), "norm.weight": torch.rand(shape[1])}
    tensors |= {"embed.weight": torch.randn(shape), "mlp.gate.weight": torch.randn(4, shape[1])}
    return {key: value.to(dtype) for key, value in tensors.items()}


def dequantized(source):
    converter = cw.Converter(source, rules="^ | dequantize")
    return {key.removesuffix("_packed"): value for key, value in converter.state_dict().items()}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1500, 384), torch.bfloat16), ((130, 576), torch.float16), ((33, 101), torch.float32)]
)
def test_the_measured_error_and_size_are_those_of_the_file(tmp_path, scheme, shape, dtype):
    tensors, path = layers(shape, dtype), tmp_path / "out.safetensors"
    tensors["layers.1.fc.weight"] = tensors["layers.1.fc.weight"].T.contiguous().T
    tensors["layers.2.fc.weight"][:2] *= torch.tensor([[0], [1e-4]], dtype=dtype)
    cw.Converter(tensors, rules=f"^ | quantize {scheme}").export(path, progress=False)
    measured, restored = cw.Footprint(tensors).measure(scheme), dequantized(path)
    assert list(measured.columns) == ["rel_l2", "nbytes"]
    assert measured["nbytes"].sum() == sum(value.nbytes for value in load_file(path).values())
    for key, value in tensors.items():
        error = float((restored[key].double() - value.double()).norm() / value.double().norm())
        assert measured.loc[key, "rel_l2"] == pytest.approx(error)
        assert error == pytest.approx(USUAL_ERROR[scheme] if key.endswith("fc.weight") else 0, rel=0.3)


def test_kept_weights_stay_and_a_rename_takes_the_scales_along():
    keys = [f"layers.{layer}.experts.{expert}.w.weight" for layer in range(3) for expert in range(3)]
    keys += ["head.weight", "a b.007.weight", "a b.008.weight", "layers.0.q.weight", "layers.1.q.weight"]
    kept = {*keys[:4], "head.weight", "a b.007.weight"}
    rules = quantizing_rules("int8", keys, kept) + "^layers -> blocks"
    result = cw.Converter({key: torch.randn(4, 4) for key in keys}, rules=rules).state_dict()
    scaled = {key.removesuffix("_scale").replace("blocks", "layers") for key in result if key.endswith("_scale")}
    assert scaled == set(keys) - kept


def test_the_first_rule_to_quantize_a_weight_wins_and_dtype_spares_its_parts():
    rules = "layers.0.fc -> first | quantize float8\n^ | quantize int4"
    result = cw.Converter(layers(), rules=rules).state_dict(dtype="float32")
    assert (result["first.weight"].dtype, result["first.bias"].dtype) == (torch.float8_e4m3fn, torch.float32)
    assert result["layers.1.fc.weight_shape"].tolist() == [200, 384]
    assert "first.weight_scale_packed" not in result


def test_tied_weights_stay():
    shared = torch.randn(8, 8)
    with pytest.warns(cw.CheckpointWarning, match="quantizes nothing"):
        result = cw.Converter({"a.weight": shared, "b.weight": shared}, rules="^ | quantize int8").state_dict()
    assert [value.dtype for value in result.values()] == [torch.float32] * 2


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("^ | quantize int3", "The schemes are int8, float8, int4"),
        ("^ | quantize int8 | transpose", "must be the last op"),
        ("^ | quantize int8\nweight_scale | drop", "what line 1 has quantized"),
        ("^ | quantize float8\n^ | cast float16", "what line 1 has quantized"),
    ],
)
def test_what_would_part_codes_from_scales_is_refused(rules, cause):
    with pytest.raises(cw.CheckpointError, match=cause):
        cw.Converter(layers(), rules=rules).state_dict()


def test_a_quantized_source_must_be_dequantized_first():
    packed = cw.Converter(layers(), rules="^ | quantize float8").state_dict()
    with pytest.raises(cw.CheckpointError, match="Put dequantize before"):
        cw.Converter(packed, rules="^ | quantize int4").state_dict()
    with pytest.raises(cw.CheckpointError, match="dequantize"):
        cw.Footprint(packed).measure("int4")
    assert "layers.0.fc.weight_packed" in cw.Converter(packed, rules="^ | dequantize | quantize int4").state_dict()


def test_int4_is_quantized_again_under_the_new_scheme_s_keys():
    packed = cw.Converter(layers(), rules="^ | quantize int4").state_dict()
    again = cw.Converter(packed, rules="^ | dequantize | quantize int8").state_dict()
    assert again.keys() == cw.Converter(layers(), rules="^ | quantize int8").state_dict().keys()


@pytest.mark.parametrize(
    ("tensors", "rules", "words"),
    [
        ({"norm.weight": torch.ones(8)}, "^ | quantize int8", "quantizes nothing"),
        ({"fc.weight": torch.ones(8, 8).to(torch.float8_e4m3fn)}, "^ | dequantize", "finds no scale for fc.weight"),
    ],
)
def test_a_rule_that_changes_nothing_warns(tensors, rules, words):
    assert words in str(cw.Converter(tensors, rules=rules).warnings)
    assert not cw.Converter(layers(), rules=rules).warnings


def test_a_nan_has_no_error_and_stops_the_export():
    tensors = layers()
    tensors["layers.1.fc.weight"][5, 5] = torch.nan
    assert cw.Footprint(tensors).measure("int8")["rel_l2"].isna().to_dict() == {
        key: key == "layers.1.fc.weight" for key in tensors
    }
    with pytest.raises(cw.CheckpointError, match=r"layers\.1\.fc\.weight holds NaN"):
        cw.Converter(tensors, rules="^ | quantize int8").state_dict()


def test_a_plain_float8_cast_points_to_quantize():
    with pytest.warns(cw.CheckpointWarning, match="no scales.*quantize float8"):
        cw.Converter(layers()).state_dict(dtype="float8_e4m3fn")


@pytest.mark.parametrize(("scheme", "is_limited"), [("int8", True), ("int4", False)])
def test_experts_that_transformers_cannot_fuse_are_known(scheme, is_limited):
    experts = {f"layers.0.experts.{n}.w1.weight": torch.randn(4, 128) for n in range(2)}
    records = cw.Converter(experts, rules=f"^ | quantize {scheme}").checkpoint().records
    assert bool(loading_limit(records, Config())) == is_limited


def assert_loads_as_our_dequantized_weights(source, rules, folder):
    from transformers import AutoModelForCausalLM

    with warnings.catch_warnings():
        warnings.simplefilter("error", cw.CheckpointWarning)
        cw.Converter(source, rules=rules).export(folder / "packed", progress=False)
        cw.Converter(folder / "packed", rules="^ | dequantize").export(
            folder / "plain", dtype="float32", progress=False
        )
    assert json.loads((folder / "packed/config.json").read_text())["quantization_config"]["config_groups"]
    logits = []
    for name in ("packed", "plain"):
        model, loading = AutoModelForCausalLM.from_pretrained(
            folder / name, dtype=torch.float32, output_loading_info=True
        )
        assert not any(loading.values())
        with torch.no_grad():
            logits.append(model(torch.arange(1, 9)[None]).logits)
    assert torch.equal(*logits)
    return logits[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme"), [*(("llama", each) for each in [*SCHEMES, "mixed"]), ("qwen3_moe", "int4")]
)
def test_transformers_loads_the_folder(tmp_path, family, scheme):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"intermediate_size": 256, "moe_intermediate_size": 128, "vocab_size": 50}
    sizes["hidden_size"] = 256 if family == "qwen3_moe" else 192  # 192 needs groups of 64
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 8}
    config = AutoConfig.for_model(family, **sizes, **counts, tie_word_embeddings=family == "llama")
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    mixed = "layers.0.self_attn | quantize int4\no_proj | quantize float8"
    rules = mixed if scheme == "mixed" else f"^ | quantize {scheme}"
    assert_loads_as_our_dequantized_weights(tmp_path / "source", rules, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_folder_with_one_layer_dequantized_still_loads(tmp_path, scheme):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=50, **sizes))
    cw.Converter(model, rules=f"^ | quantize {scheme}").export(tmp_path / "source", progress=False)
    assert_loads_as_our_dequantized_weights(tmp_path / "source", "layers.0.mlp | dequantize", tmp_path)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_smollm2_has_the_logits_of_our_dequantized_weights(tmp_path, scheme):
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.safetensors"])
    errors = cw.Footprint(source).measure(scheme)["rel_l2"]
    rules = quantizing_rules(scheme, errors.index[errors > 0], errors.nlargest(3).index.tolist())
    assert_loads_as_our_dequantized_weights(source, rules, tmp_path)
    packed = cw.Checkpoint(tmp_path / "packed")
    assert len(packed.quantized) == 30 * 7 - 3
    assert not packed.problems


@pytest.mark.slow
def test_layers_that_transformers_renames_as_it_loads_them_are_named(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, **sizes))
    model.save_pretrained(tmp_path / "vit")
    with pytest.warns(cw.CheckpointWarning, match="other names in memory for vit.encoder.*quantize the loaded model"):
        cw.Converter(tmp_path / "vit", rules="^ | quantize int8").export(tmp_path / "from the folder")
    report = cw.Converter(model, rules="^ | quantize int8").export(tmp_path / "from the model")
    assert not any("other names" in note for note in report.notes)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "loads"), [("falcon", False), ("llama", True)])
def test_a_model_that_cannot_load_packed_layers_is_named(tmp_path, family, loads):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=9, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "plain")
    with warnings.catch_warnings(record=True):
        report = cw.Converter(tmp_path / "plain", rules="^ | quantize int4").export(tmp_path / "packed")
    assert any("cannot load packed" in alarm for alarm in report.notes) != loads


def test_diffusers_is_known_not_to_load_the_layout():
    assert "diffusers does not load" in loading_limit({}, Config({"_diffusers_version": "1"}))

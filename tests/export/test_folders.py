"""Folders that the real libraries load: shards, ties, configs and tokenizers."""

import json

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file

import ckpt_widgets as cw
from ckpt_widgets.export import DestinationExistsError, export_tensors
from ckpt_widgets.export.content.shards import parse_size


def llama(seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True, **settings)
    return transformers.LlamaForCausalLM(config).eval()


def assert_loads_as(folder, model):
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def folder_with(folder, tensors, **files):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    for name, content in files.items():
        (folder / ".".join(name.rsplit("_", 1))).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("format", ["safetensors", "torch"])
@pytest.mark.parametrize("max_shard_size", [None, 500, "2kB"])
@pytest.mark.parametrize("ties", ["copy", "once"])
def test_from_pretrained_loads_a_live_model(tmp_path, export, format, max_shard_size, ties):
    model = llama()
    report = export(model, tmp_path / "llama-3.1", format=format, max_shard_size=max_shard_size, ties=ties)
    assert_loads_as(report.path, model)
    assert set(report.files) == set(report.path.iterdir())
    assert any(file.name.endswith(".index.json") for file in report.files) == bool(max_shard_size)


def test_ties_in_safetensors_suit_each_loader(tmp_path, export):
    model, fresh = llama(), llama(seed=1)
    report = export(model, tmp_path / "copy.safetensors")
    fresh.load_state_dict(load_file(report.path), strict=True)
    assert torch.equal(fresh.lm_head.weight, model.lm_head.weight)
    assert "lm_head.weight = model.embed_tokens.weight" in str(report)

    head_first = dict(sorted(model.state_dict().items()))
    export(head_first, tmp_path / "once.safetensors", ties="once")
    load_model(fresh := llama(seed=2), tmp_path / "once.safetensors", strict=True)
    assert torch.equal(fresh.lm_head.weight, model.lm_head.weight)
    metadata = safe_open(tmp_path / "once.safetensors", "pt").metadata()
    assert metadata["lm_head.weight"] == "model.embed_tokens.weight"


def test_the_index_lists_every_tensor(tmp_path, export, source, tensors):
    report = export(source, tmp_path / "net.safetensors", max_shard_size=1000)
    index = json.loads(report.path.read_text())
    assert report.path.name == "net.safetensors.index.json"
    assert index["metadata"]["total_size"] == 2400
    assert set(index["weight_map"].values()) == {f"net-0000{number}-of-00003.safetensors" for number in (1, 2, 3)}
    torch.testing.assert_close({k: load_file(tmp_path / f)[k] for k, f in index["weight_map"].items()}, tensors)
    torch.testing.assert_close(dict(cw.Checkpoint(report.path)), tensors)
    assert safe_open(report.files[1], "pt").metadata() == {"format": "pt", "licence": "MIT"}


def test_a_quantized_weight_shares_a_shard_with_its_scales(tmp_path, export):
    weight, scale = torch.zeros(16, 16).to(torch.float8_e4m3fn), torch.ones(1, 1)
    tensors = {"a.weight": weight, "b.weight": weight.clone(), "a.weight_scale_inv": scale}
    files = json.loads(export(tensors, tmp_path / "a.safetensors", max_shard_size=1).path.read_text())["weight_map"]
    assert files["a.weight"] == files["a.weight_scale_inv"] != files["b.weight"]


@pytest.mark.parametrize(("before", "after"), [(500, None), (None, 500), (500, 2000)])
def test_overwriting_leaves_no_stale_weights_and_every_other_file(tmp_path, export, files_in, before, after):
    folder, model = tmp_path / "out", llama(seed=1)
    export(llama(), folder, max_shard_size=before)
    others = {"notes.txt", "model.fp16.safetensors", "optimizer.pt", "ema-00001-of-00002.safetensors"}
    for name in others:
        (folder / name).write_text("mine")
    untouched = files_in(tmp_path)
    with pytest.raises(DestinationExistsError, match="overwrite=True"):
        export(model, folder, max_shard_size=after)
    assert files_in(tmp_path) == untouched

    report = export(model, folder, max_shard_size=after, overwrite=True)
    assert_loads_as(folder, model)
    assert {path.name for path in set(folder.iterdir()) - set(report.files)} == others
    assert list(tmp_path.iterdir()) == [folder]


def test_an_old_index_cannot_remove_files_elsewhere(tmp_path, export, source):
    (tmp_path / "out").mkdir()
    for name in ("out/part.safetensors", "outside.safetensors"):
        (tmp_path / name).write_text("old")
    index = {"weight_map": {"a": "part.safetensors", "b": "../outside.safetensors"}}
    (tmp_path / "out/model.safetensors.index.json").write_text(json.dumps(index))
    export(source, tmp_path / "out", overwrite=True)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    assert (tmp_path / "outside.safetensors").exists()


def test_weights_in_another_format_never_shadow_the_export(tmp_path, export):
    export(llama(), tmp_path, format="torch")
    report = export(model := llama(seed=1), tmp_path)  # the config is the same, so nothing is replaced
    assert "pytorch_model.bin was left" in str(report)
    assert_loads_as(tmp_path, model)
    with pytest.raises(cw.CheckpointError, match="would load instead"):
        export(model, tmp_path, format="torch", overwrite=True)


def test_resharding_in_place(tmp_path, export):
    (model := llama()).save_pretrained(tmp_path, max_shard_size=2000)
    report = export(tmp_path, tmp_path, max_shard_size=700, overwrite=True)
    assert "replaced its own source" in str(report)
    assert_loads_as(tmp_path, model)


def test_each_family_of_files_comes_from_the_target_where_it_has_one(tmp_path, export, tensors):
    config = {"model_type": "new", "torch_dtype": "float32", "text_config": {"dtype": "float32"}, "auto_map": {}}
    halves = {key: tensor.half() for key, tensor in tensors.items()}
    source = folder_with(
        tmp_path / "source",
        halves,
        config_json={"model_type": "old"},
        vocab_json="old",
        preprocessor_config_json="old",
        trainer_state_json="old",
        modeling_py="old",
    )
    target = folder_with(tmp_path / "target", tensors, config_json=config, tokenizer_json="new", modeling_py="new")
    out = export(source, tmp_path / "out", target).path
    assert config_in(out) == config | {"torch_dtype": "float16", "text_config": {"dtype": "float16"}}
    carried = {path.name: json.loads(path.read_text()) for path in out.glob("[!c]*") if path.stem != "model"}
    assert carried == {"tokenizer.json": "new", "modeling.py": "new", "preprocessor_config.json": "old"}
    assert "config" not in safe_open(out / "model.safetensors", "pt").metadata()


def test_a_target_on_the_meta_device_gives_its_config(tmp_path, export):
    (model := llama()).bfloat16().save_pretrained(tmp_path / "source")
    with torch.device("meta"):
        target = llama(rms_norm_eps=0.5)
    out = export(tmp_path / "source", tmp_path / "out", target).path
    assert (config_in(out)["rms_norm_eps"], config_in(out)["dtype"]) == (0.5, "bfloat16")
    assert_loads_as(out, model)


def test_dequantized_weights_lose_their_quantization_config(tmp_path):
    packed = {"a.weight": torch.zeros(4, 4).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.ones(1, 1)}
    config = {"dtype": "bfloat16", "quantization_config": {"quant_method": "fp8"}}
    source = cw.Checkpoint(folder_with(tmp_path / "source", packed, config_json=config))
    export_tensors(source.records, tmp_path / "same", source=source)
    assert config_in(tmp_path / "same") == config
    export_tensors(cw.Checkpoint({"a.weight": torch.zeros(4, 4)}).records, tmp_path / "dense", source=source)
    assert config_in(tmp_path / "dense") == {"dtype": "float32"}


@pytest.mark.slow
def test_diffusers_and_peft_find_their_weights(tmp_path, export):
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    export(vae, tmp_path / "vae", max_shard_size=4000)
    torch.testing.assert_close(diffusers.AutoencoderKL.from_pretrained(tmp_path / "vae").state_dict(), vae.state_dict())

    tuned = peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "saved")
    export(tmp_path / "saved", tmp_path / "adapter")
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter").state_dict(), tuned.state_dict()
    )


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [("5GB", 5 * 10**9), (" 1.5 gib ", 3 * 2**29), ("300", 300), ("2M", 2 * 10**6), (5e9, 5 * 10**9)],
)
def test_sizes(size, nbytes):
    assert parse_size(size) == nbytes


@pytest.mark.parametrize("size", [0, -1, True, "", "big", "0GB", float("nan"), float("inf"), [1]])
def test_bad_sizes(size):
    with pytest.raises(cw.CheckpointError, match="max_shard_size"):
        parse_size(size)


def test_a_whole_model_is_not_put_beside_an_adapter(tmp_path, export, source):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(cw.CheckpointError, match="holds an adapter"):
        export(source, tmp_path, overwrite=True)


def test_a_conversion_from_start_to_end(tmp_path):
    model = llama()
    state = {f"module.{key}": tensor for key, tensor in model.state_dict().items() if key != "lm_head.weight"}
    torch.save({"state_dict": state | {"module.spare": torch.ones(1)}, "epoch": 3}, tmp_path / "run.ckpt")
    with torch.device("meta"):
        target = llama()
    converter = cw.Converter(tmp_path / "run.ckpt", target, "^module ->\nspare | drop")
    report = converter.export(tmp_path / "out", max_shard_size="1kB", dtype="bfloat16")
    assert (report.tensors, report.dropped) == (len(model.state_dict()), 1)
    assert config_in(tmp_path / "out")["dtype"] == "bfloat16"
    assert_loads_as(tmp_path / "out", model.bfloat16())

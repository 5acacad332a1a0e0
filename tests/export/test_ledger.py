"""Each file and entry of a source is carried, rewritten, or named in the report."""

import json
import os
import shutil
import warnings
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import ckpt_widgets as cw
from ckpt_widgets.export.content import listing
from ckpt_widgets.model.config_fit.check import config_mismatches
from tests.range_server import serve

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 3, "vocab_size": 10}
LLAMA |= {"hidden_size": 4, "num_attention_heads": 2, "tie_word_embeddings": False}


def llama_weights():
    shapes = {f"model.layers.{number}.self_attn.{name}_proj.weight": (4, 4) for number in range(3) for name in "qk"}
    shapes |= {"model.embed_tokens.weight": (10, 4), "lm_head.weight": (10, 4)}
    return {key: torch.randn(shape) for key, shape in shapes.items()}


def folder_with(folder, files, tensors=None, config=LLAMA):
    files = {"config.json": json.dumps(config), "model.safetensors": tensors or llama_weights()} | files
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            (save_file if name.endswith("safetensors") else torch.save)(content, folder / name)
    return folder


def export(source, path, rules="", **options):
    return cw.Converter(source, rules=rules).export(path, progress=False, **options)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


FOLDERS = ["", "", "assets/", "a/b/c/d/e/", ".git/", "1_Pooling/", "onnx/"]
NAMES = ["README.md", "x.unknown", "tokenizer.json", "m.py", ".env", "trainer_state.json", "model.onnx", "big.txt"]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sets(st.tuples(st.sampled_from(FOLDERS), st.sampled_from(NAMES)), max_size=9), st.sampled_from(["o", "o.pt"]))
def test_no_file_vanishes(tmp_path_factory, paths, name):
    root = tmp_path_factory.mktemp("ledger")
    files = {folder + file: "x" * (2000 if file == "big.txt" else 1) for folder, file in paths}
    files.pop("model.onnx", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "LARGEST_SMALL_FILE", 1000)
        report = export(folder_with(root / "source", files), root / name)
    named = {word.rstrip(",").removesuffix(".") for note in report.notes for word in note.split()}
    for file, text in files.items():
        is_carried = (root / name / file).is_file() and (root / name / file).read_text() == text
        assert is_carried != any(each in named for each in (file, *(f"{each}/" for each in Path(file).parents)))


def test_what_goes_along_and_what_stays(tmp_path):
    (tmp_path / "secret").write_text("key")
    carried = {"LICENSE": "a", "data/table.xyz": "b", "scheduler.py": "c", ".gitattributes": "d"}
    left = {"pytorch_model.bin": llama_weights(), "optimizer.pt": {"state": {0: {"step": torch.ones(1)}}}, ".env": "e"}
    source = folder_with(tmp_path / "source", carried | left | {"checkpoint-5/model.safetensors": llama_weights()})
    os.symlink(tmp_path / "secret", source / "notes.txt")
    report = export(source, source / "half", dtype="float16")
    assert {str(file.relative_to(report.path)) for file in report.files} == {
        *carried,
        "config.json",
        "model.safetensors",
    }
    assert all(name in str(report) for name in [*left, "checkpoint-5/", "notes.txt"])


def test_a_folders_own_readme_is_no_reason_to_refuse(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("mine")
    report = export(folder_with(tmp_path / "source", {"README.md": "theirs"}), tmp_path / "out")
    assert (tmp_path / "out/README.md").read_text() == "mine" and "the folder has its own: README.md" in str(report)


def test_a_file_among_downloads_takes_no_strangers_along(tmp_path):
    folder_with(tmp_path, {"taxes.csv": "private", "tokenizer.json": "{}"}).joinpath("config.json").unlink()
    report = export(tmp_path / "model.safetensors", tmp_path / "out")
    assert sorted(file.name for file in report.files) == ["model.safetensors", "tokenizer.json"]


@pytest.mark.filterwarnings("error::ckpt_widgets.CheckpointWarning")
def test_another_head_beside_the_model_stays_a_file(tmp_path):
    source = folder_with(tmp_path / "source", {"sparse_linear.pt": {"weight": torch.ones(1, 4)}})
    out = export(source, tmp_path / "out").path
    assert load_file(out / "model.safetensors").keys() == llama_weights().keys()
    assert (out / "sparse_linear.pt").read_bytes() == (source / "sparse_linear.pt").read_bytes()


def test_metadata_and_dropped_tensors_are_named(tmp_path):
    save_file({"a": torch.ones(1), "spare": torch.ones(1)}, tmp_path / "a.safetensors", {"trained_in": "/home/me"})
    report = export(tmp_path / "a.safetensors", tmp_path / "b.safetensors", "spare | drop")
    assert "metadata went along: trained_in" in str(report) and "the rules drop them: spare" in str(report)
    assert "holds no metadata: trained_in" in str(export(tmp_path / "a.safetensors", tmp_path / "b.npz"))


def test_an_adapter_with_only_a_chat_template_keeps_the_bases_tokenizer(tmp_path):
    base = folder_with(tmp_path / "base", {"tokenizer.json": "base", "chat_template.jinja": "base"})
    stem = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
    (adapter := tmp_path / "adapter").mkdir()
    save_file(
        {f"{stem}A.weight": torch.ones(1, 4), f"{stem}B.weight": torch.ones(4, 1)},
        adapter / "adapter_model.safetensors",
    )
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    (adapter / "chat_template.jinja").write_text("tuned")
    cw.Converter(base, adapter=adapter).export(base, overwrite=True)
    texts = {path.name: path.read_text() for path in base.glob("[ct][ho][ak]*")}
    assert texts == {"tokenizer.json": "base", "chat_template.jinja": "tuned", "chat_template.jinja.replaced": "base"}


class Counting(nn.Linear):
    _version = 3

    def get_extra_state(self):
        return {"calls": self.calls, "seen": self.seen, "dtype": torch.int8}

    def set_extra_state(self, state):
        self.calls, self.seen = state["calls"], state["seen"]

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def counting(name, calls):
    layer = Counting(2, 2)
    layer.calls, layer.seen = calls, torch.full((2,), float(calls))
    return nn.Sequential(OrderedDict([(name, layer), ("act", nn.ReLU())]))


@pytest.mark.parametrize("has_target", [False, True])
def test_versions_and_extra_state_follow_their_modules(tmp_path, has_target):
    torch.save({"model": nn.DataParallel(counting("old", 7)).state_dict(), "epoch": 1}, tmp_path / "a.pt")
    model = counting("new", 0)
    converter = cw.Converter(tmp_path / "a.pt", model if has_target else None, "^module.old -> new")
    state = torch.load(converter.export(tmp_path / "b.pt").path)
    model.load_state_dict(state)
    assert (model.new.loaded_version, model.new.calls, model.new.seen.tolist()) == (3, 7, [7, 7])
    assert "_extra_state" in str(converter.export(tmp_path / "b.safetensors"))


def test_an_entry_that_needs_code_is_named(tmp_path):
    torch.save({"fc.weight": torch.ones(1), "fc._extra_state": SimpleNamespace(a=1), "step": 4}, tmp_path / "a.pt")
    report = export(tmp_path / "a.pt", tmp_path / "b.pt")
    assert list(torch.load(report.path)) == ["fc.weight", "step"]
    assert "only their own code could rebuild them: fc._extra_state" in str(report)


@pytest.mark.parametrize(
    ("rules", "field"),
    [
        ("layers.1 | drop", "num_hidden_layers"),
        ("embed_tokens | pad 0 12", "vocab_size"),
        ("q_proj | slice 0 :2", "num_attention_heads"),
        ("lm_head -> score", "architectures"),
    ],
)
def test_a_field_that_cannot_be_derived_is_named_until_it_is_set(tmp_path, rules, field):
    source = folder_with(tmp_path / "source", {})
    with pytest.warns(cw.CheckpointWarning, match=f"{field}.* may be stale.*config="):
        export(source, tmp_path / "a", rules)
    assert config_in(tmp_path / "a")[field] == LLAMA[field]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        export(source, tmp_path / "b", rules, config={field: 1})
    assert config_in(tmp_path / "b")[field] == 1
    assert not [each for each in caught if "may be stale" in str(each.message)]


@pytest.mark.parametrize("rules", ["layers.1.self_attn.k_proj | drop", "layers | drop"])
def test_weights_that_a_loader_would_make_up_are_named(tmp_path, rules):
    with pytest.warns(cw.CheckpointWarning, match=r"k_proj\.weight.*would now make up"):
        export(folder_with(tmp_path / "source", {}), tmp_path / "out", rules)


def test_config_reaches_inner_models_and_parts(tmp_path):
    config = {"model_type": "x", "text_config": {"a": 1, "b": 2}, "id2label": {"0": "no", "1": "yes"}}
    source = folder_with(tmp_path / "pipe/unet", {}, config=config)
    fields = {"text_config": {"a": 3}, "text_config.c": None, "id2label": {"0": "only"}}
    assert config_in(export(source, tmp_path / "a", config=fields).path) == config | {
        "text_config": {"a": 3, "b": 2, "c": None},
        "id2label": {"0": "only"},
    }
    (tmp_path / "pipe/model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')
    out = export(tmp_path / "pipe", tmp_path / "b", config={"unet.sample_size": 8, "_class_name": "Mine"}).path
    assert config_in(out / "unet")["sample_size"] == 8
    assert json.loads((out / "model_index.json").read_text())["_class_name"] == "Mine"
    assert config_in(export({"w": torch.ones(1)}, tmp_path / "c", config={"a": 1}).path) == {"a": 1}


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [("a.pt", {"a": 1}, "has no config"), ("a", "text", "must be a dict"), ("a", {"a": torch.ones(1)}, "JSON cannot")],
)
def test_bad_configs(tmp_path, name, config, words):
    with pytest.raises(cw.CheckpointError, match=words):
        export({"w": torch.ones(1)}, tmp_path / name, config=config)


@pytest.mark.parametrize(
    ("changes", "dropped", "fields"),
    [
        ({}, "", []),
        ({"num_hidden_layers": 2, "num_nextn_predict_layers": 1}, "", []),
        ({"num_hidden_layers": 4, "vocab_size": 11}, "", ["num_hidden_layers", "vocab_size"]),
        ({"num_hidden_layers": 2}, "layers.1", ["num_hidden_layers"]),
        ({"num_key_value_heads": 1}, "", ["num_key_value_heads"]),
        ({}, "lm_head", ["tie_word_embeddings"]),
        ({"tie_word_embeddings": True}, "lm_head", []),
    ],
)
def test_a_config_against_its_weights(tmp_path, changes, dropped, fields):
    tensors = {key: tensor for key, tensor in llama_weights().items() if not dropped or dropped not in key}
    folder_with(tmp_path, {}, tensors, LLAMA | changes)
    assert [mismatch.field for mismatch in config_mismatches(cw.Checkpoint(tmp_path))] == fields


def test_the_config_of_a_pipelines_part_is_checked(tmp_path):
    folder_with(tmp_path / "text_encoder", {}, config=LLAMA | {"vocab_size": 11})
    (tmp_path / "model_index.json").write_text('{"text_encoder": ["transformers", "LlamaForCausalLM"]}')
    assert [mismatch.field for mismatch in config_mismatches(cw.Checkpoint(tmp_path))] == ["text_encoder.vocab_size"]


def test_a_config_that_only_quantizes_ends_empty(tmp_path):
    tensors = {"a.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.ones(1, 1)}
    source = folder_with(tmp_path / "source", {}, tensors, {"quantization_config": {"quant_method": "fp8"}})
    assert config_in(export(source, tmp_path / "out", "^ | dequantize").path) == {}


def test_a_dequantized_folder_is_the_plain_model(tmp_path):
    tensors = {
        "experts.down_proj_blocks": torch.arange(96, dtype=torch.uint8).reshape(2, 3, 1, 16),
        "experts.down_proj_scales": torch.full((2, 3, 1), 127, dtype=torch.uint8),
    }
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    source = folder_with(tmp_path / "source", {"hf_quant_config.json": "{}"}, tensors, config)
    (values,) = cw.Converter(source, rules="^ | dequantize").state_dict().values()
    export(source, source, "^ | dequantize", overwrite=True)
    torch.testing.assert_close(load_file(source / "model.safetensors"), {"experts.down_proj": values.mT})
    assert "quantization_config" not in config_in(source)
    assert not (source / "hf_quant_config.json").exists()


def classifier_in(folder, **fields):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate("abc"))}
    tensors = {"classifier.weight": torch.randn(3, 16), "classifier.bias": torch.randn(3)}
    return folder_with(folder, {}, tensors, config | {"label2id": {"a": 0, "b": 1, "c": 2}} | fields)


@pytest.mark.parametrize(
    ("ops", "names"),
    [
        ("flip 0 | scale 2 | cast bfloat16", ["c", "b", "a"]),
        ("slice 0 1:", ["b", "c"]),
        ("add 5", ["a", "b", "c"]),
        ("flip 0 | grow 0 4", ["c", "b", "a", "LABEL_3"]),
    ],
)
def test_labels_go_where_their_rows_go(tmp_path, ops, names):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = config_in(export(classifier_in(tmp_path / "source"), tmp_path / "out", f"classifier | {ops}").path)
    assert list(config["id2label"].values()) == names
    assert config["label2id"] == {name: number for number, name in enumerate(names)}
    assert any("placeholder" in str(each.message) for each in caught) == ("LABEL_3" in names)


def test_one_label_is_no_choice_among_labels(tmp_path):
    source = classifier_in(tmp_path / "source", problem_type="single_label_classification")
    config = config_in(export(source, tmp_path / "out", "classifier | slice 0 2:").path)
    assert (config["id2label"], config["problem_type"]) == ({"0": "c"}, None)


def test_labels_that_the_user_sets_hold_both_ways(tmp_path):
    out = export(classifier_in(tmp_path / "source"), tmp_path / "out", config={"id2label": dict(enumerate("xyz"))})
    assert config_in(out.path)["label2id"] == {"x": 0, "y": 1, "z": 2}


def test_a_misspelt_field_is_named(tmp_path):
    with pytest.warns(cw.CheckpointWarning, match="no field vocab_sise.*mean vocab_size"):
        export(folder_with(tmp_path / "source", {}), tmp_path / "out", config={"vocab_sise": 10})


@pytest.mark.parametrize("op", ["pad", "grow"])
def test_tokens_that_score_zero_are_named(tmp_path, op):
    report = export(folder_with(tmp_path / "source", {}), tmp_path / "out", f"{{embed_tokens,lm_head}} | {op} 0 12")
    assert ("can beat every real token" in str(report)) == (op == "pad")


def test_a_folder_with_no_config_says_so(tmp_path):
    assert "has no config" in str(export(nn.Linear(2, 2), tmp_path / "out"))


PIPELINE = {"_class_name": "SomePipeline", "unet": ["diffusers", "UNet2DModel"]}


def pipeline_in(folder, parts):
    for part in parts:
        (folder / part).mkdir(parents=True)
        (folder / part / "config.json").write_text('{"_diffusers_version": "1"}')
        save_file({"conv.weight": torch.ones(2, 2)}, folder / part / "diffusion_pytorch_model.safetensors")
    (folder / "model_index.json").write_text(json.dumps(PIPELINE))
    return folder


def files_below(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def test_a_spare_model_stays_in_its_pipeline(tmp_path):
    source = pipeline_in(tmp_path / "in", ["unet", "vae_1_0"])
    assert files_below(export(source, tmp_path / "out", dtype="float16").path) == files_below(source)


@pytest.mark.parametrize("is_pipeline", [False, True])
def test_a_folder_in_a_tar_comes_out_as_that_folder(tmp_path, is_pipeline):
    source = pipeline_in(tmp_path / "in", ["unet"]) if is_pipeline else folder_with(tmp_path / "in", {})
    report = export(shutil.make_archive(tmp_path / "model", "tar", tmp_path, "in"), tmp_path / "out")
    assert files_below(report.path) == files_below(source) and "left behind" not in str(report)


def test_a_folder_on_a_server_comes_whole_or_says_that_it_cannot(tmp_path):
    files = {"modules.json": '[{"path": ""}, {"path": "1_Pooling"}]', "1_Pooling/config.json": "{}", "vocab.txt": "a"}
    source = folder_with(tmp_path / "in", files)
    with serve(tmp_path) as server:
        with pytest.warns(cw.CheckpointWarning, match="does not list"):
            export(f"{server.url}/in/", tmp_path / "guessed")
        server.lists_folders = True
        assert files_below(export(f"{server.url}/in/", tmp_path / "listed").path) == files_below(source)


def test_a_converted_checkpoint_brings_its_folders_files(tmp_path):
    source = folder_with(tmp_path / "in", {"vocab.txt": "a"})
    step = cw.Converter(source, rules="q_proj | transpose").checkpoint()
    assert files_below(export(step, tmp_path / "out").path) == files_below(source)


@pytest.mark.parametrize("rules", ["probe | drop", "probe | scale 2", "probe -> other"])
def test_a_converted_checkpoint_brings_no_old_tensors_back(tmp_path, rules):
    step = cw.Converter(folder_with(tmp_path / "in", {"probe.safetensors": {"probe.w": torch.ones(2)}}), rules=rules)
    out = export(step.checkpoint(), tmp_path / "out").path
    assert not (out / "probe.safetensors").exists()
    torch.testing.assert_close(dict(cw.Checkpoint(out)), dict(step.state_dict()))


def test_a_link_in_a_pipeline_is_not_followed(tmp_path):
    private = pipeline_in(tmp_path / "private", ["vae"]) / "vae"
    (private / "notes.txt").write_text("private")
    (pipeline_in(tmp_path / "in", ["unet"]) / "spare").symlink_to(private)
    with warnings.catch_warnings(record=True):
        assert not list(export(tmp_path / "in", tmp_path / "out").path.rglob("notes.txt"))

"""Every export is judged by the library that users load it with."""

import peft
import pytest
import torch
from safetensors.torch import save_file

import ckpt_widgets as cw
from ckpt_widgets.model.config_fit.check import config_mismatches
from tests.export import zoo

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::ckpt_widgets.CheckpointWarning")]


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def export(source, folder, rules="", adapter=None, **options):
    report = cw.Converter(source, rules=rules, adapter=adapter).export(folder, progress=False, **options)
    assert not [note for note in report.notes if note.startswith(("Files left", "Entries left"))] or adapter
    return report.path


def assert_loads_as(case, folder, model):
    """Outputs may differ in the last bit: loaders map the file, and torch picks its kernels by alignment."""
    loaded = case.load(folder)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(case.run(loaded), case.run(model), rtol=1e-4, atol=1e-5)


def files_of(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


@pytest.mark.parametrize("name", zoo.CASES)
def test_unchanged_sharded_cast_and_merged(tmp_path, name):
    case, source = zoo.CASES[name](name), tmp_path / "source"
    case.save(source)
    model = case.load(source)
    expected = case.run(model)

    same = export(source, tmp_path / "same")
    assert files_of(same) == files_of(source)
    assert all(file.read_bytes() == (source / file.relative_to(same)).read_bytes() for file in same.rglob("*.json"))
    assert_loads_as(case, same, model)
    assert not config_mismatches(cw.Checkpoint(same))

    largest = max(record.nbytes for record in cw.Checkpoint(source).records.values())
    sharded = export(source, tmp_path / "sharded", max_shard_size=largest)
    assert_loads_as(case, sharded, model)

    cast = export(source, tmp_path / "cast", dtype="float16")
    assert not {"float32"} & set(cw.Checkpoint(cast).frame["dtype"])
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.half() if tensor.is_floating_point() else tensor)
    assert_loads_as(case, cast, model)

    if case.targets:
        tuned = case.load(source)
        settings = peft.LoraConfig(r=2, lora_alpha=6, target_modules=case.targets, init_lora_weights=False)
        peft.inject_adapter_in_model(settings, tuned).eval()
        settings.save_pretrained(tmp_path / "adapter")
        factors = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
        # transformers renames LLaVA's modules as it loads them.
        factors = {key.replace("model.language_model", "language_model.model"): factors[key] for key in factors}
        save_file(
            {f"base_model.model.{key}": factor for key, factor in factors.items()},
            tmp_path / "adapter/adapter_model.safetensors",
        )
        merged = export(source, tmp_path / "merged", adapter=tmp_path / "adapter")
        assert not torch.allclose(case.run(tuned), expected, atol=1e-4)
        torch.testing.assert_close(case.run(case.load(merged)), case.run(tuned), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("Qwen2ForCausalLM", "lm_head"),
        ("GPTNeoXForCausalLM", "lm_head"),
        ("BartForConditionalGeneration", "lm_head"),
        ("T5ForConditionalGeneration", "lm_head"),
        ("T5ForConditionalGeneration", "shared"),
        ("BertForMaskedLM", "word_embeddings"),
        ("AlbertForMaskedLM", "word_embeddings"),
        ("DistilBertForMaskedLM", "word_embeddings"),
        ("WhisperForConditionalGeneration", "proj_out"),
    ],
)
def test_a_saved_module_that_was_tied(tmp_path, name, saved):
    case = zoo.transformers_case(name)
    case.save(tmp_path / "base")
    settings = peft.LoraConfig(r=2, target_modules=case.targets, modules_to_save=[saved])
    tuned = train(peft.get_peft_model(case.load(tmp_path / "base"), settings))
    tuned.save_pretrained(tmp_path / "adapter")
    merged = export(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "adapter")
    torch.testing.assert_close(case.run(case.load(merged)), case.run(tuned), atol=1e-4, rtol=1e-3)


def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize(
    ("name", "task", "auto"),
    [
        ("LlamaForCausalLM", "SEQ_CLS", "AutoModelForSequenceClassification"),
        ("GPT2LMHeadModel", "SEQ_CLS", "AutoModelForSequenceClassification"),
        ("BertForMaskedLM", "TOKEN_CLS", "AutoModelForTokenClassification"),
    ],
)
def test_a_merge_takes_the_adapters_head_labels_and_tokenizer(tmp_path, name, task, auto):
    import transformers

    case, auto, labels = zoo.transformers_case(name), getattr(transformers, auto), dict(enumerate("abcde"))
    case.save(tmp_path / "base")
    zoo.save_tokenizer(tmp_path / "base", chat_template="the base's")
    classifier = auto.from_pretrained(tmp_path / "base", id2label=labels)
    tuned = train(peft.get_peft_model(classifier, peft.LoraConfig(r=2, target_modules=case.targets, task_type=task)))
    tuned.save_pretrained(tmp_path / "adapter")
    classifier.config.save_pretrained(tmp_path / "adapter")
    zoo.save_tokenizer(tmp_path / "adapter", chat_template="the adapter's", model_max_length=7)

    merged = export(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "adapter")
    loaded = zoo.loaded_whole(auto, merged)
    torch.testing.assert_close(case.run(loaded), case.run(tuned), atol=1e-4, rtol=1e-3)
    assert (loaded.config.id2label, loaded.config.architectures) == (labels, [type(classifier).__name__])
    tokenizer = transformers.BertTokenizer.from_pretrained(merged)
    assert (tokenizer.chat_template, tokenizer.model_max_length) == ("the adapter's", 7)


@pytest.mark.parametrize(
    ("name", "rules", "fields"),
    [
        ("LlamaForCausalLM", "layers.1 | drop", {"num_hidden_layers": 1}),
        ("LlamaForCausalLM", "layers.1 -> layers.2 | copy", {"num_hidden_layers": 3}),
        ("LlamaForCausalLM", "{embed_tokens,lm_head} | pad 0 50", {"vocab_size": 50}),
        ("LlamaForCausalLM", "{gate_proj,up_proj} | slice 0 :8\ndown_proj | slice 1 :8", {"intermediate_size": 8}),
        ("LlamaForCausalLM", "{k_proj,v_proj} | pad 0 16", {"num_key_value_heads": 2}),
        ("Qwen2ForCausalLM", "embed_tokens | pad 0 64", {"vocab_size": 64}),
        ("Gemma2ForCausalLM", "layers.0 | drop\nlayers.1 -> layers.0", {"layer_types": ["full_attention"]}),
        ("MixtralForCausalLM", "experts.2 | drop\ngate.weight | slice 0 :2", {"num_local_experts": 2}),
        ("GPT2LMHeadModel", "h.1 | drop\nwpe | slice 0 :9", {"n_layer": 1, "n_positions": 9}),
        (
            "GPT2LMHeadModel",
            "c_fc.weight | pad 1 70\nc_fc.bias | pad 0 70\nmlp.c_proj.weight | pad 0 70",
            {"n_inner": 70},
        ),
        ("OPTForCausalLM", "embed_positions | slice 0 :12", {"max_position_embeddings": 10}),
        ("BertForMaskedLM", "{word_embeddings.weight,predictions.bias} | pad 0 50", {"vocab_size": 50}),
        (
            "RobertaForSequenceClassification",
            "classifier.out_proj | pad 0 4",
            {"label2id": {f"LABEL_{n}": n for n in range(4)}},
        ),
        ("T5ForConditionalGeneration", "decoder.block.1 | drop", {"num_layers": 2, "num_decoder_layers": 1}),
        ("BartForConditionalGeneration", "encoder.layers.1 | drop", {"encoder_layers": 1, "decoder_layers": 2}),
        ("LlavaForConditionalGeneration", "language_model.model.layers.1 | drop", {}),
        ("DiTTransformer2DModel", "transformer_blocks.1 | drop", {"num_layers": 1}),
        ("test_resnet", "fc | slice 0 :3", {"num_classes": 3}),
        ("test_vit", "blocks.1 | drop", {}),
    ],
)
def test_the_config_follows_the_weights(tmp_path, name, rules, fields):
    case = zoo.CASES[name](name)
    case.save(tmp_path / "source")
    out = export(tmp_path / "source", tmp_path / "out", rules)
    assert case.run(case.load(out)).isfinite().all()
    assert zoo.config_in(out).items() >= fields.items()
    assert zoo.config_in(out) != zoo.config_in(tmp_path / "source")


def test_a_model_without_its_head_is_the_bare_model(tmp_path):
    import transformers

    zoo.transformers_case("LlamaForCausalLM").save(tmp_path / "source")
    out = export(tmp_path / "source", tmp_path / "out", "lm_head | drop\n^model ->")
    assert [type(zoo.loaded_whole(transformers.AutoModel, out)).__name__] == zoo.config_in(out)["architectures"]


def test_one_part_of_a_pipeline_comes_out_as_its_own_model(tmp_path):
    import diffusers

    case = zoo.pipeline_case("")
    case.save(tmp_path / "pipe")
    expected = case.load(tmp_path / "pipe").unet.state_dict()
    by_rules = cw.Converter(tmp_path / "pipe", rules="^vqvae | drop\n^unet ->")
    by_group = cw.Converter(cw.Checkpoint(tmp_path / "pipe", group="unet"))
    for number, converter in enumerate((by_rules, by_group)):
        report = converter.export(tmp_path / str(number), progress=False)
        torch.testing.assert_close(zoo.loaded_whole(diffusers.UNet2DModel, report.path).state_dict(), expected)
        assert "scheduler/scheduler_config.json" in str(report)


@pytest.mark.hub
def test_a_real_sentence_model_cast_to_float16(tmp_path):
    from huggingface_hub import snapshot_download
    from sentence_transformers import SentenceTransformer

    wanted = ["*.json", "*.txt", "model.safetensors"]
    source = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted)
    sentences = ["The cat sits outside.", "A checkpoint is a table of tensors."]
    expected = SentenceTransformer(source, device="cpu").encode(sentences, convert_to_tensor=True)
    report = cw.Converter(source).export(tmp_path / "half", dtype="float16", progress=False)
    model = SentenceTransformer(str(report.path), device="cpu")
    assert [type(module).__name__ for module in model] == ["Transformer", "Pooling", "Normalize"]
    assert next(model.parameters()).dtype == torch.float16
    torch.testing.assert_close(model.encode(sentences, convert_to_tensor=True).float(), expected, atol=2e-3, rtol=0)

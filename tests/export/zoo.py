"""Tiny models of five libraries, each with the way that its library saves, loads, runs and adapts it."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch

TEXT = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {name: size for name, size in TEXT.items() if name != "vocab_size"} | {"image_size": 16, "patch_size": 8}
SIDES = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
TWO_SIDED = {"vocab_size": 48, "d_model": 16} | {
    f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIDES.items()
}
T5 = {"vocab_size": 48, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
IDS = torch.tensor([[5, 9, 3, 17, 30, 4]])
PIXELS = torch.linspace(-1, 1, 3 * 32 * 32).reshape(1, 3, 32, 32).sin()
WORDS, IMAGE = {"input_ids": IDS}, {"pixel_values": PIXELS[..., :16, :16]}
BOTH_SIDES = WORDS | {"decoder_input_ids": IDS}
SPEECH = {"input_features": PIXELS[0, :1, :8, :16], "decoder_input_ids": IDS}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

# By class: its config, its inputs, and the modules that its adapter changes.
TRANSFORMERS = {
    "LlamaForCausalLM": (DECODER, WORDS, ["q_proj", "down_proj"]),
    "Qwen2ForCausalLM": (DECODER | {"tie_word_embeddings": True}, WORDS, ["v_proj"]),
    "Qwen3ForCausalLM": (DECODER, WORDS, ["k_proj"]),
    "MistralForCausalLM": (DECODER, WORDS, ["o_proj"]),
    "MixtralForCausalLM": (DECODER | {"num_local_experts": 3}, WORDS, ["q_proj"]),
    "Gemma2ForCausalLM": (DECODER, WORDS, ["gate_proj"]),
    "Phi3ForCausalLM": (DECODER, WORDS, ["qkv_proj"]),
    "GPT2LMHeadModel": ({"vocab_size": 48, "n_embd": 16, "n_layer": 2, "n_head": 2}, WORDS, ["c_attn"]),
    "GPTNeoXForCausalLM": (TEXT, WORDS, ["query_key_value"]),
    "OPTForCausalLM": (TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16}, WORDS, ["q_proj"]),
    "BloomForCausalLM": ({"vocab_size": 48, "hidden_size": 16, "n_layer": 2, "n_head": 2}, WORDS, ["query_key_value"]),
    "BertForMaskedLM": (TEXT, WORDS, ["query"]),
    "RobertaForSequenceClassification": (TEXT | {"num_labels": 3}, WORDS, ["value"]),
    "DistilBertForMaskedLM": (
        {"vocab_size": 48, "dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2},
        WORDS,
        ["q_lin"],
    ),
    "AlbertForMaskedLM": (TEXT | {"embedding_size": 8}, WORDS, ["query"]),
    "ElectraForTokenClassification": (TEXT | {"embedding_size": 8}, WORDS, ["key"]),
    "T5ForConditionalGeneration": (T5, BOTH_SIDES, ["q", "wo"]),
    "BartForConditionalGeneration": (TWO_SIDED, BOTH_SIDES, ["q_proj"]),
    "WhisperForConditionalGeneration": (
        TWO_SIDED | TOKENS | {"num_mel_bins": 8, "max_source_positions": 8},
        SPEECH,
        ["v_proj"],
    ),
    "ViTForImageClassification": (VISION, IMAGE, ["projection"]),
    "ResNetForImageClassification": (
        {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 2]},
        IMAGE,
        ["convolution"],
    ),
    "CLIPModel": ({"text_config": TEXT, "vision_config": VISION, "projection_dim": 8}, WORDS | IMAGE, ["q_proj"]),
    "LlavaForConditionalGeneration": (
        {"text_config": DECODER | {"model_type": "llama"}, "vision_config": VISION, "image_token_index": 47},
        WORDS,
        ["down_proj"],
    ),
}
UNET = {"block_out_channels": (4, 8), "norm_num_groups": 2, "layers_per_block": 1, "sample_size": 8}
PLAIN_BLOCKS = {
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}
CROSS_BLOCKS = {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": 16,
}
NOISE = {"sample": PIXELS[..., :8, :8], "timestep": 3}
DIFFUSERS = {
    "UNet2DModel": (UNET | PLAIN_BLOCKS, NOISE, ["to_q"]),
    "UNet2DConditionModel": (
        UNET | CROSS_BLOCKS | {"in_channels": 3},
        NOISE | {"encoder_hidden_states": PIXELS[0, :1, :4, :16]},
        ["to_k"],
    ),
    "AutoencoderKL": ({"block_out_channels": (4,), "norm_num_groups": 2}, {"sample": PIXELS[..., :8, :8]}, ["to_v"]),
    "DiTTransformer2DModel": (
        {"num_attention_heads": 2, "attention_head_dim": 4, "in_channels": 3, "num_layers": 2, "sample_size": 8},
        {"hidden_states": PIXELS[..., :8, :8], "timestep": IDS[0, :1], "class_labels": IDS[0, :1]},
        ["to_q"],
    ),
}
TIMM = {
    "test_resnet": ({}, ["conv2"]),
    "test_vit": ({"img_size": 32, "depth": 2}, ["qkv"]),
    "test_convnext": ({}, ["fc1"]),
}


@dataclass
class Case:
    save: Callable  # (folder)
    load: Callable  # (folder) to a float32 module; it fails on a missing or an unexpected key
    run: Callable  # (module) to a tensor
    targets: list[str]


def shaken(model):
    """So that no two tensors are alike, as zero biases and unit gains are."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def loaded_whole(cls, folder, **options):
    model, info = cls.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model.eval()


def transformers_case(name, **changes):
    import transformers

    cls, (config, inputs, targets) = getattr(transformers, name), TRANSFORMERS[name]
    return Case(
        lambda folder: shaken(cls(cls.config_class(**config | changes))).save_pretrained(folder),
        lambda folder: loaded_whole(cls, folder, dtype=torch.float32),
        lambda model: model(**inputs)[0],
        targets,
    )


def diffusers_case(name):
    import diffusers

    cls, (config, inputs, targets) = getattr(diffusers, name), DIFFUSERS[name]
    return Case(
        lambda folder: shaken(cls(**config)).save_pretrained(folder),
        lambda folder: loaded_whole(cls, folder).float(),
        lambda model: model(**inputs)[0],
        targets,
    )


def pipeline_case(name):
    import diffusers

    def save(folder):
        unet, vae = (shaken(getattr(diffusers, part)(**config)) for part, config in parts.items())
        diffusers.LDMPipeline(vqvae=vae, unet=unet, scheduler=diffusers.DDIMScheduler()).save_pretrained(folder)

    def load(folder):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
        for part in ("unet", "vqvae"):
            loaded_whole(type(getattr(pipeline, part)), folder / part)
        module = torch.nn.ModuleDict({"unet": pipeline.unet, "vqvae": pipeline.vqvae}).float().eval()
        module.generate = lambda: pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np")
        pipeline.set_progress_bar_config(disable=True)
        return module

    parts = {"UNet2DModel": UNET | PLAIN_BLOCKS, "VQModel": {"block_out_channels": (4,), "norm_num_groups": 2}}
    return Case(save, load, lambda module: torch.from_numpy(module.generate().images), ["to_q"])


def timm_case(name):
    import timm
    from timm.models._hub import save_for_hf

    arguments, targets = TIMM[name]

    def save(folder):
        model = shaken(timm.create_model(name, num_classes=5, **arguments))
        save_for_hf(model, folder, model_args=arguments, safe_serialization=True)

    return Case(
        save,
        lambda folder: timm.create_model(f"local-dir:{folder}", pretrained=True).eval(),
        lambda model: model(PIXELS),
        targets,
    )


def save_tokenizer(folder, **settings):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "small", "model"]
    transformers.BertTokenizer(vocab={word: id for id, word in enumerate(words)}, **settings).save_pretrained(folder)


def sentence_case(name):
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    def save(folder):
        body = folder.with_name("body")
        shaken(transformers.BertModel(transformers.BertConfig(**TEXT))).save_pretrained(body)
        save_tokenizer(body)
        last = [modules.Dense(16, 4)] if name == "with a dense layer" else []
        steps = [modules.Transformer(str(body)), modules.Pooling(16, "cls"), *last, modules.Normalize()]
        for dense in last:  # which no cast reaches
            dense.half().float()
        SentenceTransformer(modules=steps, device="cpu").save(str(folder), create_model_card=False)

    def load(folder):
        model = SentenceTransformer(str(folder), device="cpu").float()
        body = loaded_whole(transformers.BertModel, folder, dtype=torch.float32)
        model[0].auto_model.load_state_dict(body.state_dict())
        inner = model[0].auto_model
        inner.encode = lambda: model.encode(["a small model"], convert_to_tensor=True)
        return inner

    return Case(save, load, lambda inner: inner.encode(), ["query"])


def peft_case(name):
    import peft
    import transformers

    def base():
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)).half().float()

    def save(folder):
        configs = {
            "LoRA": peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]),
            "DoRA": peft.LoraConfig(r=2, target_modules=["v_proj"], use_dora=True),
            "IA3": peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
        }
        shaken(peft.get_peft_model(base(), configs[name])).save_pretrained(folder)

    return Case(
        save, lambda folder: peft.PeftModel.from_pretrained(base(), folder).eval(), lambda model: model(IDS)[0], []
    )


CASES = {
    **dict.fromkeys(TRANSFORMERS, transformers_case),
    **dict.fromkeys(DIFFUSERS, diffusers_case),
    "LDMPipeline": pipeline_case,
    **dict.fromkeys(TIMM, timm_case),
    **dict.fromkeys(["with CLS pooling", "with a dense layer"], sentence_case),
    **dict.fromkeys(["LoRA", "DoRA", "IA3"], peft_case),
}


def config_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())

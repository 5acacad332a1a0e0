"""Separate projections against the fused ones of a sister architecture, kept once both give the same logits."""

from collections.abc import Callable, Iterator

import torch
import transformers as hf

from benchmarks.pairs.pair import Pair, StateDict, fused, renamed
from benchmarks.pairs.timm_ports import trained

_HEADS = 4
_SIZES = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": _HEADS}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
_QKV = ["q_proj", "k_proj", "v_proj"]


def fused_pairs() -> Iterator[Pair]:
    for pair in (_phi3(), _neox(), _bigcode(), _codegen(), _glm()):
        yield from (pair, pair.reversed())


def _port(name: str, ours: object, theirs: object, convert: Callable[[StateDict], StateDict]) -> Pair:
    first, second = (hf.AutoModelForCausalLM.from_config(config).eval() for config in (ours, theirs))
    source = trained(first)
    second.load_state_dict(convert(source))
    tokens = torch.arange(3, 12)[None]
    torch.testing.assert_close(second(tokens).logits, first(tokens).logits, rtol=1e-3, atol=1e-3)
    return Pair(f"fused/{name}", source, {key: value.clone() for key, value in second.state_dict().items()})


def _phi3() -> Pair:
    sizes = _SIZES | _TOKENS | {"intermediate_size": 96, "num_key_value_heads": _HEADS, "rms_norm_eps": 1e-5}

    def convert(source: StateDict) -> StateDict:
        return fused(fused(source, _QKV, "qkv_proj"), ["gate_proj", "up_proj"], "gate_up_proj")

    return _port("mistral-phi3", hf.MistralConfig(**sizes), hf.Phi3Config(**sizes), convert)


def _neox() -> Pair:
    sizes = _SIZES | _TOKENS | {"intermediate_size": 80, "hidden_act": "gelu"}
    theirs = hf.GPTNeoXConfig(**sizes, rotary_pct=1.0, use_parallel_residual=False)
    names = hf.AutoModelForCausalLM.from_config(theirs).state_dict()

    def convert(source: StateDict) -> StateDict:
        by_head = {
            key: value.unflatten(0, (3, _HEADS, -1)).transpose(0, 1).flatten(0, 2) if "query_key" in key else value
            for key, value in fused(source, _QKV, "query_key_value").items()
        }
        return renamed(
            by_head,
            ("^model", "gpt_neox"),
            ("embed_tokens", "embed_in"),
            ("lm_head", "embed_out" if "embed_out.weight" in names else "lm_head"),
            (r"\.norm", ".final_layer_norm"),
            ("self_attn", "attention"),
            ("o_proj", "dense"),
            ("c_fc", "dense_h_to_4h"),
            ("c_proj", "dense_4h_to_h"),
        )

    return _port("starcoder2-neox", hf.Starcoder2Config(**sizes, num_key_value_heads=_HEADS), theirs, convert)


def _bigcode() -> Pair:
    sizes = _SIZES | _TOKENS | {"max_position_embeddings": 48}
    ours = hf.GPT2Config(**sizes)

    def convert(source: StateDict) -> StateDict:
        linear = {key: value.T if ".h." in key and value.ndim == 2 else value for key, value in source.items()}
        return {
            key: value.unflatten(0, (3, _HEADS, -1)).transpose(0, 1).flatten(0, 2) if "c_attn" in key else value
            for key, value in linear.items()
        }

    return _port("gpt2-bigcode", ours, hf.GPTBigCodeConfig(**sizes, multi_query=False), convert)


def _codegen() -> Pair:
    sizes = {"vocab_size": 100, "n_embd": 32, "n_layer": 3, "n_head": _HEADS, "rotary_dim": 4, **_TOKENS}

    def convert(source: StateDict) -> StateDict:
        parts = fused(source, ["q_proj", "v_proj", "k_proj"], "qkv_proj")
        return {
            key: value.unflatten(0, (3, 4, -1)).transpose(0, 1).flatten(0, 2) if "qkv" in key else value
            for key, value in parts.items()
        }

    return _port("gptj-codegen", hf.GPTJConfig(**sizes), hf.CodeGenConfig(**sizes), convert)


def _glm() -> Pair:
    sizes = _SIZES | _TOKENS | {"intermediate_size": 56, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-5}
    theirs = hf.GlmConfig(**sizes, attention_bias=False, partial_rotary_factor=1.0)

    def convert(source: StateDict) -> StateDict:
        return fused(source, ["gate_proj", "up_proj"], "gate_up_proj")

    return _port("helium-glm", hf.HeliumConfig(**sizes, rope_theta=10000.0), theirs, convert)

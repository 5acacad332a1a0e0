"""`cw.port` on real models, beside one pass of both. It downloads GPT-2 and SmolLM2-135M."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import ckpt_widgets as cw
from benchmarks.harness import Result, best_times, seconds

_TOKENS, _MOST_PASSES = 16, 30


def run(scratch: Path) -> Iterator[Result]:
    gpt2 = _pretrained("openai-community/gpt2")
    sizes = {"vocab_size": 50257, "max_position_embeddings": 1024, "pad_token_id": None}
    opt = transformers.OPTConfig(**sizes, activation_function="gelu_new")
    yield _port("port, GPT-2 onto OPT's code", gpt2, opt)

    smol = _pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    names = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
    )
    sizes = {name: getattr(smol.config, name) for name in [*names.split(), "rms_norm_eps", "rope_parameters"]}
    yield _port("port, SmolLM2-135M onto ERNIE's code", smol, transformers.Ernie4_5Config(**sizes))


def _pretrained(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def _port(work: str, source: Any, config: Any) -> Result:
    target = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = torch.randint(10_000, (1, _TOKENS), generator=torch.Generator().manual_seed(0))

    def run_both() -> None:
        with torch.no_grad():
            source(tokens), target(tokens)

    def port() -> None:
        report = cw.port(source, target, tokens).verification
        assert report, report

    passes, porting = best_times(run_both, port, repeats=3)
    measured = f"{porting / passes:.1f}× ({seconds(porting)} against {seconds(passes)})"
    return Result(work, f"≤ {_MOST_PASSES}× one pass of both", measured, porting <= _MOST_PASSES * passes)

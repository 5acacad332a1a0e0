"""Small models that learn one task, and adapters that then learn another on them."""

import copy
from functools import cache

import peft
import torch
import transformers

import ckpt_widgets as cw

_SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "head_dim": 8}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"target_modules": ["q_proj", "v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MODELS = {
    "llama": (_SIZES, {"target_modules": "all-linear"}),
    "gpt2": (
        {"vocab_size": 32, "n_embd": 32, "n_layer": 6, "n_head": 4},
        {"target_modules": "all-linear", "fan_in_fan_out": True},
    ),
    "mixtral": (_SIZES | {"num_local_experts": 8}, _EXPERTS),
    "qwen3_moe": (_SIZES | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 16}, _EXPERTS),
}
OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 2e-3),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters, 0.02),
}


def _step(model, optimizer, stride):
    """Each row counts up by `stride`, with a tenth of its tokens spoilt."""
    tokens = (torch.randint(32, (8, 1)) + stride * torch.arange(16)) % 32
    tokens = torch.where(torch.rand(tokens.shape) < 0.1, torch.randint(32, tokens.shape), tokens)
    loss = model(tokens, labels=tokens).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@cache
def _pretrained(model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **MODELS[model_type][0])
    model = transformers.AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(60):
        _step(model, optimizer, stride=1)
    return model


def trained_adapters(model_type, optimizer_name, steps):
    """The adapter after each of these numbers of steps. Use each before asking for the next."""
    model = copy.deepcopy(_pretrained(model_type))
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **MODELS[model_type][1]))
    optimizer = OPTIMIZERS[optimizer_name]([each for each in model.parameters() if each.requires_grad])
    for step in range(1, max(steps) + 1):
        _step(model, optimizer, stride=5)
        if step in steps:
            yield cw.Adapter(model)

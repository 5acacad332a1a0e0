"""Adapters made by hand, for the tests of reading, fitting and drawing them."""

import json

import torch
from safetensors.torch import save_file

PREFIX = "base_model.model."


def noise(*shape, seed=0, size=0.02):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * size


def stacked(experts=32, rank=4, hidden=16, intermediate=24):
    sides = {"gate": (hidden, intermediate), "up": (hidden, intermediate), "down": (intermediate, hidden)}
    tensors = {}
    for seed, (name, (inputs, outputs)) in enumerate(sides.items()):
        tensors[f"{name}_lora_a"] = noise(experts, rank, inputs, seed=seed)
        tensors[f"{name}_lora_b"] = noise(experts, outputs, rank, seed=seed + 10)
    return tensors


def pair(path, inputs=8, outputs=8, rank=2, seed=0):
    return {
        f"{path}.lora_A.weight": noise(rank, inputs, seed=seed),
        f"{path}.lora_B.weight": noise(outputs, rank, seed=seed + 1000),
    }


def save_adapter(folder, tensors, **config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4, **config}))
    return folder


def fused_with_nan_in_column_1(folder):
    tensors = pair(f"{PREFIX}layers.0.mlp.experts", inputs=16, outputs=16, rank=8)
    tensors[f"{PREFIX}layers.0.mlp.experts.lora_B.weight"][:, 1] = torch.nan
    return save_adapter(folder, tensors, target_parameters=["experts.down_proj"], peft_version="0.22.0")

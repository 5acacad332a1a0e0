"""The debug dump of a MoE LoRA run that went wrong."""

from pathlib import Path
from typing import Any

from ckpt_widgets.samples.folder import Folder, sample_path

_EXPERTS, _RANK, _HIDDEN, _INTERMEDIATE = 32, 8, 96, 64


def moe_lora(folder: Folder = None) -> Path:
    """Stacked factors for 32 experts, with three faults to find.

    Experts 17–24 of `gate_lora_b` hold NaN, expert 5 of `down_lora_b` is all zero, and `up_lora_b` is a
    transposed view.
    """
    path = sample_path("moe_lora_dump.pt", folder)
    if path.exists():
        return path
    import torch

    generator = torch.Generator().manual_seed(0)
    traffic = torch.randn(_EXPERTS, 1, 1, generator=generator).mul(0.3).exp()  # busier experts have learnt more
    dump: dict[str, Any] = {
        "expert_num": _EXPERTS,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INTERMEDIATE,
        "num_experts_per_tok": 2,
        "lora_alpha": 2 * _RANK,
    }
    for name in ("gate", "up", "down"):
        inputs, outputs = (_INTERMEDIATE, _HIDDEN) if name == "down" else (_HIDDEN, _INTERMEDIATE)
        a = torch.randn(_EXPERTS, _RANK, inputs, generator=generator) / inputs**0.5
        b = torch.randn(_EXPERTS, outputs, _RANK, generator=generator) * 0.01 * traffic
        dump[f"{name}_lora_a"], dump[f"{name}_lora_b"] = a.bfloat16(), b.bfloat16()
    dump["gate_lora_b"][17:25, ::5] = torch.nan
    dump["down_lora_b"][5] = 0
    dump["up_lora_b"] = dump["up_lora_b"].mT.contiguous().mT
    torch.save(dump, path)
    return path

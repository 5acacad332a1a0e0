"""A small decoder-only transformer: healthy, after a run that went wrong, and in another layout."""

from pathlib import Path
from typing import TYPE_CHECKING

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.export import export_tensors
from ckpt_widgets.samples.folder import Folder, sample_path

if TYPE_CHECKING:
    import torch

_LAYERS, _VOCABULARY, _WIDTH, _KEY_WIDTH, _INNER = 12, 2000, 128, 32, 352
_BLOCK = {
    "input_layernorm": (_WIDTH,),
    "self_attn.q_proj": (_WIDTH, _WIDTH),
    "self_attn.k_proj": (_KEY_WIDTH, _WIDTH),
    "self_attn.v_proj": (_KEY_WIDTH, _WIDTH),
    "self_attn.o_proj": (_WIDTH, _WIDTH),
    "post_attention_layernorm": (_WIDTH,),
    "mlp.gate_proj": (_INNER, _WIDTH),
    "mlp.up_proj": (_INNER, _WIDTH),
    "mlp.down_proj": (_WIDTH, _INNER),
}
_FUSED_BLOCK = {
    "attn_norm": (_WIDTH,),
    "attn.qkv": (_WIDTH + 2 * _KEY_WIDTH, _WIDTH),
    "attn.out": (_WIDTH, _WIDTH),
    "ffn_norm": (_WIDTH,),
    "ffn.gate_up": (2 * _INNER, _WIDTH),
    "ffn.down": (_WIDTH, _INNER),
}


def transformer(folder: Folder = None) -> Path:
    """A healthy model in safetensors."""
    return _save_safetensors(_separate_weights(), sample_path("transformer.safetensors", folder))


def fused_transformer(folder: Folder = None) -> Path:
    """A target for `transformer`: other names, fused projections, and values of its own."""
    weights = _weights("embed", "blocks", _FUSED_BLOCK, "final_norm", "head", seed=1)
    return _save_safetensors(weights, sample_path("fused_transformer.safetensors", folder))


def training_run(folder: Folder = None) -> Path:
    """`transformer` with its upper half fine-tuned, beside EMA and optimizer state. Three weights have gone wrong."""
    import torch

    path = sample_path("training_run.pt", folder)
    if path.exists():
        return path
    generator, average = torch.Generator().manual_seed(2), _separate_weights()
    weights = {key: tensor.clone() for key, tensor in average.items()}
    tuned = [f"model.layers.{layer}.{name}.weight" for layer in range(_LAYERS // 2, _LAYERS) for name in _BLOCK]
    updates = {key: torch.randn(weights[key].shape, generator=generator).bfloat16() * 0.002 for key in tuned}
    for key, update in updates.items():
        weights[key] += update
    weights["model.layers.9.mlp.down_proj.weight"][40:48, 100:180] = float("nan")
    weights["model.layers.7.self_attn.v_proj.weight"].zero_()
    weights["model.layers.10.self_attn.o_proj.weight"] *= 400
    state = {number: {"momentum_buffer": update} for number, update in enumerate(updates.values())}
    optimizer = {"state": state, "param_groups": [{"lr": 3e-4, "momentum": 0.9}]}
    torch.save({"epoch": 3, "global_step": 1500, "state_dict": weights, "ema": average, "optimizer": optimizer}, path)
    return path


def _separate_weights() -> dict[str, "torch.Tensor"]:
    return _weights("model.embed_tokens", "model.layers", _BLOCK, "model.norm", "lm_head", seed=0)


def _weights(
    embedding: str, layers: str, block: dict[str, tuple[int, ...]], norm: str, head: str, *, seed: int
) -> dict[str, "torch.Tensor"]:
    import torch

    shapes: dict[str, tuple[int, ...]] = {embedding: (_VOCABULARY, _WIDTH)}
    shapes |= {f"{layers}.{layer}.{name}": shape for layer in range(_LAYERS) for name, shape in block.items()}
    shapes |= {norm: (_WIDTH,), head: (_VOCABULARY, _WIDTH)}
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{name}.weight": (torch.randn(shape, generator=generator) * 0.02 + (len(shape) == 1)).bfloat16()
        for name, shape in shapes.items()
    }


def _save_safetensors(weights: dict[str, "torch.Tensor"], path: Path) -> Path:
    if not path.exists():
        export_tensors(Checkpoint(weights).records, path, progress=False)
    return path

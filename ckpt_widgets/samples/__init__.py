"""Small checkpoints to try things on, generated offline. Each function gives the path of what it wrote."""

from ckpt_widgets.samples.moe_lora import moe_lora
from ckpt_widgets.samples.transformers import fused_transformer, training_run, transformer

__all__ = ["fused_transformer", "moe_lora", "training_run", "transformer"]

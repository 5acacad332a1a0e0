"""Between torch and Paddle. Paddle is imported only where one of its own tensors is needed."""

from ckpt_widgets.bridges.presets import paddle_to_torch, torch_to_paddle

__all__ = ["paddle_to_torch", "torch_to_paddle"]

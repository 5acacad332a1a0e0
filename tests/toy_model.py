"""A small state_dict with known sizes, for the tests of the explorer's views."""

import numpy as np


def toy_model(layers=12, odd=7):
    """Blocks of 200 parameters but for a wider one, and a head that is tied to the embedding."""
    random = np.random.default_rng(0)
    shapes = {"embed.weight": (50, 8)}
    for layer in range(layers):
        shapes[f"layers.{layer}.attn.q_proj.weight"] = (8, 8)
        shapes[f"layers.{layer}.mlp.up_proj.weight"] = (32 if layer == odd else 16, 8)
        shapes[f"layers.{layer}.norm.weight"] = (8,)
    tensors = {key: random.normal(size=shape).astype("f2" if "norm" in key else "f4") for key, shape in shapes.items()}
    return tensors | {"lm_head.weight": tensors["embed.weight"]}


PARAMS = 400 + 12 * 200 + 128
NBYTES = 4 * PARAMS - 2 * 12 * 8

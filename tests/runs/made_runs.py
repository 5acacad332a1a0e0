"""Runs whose every value is known."""

import json

import numpy as np
from safetensors.numpy import save_file


def weights_at(step, layers=3):
    """A model that drifts slowly from its start."""
    random = np.random.default_rng(0)
    start, drift = random.normal(size=(2, layers, 8, 8)).astype("f4")
    return {f"layers.{n}.weight": 0.1 * start[n] + 1e-4 * step * drift[n] for n in range(layers)}


def save_step(folder, step, weights=None):
    """As transformers' Trainer does."""
    (place := folder / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
    save_file(weights or weights_at(step), place / "model.safetensors")
    log = [{"step": at, "loss": 300 / (100 + at)} for at in range(10, step + 1, 10)]
    (place / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": log}))
    return place


def diverged_run(folder):
    """Layer 1 jumps at step 100, and has a NaN at step 120."""
    for step in range(20, 121, 20):
        weights = weights_at(step)
        if step >= 100:
            weights["layers.1.weight"] *= 225
        if step == 120:
            weights["layers.1.weight"][2, 5] = np.nan
        save_step(folder, step, weights)
    return folder

"""From picking another metric to the painted heatmap, in JupyterLab."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import Result, seconds
from tests.browser.hosts import JupyterLab, build_front_end, chromium

_LAYERS, _EXPERTS, _RANK, _WIDTH = 60, 256, 4, 32
_LIMIT_SECONDS = 0.1

# The clock stops in the task after the frame in which the canvas first holds the new metric.
_TIME_TO_REPAINT = """(select, index) => new Promise((resolve) => {
  const canvas = select.getRootNode().querySelector(".lora-plot .heatmap canvas");
  const context = canvas.getContext("2d");
  const title = select.options[index].text;
  const start = performance.now();
  context.drawImage = (...image) => {
    CanvasRenderingContext2D.prototype.drawImage.apply(context, image);
    if (!canvas.ariaLabel.startsWith(title)) return;
    requestAnimationFrame(() => setTimeout(() => resolve((performance.now() - start) / 1000)));
  };
  select.selectedIndex = index;
  select.dispatchEvent(new Event("change", { bubbles: true }));
})"""


def write_adapter(path: Path) -> None:
    random, tensors = np.random.default_rng(0), {}
    for stem in (f"layers.{layer}.mlp.{name}" for layer in range(_LAYERS) for name in ("gate", "up", "down")):
        tensors[f"{stem}_lora_a"] = random.standard_normal((_EXPERTS, _RANK, _WIDTH), np.float32)
        tensors[f"{stem}_lora_b"] = random.standard_normal((_EXPERTS, _WIDTH, _RANK), np.float32)
    tensors["layers.40.mlp.gate_lora_b"][17:25] = np.nan
    save_file(tensors, path)


def run(scratch: Path) -> Iterator[Result]:
    build_front_end()
    write_adapter(path := scratch / "experts.safetensors")
    with chromium() as browser, JupyterLab(scratch) as lab, closing(lab.open(browser)) as notebook:
        widget = notebook.show(f"import ckpt_widgets as cw; cw.LoraExpertHeatmap({str(path)!r})")
        widget.locator(".lora-plot").wait_for()
        notebook.run("pass")  # the kernel is idle
        select, times = widget.get_by_label("Metric"), []
        metrics = select.locator("option").count()
        for turn in range(1, 3 * metrics + 1):
            notebook.page.wait_for_timeout(300)
            times.append(select.evaluate(_TIME_TO_REPAINT, turn % metrics))
    yield Result(
        f"a change of metric, {_LAYERS} layers × {_EXPERTS} experts × 3 projections",
        "repaints in ≤ 100 ms",
        f"{seconds(median(times))} (median of {len(times)}; the slowest took {seconds(max(times))})",
        median(times) <= _LIMIT_SECONDS,
    )

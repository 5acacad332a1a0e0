"""From `display(CheckpointExplorer(checkpoint))` to the first painted row, in JupyterLab."""

import json
import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.harness import Result, seconds
from ckpt_widgets.core.wording import format_bytes
from tests.browser.hosts import JupyterLab, Notebook, build_front_end, chromium

_REPEATS = 7
_WORK = "display to first paint, 100,000 keys"

# A frame's callback runs before it is painted, so the clock stops in the task after it.
_TIME_TO_PAINT = """() => new Promise((resolve) => {
  const start = performance.now();
  jupyterapp.commands.execute("notebook:run-cell");
  const look = () => {
    const row = document.querySelector(".ckpt-widgets")?.shadowRoot?.querySelector(".table-row");
    if (row?.textContent) setTimeout(() => resolve((performance.now() - start) / 1000));
    else requestAnimationFrame(look);
  };
  look();
})"""
# All that the kernel sends on the widget's comm, and the output's static summary.
_COUNT_BYTES = """() => {
  window.sent = { all: 0, code: 0 };
  const size = (value) => new Blob([JSON.stringify(value ?? "")]).size;
  jupyterapp.shell.currentWidget.sessionContext.session.kernel.iopubMessage.connect((_, { content, buffers }) => {
    const state = content.data?.state ?? {};
    sent.all += size(content) + (buffers ?? []).reduce((bytes, buffer) => bytes + buffer.byteLength, 0);
    if (state._esm) sent.code += size(state._esm) + size(state._bundles);
  });
}"""


def write_moe(path: Path, layers: int, experts: int) -> None:
    """A safetensors file of `layers * (3 * experts + 4)` tensors, whose data is a hole."""
    names = [f"self_attn.{part}_proj" for part in "qkvo"]
    names += [f"mlp.experts.{expert}.{part}_proj" for expert in range(experts) for part in ("gate", "up", "down")]
    keys = [f"model.layers.{layer}.{name}.weight" for layer in range(layers) for name in names]
    size = 1024 * 512 * 2
    entries = (
        {"dtype": "BF16", "shape": [1024, 512], "data_offsets": [at * size, (at + 1) * size]} for at in range(len(keys))
    )
    header = json.dumps(dict(zip(keys, entries, strict=True))).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + len(keys) * size)


def paint(notebook: Notebook, widget: str, path: Path) -> tuple[float, int]:
    """The seconds to paint, and the bytes of data sent until the kernel is idle."""
    notebook.run(f"checkpoint = cw.Checkpoint({str(path)!r}); checkpoint.frame")
    notebook.set_cell(f"widget = cw.{widget}(checkpoint); display(widget)")
    notebook.widgets.wait_for(state="detached")
    notebook.page.evaluate("() => { sent.all = sent.code = 0; }")
    duration = notebook.page.evaluate(_TIME_TO_PAINT)
    notebook.page.wait_for_timeout(500)
    notebook.run("widget.close()")
    return duration, notebook.page.evaluate("() => sent.all - sent.code")


def run(scratch: Path) -> Iterator[Result]:
    build_front_end()
    small, large = scratch / "1k.safetensors", scratch / "100k.safetensors"
    write_moe(small, layers=10, experts=32)
    write_moe(large, layers=100, experts=332)
    with chromium() as browser, JupyterLab(scratch) as lab, closing(lab.open(browser)) as notebook:
        notebook.run("import ckpt_widgets as cw")
        notebook.page.evaluate(_COUNT_BYTES)
        for widget in ("CheckpointExplorer", "ParameterTree"):
            paint(notebook, widget, small)
            runs = [(paint(notebook, widget, small), paint(notebook, widget, large)) for _ in range(_REPEATS)]
            few, many = (median(pair[side][0] for pair in runs) for side in (0, 1))
            measured = f"{many / few:.1f}× ({seconds(many)} against {seconds(few)})"
            yield Result(f"{_WORK}, {widget}", "≤ 3× the time for 1,000 keys", measured, many <= 3 * few)
            sent = max(pair[1][1] for pair in runs)
            yield Result(f"data sent for it, {widget}", "under 200 kB, code aside", format_bytes(sent), sent < 200_000)

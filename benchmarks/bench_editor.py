"""From a keystroke in the rule editor to the frame that shows its plan, in JupyterLab and Chromium."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import Result, seconds
from tests.browser.editor_page import Editor
from tests.browser.hosts import JupyterLab, Notebook, build_front_end, chromium

_KEYSTROKES = 25
_RENAMES = {
    "ln_1": "input_norm",
    "ln_2": "post_norm",
    "attention": "self_attn",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "qn": "q_norm",
    "kn": "k_norm",
    "moe": "mlp",
    "router": "gate",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "tok": "embed_tokens",
    "ln_f": "norm",
    "output": "lm_head",
}
_RULES = [
    "^transformer -> model",
    "h.{i} -> layers.{i+1}",
    *(f"{old} -> {new}" for old, new in _RENAMES.items()),
    "down_proj.weight | transpose",
]
_BLOCK = ["ln_1", "ln_2", *(f"attention.{name}" for name in ("wq", "wk", "wv", "wo", "qn", "kn")), "moe.router"]

# The first rule is the one edited, so that no step of the plan before can be reused. Each keystroke turns its
# `model` into a name not seen before, which moves every key; the clock stops once that is painted.
_AWAIT_REPAINT = """(host, name) => {
  window.repainted = new Promise((resolve) => {
    let start;
    host.addEventListener("keydown", (event) => { start = event.timeStamp; }, { once: true, capture: true });
    const rows = host.shadowRoot.querySelector("[role=rowgroup]");
    const observer = new MutationObserver(() => {
      if (!rows.textContent.includes(`→${name}.`)) return;
      observer.disconnect();
      requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
    });
    observer.observe(rows, { subtree: true, childList: true, characterData: true });
  });
}"""


def _write_pair(folder: Path, layers: int, experts: int) -> int:
    names = [*_BLOCK, *(f"moe.experts.{expert}.w{n}" for expert in range(experts) for n in (1, 2, 3))]
    pairs = [(f"h.{layer}.{name}", f"layers.{layer + 1}.{name}") for layer in range(layers) for name in names]
    pairs += [(name, name) for name in ("tok", "ln_f", "output")]
    weight = np.zeros((2, 3), np.float16)
    source = {f"transformer.{old}.weight": weight for old, _ in pairs}
    renamed = (".".join(_RENAMES.get(segment, segment) for segment in new.split(".")) for _, new in pairs)
    target = {f"model.{new}.weight": weight.T.copy() if "down_proj" in new else weight for new in renamed}
    save_file(source, folder / "source.safetensors")
    save_file(target, folder / "target.safetensors")
    return len(source)


def _keystroke_seconds(notebook: Notebook) -> float:
    rules = "\n".join(_RULES)
    code = f"import ckpt_widgets as cw; cw.KeyMappingEditor('source.safetensors', 'target.safetensors', {rules!r})"
    editor = Editor(notebook.show(code))
    editor.box.focus()
    editor.keyboard.press("Control+Home")
    for _ in "^transformer -> model":
        editor.keyboard.press("ArrowRight")
    name, times = "model", []
    for letter in "abcdefghijklmnopqrstuvwxyz"[:_KEYSTROKES]:
        name += letter
        editor.widget.evaluate(_AWAIT_REPAINT, name)
        editor.keyboard.press(letter)
        times.append(notebook.page.evaluate("window.repainted") / 1000)
        notebook.page.wait_for_timeout(250)
    return median(times)


def run(scratch: Path) -> Iterator[Result]:
    build_front_end()
    times = {}
    with chromium() as browser, JupyterLab(scratch) as lab, closing(lab.open(browser)) as notebook:
        for layers, experts in ((20, 14), (88, 376)):
            keys = _write_pair(scratch, layers, experts)
            times[keys] = _keystroke_seconds(notebook)
    (few, short), (many, long) = times.items()
    work = f"keystroke to repaint in Chromium, {len(_RULES)} rules"
    yield Result(f"{work}, {few:,} keys", "≤ 100 ms", f"{seconds(short)} (median)", short <= 0.1)
    measured = f"{long / short:.2f}× ({seconds(long)} against {seconds(short)})"
    yield Result(f"the same at {many:,} keys", "≤ 3×", measured, long <= 3 * short)

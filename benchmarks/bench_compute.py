"""Work that changes every value, beside the torch script that it replaces and beside `cp`.

Each figure is the best of three, so it leaves out importing torch and compiling our loops.
`python -m benchmarks.bench_compute WORD...` runs only the rows that hold one of the words.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from benchmarks.bench_export import Removing, copy
from benchmarks.harness import Result, best_times, seconds

Tensors = dict[str, torch.Tensor]

HIDDEN, KEY_ROWS, INNER, VOCABULARY, LAYERS = 4096, 1024, 14336, 16000, 2  # a Llama of 1 GB in bfloat16
RANK, BLOCK, EXPERTS = 16, 128, 64
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEY_ROWS, HIDDEN),
    "self_attn.v_proj": (KEY_ROWS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
LINEARS = {f"model.layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in PROJECTIONS.items()}
FUSIONS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def noise(shape: Sequence[int], seed: int = 0) -> torch.Tensor:
    """Random rows, repeated: drawing half a billion values takes longer than all that is measured."""
    rows = 0.02 * torch.randn(min(shape[0], 251), *shape[1:], generator=torch.Generator().manual_seed(seed))
    return rows.bfloat16()[torch.arange(shape[0]) % len(rows)]


def llama(seed: int) -> Tensors:
    shapes = {"model.embed_tokens": (VOCABULARY, HIDDEN), **LINEARS, "model.norm": (HIDDEN,)}
    return {f"{name}.weight": noise(shape, seed) for name, shape in shapes.items()}


class Files:
    """Each input, written when a row first needs it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.out = folder, folder / "out.safetensors"

    def save(self, name: str, tensors: Tensors) -> Path:
        (self.folder / name).parent.mkdir(exist_ok=True)
        save_file(tensors, self.folder / name)
        return self.folder / name

    @cached_property
    def model(self) -> Path:
        return self.save("a.safetensors", llama(0))

    @cached_property
    def others(self) -> list[Path]:
        return [self.save(f"other{seed}.safetensors", llama(seed)) for seed in (1, 2)]

    @cached_property
    def wide(self) -> Path:
        return self.save("wide.safetensors", {key: 1.001 * value.float() for key, value in llama(0).items()})

    @cached_property
    def float8(self) -> Path:
        tensors = llama(0)
        for name, (height, width) in LINEARS.items():
            tensors[f"{name}.weight"] = (4000 * tensors[f"{name}.weight"]).to(torch.float8_e4m3fn)
            tensors[f"{name}.weight_scale_inv"] = torch.rand(height // BLOCK, width // BLOCK) / 4000
        return self.save("float8.safetensors", tensors)

    @cached_property
    def experts(self) -> Path:
        keys = [f"layers.{layer}.experts.{expert}.weight" for layer in range(5) for expert in range(EXPERTS)]
        return self.save("experts.safetensors", {key: noise((768, 2048), seed) for seed, key in enumerate(keys)})

    @cached_property
    def adapter(self) -> Path:
        tensors = {}
        for name, (height, width) in LINEARS.items():
            tensors[f"base_model.model.{name}.lora_A.weight"] = noise((RANK, width)).float()
            tensors[f"base_model.model.{name}.lora_B.weight"] = noise((height, RANK)).float()
        path = self.save("adapter/adapter_model.safetensors", tensors)
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
        path.with_name("adapter_config.json").write_text(json.dumps(config))
        return path


def cast(dtype: torch.dtype) -> Callable[[Tensors], Tensors]:
    return lambda tensors: {key: value.to(dtype) for key, value in tensors.items()}


def transpose(tensors: Tensors) -> Tensors:
    return {key: value.T.contiguous() if value.ndim == 2 else value for key, value in tensors.items()}


def concat(tensors: Tensors) -> Tensors:
    for fused, parts in FUSIONS.items():
        for key in [key for key in tensors if f".{parts[0]}." in key]:
            tensors[key.replace(parts[0], fused)] = torch.cat([tensors.pop(key.replace(parts[0], p)) for p in parts])
    return tensors


def stack(tensors: Tensors) -> Tensors:
    return {
        f"layers.{n}.experts.weight": torch.stack([tensors[f"layers.{n}.experts.{e}.weight"] for e in range(EXPERTS)])
        for n in range(len(tensors) // EXPERTS)
    }


def dequantize(tensors: Tensors) -> Tensors:
    for name, (height, width) in LINEARS.items():
        blocks = tensors[f"{name}.weight"].float().view(height // BLOCK, BLOCK, width // BLOCK, BLOCK)
        scales = tensors.pop(f"{name}.weight_scale_inv")[:, None, :, None]
        tensors[f"{name}.weight"] = (blocks * scales).view(height, width).bfloat16()
    return tensors


def quantize(tensors: Tensors) -> Tensors:
    for name in LINEARS:
        weight = tensors[f"{name}.weight"].float()
        scales = tensors[f"{name}.weight_scale"] = (weight.abs().amax(1, keepdim=True) / 127.5).bfloat16()
        tensors[f"{name}.weight"] = (weight / scales).round().clamp(-128, 127).to(torch.int8)
    return tensors


def merge(tensors: Tensors, adapter: Tensors) -> Tensors:
    for name in LINEARS:
        a, b = (adapter[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
        tensors[f"{name}.weight"] = (tensors[f"{name}.weight"].float() + 2 * (b @ a)).bfloat16()
    return tensors


def diff(a: Tensors, b: Tensors) -> dict[str, tuple[float, float]]:
    gaps = ((key, b[key].float() - a[key].float()) for key in a)
    return {key: (float(gap.abs().max()), float(gap.norm() / a[key].float().norm())) for key, gap in gaps}


def mean(*models: Tensors) -> Tensors:
    return {key: sum(model[key].float() * (1 / len(models)) for model in models).bfloat16() for key in models[0]}


@dataclass(frozen=True)
class Row:
    work: str
    times_faster: float  # the target
    inputs: Callable[[Files], list[Path]]
    script: Callable[..., object]  # from the loaded inputs
    ours: Callable[..., object]  # from their paths: a converter to export, or a result
    dtype: str | None = None


def rules(text: str) -> Callable[[Path], cw.Converter]:
    return lambda path: cw.Converter(path, rules=text)


FUSE = "\n".join(f"{{{','.join(parts)}}} -> {fused} | concat 0" for fused, parts in FUSIONS.items())
ROWS = [
    Row("export as float16", 1.3, lambda f: [f.model], cast(torch.float16), cw.Converter, "float16"),
    Row("export float32 as bfloat16", 1.3, lambda f: [f.wide], cast(torch.bfloat16), cw.Converter, "bfloat16"),
    Row("transpose every matrix", 1.5, lambda f: [f.model], transpose, rules("^ | transpose")),
    Row("concat q, k, v and gate, up", 1.3, lambda f: [f.model], concat, rules(FUSE)),
    Row("stack 64 experts", 1.3, lambda f: [f.experts], stack, rules("experts.{e} -> experts | stack e")),
    Row(
        "merge a rank-16 LoRA",
        1.5,
        lambda f: [f.model, f.adapter],
        merge,
        lambda base, adapter: cw.Converter(base, adapter=adapter.parent),
    ),
    Row("dequantize block float8", 3, lambda f: [f.float8], dequantize, rules("^ | dequantize"), "bfloat16"),
    Row("quantize to int8", 1, lambda f: [f.model], quantize, rules("^ | quantize int8")),
    Row("diff of two files", 3, lambda f: [f.model, f.others[0]], diff, cw.diff),
    Row("mean of three files", 5, lambda f: [f.model, *f.others], mean, lambda *paths: cw.Converter(cw.combine(paths))),
]


def measure(row: Row, files: Files) -> Result:
    inputs, out = row.inputs(files), files.out

    def ours() -> Removing:
        if isinstance(made := row.ours(*inputs), cw.Converter):
            made.export(out, dtype=row.dtype, progress=False)
        return Removing(out)

    def script() -> Removing:
        made = row.script(*map(load_file, inputs))
        if row.script is not diff:
            save_file(made, out)
        return Removing(out)

    own, peer, cp = best_times(ours, script, lambda: copy(files.model, out), repeats=3)
    measured = f"{peer / own:.1f}× ({seconds(own)}, {seconds(peer)}); {own / cp:.1f}× `cp`"
    target = f"≥ {row.times_faster}× the speed of the script"
    return Result(f"1 GB, {row.work}", target, measured, peer >= row.times_faster * own)


def run(scratch: Path, words: Sequence[str] = ("",)) -> Iterator[Result]:
    files = Files(scratch)
    yield from (measure(row, files) for row in ROWS if any(word in row.work for word in words))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="ckpt-widgets-bench-") as folder:
        for result in run(Path(folder), sys.argv[1:] or ("",)):
            print(result.work, result.measured, sep=": ", flush=True)

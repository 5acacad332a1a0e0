"""The peak memory of each computed path on tensors of 1 GB, far larger than what it may hold."""

import json
from collections.abc import Iterator
from math import prod
from pathlib import Path

from benchmarks.harness import Result, peak_memory
from ckpt_widgets.core.wording import format_bytes

LIMIT = 300e6
HEIGHT, WIDTH = 32768, 16384
ITEMSIZE = {"BF16": 2, "F8_E4M3": 1, "F32": 4}
FILES = {
    "one": {"l.weight": ("BF16", (HEIGHT, WIDTH))},
    "parts": {f"l.{number}.weight": ("BF16", (HEIGHT // 8, WIDTH)) for number in range(8)},
    "float8": {
        "l.weight": ("F8_E4M3", (HEIGHT, WIDTH)),
        "l.weight_scale_inv": ("F32", (HEIGHT // 128, WIDTH // 128)),
    },
}
ADAPTER = f"{{'l.lora_A.weight': np.ones((16, {WIDTH}), 'f4'), 'l.lora_B.weight': np.ones(({HEIGHT}, 16), 'f4')}}"
WORKS = {
    "cast": "export(one, dtype='float16')",
    "transpose and cast": "export(one, '^ | transpose', dtype='float16')",
    "transpose, stack and cast": "export(parts, 'l.{n} -> l | transpose | stack n', dtype='float16')",
    "dequantize": "export(float8, '^ | dequantize', dtype='bfloat16')",
    "quantize": "export(one, '^ | quantize int4')",
    "merge a LoRA": f"cw.Converter(one, adapter={ADAPTER}, adapter_scale=1).export(out, progress=False)",
    "combine": "export(cw.combine([one, one, one]))",
    "diff against float8": "cw.diff(one, float8)",
}
SET_UP = """
import numpy as np, ckpt_widgets as cw
one, parts, float8, out = ({folder!r} + f'/{{name}}.safetensors' for name in ('one', 'parts', 'float8', 'out'))
def export(source, rules='', **options):
    cw.Converter(source, rules=rules).export(out, progress=False, **options)
cw.Converter
"""


def write_zeros(path: Path, tensors: dict[str, tuple[str, tuple[int, ...]]]) -> None:
    header, size = {}, 0
    for key, (dtype, shape) in tensors.items():
        header[key] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [size, size := size + ITEMSIZE[dtype] * prod(shape)],
        }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)


def run(scratch: Path) -> Iterator[Result]:
    for name, tensors in FILES.items():
        write_zeros(scratch / f"{name}.safetensors", tensors)
    set_up = SET_UP.format(folder=str(scratch))
    idle = peak_memory(set_up)
    for work, code in WORKS.items():
        used = peak_memory(set_up + code) - idle
        (scratch / "out.safetensors").unlink(missing_ok=True)
        yield Result(
            f"peak memory, 1 GB tensor: {work}", "≤ 300 MB over the idle process", format_bytes(used), used <= LIMIT
        )

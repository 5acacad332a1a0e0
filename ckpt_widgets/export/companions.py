"""The config and tokenizer files that go into a folder with the weights."""

import json
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.destination import ADAPTER_STEM
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.folders.sidecars import read_json
from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE, CONFIG_FILE, Config
from ckpt_widgets.model.quantization.binding import bind_quantized
from ckpt_widgets.model.ties import config_ties_head, differ, embedding_of, heads

_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
# Each family comes whole from one side: half of one tokenizer and half of another would be neither.
_FAMILIES = (
    (CONFIG_FILE, ADAPTER_CONFIG_FILE, "params.json", *_QUANTIZATION_FILES),
    ("generation_config.json",),
    (
        *("tokenizer*.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
        *("vocab*.json", "vocab*.txt", "merges.txt", "*.tiktoken", "tiktoken.model", "tekken.json", "normalizer.json"),
        *("spiece.model", "sentencepiece*.model", "spm*.model", "*.spm", "bpe.codes", "entity_vocab.json"),
    ),
    ("*processor_config.json",),
)
_SAVED_LORA_KEY = re.compile(r"lora_\w+\.weight$")  # a live PEFT model has the adapter's name in between
_LOADABLE_FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPE_ENTRIES = ("dtype", "torch_dtype")


@dataclass
class Companions:
    files: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stem: str | None = None  # what the config's library calls its weights, if not the format's default

    def note_leftovers(self, folder: Path) -> list[str]:
        present = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
        kept = [name for name in present if name not in self.files and any(_is_in(name, f) for f in _FAMILIES)]
        return [f"The folder's own {listed(kept, 6)} stayed; check that it fits the new weights."] if kept else []


def gather_companions(tensors: Tensors, source: Checkpoint | None, target: Checkpoint | None) -> Companions:
    companions = Companions()
    donors = [_Donor(side) for side in (target, source) if side is not None]
    for family in _FAMILIES:
        donor = next((donor for donor in donors if any(_is_in(name, family) for name in donor.names)), None)
        if donor is None:
            continue
        files = {name: donor.read(name) for name in donor.names if _is_in(name, family)}
        if any(b'"auto_map"' in content for name, content in files.items() if name.endswith("config.json")):
            companions.files |= {name: donor.read(name) for name in donor.names if name.endswith(".py")}
        companions.files |= files
        if CONFIG_FILE in family:
            _fit_configs(companions, tensors, donor.checkpoint)
            if target is not None and donor.checkpoint is not target:
                companions.notes.append("The target has no config, so the source's was carried; check that it fits.")
    return companions


class _Donor:
    """The files beside a checkpoint, or the configs of a live model."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, folder = checkpoint, checkpoint.contents.folder
        self._files: dict[str, Location] = {}
        for child in folder.children() if folder is not None else ():
            if (child.name.endswith(".py") or any(_is_in(child.name, f) for f in _FAMILIES)) and child.is_file():
                self._files[child.name] = child
        self.names = sorted({*self._files, *checkpoint.contents.sidecars})

    def read(self, name: str) -> bytes:
        blob = self._files[name].blob() if name in self._files else None
        settings = self.checkpoint.contents.sidecars.get(name)
        # Merging an adapter changes a config in memory, and that one is right.
        if settings is not None and (blob is None or settings != read_json(blob)):
            return _encode(settings)
        assert blob is not None
        with blob.open() as reader:
            return reader.read(0, blob.size)


def _is_in(name: str, family: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in family)


def _fit_configs(companions: Companions, tensors: Tensors, donor: Checkpoint) -> None:
    files = companions.files
    if ADAPTER_CONFIG_FILE in files and CONFIG_FILE in files and not any(map(_SAVED_LORA_KEY.search, tensors)):
        del files[ADAPTER_CONFIG_FILE]  # beside whole weights, it would make from_pretrained look for an adapter
    if ADAPTER_CONFIG_FILE in files:
        companions.stem = ADAPTER_STEM
    is_dequantized = bool(donor.quantized) and not bind_quantized(tensors, {})
    for name in _QUANTIZATION_FILES if is_dequantized else ():
        files.pop(name, None)
    if CONFIG_FILE not in files:
        return
    try:
        config = dict(json.loads(files[CONFIG_FILE]))
    except (ValueError, TypeError, RecursionError):
        companions.notes.append(f"{CONFIG_FILE} is not a JSON object, so it was copied without updating its dtype.")
        return
    if Config(config).is_diffusers:
        companions.stem = companions.stem or "diffusion_pytorch_model"
    fitted = config
    if dtype := _main_dtype(tensors):
        fitted = _with_dtype(config, dtype)
        if "model_type" in config and config.keys().isdisjoint(_DTYPE_ENTRIES) and dtype != _main_dtype(donor.records):
            fitted |= dict.fromkeys(_DTYPE_ENTRIES, dtype)
    if is_dequantized and any(name in fitted for name in ("quantization_config", "quantization")):
        fitted = {name: value for name, value in fitted.items() if name not in ("quantization_config", "quantization")}
        companions.notes.append(f"No weight is quantized any more, so {CONFIG_FILE} lost its quantization settings.")
    if config_ties_head(donor) and (head := _untied_head(tensors)):
        untied = {"tie_word_embeddings": False}
        text = fitted.get("text_config")
        fitted = fitted | untied | ({"text_config": text | untied} if isinstance(text, dict) else {})
        companions.notes.append(f"{head} differs from the embedding, so {CONFIG_FILE} no longer ties the two.")
    if fitted != config:
        files[CONFIG_FILE] = _encode(fitted)


def _untied_head(tensors: Tensors) -> str | None:
    """A head with values of its own, which a loader that ties it would throw away."""
    if (embedding := tensors.get(embedding_of(tensors) or "")) is None:
        return None
    alike = (
        key for key in heads(tensors) if (tensors[key].shape, tensors[key].dtype) == (embedding.shape, embedding.dtype)
    )
    return next((key for key in alike if differ(tensors[key], embedding)), None)


def _main_dtype(tensors: Tensors) -> str | None:
    """The floating dtype that holds the most parameters."""
    counts: Counter[str] = Counter()
    for key, record in tensors.items():
        # The scales of a quantized model are no guide to the dtype that it computes in.
        if record.dtype in _LOADABLE_FLOATS and "scale" not in key.rpartition(".")[2]:
            counts[record.dtype] += record.numel
    return max(counts, key=counts.__getitem__, default=None)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config with its dtype replaced, and that of each sub-model, such as `text_config`."""
    fitted = dict(config)
    for name, value in config.items():
        if name in _DTYPE_ENTRIES and (value is None or value in _LOADABLE_FLOATS):
            fitted[name] = dtype
        elif isinstance(value, dict) and ("model_type" in value or name.endswith("_config")) and "quant" not in name:
            fitted[name] = _with_dtype(value, dtype)
    return fitted


def _encode(config: dict[str, Any]) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"

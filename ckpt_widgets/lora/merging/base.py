"""Finding the weight that an adapter's path means in a base model, however that stores its experts."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.config import config_of
from ckpt_widgets.model.library import Loaded, as_loaded
from ckpt_widgets.model.names.adapters import usual_spelling
from ckpt_widgets.model.names.pipeline_parts import flat_spellings, is_flattened, resnets_in_a_block
from ckpt_widgets.model.names.words import projection_of, weight_path
from ckpt_widgets.model.quantization.plain import helper_keys, in_plain_orientation, marker_keys, readable
from ckpt_widgets.model.templates import split_expert
from ckpt_widgets.model.ties import declared_ties


class Piece(NamedTuple):
    """Consecutive rows of a stored tensor."""

    key: str
    expert: int | None  # its place along the first axis, in a tensor of stacked experts
    start: int
    rows: int


@dataclass(frozen=True)
class Weight:
    """One matrix as the adapter saw it. The file may keep it inside a larger tensor, or as two."""

    pieces: tuple[Piece, ...]
    shape: Shape
    is_any_way_round: bool = False  # a layer's weight is [out, in], but a bare stack of experts may be [in, out]
    is_transposed: bool = False  # Paddle stores a Linear's weight as [in, out]


class Base:
    """The base as its plain model holds it: dequantized, and with the tied keys that its file leaves out."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, config_of(checkpoint)
        plain = {key: weight.plain_key for key, weight in checkpoint.quantized.items()}
        self.unpacked = set(plain.values())
        self.ties = {plain.get(key, key): plain.get(to, to) for key, to in declared_ties(checkpoint).items()}
        self.records = _plain_records(checkpoint)
        self.implied = {key: to for key, to in self.ties.items() if key not in self.records}
        self.records |= {key: self.records[to] for key, to in self.implied.items()}
        self.aliases: dict[str, str] = {}  # keys and paths that transformers has in memory, to the file's
        self.prefixes: dict[str, str] = {}  # an adapter's towers, to what they are called here
        self.shapes = {key: record.shape for key, record in self.records.items()}
        matrices = [key for key, shape in self.shapes.items() if len(shape) >= 2]
        self._keys = {weight_path(key): key for key in matrices}
        self._usual_keys = {usual_spelling(path): key for path, key in self._keys.items()}

    def key(self, path: str) -> str | None:
        if key := self._keys.get(path) or self._keys.get(f"{path}.in_proj_weight"):
            return key
        if is_flattened(path):
            return self.any_key(f"{path}.weight")
        return self._usual_keys.get(usual_spelling(path))

    def any_key(self, key: str) -> str | None:
        """Like `key`, for a whole key, which may be a vector's."""
        path, _, leaf = key.rpartition(".")
        if is_flattened(path):
            spellings = flat_spellings(path, self._resnets_in_a_block)
            return next(filter(None, (self._flat_keys.get(f"{flat}_{leaf}") for flat in spellings)), None)
        return key if key in self.records else self.key(path) if leaf == "weight" else None

    def prefixed(self, path: str) -> str:
        """An adapter's path or key as the base's file spells it, where that has another name or prefix for it."""
        if not (self.aliases or self.prefixes) or self.has(path):
            return path
        return self.aliases.get(path) or with_prefix(path, self.prefixes)

    def has(self, path: str) -> bool:
        """Whether it is a key, or a path that an adapter could name."""
        return path in self.records or usual_spelling(path) in self.paths or self.key(path) is not None

    @cached_property
    def loaded(self) -> Loaded | None:
        return as_loaded(self.config, self.records)

    def learn_aliases(self, known: Mapping[str, str]) -> None:
        """Without `known` ones it imports transformers, so it is only worth it for names that the file lacks."""
        known = {alias: key for alias, key in known.items() if key in self.records}
        if not known and self.loaded:
            known = {alias: key for key, alias in self.loaded.renamed.items()}
        for alias, key in known.items():
            self.aliases |= {weight_path(alias): weight_path(key), alias: key}

    def weight(self, path: str) -> Weight | None:
        if (key := self.key(path)) is None:
            return None
        shape = self.shapes[key]
        is_transposed = len(shape) == 2 and self.records[key].backend == "paddle"
        return Weight((Piece(key, None, 0, shape[0]),), shape, is_transposed=is_transposed)

    def expert(self, container: str, expert: int, projection: str) -> Weight | None:
        """An expert's weight, whether experts have a key each or are stacked, and gate and up are one or two."""
        if found := self._stored_expert(container, expert, projection):
            return found
        projection = projection_of(projection)
        if projection == "gate_up_proj":
            gate, up = (self._stored_expert(container, expert, name) for name in ("gate_proj", "up_proj"))
            if gate and up and gate.shape == up.shape and not gate.is_transposed:
                return Weight(gate.pieces + up.pieces, (2 * gate.shape[0], *gate.shape[1:]))
        elif projection in ("gate_proj", "up_proj"):
            both, down = (self._stored_expert(container, expert, name) for name in ("gate_up_proj", "down_proj"))
            # Models that store [in, out] may interleave gate and up, so only [out, in] is cut in halves.
            if both and down and not both.is_transposed and both.shape == (2 * down.shape[1], down.shape[0]):
                rows = down.shape[1]
                piece = both.pieces[0]._replace(start=rows * (projection == "up_proj"), rows=rows)
                return Weight((piece,), (rows, both.shape[1]))
        return None

    def unflattened_expert(self, path: str) -> str:
        """kohya's path of an expert that has no key of its own here, with its dots back. Any other stays as it is."""
        template, expert = split_expert(path)
        flat, mark, projection = template.partition("_#_")
        if not (mark and is_flattened(path)):
            return path
        containers = (self._flat_paths.get(usual_spelling(each)) for each in flat_spellings(flat))
        return next((f"{container}.{expert}.{projection}" for container in containers if container), path)

    def parameters(self, container: str) -> list[str]:
        """The names of the container's stacked weights, in the file's order, or those that it has once loaded."""
        stacked = self._stacked.get(usual_spelling(container), [])
        return stacked or [name for name in ("gate_up_proj", "down_proj") if self.expert(container, 0, name)]

    def tied(self, key: str) -> list[str]:
        """Every key of the weight, this one included."""
        return self._sharing.get(self._tie_of(key)) or [key]

    @cached_property
    def paths(self) -> set[str]:
        """Every path that an adapter could name, in the usual spelling."""
        numbered = (split_expert(path)[0].partition(".#") for path in self._usual_keys)
        return {*self._usual_keys, *self._stacked, *(container for container, mark, _ in numbered if mark)}

    @cached_property
    def keeps_order(self) -> bool:
        """Whether the keys are in the order in which the model declares them; safetensors sorts them."""
        keys = list(self.checkpoint.records)
        return keys != sorted(keys) and not any("safetensors" in file.format for file in self.checkpoint.contents.files)

    def _stored_expert(self, container: str, expert: int, projection: str) -> Weight | None:
        if found := self.weight(f"{container}.{expert}.{projection}".lstrip(".")):
            return found
        path = f"{container}.{projection}".lstrip(".")
        key = self.key(path) or self.aliases.get(path)
        if key is None or len(shape := self.shapes.get(key, ())) != 3 or expert >= shape[0]:
            return None
        return Weight((Piece(key, expert, 0, shape[1]),), shape[1:], is_any_way_round=True)

    @cached_property
    def _stacked(self) -> dict[str, list[str]]:
        stacked: dict[str, list[str]] = {}
        for path, key in self._keys.items():
            if len(self.shapes[key]) == 3:
                container, _, name = path.rpartition(".")
                stacked.setdefault(usual_spelling(container), []).append(name)
        return stacked

    @cached_property
    def _flat_keys(self) -> dict[str, str]:
        return {each.replace(".", "_"): key for key in self.records for each in (usual_spelling(key), key)}

    @cached_property
    def _resnets_in_a_block(self) -> int:
        return resnets_in_a_block(self.records)

    @cached_property
    def _flat_paths(self) -> dict[str, str]:
        return {path.replace(".", "_"): path for path in self.paths}

    @cached_property
    def _sharing(self) -> dict[Hashable, list[str]]:
        ties: dict[Hashable, list[str]] = {}
        for key in self.records:
            ties.setdefault(self._tie_of(key), []).append(key)
        return ties

    def _tie_of(self, key: str) -> Hashable:
        key = self.ties.get(key, key)
        return self.records[key].identity or key


def _plain_records(checkpoint: Checkpoint) -> Tensors:
    records, quantized = checkpoint.records, checkpoint.quantized
    left_out = {*helper_keys(quantized), *marker_keys(records)} if quantized else set()
    plain = {}
    for key, record in records.items():
        if weight := quantized.get(key):
            plain[weight.plain_key] = in_plain_orientation(readable(key, records, quantized), weight)
        elif key not in left_out:
            plain[key] = record
    return plain


def with_prefix(path: str, prefixes: Mapping[str, str]) -> str:
    return next((new + path[len(old) :] for old, new in prefixes.items() if path.startswith(old)), path)

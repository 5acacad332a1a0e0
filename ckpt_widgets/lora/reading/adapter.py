"""Reading a checkpoint's index as an adapter: its pairs, their experts, ranks and scales."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.limits import MAX_KEYS, check_limit
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.lora.reading.config import AdapterConfig, read_config
from ckpt_widgets.lora.reading.layout import Layout, Views, orient, rank_of, repeated, unfuse
from ckpt_widgets.lora.reading.modules import DENSE, FUSED, PER_EXPERT, STACKED, Module
from ckpt_widgets.lora.reading.plain import plain_experts
from ckpt_widgets.model.config import expert_count
from ckpt_widgets.model.names.adapters import (
    PairKeys,
    VariantKeys,
    absent_key,
    find_pairs,
    find_variants,
    is_numbered_expert,
    unwrap,
)
from ckpt_widgets.model.names.words import PROJECTIONS, is_projection, names_experts, projection_of
from ckpt_widgets.model.templates import split_expert


@dataclass(frozen=True)
class AdapterIndex:
    checkpoint: Checkpoint
    config: AdapterConfig
    layout: Layout
    modules: list[Module]  # plain expert weights where the checkpoint has no factors
    variants: list[VariantKeys]

    @property
    def is_plain(self) -> bool:
        return "W" in self.modules[0].keys if self.modules else not self.variants

    @property
    def is_scale_given(self) -> bool:
        return self.config.given_scale is not None

    @property
    def changes(self) -> list[Module | VariantKeys]:
        return [] if self.is_plain else [*self.modules, *self.variants]

    def is_rank_in_doubt(self, module: Module) -> bool:
        """Whether its scale rests on a config that gives another rank than its factors have."""
        has_own_scale = self.is_scale_given or "alpha" in module.keys
        return not (module.problem or has_own_scale) and module.stated_rank not in (None, module.rank)

    @cached_property
    def saved(self) -> Tensors:
        """The tensors that it holds whole, such as a new head."""
        used = {key for each in self.changes for key in each.keys.values()}
        records = {} if self.is_plain else self.checkpoint.records
        return {key: record for key, record in records.items() if key not in used and ".original_module." not in key}


def read_adapter(
    source: Any,
    layout: Layout | None = None,
    *,
    base: Checkpoint | None = None,
    scale: float | None = None,
    former_keys: Mapping[str, str] | None = None,
) -> AdapterIndex:
    """It reads no values but `alpha` scalars.

    `scale` replaces every module's alpha / rank. `former_keys` has, for keys that were renamed, the file's own.
    """
    if scale is not None and not (isinstance(scale, int | float) and math.isfinite(scale)):
        raise CheckpointError(f"The adapter's scale must be a finite number, usually alpha / rank, not {scale!r}.")
    checkpoint, layout = as_checkpoint(source), layout or Layout()
    config = read_config(checkpoint, scale)
    with gc_paused():
        pairs, variants = find_pairs(checkpoint.records), find_variants(checkpoint.records)
        reader = _PairReader(checkpoint, config, layout, pairs, base)
        modules = [reader.read(pair, former_keys or {}) for pair in pairs]
        if not (modules or variants):
            modules = list(plain_experts(checkpoint))
    check_limit(checkpoint.name, "expert matrices", sum(module.count for module in modules), MAX_KEYS)
    return AdapterIndex(checkpoint, config, layout, modules, variants)


def parameter_order(name: str) -> int:
    projection = projection_of(name)
    return PROJECTIONS.index(projection) if projection in PROJECTIONS else 2


class _PairReader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: AdapterConfig,
        layout: Layout,
        pairs: list[PairKeys],
        base: Checkpoint | None,
    ) -> None:
        self._records, self._config, self._layout = checkpoint.records, config, layout
        self._targets = [target.rpartition(".")[::2] for target in config.names("target_parameters")]
        self._target_modules = config.names("target_modules")
        self._wrappers = Counter((unwrap(pair.path)[0], pair.adapter) for pair in pairs)
        self._has_many_adapters = len({pair.adapter for pair in pairs}) > 1
        self._names_any_experts = any(names_experts(path) for path, _ in self._wrappers)
        self._expert_count = expert_count(checkpoint) or (_count_experts(base) if base is not None else None)

    def read(self, pair: PairKeys, former_keys: Mapping[str, str]) -> Module:
        path, depth = unwrap(pair.path)
        parameter = self._parameter(path, depth, pair.adapter)
        target = f"{path}.{parameter}" if parameter else path
        name, expert = split_expert(target.removesuffix(".weight"))
        if not parameter and self._wrappers[path, pair.adapter] > 1:
            name += ".base_layer" * depth
        name = (name or "lora") + (f" ({pair.adapter})" if self._has_many_adapters else "")
        module = Module(pair.path, name, DENSE if expert is None else PER_EXPERT, pair.keys, first_expert=expert or 0)
        module.parameter, module.is_embedding = parameter, pair.is_embedding
        if former := find_pairs(former_keys[key] for key in pair.keys.values() if key in former_keys):
            module.former_path = former[0].path
        config_paths = module.config_paths(parameter)
        module.stated_rank = self._config.rank(config_paths)

        factors = self._usable_factors(module)
        if _is_stacked(factors, pair, path):
            self._unstack(module, factors)
        else:
            self._read_flat(module, factors, pair, path)

        module.ranks = {role: rank_of(role, view.shape[1:]) for role, view in module.views.items()}
        module.rank = max(module.ranks.values(), default=0)
        if len(set(module.ranks.values())) > 1 and not module.problem:
            a, b = (f"{pair.keys[role]} has rank {module.ranks[role]}" for role in "AB")
            module.problem = f"{a}, but {b}"
        if "B" in module.views and math.prod(module.views["B"].shape[3:]) > 1 and not module.problem:
            module.problem = f"{pair.keys['B']} has a kernel of its own, so the update is not the product BA"
        module.scale = self._scale(module, config_paths)
        return module

    def _parameter(self, path: str, depth: int, adapter: str) -> str:
        """PEFT's keys leave out the adapted parameter's name: each further parameter gets one more wrapper."""
        if not self._targets or is_numbered_expert(path):
            return ""
        is_targeted_module = any(f".{path}".endswith(f".{target}") for target in self._target_modules)
        wrappers = self._wrappers[path, adapter]
        takes_bare_names = not is_targeted_module and (wrappers > 1 or names_experts(path))
        found = {name for owner, name in self._targets if owner and f".{path}".endswith(f".{owner}")}
        found = found or {name for owner, name in self._targets if not owner and takes_bare_names}
        ordered = sorted(found, key=lambda name: (parameter_order(name), name), reverse=True)
        return ordered[depth] if len(ordered) == wrappers > depth else ""

    def _usable_factors(self, module: Module) -> Views:
        factors = {}
        for role in "AB":
            if (key := module.keys.get(role)) is None:
                present = module.keys["B" if role == "A" else "A"]
                module.problem = f"{absent_key(present)} is absent: {present} has no other half"
            elif fault := _fault(self._records[key]):
                module.problem = module.problem or f"{key} {fault}"
            else:
                factors[role] = self._records[key]
        return factors

    def _orient(self, module: Module, factors: Views) -> Views:
        factors, turned = orient(factors, self._layout.orientation)
        module.turned = "".join(sorted(turned))
        return factors

    def _read_flat(self, module: Module, factors: Views, pair: PairKeys, path: str) -> None:
        may_turn = not (pair.is_layer or pair.is_embedding) and all(len(each.shape) == 2 for each in factors.values())
        # Fused ranks can outgrow the other sides, so the usual way round is tried before the shapes are asked.
        if (not may_turn or self._layout.orientation != "transposed") and self._unfuse(module, factors, pair, path):
            return
        if may_turn:
            factors = self._orient(module, factors)
        if not (module.turned and self._unfuse(module, factors, pair, path)):
            module.views = {role: repeated(record, 1) for role, record in factors.items()}

    def _unstack(self, module: Module, factors: Views) -> None:
        module.kind = STACKED
        factors = self._orient(module, factors)
        counts = {role: record.shape[0] for role, record in factors.items() if len(record.shape) == 3}
        module.count = count = max(counts.values())
        rank = next(rank_of(role, factors[role].shape[1:]) for role in counts if counts[role] == count)
        for role, record in factors.items():
            if counts.get(role) == count:
                module.views[role] = record
            elif role not in counts and rank_of(role, record.shape) == rank * count and self._layout.shared != role:
                module.views[role] = unfuse(record, role, count, self._layout.order)
                module.kind = FUSED
            elif counts.get(role, 1) == 1 and self._layout.shared in ("auto", role):
                module.views[role] = repeated(record.select(0, 0) if role in counts else record, count)
                module.shared = role
            else:
                a, b = (f"{module.keys[each]} has {counts.get(each, 1)}" for each in "AB")
                module.problem = f"The numbers of experts differ: {a}, but {b}"
                if role in counts:
                    module.views[role] = record

    def _unfuse(self, module: Module, factors: Views, pair: PairKeys, path: str) -> bool:
        """Read two matrices as many experts' factors side by side, if that is what they are."""
        layout = self._layout
        may_be_fused = (
            module.parameter not in ("", "weight")
            or (not module.parameter and names_experts(path))
            or (not pair.is_layer and is_projection(path) and "shared" not in path and self._expert_count)
            or (layout.experts and not self._names_any_experts)
        )
        if not may_be_fused or module.kind != DENSE or {len(record.shape) for record in factors.values()} != {2}:
            return False
        sizes = {role: rank_of(role, record.shape) for role, record in factors.items()}
        narrow, wide = min(sizes.values()), max(sizes.values())
        if narrow < wide:
            shared, count = min(sizes, key=sizes.__getitem__), wide // narrow
            known = layout.experts or self._expert_count
            is_likely = count == known if known else narrow == module.stated_rank
            if wide % narrow or not (layout.shared == shared or (layout.shared == "auto" and is_likely)):
                return False
            module.shared = shared
        elif layout.experts or not module.stated_rank:
            count = layout.experts or self._expert_count or 1
        else:
            count = wide // module.stated_rank if wide % module.stated_rank == 0 else 1
        if count == 1 or wide % count:
            return False
        module.kind, module.count = FUSED, count
        for role, record in factors.items():
            is_shared = role == module.shared
            module.views[role] = repeated(record, count) if is_shared else unfuse(record, role, count, layout.order)
        return True

    def _scale(self, module: Module, config_paths: list[str]) -> float | None:
        if self._config.given_scale is not None:
            return self._config.given_scale
        alpha = None
        if (key := module.keys.get("alpha")) is not None:
            if self._records[key].numel != 1 or self._records[key].blob is None:
                return None
            alpha = float(read_array(self._records[key]).reshape(-1)[0].real)
        return self._config.scale(config_paths, module.rank, alpha)


def _fault(record: TensorRecord) -> str:
    if record.numel == 0:
        return f"is empty (shape {list(record.shape)}): it was probably saved before the shards were gathered"
    if len(record.shape) < 2:
        return f"is flat (shape {list(record.shape)}): it was probably saved before the shards were gathered"
    if record.blob is None:
        return "has no values: it is on the meta device"
    if not is_floating(record.dtype) or record.dtype.startswith("float4"):
        return f"is {record.dtype}, and packed or integer factors are not read"
    return ""


def _is_stacked(factors: Views, pair: PairKeys, path: str) -> bool:
    """Three axes mean a stack of experts, except in the weights of a Conv1d."""
    if max((len(record.shape) for record in factors.values()), default=0) != 3 or is_numbered_expert(path):
        return False
    if not pair.is_layer:
        return True
    if "B" in factors:
        return factors["B"].shape[2:] != (1,) or ("A" in factors and factors["A"].shape[0] != factors["B"].shape[1])
    return names_experts(path)


def _count_experts(base: Checkpoint) -> int | None:
    count = max((module.experts.stop for module in plain_experts(base)), default=0)
    return count if count > 1 else None

"""An adapter's settings, from adapter_config.json, a live PEFT model or the file's own values."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import regex

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.model.config import stated_in_meta

CONFIG_FILE = "adapter_config.json"

_PATTERN_SECONDS = 1.0
_LITERAL = re.compile(r"[\w.]+")
_FILE_NAMES = {
    "r": ("lora_rank", "lora_r", "ss_network_dim"),
    "lora_alpha": ("lora_alpha", "ss_network_alpha"),
    "scale": ("lora_scaling", "lora_scale"),
    "use_rslora": ("use_rslora",),
}
_VARIANTS = {
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "monteclora_config": "MonteCLoRA",
    "trainable_token_indices": "trainable tokens",
    "use_bdlora": "BD-LoRA",
    "use_qalora": "QA-LoRA",
}
_PLAIN_SWITCHES = ("use_dora", "use_rslora")
# These subtract the first update from the base, so the adapter belongs to a base that no file holds.
_BASE_CHANGING_INITS = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "astra": "Astra",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
}


class _Patterns:
    """PEFT's `rank_pattern` or `alpha_pattern`: the first expression that matches the end of a path wins."""

    def __init__(self, values: Any, source: str) -> None:
        self._source = source
        self._entries = list(values.items()) if isinstance(values, Mapping) else []
        self._literal: dict[str, int] = {}
        self._expressions: dict[int, regex.Pattern[str]] = {}
        for position, (pattern, _) in enumerate(self._entries):
            if _LITERAL.fullmatch(pattern):
                self._literal[pattern] = position
            else:
                with self._blaming(position):
                    self._expressions[position] = regex.compile(rf"(.*\.)?({pattern})$")

    def get(self, paths: Sequence[str], default: Any) -> Any:
        """The value for the first of a module's spellings that any pattern matches."""
        for path in paths if self._entries else ():
            segments = path.split(".")
            endings = (".".join(segments[start:]) for start in range(len(segments)))
            found = [self._literal[ending] for ending in endings if ending in self._literal]
            for position, expression in self._expressions.items():
                with self._blaming(position):
                    if expression.match(path, timeout=_PATTERN_SECONDS):
                        found.append(position)
                        break
            if found:
                return self._entries[min(found)][1]
        return default

    @contextmanager
    def _blaming(self, position: int) -> Iterator[None]:
        try:
            yield
        except (regex.error, TimeoutError) as error:
            raise CheckpointError(
                f"The adapter config of {self._source} has the pattern {self._entries[position][0]!r}, which cannot "
                f"be used ({error}). Correct it in rank_pattern or alpha_pattern."
            ) from error


class AdapterConfig:
    def __init__(self, values: Mapping[str, Any], source: str, *, is_peft: bool) -> None:
        self.values, self.is_peft = values, is_peft
        self._ranks = _Patterns(values.get("rank_pattern"), source)
        self._alphas = _Patterns(values.get("alpha_pattern"), source)

    def rank(self, paths: Sequence[str]) -> int | None:
        rank = _number(self._ranks.get(paths, self.values.get("r")))
        return int(rank) if rank and rank >= 1 and not self.changes_formula else None

    def scale(self, paths: Sequence[str], rank: int, alpha: float | None = None) -> float | None:
        """The factor on BA, or None if nothing states it. `alpha` is the module's own, where the file has one."""
        if self.changes_formula or not rank:
            return None
        if alpha is None:
            if (stated := _number(self.values.get("scale"))) is not None:
                return stated
            alpha = _number(self._alphas.get(paths, self.values.get("lora_alpha")))
        if alpha is None or not math.isfinite(alpha):
            return None
        return alpha / (math.sqrt(rank) if self.values.get("use_rslora") in (True, "True", "true") else rank)

    def names(self, setting: str) -> list[str]:
        """A setting that lists modules or parameters."""
        value = self.values.get(setting)
        return sorted(map(str, value)) if isinstance(value, list | set | tuple) else []

    @property
    def method(self) -> str:
        method = self.values.get("peft_type") or "LORA"
        return str(getattr(method, "value", method)).upper()

    @property
    def changes_formula(self) -> bool:
        """Whether the update is something other than a multiple of BA."""
        return self.method != "LORA" or bool(self.values.get("kasa_config") or self.values.get("use_bdlora"))

    @property
    def obstacle(self) -> str:
        """The variant that keeps us from merging, in a sentence; empty for LoRA, rsLoRA and DoRA."""
        used = [
            _VARIANTS.get(name, name)
            for name, value in self.values.items()
            if value and (name in _VARIANTS or (name.startswith("use_") and name not in _PLAIN_SWITCHES))
        ]
        if self.method != "LORA" or used:
            name = used[0] if used else self.method
            return f"The adapter uses {name}, which cannot be merged here. LoRA, rsLoRA and DoRA can; use PEFT itself."
        start = str(self.values.get("init_lora_weights")).lower()
        if name := next((name for prefix, name in _BASE_CHANGING_INITS.items() if start.startswith(prefix)), ""):
            return (
                f"The adapter was initialized by {name}, which changes the base's weights too. Save it as plain LoRA "
                "(PEFT's path_initial_model_for_weight_conversion), or, if this base is the changed one, set "
                f"init_lora_weights to true in {CONFIG_FILE}."
            )
        return ""

    @property
    def takes_experts_inputs_first(self) -> bool | None:
        """Until 0.19, PEFT took every stack of experts for [experts, in, out]."""
        return self.saved_before((0, 19))

    def saved_before(self, release: tuple[int, int]) -> bool | None:
        """Whether a PEFT older than `release` wrote it. None with no config, or for a build from between releases."""
        if not self.is_peft:
            return None
        version = str(self.values.get("peft_version") or "0.0")  # PEFT states it since 0.18
        match = re.match(r"([0-9]{1,9})\.([0-9]{1,9})", version)
        if not match:
            return None
        major, minor = int(match[1]), int(match[2])
        return None if "dev" in version and (major, minor + 1) == release else (major, minor) < release


def read_config(checkpoint: Checkpoint) -> AdapterConfig:
    values = checkpoint.contents.sidecars.get(CONFIG_FILE) or _embedded_config(checkpoint.meta)
    if isinstance(mlx := values.get("lora_parameters"), Mapping):
        return AdapterConfig({"r": mlx.get("rank"), "scale": mlx.get("scale")}, checkpoint.name, is_peft=False)
    if values:
        return AdapterConfig(values, checkpoint.name, is_peft=True)
    stated = {setting: stated_in_meta(checkpoint.meta, names) for setting, names in _FILE_NAMES.items()}
    return AdapterConfig(stated, checkpoint.name, is_peft=False)


def _embedded_config(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The config that diffusers keeps in the metadata, with a component's name before each setting."""
    with suppress(msgspec.DecodeError, TypeError, RecursionError):
        settings = msgspec.json.decode(meta.get("lora_adapter_metadata", ""), type=dict)
        values = {name.rpartition(".")[2]: value for name, value in settings.items()}
        differing = {name.rpartition(".")[2] for name, v in settings.items() if values[name.rpartition(".")[2]] != v}
        if differing.isdisjoint(("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")):
            return values
    return {}


def _number(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None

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
from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE, stated_in_meta

HEADER_ENTRY = "lora_adapter_metadata"  # where diffusers keeps the config, in the metadata of a file

_PATTERN_SECONDS = 1.0
_LITERAL = re.compile(r"[\w.]+")
# kohya's ss_network_alpha is not among these. Its files state alpha in tensors, and a converter that folds those into
# the factors leaves the training metadata as it was.
FILE_SETTINGS = {
    "r": ("lora_rank", "lora_r"),
    "lora_alpha": ("lora_alpha",),
    "scale": ("lora_scaling", "lora_scale"),
    "use_rslora": ("use_rslora",),
}
_VARIANTS = {
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "BD-LoRA",
    "use_qalora": "QA-LoRA",
}
SCALE_SETTINGS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora")
_PLAIN_SWITCHES = ("use_dora", "use_rslora", "use_effective_conv2d")
_METHODS = ("LORA", "LOHA", "LOKR", "IA3", "TRAINABLE_TOKENS")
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
    """`parts` has the settings of each model of a pipeline, where a file states them apart."""

    def __init__(
        self,
        values: Mapping[str, Any],
        source: str,
        *,
        is_peft: bool,
        parts: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self.values, self.is_peft = values, is_peft
        self.parts = {name: AdapterConfig(own, source, is_peft=is_peft) for name, own in (parts or {}).items()}
        self.given_scale = _number(values.get("scale"))  # one for all modules, in place of alpha / rank
        self._ranks = _Patterns(values.get("rank_pattern"), source)
        self._alphas = _Patterns(values.get("alpha_pattern"), source)

    def rank(self, paths: Sequence[str]) -> int | None:
        if part := self._part_of(paths):
            return part.rank([path.partition(".")[2] for path in paths])
        rank = _number(self._ranks.get(paths, self.values.get("r")))
        return int(rank) if rank and rank >= 1 and not self.changes_formula else None

    def scale(self, paths: Sequence[str], rank: int, alpha: float | None = None) -> float | None:
        """The factor on BA, or None if nothing states it. `alpha` is the module's own, where the file has one."""
        if part := self._part_of(paths):
            return part.scale([path.partition(".")[2] for path in paths], rank, alpha)
        if self.changes_formula or not rank:
            return None
        if alpha is None:
            alpha = _number(self._alphas.get(paths, self.values.get("lora_alpha")))
        if alpha is None or not math.isfinite(alpha):
            return None
        return alpha / (math.sqrt(rank) if uses_root(self.values) else rank)

    def variant_scale(self, path: str) -> float | None:
        """The factor on the update of PEFT's LoHa or LoKr."""
        if self.given_scale is not None:
            return self.given_scale
        alpha = _number(self._alphas.get([path], self.values.get("alpha")))
        rank = _number(self._ranks.get([path], self.values.get("r")))
        return alpha / rank if alpha is not None and rank else None

    def is_feed_forward(self, path: str) -> bool | None:
        """Whether IA3 scales this module's inputs. None without a config."""
        stated = self.values.get("feedforward_modules")
        if isinstance(stated, str):
            return bool(_Patterns({f"^(?:{stated})": True}, "this adapter").get([path], False))
        return path.endswith(tuple(self.names("feedforward_modules"))) if self.is_peft else None

    def token_rows(self, path: str) -> list[int]:
        """The rows of an embedding that were trained."""
        rows = self.values.get("trainable_token_indices") or self.values.get("token_indices")
        if isinstance(rows, Mapping):
            rows = next((own for name, own in rows.items() if path.endswith(name)), None)
        return rows if isinstance(rows, list) and all(type(row) is int for row in rows) else []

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
        """The variant that keeps us from merging, in a sentence; empty if there is none."""
        used = [
            _VARIANTS.get(name, name)
            for name, value in self.values.items()
            if value and (name in _VARIANTS or (name.startswith("use_") and name not in _PLAIN_SWITCHES))
        ]
        if self.method not in _METHODS or used:
            name = used[0] if self.method in _METHODS else self.method
            return f"The adapter uses {name}, which cannot be merged here. Use PEFT itself."
        start = str(self.values.get("init_lora_weights")).lower()
        if name := next((name for prefix, name in _BASE_CHANGING_INITS.items() if start.startswith(prefix)), ""):
            return (
                f"The adapter was initialized by {name}, which changes the base's weights too. Save it as plain LoRA "
                "(PEFT's path_initial_model_for_weight_conversion), or, if this base is the changed one, set "
                f"init_lora_weights to true in {ADAPTER_CONFIG_FILE}."
            )
        return ""

    @property
    def is_inputs_first(self) -> bool | None:
        """Whether it says that its layers store [in, out]. PEFT's configs say no by their silence."""
        stated = self.values.get("fan_in_fan_out", False if self.is_peft else None)
        return None if stated is None else bool(stated)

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

    def _part_of(self, paths: Sequence[str]) -> "AdapterConfig | None":
        return self.parts.get(paths[0].partition(".")[0]) if self.parts else None


def uses_root(settings: Mapping[str, Any]) -> bool:
    """Whether the scale is alpha over the rank's square root, as in rsLoRA. Metadata holds its values as text."""
    return settings.get("use_rslora") in (True, "True", "true")


def read_config(checkpoint: Checkpoint, scale: float | None = None) -> AdapterConfig:
    given = {} if scale is None else {"scale": scale}
    values, parts = checkpoint.contents.sidecars.get(ADAPTER_CONFIG_FILE), {}
    if not values:
        parts = _embedded_configs(checkpoint.meta)
        values = parts.pop("", None) or _common_settings(list(parts.values()))
    if isinstance(mlx := values.get("lora_parameters"), Mapping):
        return AdapterConfig({"r": mlx.get("rank"), "scale": mlx.get("scale"), **given}, checkpoint.name, is_peft=False)
    if values or parts:
        return AdapterConfig(values | given, checkpoint.name, is_peft=True, parts=parts)
    stated = {setting: stated_in_meta(checkpoint.meta, names) for setting, names in FILE_SETTINGS.items()}
    return AdapterConfig(stated | given, checkpoint.name, is_peft=False)


def _embedded_configs(meta: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The configs that diffusers keeps in the metadata, by the part whose name stands before each setting."""
    parts: dict[str, dict[str, Any]] = {}
    with suppress(msgspec.DecodeError, TypeError, RecursionError):
        for name, value in msgspec.json.decode(meta.get(HEADER_ENTRY, ""), type=dict).items():
            part, _, setting = name.rpartition(".")
            parts.setdefault(part, {})[setting] = value
    return parts


def _common_settings(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """What holds for every part, and whatever any one of them turns on that a merge must know of."""
    settings = {name: value for part in parts for name, value in part.items() if value}
    is_shared = all(part.get(name) == settings.get(name) for part in parts for name in SCALE_SETTINGS)
    return {name: value for name, value in settings.items() if is_shared or name not in SCALE_SETTINGS}


def _number(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None

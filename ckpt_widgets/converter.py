"""`Converter`: a source, a target and the rules between them."""

import os
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakMethod

import pandas as pd

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.errors import CheckpointError, CheckpointWarning
from ckpt_widgets.core.wording import counted
from ckpt_widgets.plan.conversion import Conversion, convert
from ckpt_widgets.plan.hooks import Hooks
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.plan.planner import Planner
from ckpt_widgets.rules.syntax import read_rules

if TYPE_CHECKING:
    import torch

    from ckpt_widgets.export import ExportReport
    from ckpt_widgets.lora.merging.merge import Merge, MergeReport
    from ckpt_widgets.verify.report import Verification

_NOTABLE_ROUNDING_LOSS = 0.1
_HOOK_FIELDS = {"source2target_rule": "rename", "transfer_weight": "transfer"}
_NOT_FOR_WORKERS = ("_planner", "_plan", "_warned_of", "_merge", "_adapter_options", "_watchers")


class Converter:
    """Maps a checkpoint onto a target by rules. The plan comes from shapes; values are read on the way out.

    `source` and `target` are anything that `Checkpoint` opens. Without a target, the rules just rename, reshape or
    cast. `rules` is text or a `pathlib.Path`. Two hooks, given as keywords or as methods of a subclass, run after the
    rules: `source2target_rule(key)` returns the new key, and `transfer_weight(key, weight)` the new tensor; either may
    return `DROP`. `functions` names what `call` rules may call. `adapter` is a LoRA adapter to merge into the source.
    """

    def __init__(
        self,
        source: Any,
        target: Any = None,
        rules: str | os.PathLike[str] = "",
        *,
        source2target_rule: Callable[[str], Any] | None = None,
        transfer_weight: Callable[[str, "torch.Tensor"], Any] | None = None,
        functions: Mapping[str, Callable[["torch.Tensor"], Any]] | None = None,
        adapter: Any = None,
        adapter_scale: float | None = None,
        adapter_rules: str | os.PathLike[str] = "",
        adapter_layout: Mapping[str, Any] | None = None,
    ) -> None:
        text = read_rules(rules)
        hooks = Hooks(
            source2target_rule or self._override("source2target_rule"),
            transfer_weight or self._override("transfer_weight"),
            dict(functions or {}),
        )
        named = {"source2target_rule": hooks.rename, "transfer_weight": hooks.transfer, **hooks.functions}
        if wrong := [name for name, hook in named.items() if hook is not None and not callable(hook)]:
            raise CheckpointError(f"{wrong[0]} must be a function, not {type(named[wrong[0]]).__name__}.")
        options = {"adapter": adapter, "adapter_scale": adapter_scale, "adapter_layout": adapter_layout}
        self._adapter_options = {name: value for name, value in options.items() if value is not None}
        self._adapter_options |= {"adapter_rules": adapter_rules} if adapter_rules else {}
        self._merge: Merge | None = None
        if adapter is not None:
            from ckpt_widgets.lora.merging.merge import merge_adapter

            self._merge = merge_adapter(
                as_checkpoint(source),
                adapter,
                scale=adapter_scale,
                rules=read_rules(adapter_rules),
                layout=adapter_layout,
            )
        self._planner = Planner(self._merge.checkpoint if self._merge else source, target, hooks)
        self._planner.source_object = source
        self._plan: Plan | None = None
        self._warned_of: Plan | None = None
        self._watchers: list[WeakMethod[Callable[[], None]]] = []
        self.rules = text

    def source2target_rule(self, key: str) -> Any:
        """Override to rename what the rules leave. It is called for every key."""
        return key

    def transfer_weight(self, key: str, weight: "torch.Tensor") -> Any:
        """Override to change tensors after the ops. To plan, it is first called on a meta tensor."""
        return weight

    @property
    def source(self) -> Checkpoint:
        return self._planner.source

    @property
    def target(self) -> Checkpoint | None:
        return self._planner.target

    @property
    def rules(self) -> str:
        """The rule text. Set it to text or a path; if that has a bad line, the old rules stay."""
        return self._rules

    @rules.setter
    def rules(self, rules: str | os.PathLike[str]) -> None:
        text = read_rules(rules)
        self._planner.parse(text)
        self._rules = text
        for watcher in self._watchers:
            if method := watcher():
                method()

    @property
    def plan(self) -> pd.DataFrame:
        """A row for each resulting or target key: key, sources, shape, target_shape, status, hint, rules, and more."""
        plan = plan_of(self)
        if plan is not self._warned_of:
            self._warned_of = plan
            for message in self.warnings:
                warnings.warn(message, CheckpointWarning, stacklevel=2)
        return plan.frame.copy()

    @property
    def warnings(self) -> list[str]:
        """What the plan lets through but may be wrong, such as a rule that matches nothing."""
        return [notice.message for notice in plan_of(self).notices if notice.level == "warning"]

    def suggest(self, *, example_inputs: Any = None) -> str:
        """The rules so far, and rules for the keys that they leave. A guess ends in `# check`."""
        from ckpt_widgets.assist.suggest import suggested_rules

        return suggested_rules(self, example_inputs=example_inputs)

    def inverse(self) -> str:
        """Rules that take the result back to the source, bit for bit. An error names a rule that has no way back."""
        from ckpt_widgets.assist.inverse import inverse_rules

        plan = plan_of(self)
        with self._planner.lock:
            return inverse_rules(plan)

    def state_dict(
        self, missing: str | None = None, unexpected: str | None = None, dtype: Any = None
    ) -> dict[str, "torch.Tensor"]:
        """The converted tensors. A plan with problems is refused, but for those that the arguments allow.

        `missing` is "skip" or "target", `unexpected` is "drop" or "keep", and `dtype` is "target" or a floating dtype.
        """
        conversion = self._convert(missing, unexpected, dtype)
        report = self._merge_report(conversion)
        if report and report.rounding_loss > _NOTABLE_ROUNDING_LOSS:
            warnings.warn(" ".join(report.notes), CheckpointWarning, stacklevel=2)
        return conversion.state_dict()

    def checkpoint(self, *, missing: str | None = None, unexpected: str | None = None, dtype: Any = None) -> Checkpoint:
        """What `state_dict` gives, as a `Checkpoint` that converts each tensor when it is read."""
        return self._convert(missing, unexpected, dtype).checkpoint()

    def export(
        self,
        path: str | os.PathLike[str],
        overwrite: bool = False,
        max_shard_size: int | str | None = None,
        executor: Executor | None = None,
        *,
        missing: str | None = None,
        unexpected: str | None = None,
        dtype: Any = None,
        **options: Any,
    ) -> "ExportReport":
        """Stream what `state_dict` gives to a file or a folder. `options` are format, ties, metadata and progress."""
        from ckpt_widgets.export import ExportOptions, export_tensors

        if unknown := options.keys() - ExportOptions.__annotations__.keys():
            raise TypeError(f"export() got an unexpected keyword argument {min(unknown)!r}")
        conversion = self._convert(missing, unexpected, dtype)
        transformed = {*conversion.transformed, *conversion.cast}.difference(conversion.filled, conversion.tied)
        return export_tensors(
            conversion.records,
            path,
            source=self.source,
            target=self.target,
            renamed=len(conversion.renamed),
            transformed=len(transformed),
            dropped=len(conversion.dropped),
            filled=len(conversion.filled),
            notes=conversion.warnings,
            merge=self._merge_report(conversion),
            aliases=conversion.aliases,
            overwrite=overwrite,
            max_shard_size=max_shard_size,
            executor=executor,
            **options,
        )

    def verify(
        self,
        source_model: Any,
        target_model: Any,
        example_inputs: Any = None,
        *,
        target_inputs: Any = None,
        isolate: bool = False,
        tolerance: float | None = None,
        repair: bool = True,
    ) -> "Verification":
        """Run both models, the target with the converted weights, and report the first layer that diverges.

        `source_model` may be the path of a file from `record_outputs`.
        """
        from ckpt_widgets.assist.port.verification import verify

        return verify(
            self,
            source_model,
            target_model,
            example_inputs=example_inputs,
            target_inputs=target_inputs,
            isolate=isolate,
            tolerance=tolerance,
            repair=repair,
        )

    def __repr__(self) -> str:
        onto = "" if self.target is None else f" onto {self.target.name}"
        return f"<Converter {self.source.name}{onto}: {counted(len(self._planner.parse(self._rules)), 'rule')}>"

    def __setattr__(self, name: str, value: Any) -> None:
        """A hook may also be assigned, as in `converter.transfer_weight = function`."""
        super().__setattr__(name, value)
        if name in _HOOK_FIELDS and "_planner" in vars(self):
            self._planner = self._planner.with_hooks(replace(self._planner.hooks, **{_HOOK_FIELDS[name]: value}))
            self._plan, self.rules = None, self._rules

    def __copy__(self) -> "Converter":
        """A converter whose rules are its own, on the same open checkpoints."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _watchers=[])
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A subclass's hook travels to a worker with its object, which must not drag both checkpoints along."""
        return {name: value for name, value in vars(self).items() if name not in _NOT_FOR_WORKERS}

    def _override(self, name: str) -> Any:
        is_inherited = name not in vars(self) and getattr(type(self), name) is getattr(Converter, name)
        return None if is_inherited else getattr(self, name)

    def _convert(self, missing: str | None, unexpected: str | None, dtype: Any) -> Conversion:
        unrounded = self._merge.wide.records if self._merge and dtype is not None else None
        return convert(plan_of(self), missing=missing, unexpected=unexpected, dtype=dtype, unrounded=unrounded)

    def _merge_report(self, conversion: Conversion) -> "MergeReport | None":
        dtype = conversion.dtype
        if dtype == "target":
            dtype = conversion.records[conversion.cast[0]].dtype if conversion.cast else None
        return self._merge.report(dtype) if self._merge else None


def planner_of(converter: Converter) -> Planner:
    return converter._planner


def plan_of(converter: Converter, *, wait: bool = True) -> Plan:
    """The plan of the converter's rules. With `wait=False`, rows whose hook needs values are left pending."""
    plan, text = converter._plan, converter.rules
    if plan is None or plan.text != text or plan.pending:
        plan = converter._plan = converter._planner.plan(text, wait=wait)
    return plan


def with_rules(converter: Converter, rules: str) -> Converter:
    """A twin with other rules, which shares the open checkpoints and the hooks."""
    twin = copy(converter)
    twin.rules = rules
    return twin


def watch_rules(converter: Converter, method: Callable[[], None]) -> None:
    """Call a bound method whenever the rules are set, for as long as its object lives."""
    converter._watchers = [*(each for each in converter._watchers if each()), WeakMethod(method)]

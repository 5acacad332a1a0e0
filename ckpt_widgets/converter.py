"""`Converter`: a source, a target and the rules between them."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from copy import copy, deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakMethod

import pandas as pd

from ckpt_widgets.assist.shapes import shape_hint
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.tree import is_module
from ckpt_widgets.model.names.adapters import is_factor
from ckpt_widgets.plan.conversion import Conversion
from ckpt_widgets.plan.hooks import Hooks
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.plan.refusal import refuse_incomplete
from ckpt_widgets.plan.warning import warn_caller
from ckpt_widgets.rules import read_rules

if TYPE_CHECKING:
    import torch

    from ckpt_widgets.export import ExportReport
    from ckpt_widgets.lora.merging.merge import Merge, MergeReport
    from ckpt_widgets.verify.report import Verification

_NOTABLE_ROUNDING_LOSS = 0.1
_OUTLIVED = "The model has other tensors now, and the export holds those that it had before. Make a new Converter."
_HOOK_FIELDS = {"source2target_rule": "rename", "transfer_weight": "transfer"}
_NOT_FOR_WORKERS = ("_arguments", "_verified", "_plan", "_warned_of", "_merge", "adapter_options", "_watchers")


class Converter:
    """Maps a checkpoint onto a target by rules. The plan comes from shapes; values are read on the way out.

    `source` and `target` are anything that `Checkpoint` opens. Without a target, the rules just rename, reshape or
    cast. `rules` is text or a `pathlib.Path`. Two hooks, given as keywords or as methods of a subclass, run after the
    rules: `source2target_rule(key)` returns the new key, and `transfer_weight(key, weight)` the new tensor; either may
    return `DROP`. `functions` names what `call` rules may call. `adapter` is a LoRA adapter to merge into the source.
    """

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _watchers: list[WeakMethod[Callable[[], None]]]
    _warned_of: Plan | None = None
    _verified: "tuple[Verification, Hooks] | None" = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Converter":
        converter = super().__new__(cls)
        converter._arguments = arguments, keywords  # so that the editor can write a subclass's own call again
        return converter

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
        adapter_untie: bool = False,
    ) -> None:
        hooks = Hooks(
            source2target_rule or self._override("source2target_rule"),
            transfer_weight or self._override("transfer_weight"),
            dict(functions or {}),
        )
        options = {
            "adapter": adapter,
            "adapter_scale": adapter_scale,
            "adapter_rules": adapter_rules or None,
            "adapter_layout": adapter_layout,
            "adapter_untie": adapter_untie or None,
        }
        self.adapter_options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        if self.adapter_options and adapter is None:
            name = next(iter(self.adapter_options))
            raise CheckpointError(f"{name}= does nothing without an adapter. Pass adapter=, or leave {name} out.")
        self._open(source, target, read_rules(rules), hooks)

    def source2target_rule(self, key: str) -> Any:
        """Override to rename what the rules leave. It is called for every key."""
        return key

    def transfer_weight(self, key: str, weight: "torch.Tensor") -> Any:
        """Override to change tensors after the ops. To plan, it is first called on a meta tensor."""
        return weight

    @property
    def source(self) -> Checkpoint:
        return self.as_plan().source

    @property
    def target(self) -> Checkpoint | None:
        return self.as_plan().target

    @property
    def rules(self) -> str:
        """The rule text. Set it to text or a path; if that has a bad line, the old rules stay."""
        return self.as_plan().text

    @rules.setter
    def rules(self, rules: str | os.PathLike[str]) -> None:
        self._adopt(self._plan.deferred(read_rules(rules)))

    @property
    def plan(self) -> pd.DataFrame:
        """A row for each resulting or target key: key, sources, shape, target_shape, status, hint, rules, and more."""
        plan = self.as_plan()
        if plan is not self._warned_of:
            self._warned_of = plan
            for message in self.warnings:
                warn_caller(message)
        return plan.frame.copy()

    @property
    def warnings(self) -> list[str]:
        """What the plan lets through but may be wrong, such as a rule that matches nothing."""
        return self._unsettled(self.as_plan().warnings)

    def as_plan(self) -> Plan:
        """The plan behind `plan`. It is what widgets and the layers below work with."""
        if "_plan" not in vars(self):
            raise CheckpointError(
                "A pickled Converter holds only its hooks, for workers. Make a new one from its rules."
            )
        return self._plan

    def with_source(self, source: Any) -> "Converter":
        """A copy on another source, such as another group, with the same rules, hooks and adapter."""
        twin = copy(self)
        twin._open(source, self._plan.target_object, self.rules, self._plan.hooks)
        return twin

    def with_target(self, target: Any) -> "Converter":
        """A copy onto another target, with the same rules, hooks and adapter."""
        twin = copy(self)
        twin._plan, twin._verified = self._plan.with_target(target), None
        return twin

    def watch(self, method: Callable[[], None]) -> None:
        """Call a bound method whenever the rules or a hook are set, for as long as its object lives."""
        self._watchers = [*(each for each in self._watchers if each()), WeakMethod(method)]

    def suggest(self, *, example_inputs: Any = None) -> str:
        """The rules so far, and rules for the keys that they leave. A guess ends in `# check`."""
        from ckpt_widgets.assist.suggest import suggested_rules

        return suggested_rules(self.as_plan(), example_inputs=example_inputs)

    def inverse(self) -> str:
        """Rules that take the result back to the source, bit for bit. An error names a rule that has no way back."""
        from ckpt_widgets.assist.inverse import inverse_rules

        return inverse_rules(self.as_plan())

    def state_dict(
        self, missing: str | None = None, unexpected: str | None = None, dtype: Any = None
    ) -> dict[str, "torch.Tensor"]:
        """The converted tensors. A plan with problems is refused, but for those that the arguments allow.

        `missing` is "skip" or "target", `unexpected` is "drop" or "keep", and `dtype` is "target" or a floating dtype.
        """
        conversion = self._convert(missing, unexpected, dtype)
        report = self._merge_report(conversion)
        if report and report.rounding_loss > _NOTABLE_ROUNDING_LOSS:
            warn_caller(" ".join(report.notes))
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
        """Stream what `state_dict` gives to a file or a folder. `options` are those of `ExportOptions`."""
        from ckpt_widgets.export import ExportOptions, export_conversion, restore_source

        if unknown := options.keys() - ExportOptions.__annotations__.keys():
            raise TypeError(f"export() got an unexpected keyword argument {min(unknown)!r}")
        restore_source(self.source, path)
        conversion = self._convert(missing, unexpected, dtype, destination=path)
        if self._has_outlived_its_model():
            conversion.warnings.append(_OUTLIVED)
            warn_caller(_OUTLIVED)
        return export_conversion(
            conversion,
            path,
            merge=self._merge_report(conversion),
            adapter=self._merge.adapter if self._merge else None,
            may_be_incomplete=missing == "skip",
            overwrite=overwrite,
            max_shard_size=max_shard_size,
            executor=executor,
            **options,
        )

    def load_into(self, model: Any) -> None:
        """Write the converted tensors into a live model, in its dtypes. After an error the model is unchanged.

        Keys that no rule fills keep their values, with a warning. Any other problem of the plan is refused.
        """
        from ckpt_widgets.verify.frameworks import runner_for
        from ckpt_widgets.verify.in_place import load_conversion

        runner_for(model, "The model")
        refuse_incomplete(self.source)
        plan, wide = self._plan.with_target(model), self._merge.wide.records if self._merge else None
        conversion = plan.convert(missing="skip", dtype="target", unrounded=wide)
        if kept := conversion.skipped:
            warn_caller(f"No rule fills {counted(len(kept), 'key')}, so the model keeps its values: {listed(kept)}.")
        load_conversion(model, conversion)

    def verify(
        self,
        source_model: Any,
        target_model: Any,
        example_inputs: Any = None,
        *,
        target_inputs: Any = None,
        outputs: Any = None,
        isolate: bool = False,
        tolerance: float | None = None,
        repair: bool = True,
    ) -> "Verification":
        """Run both models, the target with the converted weights, and report the first layer that diverges.

        `source_model` may be the path of a file from `record_outputs`. `outputs` says which outputs to compare.
        """
        from ckpt_widgets.assist.port import Models, verify_plan

        models = Models(source_model, target_model, example_inputs, target_inputs, outputs)
        self.verification = report = verify_plan(
            self._plan, models, isolate=isolate, tolerance=tolerance, repair=repair
        )
        return report

    @property
    def verification(self) -> "Verification | None":
        """What `verify` or `port` last found. It is no longer ok once the rules or the hooks have changed."""
        if self._verified is None:
            return None
        report, hooks = self._verified
        return report if report.rules == self.rules and hooks is self._plan.hooks else report.stale()

    @verification.setter
    def verification(self, report: "Verification") -> None:
        self._verified = report, self._plan.hooks

    def __repr__(self) -> str:
        onto = "" if self.target is None else f" onto {self.target.name}"
        return f"<Converter {self.source.name}{onto}: {counted(len(self._plan.rules), 'rule')}>"

    def __setattr__(self, name: str, value: Any) -> None:
        """A hook may also be assigned, as in `converter.transfer_weight = function`. None turns it off."""
        if name in _HOOK_FIELDS and "_plan" in vars(self):
            self._set_hook(name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        """Deleting a hook brings back the class's own method, if it has one."""
        if name in _HOOK_FIELDS:
            vars(self).pop(name, None)
            self._set_hook(name, self._override(name))
        else:
            super().__delattr__(name)

    def __copy__(self) -> "Converter":
        """A converter whose rules are its own, on the same open checkpoints."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _watchers=[])
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Converter":
        """A subclass's state is copied, and its hooks read the copy. The open checkpoints are shared."""
        twin = memo[id(self)] = copy(self)
        vars(twin).update(deepcopy(self.__getstate__(), memo))
        hooks = self._plan.hooks
        if hooks != Hooks():
            twin._plan = self._plan.with_hooks(deepcopy(hooks, memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A subclass's hook travels to a worker with its object, which must not drag both checkpoints along."""
        return {name: value for name, value in vars(self).items() if name not in _NOT_FOR_WORKERS}

    def _open(self, source: Any, target: Any, rules: str, hooks: Hooks) -> None:
        self._plan = Plan(source, target, rules, hooks, shape_hint)
        self._watchers, self._verified = [], None
        self._merge: Merge | None = None
        if options := self.adapter_options:
            from ckpt_widgets.lora.merging.merge import merge_adapter

            self._merge = merge_adapter(
                self.source,
                options["adapter"],
                scale=options.get("adapter_scale"),
                rules=read_rules(options.get("adapter_rules")),
                layout=options.get("adapter_layout"),
                untie=bool(options.get("adapter_untie")),
            )
            self._plan = self._plan.with_sides(self._merge.checkpoint, self.target)

    def _adopt(self, plan: Plan) -> None:
        self._plan = plan
        for watcher in self._watchers:
            if method := watcher():
                method()

    def _set_hook(self, name: str, function: Any) -> None:
        self._adopt(self._plan.with_hooks(replace(self._plan.hooks, **{_HOOK_FIELDS[name]: function})))

    def _override(self, name: str) -> Any:
        is_inherited = name not in vars(self) and getattr(type(self), name) is getattr(Converter, name)
        return None if is_inherited else getattr(self, name)

    def _convert(self, missing: str | None, unexpected: str | None, dtype: Any, destination: Any = None) -> Conversion:
        if missing != "skip":
            refuse_incomplete(self.source, 'missing="skip" converts the part that is there.')
        unrounded = self._merge.wide.records if self._merge and dtype is not None else None
        conversion = self._plan.convert(
            missing=missing, unexpected=unexpected, dtype=dtype, unrounded=unrounded, warn=False
        )
        conversion.warnings = self._unsettled(conversion.warnings)
        conversion.warn()
        if not self.source and not conversion.records:
            raise CheckpointError(f"{self.source.name} holds no tensors, so there is nothing to convert.")
        if not any(map(is_factor, self.source)):
            return conversion
        from ckpt_widgets.lora.editing.following import with_adapter_config

        return with_adapter_config(conversion, destination)

    def _has_outlived_its_model(self) -> bool:
        """`.half()` or a new layer gives a live model new tensors, while the plan still reads the old ones."""
        model = self._plan.source_object
        if self._merge or not is_module(model):
            return False
        now, then = (
            [(each.shape, each.dtype) for each in side.records.values()] for side in (Checkpoint(model), self.source)
        )
        return now != then

    def _unsettled(self, messages: list[str]) -> list[str]:
        proven = report.proven_keys if (report := self.verification) else frozenset()
        settled = {notice.message for notice in self._plan.settled_by(proven)}
        return [message for message in messages if message not in settled]

    def _merge_report(self, conversion: Conversion) -> "MergeReport | None":
        dtype = conversion.dtype
        if dtype == "target":
            dtype = conversion.records[conversion.cast[0]].dtype if conversion.cast else None
        return self._merge.report(dtype) if self._merge else None

"""Rule text while it is being typed: it may not parse, and a cell may change the converter meanwhile."""

from collections.abc import Callable

from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.plan.plan import REFUSED, Plan
from ckpt_widgets.rules import RuleError, read_rules

HOOKS = {"source2target_rule": "rename", "transfer_weight": "transfer"}  # a converter's name for each field of `Hooks`


class Draft:
    """Hands each text that plans to the converter, and keeps the last such plan while the text has errors.

    Another group or target needs another converter. The user may still hold the earlier ones, so all of them keep the
    same rules and hooks. `on_change` is called when a cell changes one, with the new text if it set the rules.
    """

    def __init__(self, converter: Converter, on_change: Callable[[str | None], None]) -> None:
        self.error: CheckpointError | None = None
        self.edition = 0  # counts the plans
        self._on_change = on_change
        self._known: list[tuple[Converter, Plan]] = []  # each converter, with its plan when we last looked
        self._is_writing = False
        self.switch_to(converter)

    def switch_to(self, converter: Converter) -> None:
        self.converter = converter
        self._plan: Plan | None = None
        self._known = [*self._known[:1], *self._known[1:][-1:], (converter, converter.as_plan())]
        converter.watch(self._follow)

    def write(self, text: str) -> None:
        self.edition += 1
        # Should planning be interrupted, the rules before must not pass for these.
        self.error = CheckpointError("These rules were not planned to the end. Edit them, or set them again.")
        try:
            plan = self.converter.as_plan().with_rules(read_rules(text), wait=False)
        except CheckpointError as error:
            self.error = error
            return
        self.error, self._plan = None, plan
        self._set_on_all("rules", plan.text)

    @property
    def plan(self) -> Plan:
        """The plan of the last text that had no error."""
        if self._plan is None or self._plan.pending:
            current = self.converter.as_plan()
            try:
                self._plan = current.with_rules(current.text, wait=False)
            except RuleError as error:  # a runaway regular expression, which parsing alone does not find
                self.error, self._plan = self.error or error, current.with_rules("", wait=False)
        return self._plan

    def problem_count(self) -> int:
        """The keys that stand in the way of an export, as far as is known without planning."""
        return sum(self._plan.counts[status] for status in REFUSED) if self._plan else 0

    def require_sound(self) -> None:
        """Nothing is done with the last good rules in place of those that the user sees."""
        if self.error:
            raise self.error

    def _follow(self) -> None:
        if self._is_writing:
            return
        known, text = self._known, self.converter.rules
        self._remember()
        for converter, before in known:
            now = converter.as_plan()
            if now.text != before.text:
                text = now.text
            elif now.hooks is not before.hooks:
                for name, field in HOOKS.items():
                    if (hook := getattr(now.hooks, field)) is not getattr(before.hooks, field):
                        self._set_on_all(name, hook, but=converter)
                self._plan = None
                self._on_change(None)
                return
        self._on_change(text)

    def _set_on_all(self, name: str, value: object, but: Converter | None = None) -> None:
        self._is_writing = True
        try:
            for converter, _ in self._known:
                if converter is not but:
                    setattr(converter, name, value)
        finally:
            self._is_writing = False
        self._remember()

    def _remember(self) -> None:
        self._known = [(converter, converter.as_plan()) for converter, _ in self._known]


def same_mapping(first: Plan, second: Plan) -> bool:
    """Whether what was found for one plan holds for the other."""
    sides = first.source is second.source and first.target is second.target
    return sides and first.text == second.text and first.hooks is second.hooks

"""Rules run before `source2target_rule`, so a fix must be worked out on the names that keys have then."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from ckpt_widgets.assist.fixes.generalize import does_harm
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.model.templates import fold_digits
from ckpt_widgets.plan.hooks import DROP, Hooks, call_rename
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.rules.proposal import Proposal

_WORD = re.compile(r"[^\W\d_]+|\d+|.", re.DOTALL)
_MOST_EDITS = 30


class _Edit(NamedTuple):
    """Something that the hook was seen to do."""

    old: str
    new: str
    at_start: bool

    def undone(self, key: str) -> str:
        if self.at_start and key.startswith(self.new):
            return self.old + key[len(self.new) :]
        return key.replace(self.new, self.old) if self.new else key


class BeforeHook:
    """`plan` has no rename hook, and its target has the names from which the hook makes the real ones."""

    def __init__(self, real: Plan) -> None:
        rename, transfer = real.hooks.rename, real.hooks.transfer
        assert rename is not None
        self._real, self._rename = real, rename
        made = {key: call_rename(rename, key) for key in real.without_hooks().origins(ties=False)}
        self.names = {new: key for key, new in made.items() if isinstance(new, str)}  # by the name after the hook
        edits = list(dict.fromkeys(_edits(self.names)))[:_MOST_EDITS]
        wanted = real.target.records if real.target else {}
        for key in wanted:
            if key not in self.names and (name := self._undone(key, edits)):
                self.names[key] = name

        def transfer_renamed(key: str, weight: Any) -> Any:
            new = rename(key)
            return DROP if new is DROP or transfer is None else transfer(new, weight)

        target = None
        if real.target is not None:
            records = {self.names[key]: record for key, record in wanted.items() if key in self.names}
            target = Checkpoint(replace(real.target.contents, groups={real.target.group: records}))
        hooks = Hooks(None, transfer and transfer_renamed, real.hooks.functions)
        self.plan = real.with_sides(real.source, target).with_hooks(hooks).with_rules(real.text, wait=False)

    def name_of(self, key: str) -> str:
        if key not in self.names:
            raise CheckpointError(
                f"Rules run before source2target_rule, and no name was found that it turns into {key}. "
                "Let the hook pass such keys by, or pair the two in the hook."
            )
        return self.names[key]

    def harmless(self, proposals: list[Proposal]) -> list[Proposal]:
        """Those that do no harm with the hook either. The options of one differ only in what the hook cannot see."""
        real = self._real
        texts = (next(iter(each.options), each).applied_to(real.text) for each in proposals)
        after = (real.with_rules(text, wait=False) for text in texts)
        return [each for each, plan in zip(proposals, after, strict=True) if not does_harm(real, plan)]

    def _undone(self, key: str, edits: list[_Edit]) -> str | None:
        """The key with all, some or none of the hook's edits taken back. The more, the more it is like the source's."""
        guesses, so_far = [key, *(edit.undone(key) for edit in edits)], key
        for edit in edits:
            guesses.append(so_far := edit.undone(so_far))
        return next((guess for guess in dict.fromkeys(guesses[::-1]) if call_rename(self._rename, guess) == key), None)


def _edits(names: Mapping[str, str]) -> Iterator[_Edit]:
    examples = {fold_digits(old): (old, new) for new, old in names.items() if old != new}
    for old, new in examples.values():
        ours, theirs = _WORD.findall(old), _WORD.findall(new)
        start = their_start = 0
        for block in Levenshtein.opcodes(ours, theirs).as_matching_blocks():
            same = "".join(ours[block.a : block.a + block.size])
            if block.size and not same.strip("._/"):
                continue  # a shared dot is a coincidence, and parts no two edits
            if (start, their_start) != (block.a, block.b):
                before, after = "".join(ours[start : block.a]), "".join(theirs[their_start : block.b])
                yield _Edit(before, after, at_start=not start)
                if not after and start:  # only the next word can show where a removed one stood
                    yield _Edit(before + same, same, at_start=False)
            start, their_start = block.a + block.size, block.b + block.size

"""The account of a source: each file, group, tensor and entry is left behind until a step says that it went along.

So whatever a step forgets is named in the report, and an overwrite keeps the file that holds it.
"""

from collections.abc import Iterable

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.model.templates import fold_all

MOST_NAMED = 100
_MOST_UNFOLDED = 12


class Account:
    """The names of one sort that are still left behind, each with the reason."""

    def __init__(self, names: Iterable[str] = (), reason: str = "") -> None:
        self.left: dict[str, str] = dict.fromkeys(names, reason)

    def carry(self, names: Iterable[str]) -> None:
        for name in names:
            self.left.pop(name, None)

    def leave(self, names: Iterable[str], reason: str) -> None:
        self.left.update(dict.fromkeys(names, reason))

    def by_reason(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name, reason in self.left.items():
            names.setdefault(reason, []).append(name)
        return names


class Ledger:
    def __init__(self, source: Checkpoint | None) -> None:
        self.source = source
        groups = {} if source is None else source.contents.groups
        self.groups = Account(name for name, tensors in groups.items() if tensors and source and name != source.group)
        self.tensors = Account(() if source is None else source.records, "the rules drop them")
        self.entries = Account(() if source is None else map(str, source.meta), "the output has no place for them")
        self.files = Account()  # opened by whoever lists the source's folder
        self.wiped_out: set[str] = set()  # the output's keys in which a cast left only one value
        self.warnings: list[str] = []  # what needs a look before the output is used
        self._notes: list[str] = []

    def note(self, message: str) -> None:
        self._notes.append(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def notes(self) -> list[str]:
        notes = [*self.warnings, *self._of_groups()]
        for reason, keys in self.tensors.by_reason().items():
            names = keys if len(keys) <= _MOST_UNFOLDED else dict.fromkeys(fold_all(keys))
            notes.append(f"{counted(len(keys), 'tensor')} left behind, as {reason}: {listed(names, MOST_NAMED)}.")
        for sort, account in (("Entries", self.entries), ("Files", self.files)):
            for reason, names in account.by_reason().items():
                notes.append(f"{sort} left behind, as {reason}: {listed(names, MOST_NAMED)}.")
        if self.source is not None and (problems := self.source.problems):
            notes.append(f"The source opened with {counted(len(problems), 'problem')}: {listed(problems, 10)}")
        return [*notes, *self._notes]

    def _of_groups(self) -> list[str]:
        if self.source is None or not self.groups.left:
            return []
        groups = self.source.contents.groups
        others = listed((f"{name} ({counted(len(groups[name]), 'tensor')})" for name in self.groups.left), MOST_NAMED)
        return [
            f"Only the group {self.source.group} was exported, not {others}. whole=True exports a training checkpoint "
            "with all its groups, and Checkpoint(source, group=...) opens another."
        ]

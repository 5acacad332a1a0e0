"""Laying the resulting keys against the target's, and giving each row its status."""

from dataclasses import dataclass

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.model import ties
from ckpt_widgets.plan.engine.columns import Numbers
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.sides import KeyIndex, Side

STATUSES = ("error", "collision", "dropped", "unexpected", "missing", "shape_mismatch", "dtype_mismatch", "ok")
ERROR, COLLISION, DROPPED, UNEXPECTED, MISSING, SHAPE_MISMATCH, DTYPE_MISMATCH, OK = range(len(STATUSES))
REFUSED = ("error", "collision", "unexpected", "missing", "shape_mismatch")  # what stops a conversion
HIDDEN = len(STATUSES)  # the status of what is no row of the plan


class Target(Side):
    def __init__(self, checkpoint: Checkpoint, source: Checkpoint, codes: Numbers) -> None:
        super().__init__(checkpoint, codes, is_source=False)
        has_head = ties.heads(self.keys)
        ties_head = ties.config_ties_head(checkpoint)
        # The source's config speaks for the target too: its head is its embedding, whatever both are called now.
        source_ties_head = bool(has_head) and ties.config_ties_head(source) and not ties.heads(source.records)
        classes = ties.tie_classes(self.tensors, ties_head=ties_head or source_ties_head)
        self.ties = [np.array([self.positions[key] for key in members]) for members in classes]
        # Those that hold whatever the source says: loading keeps one value for each.
        self.own_ties = ties.tie_classes(self.tensors, ties_head=ties_head) if source_ties_head else classes
        self.tie_ids = np.full(len(self.keys), -1)
        for number, positions in enumerate(self.ties):
            self.tie_ids[positions] = number
        # A head that is tied by the config is not saved, but the model still has it.
        embedding = ties.embedding_of(self.tensors) if ties_head and not has_head else None
        self.unsaved_head_of = self.positions[embedding] if embedding else None

    def tied_to(self, position: int) -> list[int]:
        return [self.positions[key] for members in self.own_ties if self.keys[position] in members for key in members]


@dataclass(frozen=True)
class Verdict:
    """Rows are numbered through the groups, and then through the target's keys."""

    groups: list[Group]
    starts: np.ndarray  # the first row of each group, and lastly the number of resulting rows
    group_ids: np.ndarray  # for each resulting row
    status: np.ndarray
    target: np.ndarray  # the position of the row's key in the target, or -1
    rivals: dict[int, list[int]]  # for the row that stands for a collision, the other rows
    filler: dict[int, int]  # for the row of a target key that a tie fills, the row that fills it

    def place(self, id: int) -> tuple[Group, int]:
        number = self.group_ids[id]
        return self.groups[number], id - int(self.starts[number])


def judge(groups: list[Group], target: Target | None, index: KeyIndex) -> Verdict:
    counts = [group.count for group in groups]
    starts, group_ids = np.cumsum([0, *counts]), np.repeat(np.arange(len(groups)), counts)
    ids = index.identify(groups)
    traits = np.array([(bool(g.fault), g.is_dropped, g.role.is_implied) for g in groups], bool).reshape(-1, 3)
    has_fault, is_dropped, is_implied = (np.repeat(column, counts) for column in traits.T)
    found = np.where((ids < index.size) & ~is_dropped, ids, -1)

    status = _fits(groups, group_ids, found, target) if target else np.full(len(ids), OK, np.int8)
    status[is_dropped] = DROPPED
    status[has_fault] = ERROR
    is_live = ~is_dropped & ~is_implied
    claims = np.bincount(ids[is_live], minlength=index.size + len(ids))
    for row in np.flatnonzero(is_implied):  # it counts only where it fits a target key that nothing else fills
        is_wanted = found[row] >= 0 and not claims[ids[row]] and status[row] >= DTYPE_MISMATCH
        if is_wanted and target:
            peers = np.flatnonzero(is_live & np.isin(found, target.tied_to(found[row])))
            # A key that no file holds must not undo what the rules did to the one that it is tied to.
            is_wanted = not any(_goes_further(groups[group_ids[peer]], groups[group_ids[row]]) for peer in peers)
        claims[ids[row]] += is_wanted
        status[row] = status[row] if is_wanted else HIDDEN
    rivals = _collide(np.flatnonzero(is_live & (claims[ids] > 1)), ids, status)

    target_status = np.where(claims[: index.size] > 0, HIDDEN, MISSING).astype(np.int8)
    filler = _fill_ties(target, found, status, target_status) if target else {}
    status, found = np.concatenate([status, target_status]), np.concatenate([found, np.arange(index.size)])
    verdict = Verdict(groups, starts, group_ids, status, found, rivals, filler)
    if target and target.unsaved_head_of is not None:
        _accept_unsaved_head(verdict, target, target.unsaved_head_of)
    return verdict


def _goes_further(stored: Group, implied: Group) -> bool:
    return bool(stored.ops) and all(step in stored.ops for step in implied.ops)


def _fits(groups: list[Group], group_ids: np.ndarray, found: np.ndarray, target: Target) -> np.ndarray:
    status = np.full(len(found), UNEXPECTED, np.int8)
    if not target.keys:
        return status
    wanted = target.spec_ids[found]
    status[found >= 0] = OK
    for field, mismatch in (("dtype", DTYPE_MISMATCH), ("shape", SHAPE_MISMATCH)):
        ids: dict[object, int] = {}
        theirs = np.array([ids.setdefault(getattr(spec, field), len(ids)) for spec in target.specs])
        ours = np.array([-2 if group.is_pending else ids.get(getattr(group.spec, field), -1) for group in groups])[
            group_ids
        ]
        status[(found >= 0) & (ours != theirs[wanted]) & (ours != -2)] = mismatch
    return status


def _collide(rows: np.ndarray, ids: np.ndarray, status: np.ndarray) -> dict[int, list[int]]:
    """Leave one row for each contested key: the first with an error, or else the first."""
    if not len(rows):
        return {}
    rows = rows[np.argsort(status[rows] != ERROR, kind="stable")]
    leaders = np.zeros(ids.max() + 1, np.int64)
    leaders[ids[rows[::-1]]] = rows[::-1]
    others = rows[leaders[ids[rows]] != rows]
    status[rows] = np.minimum(status[rows], COLLISION)
    status[others] = HIDDEN
    rivals: dict[int, list[int]] = {}
    for other, leader in zip(others.tolist(), leaders[ids[others]].tolist(), strict=True):
        rivals.setdefault(leader, []).append(other)
    return rivals


def _fill_ties(target: Target, found: np.ndarray, status: np.ndarray, target_status: np.ndarray) -> dict[int, int]:
    if not target.ties:
        return {}
    rows = np.flatnonzero((found >= 0) & (target.tie_ids[found] >= 0) & (status[: len(found)] != HIDDEN))[::-1]
    fillers = dict(zip(target.tie_ids[found[rows]].tolist(), rows.tolist(), strict=True))
    filled = {
        position: row
        for tie, row in fillers.items()
        for position in target.ties[tie].tolist()
        if target_status[position] == MISSING
    }
    target_status[list(filled)] = OK
    return {len(found) + position: row for position, row in filled.items()}


def _accept_unsaved_head(verdict: Verdict, target: Target, embedding: int) -> None:
    shape = target.records[embedding].shape
    for group, start in zip(verdict.groups, verdict.starts, strict=False):
        is_head = group.spec.shape == shape and not group.numbers and ties.heads([group.template])
        if is_head and verdict.status[start] == UNEXPECTED:
            verdict.status[start], verdict.target[start] = OK, embedding

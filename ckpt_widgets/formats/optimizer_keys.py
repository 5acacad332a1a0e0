"""Telling an optimizer's entries by their keys."""

import re
from itertools import islice

from ckpt_widgets.formats.contents import Contents, Tensors

_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "exp_inf")
_MOMENT = re.compile(rf"(^|[./])({'|'.join(_MOMENTS)})\w*($|[./])|_(moment[12]?|velocity)_\d+$")
_OPTIMIZER = re.compile(r"(^|[._/])(opt|optim|optimi[sz]ers?)(\d|[._/]|$)|\.pdopt", re.IGNORECASE)
_UNDER_OPTIMIZER = re.compile(r"((?:opt|optim|optimi[sz]ers?)(?:_\w+|\d*))[./](.+)", re.IGNORECASE)
_UNDER_STATE = re.compile(r"(?:(.+)\.)?(state\.\d+\.\w+)")
_STATE_NAMES = {"step", "sum", "prev", "ax", "row_var", "state1"}  # of optimizers without the usual moments
NUMBERED_ENTRY = re.compile(r"(?P<owner>(?:.*\.)?state\.|)(?P<index>\d{1,9})\.(?P<name>\w+)")
_SAMPLED_KEYS = 8


def is_optimizer_state(tensors: Tensors, group: str) -> bool:
    """Whether a group is an optimizer's state, going by its name and its first keys."""
    keys = list(islice(tensors, _SAMPLED_KEYS))
    entries = [NUMBERED_ENTRY.fullmatch(key) for key in keys]
    if keys and all(entries) and any(entry and entry["name"] in _STATE_NAMES for entry in entries):
        return True
    if any(key.endswith((".weight", ".bias")) and not _MOMENT.search(key) for key in keys):
        return bool(re.search(r"(^|\.)(mu|nu|trace)\.", keys[-1])) and bool(_OPTIMIZER.search(group))
    is_named_so = bool(_OPTIMIZER.search(group)) and "model_optim_rng" not in group
    return any(map(_MOMENT.search, keys)) or (bool(keys) and is_named_so)


def part_optimizer(contents: Contents) -> None:
    """Move the optimizer entries that sit among flat keys to a group of their own."""
    weights = contents.weights
    homes = {key: home for key in weights if (home := _home(key, weights))}
    groups = {group for key, (group, _) in homes.items() if _MOMENT.search(key)}
    homes = {key: home for key, home in homes.items() if home[0] in groups}
    if all(key in homes or NUMBERED_ENTRY.fullmatch(key) for key in weights):
        return
    names = {
        group: group if group not in contents.groups else f"{next(iter(contents.groups))}.{group}" for group in groups
    }
    for key, (group, inside) in homes.items():
        contents.groups.setdefault(names[group], {})[inside] = weights.pop(key)


def _home(key: str, weights: Tensors) -> tuple[str, str] | None:
    """The group that a key would go to, and its key there."""
    if match := _UNDER_OPTIMIZER.fullmatch(key) or _UNDER_STATE.fullmatch(key):
        return match[1] or "optimizer", match[2]
    parameter, _, name = key.rpartition(".")
    is_moment = name == "step" or name.startswith(_MOMENTS)
    return ("optimizer", key) if is_moment and parameter.removeprefix("state.") in weights else None

"""Which parameter each entry of an optimizer's state belongs to.

torch numbers its parameters. Where it recorded no names, they follow from order and shapes, or are unknown.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.contents import Contents, Tensors
from ckpt_widgets.formats.nesting import Nesting, Path
from ckpt_widgets.formats.optimizer_keys import NUMBERED_ENTRY, is_optimizer_state
from ckpt_widgets.model.config import CONFIG_FILE, Config
from ckpt_widgets.model.library import empty_model
from ckpt_widgets.model.templates import fold
from ckpt_widgets.model.ties import shared_storage

UNKNOWN = "unknown"

_DEEPEST_OPTIMIZER = 4
_MOST_COMPARISONS = 2_000_000
_BUFFERS = ("running_mean", "running_var", "inv_freq", "masked_bias")
_COPY_GROUP = re.compile(r"ema|swa|[./]|^checkpoint", re.IGNORECASE)
_FACTORED = (("exp_avg_sq_row", "exp_avg_sq_col"), ("row_var", "col_var"))  # Adafactor's
_PADDLE_MOMENT = re.compile(r"(.+?\.[a-z]_\d+)_.+")
_Shapes = dict[str, Shape]


def optimizer_groups(contents: Contents) -> list[str]:
    return [name for name, tensors in contents.groups.items() if is_optimizer_state(tensors, name)]


def parameter_column(tensors: Tensors, contents: Contents) -> list[str]:
    """The parameter of each entry of an optimizer's group."""
    names: dict[TensorRecord, str] = {}
    records = set(tensors.values())
    for nesting in dict.fromkeys(filter(None, [contents.nesting, *contents.nestings.values()])):
        for _, saved in find_optimizers(nesting.tree):
            entries = {index: _records(state) for index, state in saved["state"].items()}
            if any(record in records for state in entries.values() for record in state.values()):
                keys = parameter_keys(saved, contents)
                names |= {
                    record: keys.get(index, UNKNOWN) for index, state in entries.items() for record in state.values()
                }
        names |= _live_names(nesting, contents.weights)
    rest = {key: record for key, record in tensors.items() if record not in names}
    by_key = _names_from_keys(rest, contents)
    return [names.get(record) or by_key.get(key, UNKNOWN) for key, record in tensors.items()]


def find_optimizers(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Mapping[str, Any]]]:
    """Each torch optimizer's state dict in a nesting's tree, and where it is."""
    if isinstance(tree, Mapping) and isinstance(tree.get("state"), Mapping) and "param_groups" in tree:
        yield path, tree
    elif isinstance(tree, Mapping | list | tuple) and len(path) < _DEEPEST_OPTIMIZER:
        for step, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from find_optimizers(item, (*path, step))


def parameter_keys(saved: Mapping[str, Any], contents: Contents, order: Sequence[str] | None = None) -> dict[Any, str]:
    """The key of each parameter of an optimizer's state dict, by its index; `UNKNOWN` where two readings fit.

    `order` is the model's parameters in order, where the caller knows that. Within a group they must keep it.
    """
    stated = saved["param_groups"] if isinstance(saved["param_groups"], list) else []
    groups = [group for group in stated if isinstance(group, Mapping) and _are_indexes(group.get("params"))]
    recorded = {index: index for index in saved["state"] if isinstance(index, str) and not index.isdecimal()}
    for group in groups:
        if _are_indexes(names := group.get("param_names")) and len(names) == len(group["params"]):
            recorded |= dict(zip(group["params"], map(str, names), strict=True))
    if recorded:
        return recorded
    networks, is_ordered = _networks(contents, order)
    candidates = _joined(networks)
    known = set(candidates.values())
    slots = [
        {index: _shape_of(_records(saved["state"].get(index)), known) for index in each["params"]} for each in groups
    ]
    if len(networks) > 1:
        candidates = _trained_network(slots, networks, contents) or candidates
    found = _match_in_order(slots, candidates) if is_ordered else _match_by_layer(slots, candidates)
    return {index: found.get(index, UNKNOWN) for group in slots for index in group}


def order_in_library(contents: Contents) -> list[str] | None:
    """The order of the parameters in the transformers class that the config names. This imports transformers."""
    if (model := empty_model(Config(contents.sidecars.get(CONFIG_FILE, {})))) is None:
        return None
    keys = [key for key, _ in model.named_parameters()]
    return keys if all(key in contents.weights for key in keys) else None


def _are_indexes(values: Any) -> TypeGuard[list[Any]]:
    return isinstance(values, list) and all(isinstance(value, int | str) for value in values)


def _records(state: Any) -> dict[Any, TensorRecord]:
    items = state.items() if isinstance(state, Mapping) else ()
    return {name: value for name, value in items if isinstance(value, TensorRecord)}


def _networks(contents: Contents, order: Sequence[str] | None) -> tuple[list[_Shapes], bool]:
    """The tensors that may be parameters, for each group, and whether they are in the model's order."""
    main, weights = next(iter(contents.groups.items()))
    if is_optimizer_state(weights, main):
        return [], False
    # safetensors sorts its keys.
    is_sorted = contents.nesting is None and any(entry.format == "safetensors" for entry in contents.files)
    if order is None and is_sorted and "transformers" in sys.modules:
        order = order_in_library(contents)
    if order is not None:
        return [{key: weights[key].shape for key in order if key in weights}], True
    networks = [weights]
    for name, others in list(contents.groups.items())[1:]:  # a discriminator, or a loss with weights of its own
        if not _COPY_GROUP.search(name) and not is_optimizer_state(others, name):
            networks.append({f"{name}.{key}": each for key, each in others.items() if key.endswith(("weight", "bias"))})
    tied = shared_storage(_joined(networks))
    shapes = [
        {key: record.shape for key, record in network.items() if key not in tied and _is_trainable(key, record)}
        for network in networks
    ]
    return shapes, not is_sorted


def _joined(networks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for network in networks for key, value in network.items()}


def _is_trainable(key: str, record: TensorRecord) -> bool:
    return (is_floating(record.dtype) or "complex" in record.dtype) and not key.endswith(_BUFFERS)


def _trained_network(slots: list[dict[Any, Shape | None]], networks: list[_Shapes], contents: Contents) -> _Shapes:
    """The one network of which an optimizer has every parameter, if there is one. A teacher's copy is no rival."""
    shapes = Counter(shape for group in slots for shape in group.values())
    fitting = [network for network in networks if Counter(network.values()) == shapes]
    if fitting and fitting[0] is networks[0] and len(optimizer_groups(contents)) == 1:
        fitting = [networks[0], *(each for each in fitting[1:] if not all(map(str.endswith, each, networks[0])))]
    return fitting[0] if len(fitting) == 1 else {}


def _shape_of(state: Mapping[Any, TensorRecord], known: set[Shape]) -> Shape | None:
    """The shape of the parameter that has this state; None where the state does not show it."""
    for rows, columns in _FACTORED:
        if rows in state and columns in state:
            leading = state[rows].shape[:-1] if rows == "row_var" else state[rows].shape
            return (*leading, *state[columns].shape[-1:])
    shapes = [record.shape for name, record in state.items() if not re.search("step|qmap|absmax", str(name))]
    shaped = [shape for shape in shapes if shape] or shapes
    return next((shape for shape in shaped if shape in known), shaped[0] if shaped else None)


def _match_in_order(groups: list[dict[Any, Shape | None]], candidates: _Shapes) -> dict[Any, str]:
    """A parameter is settled if the earliest and the latest reading of its group agree on it."""
    if len(groups) * len(candidates) > _MOST_COMPARISONS:
        return _match_by_shape(groups, candidates)
    found: dict[Any, str] = {}
    count = -1
    while count < len(found):  # what one group has settled is ruled out for the others
        count = len(found)
        for slots in groups:
            taken = {key for index, key in found.items() if index not in slots}
            free = [(key, shape) for key, shape in candidates.items() if key not in taken]
            first, last = _earliest(list(slots.items()), free), _earliest(list(slots.items())[::-1], free[::-1])
            if first is None or last is None:  # the optimizer has another order than the model
                return _match_by_shape(groups, candidates)
            found |= {index: key for index, key in first.items() if last[index] == key}
    return found


def _earliest(slots: list[tuple[Any, Shape | None]], free: list[tuple[str, Shape]]) -> dict[Any, str] | None:
    keys, remaining = {}, iter(free)
    for index, wanted in slots:
        if (key := next((key for key, shape in remaining if wanted in (None, shape)), None)) is None:
            return None
        keys[index] = key
    return keys


def _match_by_shape(groups: list[dict[Any, Shape | None]], candidates: _Shapes) -> dict[Any, str]:
    """Only a shape that one tensor and one entry have settles anything."""
    slots = {index: shape for group in groups for index, shape in group.items()}
    uses = Counter([*slots.values(), *candidates.values()])
    keys: dict[Shape | None, str] = {shape: key for key, shape in candidates.items()}
    return {index: keys[shape] for index, shape in slots.items() if shape in keys and uses[shape] == 2}


def _match_by_layer(groups: list[dict[Any, Shape | None]], candidates: _Shapes) -> dict[Any, str]:
    """Without the model's order, a shape that one tensor of each layer has still follows the layers' numbers."""
    keys: dict[Shape | None, list[str]] = defaultdict(list)
    for key in sorted(candidates, key=natural_order):
        keys[candidates[key]].append(key)
    found: dict[Any, str] = {}
    for slots in groups:
        indexes = defaultdict(list)
        for index, shape in slots.items():
            indexes[shape].append(index)
        for shape, alike in indexes.items():
            if len(alike) == len(keys[shape]) and len(set(map(fold, keys[shape]))) == 1:
                found |= dict(zip(alike, keys[shape], strict=True))
    return found


def _live_names(nesting: Nesting, weights: Tensors) -> dict[TensorRecord, str]:
    """A live optimizer holds the parameters themselves."""
    torch = sys.modules.get("torch")
    if torch is None or nesting.recognize is None or not isinstance(nesting.root, Mapping | list | tuple):
        return {}
    entries = nesting.root.values() if isinstance(nesting.root, Mapping) else nesting.root
    nodes = [node for entry in entries for node in (entry if isinstance(entry, list | tuple) else [entry])]
    states = [pair for node in nodes if isinstance(node, torch.optim.Optimizer) for pair in node.state.items()]
    keys = {record.identity: key for key, record in reversed(weights.items()) if record.identity} if states else {}
    names: dict[TensorRecord, str] = {}
    for parameter, state in states:
        if (record := nesting.recognize(parameter)) and record.identity in keys:
            names |= dict.fromkeys(filter(None, map(nesting.recognize, state.values())), keys[record.identity])
    return names


def _names_from_keys(tensors: Tensors, contents: Contents) -> dict[str, str]:
    """For state that is only flat keys: numbered as torch does, or spelling out its parameter."""
    weights = {} if tensors.keys() & contents.weights.keys() else contents.weights
    native = {record.native_name: key for key, record in weights.items() if record.native_name}
    names = {}
    owners: dict[str, dict[str, Tensors]] = defaultdict(lambda: defaultdict(dict))  # the entries of each index
    for key, record in tensors.items():
        in_paddle = _PADDLE_MOMENT.fullmatch(key)
        if name := _spelled(key, weights) or (in_paddle and native.get(in_paddle[1])):
            names[key] = name
        elif match := NUMBERED_ENTRY.fullmatch(key):
            owners[match["owner"]][match["index"]][key] = record
    candidates = _joined(_networks(contents, None)[0]) if owners else {}
    known = set(candidates.values())
    for states in owners.values():
        # Nothing says how the parameters were grouped, so their order proves nothing.
        shapes = {index: _shape_of(_by_leaf(entries), known) for index, entries in states.items()}
        for index, name in _match_by_shape([shapes], candidates).items():
            names |= dict.fromkeys(states[index], name)
    return names


def _by_leaf(entries: Tensors) -> Tensors:
    return {key.rpartition(".")[2]: record for key, record in entries.items()}


def _spelled(key: str, weights: Tensors) -> str | None:
    """The longest run of the key's segments that is a weight's key."""
    segments = re.split(r"[./]", key)
    runs = (".".join(segments[start:stop]) for start in range(len(segments)) for stop in (len(segments), -1, -2))
    return max((run for run in runs if run in weights), key=len, default=None)

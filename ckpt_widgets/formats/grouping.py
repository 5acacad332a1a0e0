"""Finding a training checkpoint's weights among its other tensor collections."""

import re
from collections.abc import Mapping
from typing import Any

from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Tensors
from ckpt_widgets.formats.nesting import Nesting, Recognizer
from ckpt_widgets.formats.tree import NOTHING, TreeWalker, is_module, unwrap

# In order of preference.
_WEIGHT_NAMES = (
    *("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network"),
    *("model_weights", "weights", "params", "model_dict", "net_state_dict", "state_dicts", "checkpoint", "ckpt"),
)
_SIDE_GROUP = re.compile(
    r"(^|_)(ema|opt|optim|optimi[sz]ers?|schedulers?|scaler|amp|rng|random|callbacks|loops|hub|swa)(_|\d|$)|optimi[sz]er",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(
    r"(^|_)(best|loss(es)?|acc|accuracy|metrics?|scores?|history|steps?|epochs?|iter(ations?)?|lr|seed|extra"
    r"|args|cfg|config|hparams|hyper)(_|\d|$)",
    re.IGNORECASE,
)
_OPTIMIZER_STATE = re.compile(r"(.+)\.state\.\d+\.(step|exp_avg|momentum_buffer|square_avg)")
_PARAMETER_KEY = re.compile(r"\.|(weight|bias)$")
_EMA_PREFIX = re.compile(r"([^._]+_ema|ema_model|ema)[._](ema_model\.)?")
_LAYER_KEYS = {"weight", "bias", "kernel"}
_LOOSE_GROUP = "other"


def contents_of(root: Any, name: str, recognize: Recognizer | None = None) -> Contents:
    """Sort a tree of containers into groups of tensors and metadata."""
    walker = TreeWalker(name, recognize)
    top = None if walker.record(root) is not None or is_module(root) else unwrap(root)
    if isinstance(top, Mapping):
        groups, meta = _sort_entries(top, walker, depth=0)
    else:
        tensors, rest = walker.flatten(root)
        groups = {MAIN_GROUP: tensors} if is_module(root) else _part_optimizers(tensors)
        meta = {} if rest is NOTHING or is_module(root) else {"value": rest}
    if isinstance(meta.get("meta"), dict):  # MMEngine and MMCV keep their progress one level down
        meta |= {key: meta["meta"][key] for key in ("epoch", "iter") if key in meta["meta"] and key not in meta}
    return Contents(groups, meta, walker.problems, name=name, nesting=Nesting(root, recognize))


def _sort_entries(top: Mapping[Any, Any], walker: TreeWalker, depth: int) -> tuple[dict[str, Tensors], dict[str, Any]]:
    entries = {walker.label(name): node for name, node in top.items()}
    loose: Tensors = {}
    nested: dict[str, Tensors] = {}
    meta: dict[str, Any] = {}
    for name, node in entries.items():
        if (record := walker.record(node)) is not None:
            loose[name] = record
            continue
        walker.entry = name
        tensors, rest = walker.flatten(node)
        walker.entry = ""
        if tensors:
            nested[name] = tensors
        if rest is not NOTHING and not is_module(node):
            meta[name] = rest
    if not nested and len(entries) == len(top):
        return {MAIN_GROUP: loose}, meta

    side = {name: tensors for name, tensors in nested.items() if _is_side(name, meta.get(name))}
    is_training = bool(side or meta.keys() - nested.keys())
    side |= {name: tensors for name, tensors in nested.items() if is_training and _is_progress(name, tensors)}
    candidates = [name for name in nested if name not in side]
    main = None
    # A lone layer beside "model", such as "lm_head", shows that the tree is one model's nested parameters.
    has_layer = not is_training and any(
        nested[name].keys() <= _LAYER_KEYS for name in candidates if name not in _WEIGHT_NAMES
    )
    parameters = [key for key in loose if _PARAMETER_KEY.search(key)]
    progress = {
        key: record
        for key, record in loose.items()
        if is_training and not parameters and (_BOOKKEEPING.search(key) or _SIDE_GROUP.search(key))
    }
    # A layer may be called "model", but none is called "state_dict".
    if (not has_layer and not parameters) or (is_training and any(name in nested for name in _WEIGHT_NAMES[:3])):
        main = _pick_weights(candidates, side, is_training=is_training and len(loose) == len(progress))
    if main is None:
        left_out = side.keys() | progress.keys()
        model = {name: node for name, node in top.items() if walker.label(name) not in left_out}
        return _with_loose(_part_optimizers(walker.flatten(model)[0]) | side, progress), meta

    peers = [name for name in candidates if name != main and _has_layers(nested[name])]
    if peers := peers + [_LOOSE_GROUP] * any(loose[key].numel > 1 for key in parameters):
        walker.problems.append(
            f"The checkpoint opens on {main!r}, and has more under {listed(map(repr, peers))}. Open those with group=."
        )
    groups = {main: nested[main], **nested}
    inner = None if is_module(entries[main]) else unwrap(entries[main])
    if depth == 0 and isinstance(inner, Mapping) and any(name in inner for name in _WEIGHT_NAMES[:4]):
        (_, groups[main]), *others = _sort_entries(inner, walker, depth=1)[0].items()
        groups |= {f"{main}.{name}": tensors for name, tensors in others}
    return _with_loose(groups, loose), meta


def _with_loose(groups: dict[str, Tensors], loose: Tensors) -> dict[str, Tensors]:
    name = _LOOSE_GROUP if _LOOSE_GROUP not in groups else f"{_LOOSE_GROUP} tensors"
    return groups | {name: loose} if loose else groups


def _has_layers(tensors: Tensors) -> bool:
    return any(key.endswith(tuple(_LAYER_KEYS)) for key in tensors)


def _is_side(name: str, rest: Any) -> bool:
    """Whether an entry is the state of the run, and no part of the model."""
    return bool(_SIDE_GROUP.search(name)) or (isinstance(rest, dict) and "param_groups" in rest)


def _is_progress(name: str, tensors: Tensors) -> bool:
    is_named_so = "." not in name and bool(_BOOKKEEPING.search(name))
    return is_named_so and all(len(record.shape) < 2 for record in tensors.values()) and not _has_layers(tensors)


def _part_optimizers(tensors: Tensors) -> dict[str, Tensors]:
    """The model, and a group for each optimizer that sits somewhere inside it, as in `(weights, optimizer)`."""
    paths = {match[1]: None for key in tensors if ".state." in key and (match := _OPTIMIZER_STATE.fullmatch(key))}
    if not paths:
        return {MAIN_GROUP: tensors}
    groups: dict[str, Tensors] = {MAIN_GROUP: {}}
    for key, record in tensors.items():
        path = key.rpartition(".state.")[0]
        name, inside = (path, key[len(path) + 1 :]) if path in paths else (MAIN_GROUP, key)
        groups.setdefault(name, {})[inside] = record
    return {name: group for name, group in groups.items() if group}


def _pick_weights(candidates: list[str], side: dict[str, Tensors], *, is_training: bool) -> str | None:
    """The entry that holds the model, or None where all entries together are the model."""
    if "batch_stats" in candidates:  # Flax keeps one model in two collections
        return None
    if named := next((name for name in _WEIGHT_NAMES if name in candidates), None):
        return named
    if is_training and len(candidates) == 1:
        return candidates[0]
    if is_training and not candidates:
        return next((name for name in side if "ema" in name.lower()), next(iter(side), None))
    return None


def part_ema(contents: Contents) -> None:
    """Move averaged copies that sit among the weights (`ema_a_conv_weight`) to a group, under their twins' keys."""
    weights = contents.weights
    prefixed = [key for key in weights if "ema" in key]
    copies = {key: key[match.end() :] for key in prefixed if (match := _EMA_PREFIX.match(key))}
    if not copies:
        return
    # Libraries spell the twin's key with its dots dropped or replaced, and with or without its first segment.
    originals = [key for key in weights if key not in copies]
    spellings = {_squash(key.partition(".")[2]): key for key in originals} | {_squash(key): key for key in originals}
    twins = {}
    for key, rest in copies.items():
        twin = spellings.get(_squash(rest)) or spellings.get(_squash(rest.removeprefix("module.")))
        if twin and weights[twin].shape == weights[key].shape:
            twins[key] = twin
        elif rest.startswith("shadow_params."):  # a list in the order of the parameters, without their names
            twins[key] = rest
    unmatched = [key for key in copies if key not in twins and weights[key].numel > 1]
    if len(twins) > len(unmatched) and len(set(twins.values())) == len(twins):
        name = "ema" if "ema" not in contents.groups else f"{next(iter(contents.groups))}.ema"
        contents.groups[name] = {twins.get(key, key): weights.pop(key) for key in copies if key not in unmatched}


def _squash(key: str) -> str:
    return key.replace(".", "").replace("_", "")

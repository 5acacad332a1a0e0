"""The variables and layers of live Keras and Flax NNX models, under the keys that their own files give them."""

import sys
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from ckpt_widgets.core.errors import CheckpointError


def is_keras_model(node: Any) -> bool:
    keras = sys.modules.get("keras")
    return hasattr(keras, "Layer") and isinstance(node, keras.Layer)  # type: ignore[union-attr]


def is_nnx_model(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Module)


def has_variables(node: Any) -> bool:
    """Whether the node is a model that has no `state_dict`, and is read with `variables_of`."""
    return is_keras_model(node) or is_nnx_model(node)


def variables_of(model: Any) -> dict[str, Any]:
    return _keras_variables(model) if is_keras_model(model) else _nnx_variables(model)


def keras_layers(model: Any) -> dict[str, Any]:
    """Each layer by its path in a `.weights.h5` file. Unlike its name, that is the same in every instance."""
    return dict(_keras_members(model, (), set()))


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _keras_members(node: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, Any]]:
    if not (is_keras_model(node) or isinstance(node, list | tuple | dict)) or id(node) in seen:
        return
    if is_keras_model(node):
        seen.add(id(node))
        yield dotted(path), node
        # Keras has no public way to list these paths short of writing the file.
        for name, member in list(import_module("keras.src.saving.saving_lib")._walk_saveable(node)):
            yield from _keras_members(member, (*path, name), seen)
        return
    to_snake_case = import_module("keras.src.utils.naming").to_snake_case
    used: Counter[str] = Counter()
    for member in node.values() if isinstance(node, dict) else node:
        name = "container" if isinstance(member, list | tuple | dict) else to_snake_case(type(member).__name__)
        yield from _keras_members(member, (*path, f"{name}_{used[name]}" if used[name] else name), seen)
        used[name] += 1


def _keras_variables(model: Any) -> dict[str, Any]:
    if not model.built and not model.weights:
        raise CheckpointError(f"The Keras model {model.name} has no weights yet. Call it once, or build it.")
    return {
        f"{path}.vars.{number}".removeprefix("."): variable
        for path, layer in keras_layers(model).items()
        for number, variable in enumerate(layer._trainable_variables + layer._non_trainable_variables)
    }


def _nnx_variables(model: Any) -> dict[str, Any]:
    nnx = sys.modules["flax.nnx"]
    transient = (nnx.RngState, nnx.Cache, nnx.Intermediate)
    return {
        dotted(path): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Variable) and not isinstance(node, transient) and hasattr(node.get_value(), "shape")
    }

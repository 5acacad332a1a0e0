"""The names that a graph implies for the tensors that its exporter only numbered, such as `onnx::MatMul_787`."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

# For each operator, the parameter that each of its inputs is.
_PARAMETERS = {
    "MatMul": {1: "weight"},
    **{operator: {1: "weight", 2: "bias"} for operator in ("Gemm", "Conv", "ConvTranspose", "LayerNormalization")},
    "BatchNormalization": {1: "weight", 2: "bias", 3: "running_mean", 4: "running_var"},
    "PRelu": {1: "weight"},
    "Gather": {0: "weight"},
}
NAMING_OPERATORS = {*_PARAMETERS, "Add", "Mul"}
_NUMBERED = re.compile(r"(onnx::\w+_|val_|_v_|const_fold_opt__)?\d+")


class Node(NamedTuple):
    operator: str
    name: str
    inputs: list[str]
    outputs: list[str]


def implied_names(nodes: Sequence[Node], keys: Collection[str]) -> dict[str, str]:
    """By key. A name comes from a named tensor of the same layer, or else from the scope in the node's own name."""
    stored = set(keys)
    added = {each: node.inputs for node in nodes if node.operator == "Add" for each in node.inputs}
    names: dict[str, str] = {}
    for node in nodes:
        roles = _PARAMETERS.get(node.operator, {})
        own = {key: roles[place] for place, key in enumerate(node.inputs) if place in roles and key in stored}
        siblings = [*own, *(added.get(node.outputs[0], ()) if node.operator == "MatMul" and node.outputs else ())]
        named = [key for key in siblings if key in stored and key.endswith((".weight", ".bias"))]
        module = named[0].rpartition(".")[0] if named else _scope(node.name)
        for key, role in own.items():
            if module and _NUMBERED.fullmatch(key):
                names.setdefault(key, f"{module}.{role}")
    # A group norm ends in a product with its gain and a sum with its bias.
    for node in (each for each in nodes if each.operator == "Mul" and each.outputs and _scope(each.name)):
        sides = (node.inputs, added.get(node.outputs[0], ()))
        gains, biases = ([key for key in side if key in stored and _NUMBERED.fullmatch(key)] for side in sides)
        if len(gains) == len(biases) == 1:
            names |= {gains[0]: f"{_scope(node.name)}.weight", biases[0]: f"{_scope(node.name)}.bias"}
    uses = Counter([*names.values(), *stored])
    return {key: name for key, name in names.items() if uses[name] == 1}


def _scope(node_name: str) -> str:
    """`/layer1/layer1.0/conv1/Conv` gives `layer1.0.conv1`: a Sequential's name is repeated in its items'."""
    modules = [part for part in node_name.split("/")[:-1] if part]
    following = [*modules[1:], ""]
    return ".".join(part for part, after in zip(modules, following, strict=False) if not after.startswith(f"{part}."))

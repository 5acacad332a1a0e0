"""Recording a JAX pass: its jaxpr is run a primitive at a time, with calls opened and scans unrolled."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from ckpt_widgets.verify.tracing.tape import Contraction, Convolution, Kind, Node, Tape

_MOVES = """reshape transpose broadcast_in_dim squeeze expand_dims slice dynamic_slice dynamic_update_slice split
concatenate stack unstack rev pad tile convert_element_type copy stop_gradient sharding_constraint device_put"""
_KINDS = {
    **dict.fromkeys(_MOVES.split(), Kind.MOVE),
    "add": Kind.ADD,
    "sub": Kind.SUBTRACT,
    "mul": Kind.MULTIPLY,
    "div": Kind.DIVIDE,
    "neg": Kind.NEGATE,
    "gather": Kind.LOOKUP,
    "sqrt": Kind.ROOT,
    "rsqrt": Kind.ROOT,
    "exp": Kind.SOFTMAX,
    "dot_general": Kind.MATMUL,
    "conv_general_dilated": Kind.CONVOLUTION,
}
_CALLS = ("jit", "pjit", "closed_call", "core_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call")


def record_jax(
    call: Callable[[dict[str, Any], list[Any]], Mapping[str, Any]], weights: Mapping[str, Any], inputs: list[Any]
) -> Tape:
    """`call` takes the weights by key and the inputs, and gives the outputs by path."""
    paths: list[str] = []

    def flat_call(values: list[Any], given: list[Any]) -> list[Any]:
        outputs = call(dict(zip(weights, values, strict=True)), given)
        paths[:] = outputs
        return list(outputs.values())

    program = jax.make_jaxpr(flat_call)(list(weights.values()), inputs)
    tape = Tape(_to_array, _to_tensor)
    arguments = [tape.add(tensor, key=key) for key, tensor in weights.items()]
    arguments += [tape.add(tensor, is_input=True) for tensor in inputs]
    tape.outputs = dict(zip(paths, _Interpreter(tape).run(program, arguments), strict=True))
    return tape


class _Interpreter:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._done: dict[Hashable, list[int]] = {}  # so that each step of a scan sees the same view of a weight

    def run(self, program: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr, tape = getattr(program, "jaxpr", program), self._tape
        constants = [tape.add(constant) for constant in getattr(program, "consts", ())]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> int:
            return tape.add(np.asarray(atom.val, atom.aval.dtype)) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            inputs = [read(atom) for atom in equation.invars]
            step = id(equation), *inputs
            if step not in self._done:
                self._done[step] = self._apply(equation, inputs)
            values.update(zip(equation.outvars, self._done[step], strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: Any, inputs: list[int]) -> list[int]:
        name, options = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(options.get("jaxpr") or options["call_jaxpr"], inputs)
        if name == "scan" and options["length"]:
            return self._scan(options, inputs)
        return self._record(_KINDS.get(name, Kind.OTHER), name, partial(_bind, equation), inputs, _settings(equation))

    def _record(self, kind: Kind, name: str, run: Any, inputs: list[int], settings: Any = None) -> list[int]:
        results = run(*(self._tape.values[value] for value in inputs))
        return self._tape.append(Node(kind, name, inputs, [], run, settings), results)

    def _scan(self, options: Mapping[str, Any], inputs: list[int]) -> list[int]:
        fixed, carried = options["num_consts"], options["num_carry"]
        carry, steps, results = inputs[fixed : fixed + carried], range(options["length"]), {}
        slices = [self._record(Kind.MOVE, "unstack", _unstack, [value]) for value in inputs[fixed + carried :]]
        for step in reversed(steps) if options["reverse"] else steps:
            outputs = self.run(options["jaxpr"], [*inputs[:fixed], *carry, *(each[step] for each in slices)])
            carry, results[step] = outputs[:carried], outputs[carried:]
        columns = zip(*(results[step] for step in steps), strict=True)
        return carry + [self._record(Kind.MOVE, "stack", _stack, list(column))[0] for column in columns]


def _bind(equation: Any, *arguments: Any) -> Sequence[Any]:
    primitive, options = equation.primitive, equation.params
    if primitive.name == "convert_element_type" and arguments[0].dtype == options["new_dtype"]:
        return arguments
    bound = primitive.get_bind_params(options)
    functions, options = bound if isinstance(bound, tuple) else ((), bound)  # a pair before JAX 0.10
    results = primitive.bind(*functions, *arguments, **options)
    return results if primitive.multiple_results else [results]


def _unstack(tensor: Any) -> list[Any]:
    return [tensor[step] for step in range(len(tensor))]


def _stack(*tensors: Any) -> list[Any]:
    return [jax.numpy.stack(tensors)]


def _settings(equation: Any) -> Contraction | Convolution | None:
    options = equation.params
    if equation.primitive.name == "dot_general":
        return Contraction(*options["dimension_numbers"])
    if equation.primitive.name != "conv_general_dilated":
        return None
    stride = tuple(map(max, options["window_strides"], options["lhs_dilation"]))
    input_axes, kernel_axes, output_axes = options["dimension_numbers"]
    dilation, groups = tuple(options["rhs_dilation"]), options["feature_group_count"]
    return Convolution(input_axes, kernel_axes, output_axes, stride, dilation, groups)


def _to_array(tensor: Any) -> np.ndarray:
    array = np.asarray(tensor)
    return array.astype(np.float32) if "float" in array.dtype.name and array.itemsize < 4 else array


def _to_tensor(array: np.ndarray, like: Any, casts: bool) -> Any:
    return jax.device_put(np.array(array, like.dtype if casts else None, order="C"))

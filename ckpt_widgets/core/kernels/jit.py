"""Turning a Python function that writes LLVM instructions into machine code for this processor.

LLVM compiles a loop in milliseconds, where starting numba or torch takes longer than converting a gigabyte. The code
runs without the GIL. Lanes are spelt out, so every processor adds in the same order and rounds alike.
"""

import ctypes
import platform
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from inspect import signature
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

Value = Any  # an LLVM value; llvmlite has no annotations
Loop = Callable[..., int]

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

_COMPILING = threading.Lock()  # LLVM is not safe on two threads at once


class Code(ir.IRBuilder):
    """The body of one function. Addresses are plain 64-bit integers."""

    def variable(self, initial: Value) -> Value:
        with self.goto_entry_block():
            self.position_at_start(self.block)
            slot = self.alloca(initial.type)
        self.store(initial, slot)
        return slot

    def update(self, variable: Value, combine: Callable[[Value, Value], Value], value: Value) -> None:
        self.store(combine(self.load(variable), value), variable)

    @contextmanager
    def repeat(self, start: Value, stop: Value, step: Value) -> Iterator[Value]:
        """`for i in range(start, stop, step)`."""
        counter = self.variable(_integer(start))
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        position = self.load(counter)
        self.cbranch(self.icmp_signed("<", position, _integer(stop)), body, after)
        self.position_at_end(body)
        yield position
        self.store(self.add(position, _integer(step)), counter)
        self.branch(test)
        self.position_at_end(after)

    def in_lanes(self, start: Value, stop: Value, lanes: int) -> Iterator[tuple[Value, int]]:
        """Two loops over a range: `lanes` at a time, then the rest singly. Yields each one's position and lanes."""
        start = _integer(start)
        rest = self.sub(stop, self.srem(self.sub(stop, start), I64(lanes)))
        with self.repeat(start, rest, lanes) as position:
            yield position, lanes
        with self.repeat(rest, stop, 1) as position:
            yield position, 1

    def offset(self, origin: Value, index: Value, stride: Value) -> Value:
        return self.add(_integer(origin), self.mul(_integer(index), _integer(stride)))

    def read(self, address: Value, kind: ir.Type, lanes: int) -> Value:
        return self.load(self.inttoptr(address, ir.VectorType(kind, lanes).as_pointer()), align=1)

    def write(self, address: Value, value: Value) -> None:
        self.store(value, self.inttoptr(address, value.type.as_pointer()), align=1)

    def pick(self, first: Value, second: Value, lanes: list[int]) -> Value:
        """Chosen lanes of two vectors, counted through both."""
        return self.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))

    def spread(self, value: Value, lanes: int) -> Value:
        """The first lane, in every lane."""
        return self.pick(value, value, [0] * lanes)

    def across(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        """All lanes combined into one, in order."""
        return reduce(combine, [self.pick(value, value, [lane]) for lane in range(value.type.count)])

    def intrinsic(self, name: str, *values: Value) -> Value:
        kind = values[0].type
        full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        function = self.module.globals.get(full_name) or ir.Function(
            self.module, ir.FunctionType(kind, [kind] * len(values)), full_name
        )
        return self.call(function, values)

    def least(self, kept: Value, new: Value) -> Value:
        """A NaN in `new` is passed over."""
        return self.select(self.fcmp_ordered("<", new, kept), new, kept)

    def greatest(self, kept: Value, new: Value) -> Value:
        return self.select(self.fcmp_ordered(">", new, kept), new, kept)


def vector(kind: ir.Type, lanes: int, number: float) -> Value:
    return ir.Constant(ir.VectorType(kind, lanes), [number] * lanes)


def like(value: Value, number: float) -> Value:
    return vector(value.type.element, value.type.count, number)


def retyped(value: Value, kind: ir.Type) -> ir.Type:
    return ir.VectorType(kind, value.type.count)


def _integer(value: Value) -> Value:
    return I64(value) if isinstance(value, int) else value


def is_usable() -> bool:
    """Whether the system allows compiling, and the processor has half floats and fused multiply-add."""
    try:
        llvm.check_jit_execution()
        features = llvm.get_host_cpu_features() if platform.machine().lower() in ("x86_64", "amd64") else None
    except (OSError, RuntimeError):
        return False
    if features is None:
        return platform.machine().lower() in ("arm64", "aarch64")
    return bool(features.get("f16c") and features.get("fma"))


def compiled(write: Callable[..., Value], **settings: Hashable) -> Loop:
    """The function that `write(code, *arguments, **settings)` spells out. It takes and returns 64-bit integers."""
    with _COMPILING:
        return _compile(write, **settings)[0]


@cache
def _compile(write: Callable[..., Value], **settings: Hashable) -> tuple[Loop, object]:
    """The loop, and the engine that keeps its code alive."""
    count = len(signature(write).parameters) - len(settings) - 1
    function = ir.Function(ir.Module(), ir.FunctionType(I64, [I64] * count), "loop")
    function.attributes.add("nounwind")
    code = Code(function.append_basic_block())
    code.ret(write(code, *function.args, **settings) or I64(0))
    engine = _load_assembly(str(function.module))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (count + 1))(engine.get_function_address("loop")), engine


def _load_assembly(source: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    module, passes = llvm.parse_assembly(source), llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # keeps variables in registers
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine

"""The instructions that load each dtype as float32, and round float32 to it, to the nearest and ties to even."""

from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.kernels.jit import F16, F32, I8, I16, I32, Code, Value, like, retyped

_FLOAT8_NORMAL_FROM = 0x3C800000  # the bits of 2**-6
_FLOAT8_ROUNDER = 2.0**14  # the step of float32 here is that of float8's subnormals, so adding it rounds


def load(code: Code, dtype: str, array: Value, position: Value, lanes: int) -> Value:
    address = code.offset(array, position, ITEMSIZE[dtype])
    if dtype == "float32":
        return code.read(address, F32, lanes)
    bits = code.read(address, I16 if ITEMSIZE[dtype] == 2 else I8, lanes)
    if dtype in ("int8", "uint8"):
        return (code.sitofp if dtype == "int8" else code.uitofp)(bits, retyped(bits, F32))
    if dtype == "bfloat16":
        wide = code.zext(bits, retyped(bits, I32))
        return code.bitcast(code.shl(wide, like(wide, 16)), retyped(bits, F32))
    if dtype == "float16":
        return _from_half(code, bits)
    wide = code.sext(bits, retyped(bits, I16))
    if dtype == "float8_e5m2":  # the upper byte of a float16
        return _from_half(code, code.shl(wide, like(wide, 8)))
    # float8_e4m3fn is a float16 with one bit less of exponent, and so 256 times smaller.
    half = code.and_(code.shl(wide, like(wide, 7)), like(wide, 0xBFFF))
    is_nan = code.icmp_unsigned("==", code.and_(wide, like(wide, 0x7F)), like(wide, 0x7F))
    value = _from_half(code, code.select(is_nan, like(half, 0x7E00), half))
    return code.fmul(value, like(value, 256))


def store(code: Code, dtype: str, array: Value, position: Value, value: Value) -> None:
    """What is stored for a NaN or an overflow means nothing: the caller finds those, and leaves the block to numpy."""
    bits = code.bitcast(value, retyped(value, I32))
    if dtype == "float16":
        value = code.fptrunc(value, retyped(value, F16))
    elif dtype == "bfloat16":
        value = code.trunc(_shift_rounding(code, bits, 16), retyped(bits, I16))
    elif dtype == "float8_e4m3fn":
        size = magnitude_bits(code, value)
        normal = code.sub(_shift_rounding(code, size, 20), like(size, (127 - 7) << 3))
        rounded = code.fadd(code.bitcast(size, value.type), like(value, _FLOAT8_ROUNDER))
        subnormal = code.and_(code.bitcast(rounded, size.type), like(size, 0xF))
        unsigned = code.select(code.icmp_signed("<", size, like(size, _FLOAT8_NORMAL_FROM)), subnormal, normal)
        sign = code.and_(code.lshr(bits, like(bits, 24)), like(bits, 0x80))
        value = code.trunc(code.or_(unsigned, sign), retyped(bits, I8))
    code.write(code.offset(array, position, ITEMSIZE[dtype]), value)


def magnitude_bits(code: Code, value: Value) -> Value:
    """Integers that are ordered as the magnitudes are, with NaN above infinity."""
    bits = code.bitcast(value, retyped(value, I32))
    return code.and_(bits, like(bits, 0x7FFFFFFF))


def _from_half(code: Code, bits: Value) -> Value:
    return code.fpext(code.bitcast(bits, retyped(bits, F16)), retyped(bits, F32))


def _shift_rounding(code: Code, bits: Value, count: int) -> Value:
    is_odd = code.and_(code.lshr(bits, like(bits, count)), like(bits, 1))
    return code.lshr(code.add(code.add(bits, like(bits, 2 ** (count - 1) - 1)), is_odd), like(bits, count))

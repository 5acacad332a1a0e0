"""The compiled loops. Each function writes one; its positional arguments are addresses and counts."""

from functools import partial
from math import inf

from llvmlite import ir

from ckpt_widgets.core.kernels.elements import load, magnitude_bits, store
from ckpt_widgets.core.kernels.jit import F32, F64, I8, I32, I64, Code, Value, like, retyped, vector

_LANES = 16


class _Largest:
    """The largest magnitude so far, which tells the caller of an overflow or a NaN."""

    def __init__(self, code: Code) -> None:
        self._code, self._larger = code, partial(code.intrinsic, "smax")
        self._lanes = code.variable(vector(I32, _LANES, 0))

    def see(self, value: Value) -> None:
        size = magnitude_bits(self._code, value)
        self._code.update(self._lanes, self._larger, size if size.type.count > 1 else self._code.spread(size, _LANES))

    def bits(self) -> Value:
        code = self._code
        return code.zext(code.extract_element(code.across(self._larger, code.load(self._lanes)), I32(0)), I64)


def map_groups(
    code: Code,
    values: Value,
    out: Value,
    factors: Value,
    zeros: Value,
    height: Value,
    width: Value,
    group: Value,
    *,
    source: str,
    result: str,
    operation: str,
) -> Value:
    """One operation on each element, with a factor and a zero for each group of a row.

    Returns the float32 bits of the largest magnitude before rounding.
    """
    largest, number = _Largest(code), code.variable(I64(0))
    with code.repeat(0, height, 1) as row:
        row_start = code.mul(row, width)
        row_stop = code.add(row_start, width)
        with code.repeat(row_start, row_stop, group) as start:
            factor, zero = (load(code, "float32", each, code.load(number), 1) for each in (factors, zeros))
            code.update(number, code.add, I64(1))
            stop = code.add(start, group)
            stop = code.select(code.icmp_signed("<", stop, row_stop), stop, row_stop)
            for position, lanes in code.in_lanes(start, stop, _LANES):
                value = load(code, source, values, position, lanes)
                if operation == "scale":
                    value = code.fmul(code.fsub(value, code.spread(zero, lanes)), code.spread(factor, lanes))
                elif operation == "add":
                    value = code.fadd(value, code.spread(factor, lanes))
                elif operation == "accumulate":
                    term = code.fmul(value, code.spread(factor, lanes))
                    value = code.fadd(load(code, result, out, position, lanes), term)
                store(code, result, out, position, value)
                largest.see(value)
    return largest.bits()


def add_product(
    code: Code,
    values: Value,
    out: Value,
    left: Value,
    right: Value,
    strips: Value,
    scale: Value,
    height: Value,
    rank: Value,
    width: Value,
    *,
    lanes: int,
    source: str,
    result: str,
) -> Value:
    """`out = values + (left @ right) * scale`, in float32. Each sum runs in order, with fused multiply-adds.

    `strips` holds `right` again, `lanes` columns at a time, so that it is read in order. Returns as `map_groups` does.
    """
    factor, largest = code.read(scale, F32, 1), _Largest(code)
    for first_row, rows in code.in_lanes(0, height, 4):
        own_rows = [code.add(first_row, I64(row)) for row in range(rows)]
        for column, count in code.in_lanes(0, width, lanes):
            sums = [code.variable(vector(F32, count, 0)) for _ in own_rows]
            with code.repeat(0, rank, 1) as inner:
                if count == 1:
                    across = load(code, "float32", right, code.offset(column, inner, width), 1)
                else:
                    across = load(code, "float32", strips, code.offset(code.mul(column, rank), inner, lanes), lanes)
                for row, total in zip(own_rows, sums, strict=True):
                    down = code.spread(load(code, "float32", left, code.offset(inner, row, rank), 1), count)
                    code.store(code.intrinsic("fma", down, across, code.load(total)), total)
            for row, total in zip(own_rows, sums, strict=True):
                position = code.offset(column, row, width)
                update = code.fmul(code.load(total), code.spread(factor, count))
                value = code.fadd(update, load(code, source, values, position, count))
                store(code, result, out, position, value)
                largest.see(value)
    return largest.bits()


def transpose(
    code: Code,
    values: Value,
    out: Value,
    height: Value,
    width: Value,
    stride: Value,
    out_stride: Value,
    *,
    itemsize: int,
    tile: int,
) -> None:
    """`out[c, r] = values[r, c]`, for a matrix of at least one tile each way. Strides count bytes.

    A tile is turned in a small buffer, since rows that lie a power of two apart push each other out of the cache.
    """
    kind, side = ir.IntType(8 * itemsize), 16 // itemsize
    buffer = code.ptrtoint(code.alloca(I8, tile * tile * itemsize), I64)

    def pulled_in(start: Value, size: Value) -> Value:  # the last tile overlaps the one before
        last = code.sub(size, I64(tile))
        return code.select(code.icmp_signed("<", start, last), start, last)

    with code.repeat(0, width, tile) as column, code.repeat(0, height, tile) as row:
        row, column = pulled_in(row, height), pulled_in(column, width)
        corner = code.offset(code.offset(values, row, stride), column, itemsize)
        with code.repeat(0, tile, side) as down, code.repeat(0, tile, side) as across:
            first = code.offset(code.offset(corner, down, stride), across, itemsize)
            square = _turned(code, [code.read(code.offset(first, line, stride), kind, side) for line in range(side)])
            first = code.offset(code.offset(buffer, across, tile * itemsize), down, itemsize)
            for line, value in enumerate(square):
                code.write(code.offset(first, line, tile * itemsize), value)
        corner = code.offset(code.offset(out, column, out_stride), row, itemsize)
        with code.repeat(0, tile, 1) as line:
            run = code.read(code.offset(buffer, line, tile * itemsize), kind, tile)
            code.write(code.offset(corner, line, out_stride), run)


def _turned(code: Code, lines: list[Value]) -> list[Value]:
    """A square, transposed by interleaving its upper half with its lower, once for each bit of its side."""
    side, half = len(lines), len(lines) // 2
    orders = [[lane + other for lane in range(start, start + half) for other in (0, side)] for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        lines = [code.pick(lines[line], lines[line + half], order) for line in range(half) for order in orders]
    return lines


def sum_rows(code: Code, values: Value, origins: Value, out: Value, height: Value, width: Value, *, dtype: str) -> None:
    """The float64 figures that `row_sums` names, for each row. The width is a multiple of eight."""
    lanes = 8
    ways = [(code.add, I32, 0)] * 3 + [(code.least, F32, inf), (code.greatest, F32, -inf)] + [(code.fadd, F64, 0)] * 2
    with code.repeat(0, height, 1) as row:
        figures = [code.variable(vector(kind, lanes, initial)) for _, kind, initial in ways]
        origin, start = code.spread(load(code, "float32", origins, row, 1), lanes), code.mul(row, width)
        wide_origin = code.fpext(origin, retyped(origin, F64))
        with code.repeat(start, code.add(start, width), lanes) as position:
            value = load(code, dtype, values, position, lanes)
            zero, masked = like(value, 0), code.fsub(value, value)  # 0 for a finite value, else NaN
            is_finite = code.fcmp_ordered("ord", masked, zero)
            tests = code.fcmp_unordered("uno", value, zero), code.fcmp_ordered("==", value, zero), is_finite
            finite_or_nan = code.fsub(value, masked)
            gap = code.fsub(code.fpext(code.select(is_finite, value, origin), wide_origin.type), wide_origin)
            terms = [*(code.zext(test, retyped(test, I32)) for test in tests), finite_or_nan, finite_or_nan]
            for figure, (combine, *_), term in zip(figures, ways, [*terms, gap, code.fmul(gap, gap)], strict=True):
                code.update(figure, combine, term)
        for number, (figure, (combine, kind, _)) in enumerate(zip(figures, ways, strict=True)):
            total, widen = code.across(combine, code.load(figure)), code.uitofp if kind is I32 else code.fpext
            code.write(code.offset(code.offset(out, row, 8 * len(ways)), number, 8), widen(total, retyped(total, F64)))


def compare(
    code: Code,
    a: Value,
    b: Value,
    out: Value,
    rounding: Value,
    height: Value,
    width: Value,
    *,
    dtypes: tuple[str, str],
    with_bounds: bool,
) -> None:
    """The float64 fields of `PairSums`, for each row of two matrices. The width is a multiple of four."""
    lanes = 4
    relative, absolute = (code.spread(code.read(code.offset(rounding, n, 8), F64, 1), lanes) for n in range(2))
    ways = [(code.fadd, 0.0)] * 5 + [(code.least, inf), (code.greatest, -inf)]
    ways += [(code.greatest, -inf), (code.least, inf)] * 3
    with code.repeat(0, height, 1) as row:
        figures = [code.variable(vector(F64, lanes, initial)) for _, initial in ways]
        start = code.mul(row, width)
        with code.repeat(start, code.add(start, width), lanes) as position:
            narrow = [load(code, dtype, array, position, lanes) for dtype, array in zip(dtypes, (a, b), strict=True)]
            x, y = (code.fpext(each, retyped(each, F64)) for each in narrow)
            gap = code.fsub(y, x)
            differs = code.select(code.fcmp_unordered("!=", gap, like(gap, 0)), like(gap, 1), like(gap, 0))
            terms = [differs, code.fmul(x, x), code.fmul(y, y), code.fmul(gap, gap), code.fmul(x, y), gap, gap]
            if with_bounds:
                size_x, size_y = code.intrinsic("fabs", x), code.intrinsic("fabs", y)
                slack = code.fadd(code.fmul(relative, code.greatest(size_x, size_y)), absolute)
                terms += [code.fsub(gap, slack), code.fadd(gap, slack)]
                slack = code.fadd(code.fmul(relative, size_y), absolute)
                ends = code.fdiv(code.fsub(y, slack), x), code.fdiv(code.fadd(y, slack), x)
                terms += [code.least(*ends), code.greatest(*ends)]
                terms += [code.fsub(size_y, size_x)] * 2
            for figure, (combine, _), term in zip(figures, ways, terms, strict=False):
                code.update(figure, combine, term)
        first = code.offset(out, row, 8 * len(ways))
        for number, (figure, (combine, _)) in enumerate(zip(figures, ways, strict=True)):
            code.write(code.offset(first, number, 8), code.across(combine, code.load(figure)))

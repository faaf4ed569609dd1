"""Arithmetic on short runs of memory, in vector registers and in a fixed order.

Left to LLVM, a loop over 16 elements ends before its vector part begins. So a length is a constant
of the kernel here, and the order of a sum depends on that length alone.
"""

import math
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ._llvm import REGISTER_BYTES, SIZE, splat

EXP_LANES = REGISTER_BYTES // 4
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_REAL = {"float32": ir.FloatType(), "float64": ir.DoubleType()}


def _pieces(real: str, length: int) -> Iterator[tuple[int, Any]]:
    """The byte offset and the type of each register: full ones, then ever smaller ones."""
    done = 0
    while done < length:
        lanes = min(REGISTER_BYTES // SIZE[real], 1 << ((length - done).bit_length() - 1))
        yield done * SIZE[real], ir.VectorType(_REAL[real], lanes)
        done += lanes


def _at(builder: Any, address: Any, offset: int, vector: Any) -> Any:
    start = builder.inttoptr(address, ir.IntType(8).as_pointer())
    return builder.bitcast(builder.gep(start, [_I64(offset)]), vector.as_pointer())


def _called(builder: Any, function: str, *vectors: Any) -> Any:
    vector = vectors[0].type
    name = f"llvm.{function}.v{vector.count}f{32 if vector.element == _REAL['float32'] else 64}"
    kind = ir.FunctionType(vector, [vector] * len(vectors))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), vectors)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _called(builder, "fmuladd", a, b, c)


def _folded(builder: Any, value: Any, lanes: int) -> Any:
    """Add the upper half to the lower one, until `lanes` are left."""
    while (half := value.type.count // 2) >= lanes:
        masks = (ir.VectorType(_I32, half)(list(range(at, at + half))) for at in (0, half))
        value = builder.fadd(*(builder.shuffle_vector(value, value, mask) for mask in masks))
    return value


def _pair_sums(builder: Any, a: Any, b: Any) -> Any:
    """The sums of neighbouring lanes: two of `a`'s, then two of `b`'s, and so on, as x86 has it."""
    lanes = a.type.count
    evens = [at + i for at in range(0, lanes, 4) for i in (0, 2, lanes, lanes + 2)]
    masks = (ir.VectorType(_I32, lanes)([i + odd for i in evens]) for odd in (0, 1))
    return builder.fadd(*(builder.shuffle_vector(a, b, mask) for mask in masks))


@intrinsic(prefer_literal=True)
def dots(_: Any, out: Any, a: Any, b: Any, real: Any, count: Any, length: Any) -> Any:
    """`out[i] = <a[i], b[i]>`, for `count` runs of `length` at each of the addresses a and b."""
    if not all(isinstance(each, types.Literal) for each in (real, count, length)):
        return None
    name, runs, size = real.literal_value, count.literal_value, SIZE[real.literal_value]

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        def lanes_of(run: int) -> Any:
            total, start = None, run * length.literal_value * size
            for offset, vector in _pieces(name, length.literal_value):
                places = (_at(builder, at, start + offset, vector) for at in args[1:3])
                x, y = (builder.load(place, align=1) for place in places)
                if total is None:
                    total = builder.fmul(x, y)
                else:
                    total = _fma(builder, x, y, _folded(builder, total, vector.count))
            return total

        def put(run: int, sums: Any) -> None:
            builder.store(sums, _at(builder, args[0], run * size, sums.type), align=1)

        for first in range(0, runs, 4):
            group = [lanes_of(run) for run in range(first, min(first + 4, runs))]
            if len(group) == 4 and group[0].type.count >= 4:  # four sums for the price of two
                halves = _pair_sums(builder, *group[:2]), _pair_sums(builder, *group[2:])
                put(first, _folded(builder, _pair_sums(builder, *halves), 4))
            else:
                for run, total in enumerate(group, first):
                    put(run, _folded(builder, total, 1))

    return types.void(*[types.int64] * 3, real, count, length), emit


@intrinsic(prefer_literal=True)
def add_scaled(_: Any, out: Any, factor: Any, x: Any, real: Any, length: Any) -> Any:
    """`out += factor * x`, for the runs at the addresses `out` and `x`."""
    if not isinstance(real, types.Literal) or not isinstance(length, types.Literal):
        return None

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        for offset, vector in _pieces(real.literal_value, length.literal_value):
            place = _at(builder, args[0], offset, vector)
            values = builder.load(_at(builder, args[2], offset, vector), align=1)
            scale, old = splat(builder, args[1], vector), builder.load(place, align=1)
            builder.store(_fma(builder, scale, values, old), place, align=1)

    number = getattr(types, real.literal_value)
    return types.void(types.int64, number, types.int64, real, length), emit


@intrinsic
def exp_in_place(_: Any, address: Any) -> Any:
    """Of EXP_LANES float32 values, none of them positive. Subnormal results become 0.

    `exp(x) = 2**n * exp(r)`, where `r = x - n * log(2)` is small enough for a Taylor series.
    """

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        vector, words = (ir.VectorType(kind, EXP_LANES) for kind in (_REAL["float32"], _I32))
        place = _at(builder, args[0], 0, vector)
        x, rounder = builder.load(place, align=1), vector(1.5 * 2**23)
        shifted = _fma(builder, x, vector(math.log2(math.e)), rounder)  # n is in its lowest bits
        n, high = builder.fsub(shifted, rounder), 355 / 512  # whose product with n is exact
        r = _fma(builder, n, vector(high - math.log(2)), _fma(builder, n, vector(-high), x))
        series = vector(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = _fma(builder, series, r, vector(1 / math.factorial(power)))
        exponent = builder.shl(builder.add(builder.bitcast(shifted, words), words(127)), words(23))
        result = builder.fmul(series, builder.bitcast(exponent, vector))
        tiny = builder.fcmp_ordered("<", x, vector(-87.0))
        builder.store(builder.select(tiny, vector(0.0), result), place, align=1)

    return types.void(types.int64), emit


def _elementwise(real: str, length: int, operation: Any) -> Any:
    """Emits `out = operation(builder, out, a, b)` for the runs at the first three arguments."""

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        for offset, vector in _pieces(real, length):
            places = [_at(builder, at, offset, vector) for at in args[:3]]
            result = operation(builder, *(builder.load(place, align=1) for place in places))
            builder.store(result, places[0], align=1)

    return emit


@intrinsic(prefer_literal=True)
def combine(_: Any, out: Any, a: Any, b: Any, real: Any, length: Any, how: Any) -> Any:
    """`out = a + b`, or "-", "*" or "max", for the runs at these addresses. Max ignores a NaN b."""
    if not all(isinstance(each, types.Literal) for each in (real, length, how)):
        return None

    def operation(builder: Any, _: Any, x: Any, y: Any) -> Any:
        if how.literal_value == "max":  # a select would become a masked store, which is slow on AMD
            return _called(builder, "maxnum", x, y)
        return {"+": builder.fadd, "-": builder.fsub, "*": builder.fmul}[how.literal_value](x, y)

    emit = _elementwise(real.literal_value, length.literal_value, operation)
    return types.void(*[types.int64] * 3, real, length, how), emit


@intrinsic(prefer_literal=True)
def add_product(_: Any, out: Any, a: Any, b: Any, real: Any, length: Any) -> Any:
    """`out += a * b`, for the runs at these addresses. It rounds twice, as a plain loop does."""
    if not isinstance(real, types.Literal) or not isinstance(length, types.Literal):
        return None

    def operation(builder: Any, old: Any, x: Any, y: Any) -> Any:
        return builder.fadd(old, builder.fmul(x, y))

    emit = _elementwise(real.literal_value, length.literal_value, operation)
    return types.void(*[types.int64] * 3, real, length), emit

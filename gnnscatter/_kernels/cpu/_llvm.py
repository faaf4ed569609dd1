"""What Numba lacks: typed access to raw addresses, prefetch, and rows held in vector registers.

Element types are named by strings ("float32", "bfloat16", ...) that are constant in a kernel.
"""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_STORED = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.HalfType(),
    "bfloat16": _I16,
    "int64": _I64,
}
SIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int64": 8, "int32": 4}
SIZE |= {"int16": 2, "int8": 1}
LINE = 64
_FEATURES = config.CPU_FEATURES if config.CPU_FEATURES is not None else get_host_cpu_features()
#: The width of the vector registers that Numba compiles for.
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES.split(",") else 32


class Block(types.Type):
    """A stretch of a row, in `count` registers of `lanes` accumulators each."""

    def __init__(self, element: str, lanes: int, count: int) -> None:
        self.element, self.lanes, self.count = element, lanes, count
        self.vector = ir.VectorType(_STORED[element], lanes)
        super().__init__(f"Block({element}, {lanes}, {count})")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(block.vector, block.count))


def _literal(*arguments: Any) -> bool:
    return all(isinstance(argument, types.Literal) for argument in arguments)


def _build(builder: Any, block: Block, register: Callable[[int], Any]) -> Any:
    return cgutils.pack_array(builder, [register(i) for i in range(block.count)])


def splat(builder: Any, value: Any, vector: Any) -> Any:
    one = builder.insert_element(vector(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_I32, vector.count)(None))


def _widen(builder: Any, value: Any, stored: str, block: Block) -> Any:
    if stored == "bfloat16":
        words = ir.VectorType(_I32, block.lanes)
        return builder.bitcast(builder.shl(builder.zext(value, words), words(16)), block.vector)
    return builder.fpext(value, block.vector) if stored == "float16" else value


def _narrow(builder: Any, value: Any, stored: str, block: Block) -> Any:
    target = ir.VectorType(_STORED[stored], block.lanes)
    if stored != "bfloat16":
        return builder.fptrunc(value, target) if stored == "float16" else value
    words = ir.VectorType(_I32, block.lanes)
    bits = builder.bitcast(value, words)
    odd = builder.and_(builder.lshr(bits, words(16)), words(1))  # ties round to even
    rounded = builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), odd), words(16))
    nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(nan, words(0x7FC0), rounded), target)


def _place(builder: Any, address: Any, width: Any, stored: str, block: Block, i: int) -> Any:
    """Register i's address. The last register ends at `width` and may overlap the one before."""
    last = i == block.count - 1
    offset = builder.sub(width, _I64(block.lanes)) if last else _I64(i * block.lanes)
    start = builder.inttoptr(address, _I8.as_pointer())
    byte = builder.gep(start, [builder.mul(offset, _I64(SIZE[stored]))])
    return builder.bitcast(byte, ir.VectorType(_STORED[stored], block.lanes).as_pointer())


@intrinsic(prefer_literal=True)
def pointer(_: Any, address: Any, element: Any) -> Any:
    """`address` as an array without bounds."""
    if not _literal(element):
        return None
    result = types.CPointer(getattr(types, element.literal_value))

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), emit


def _prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, kind.args[0]), _I32(0), _I32(3), _I32(1)])


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        _prefetch(builder, args[0])

    return types.void(types.int64), emit


@intrinsic(prefer_literal=True)
def copy_chunk(_: Any, target: Any, source: Any, size: Any, stream: Any) -> Any:
    """Copy `size` bytes. A streaming store bypasses the cache and needs an aligned target."""
    if not _literal(size, stream):
        return None

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        count = size.literal_value
        chunk = ir.VectorType(_I64, count // 8) if count >= 16 else ir.IntType(8 * count)
        value = builder.load(builder.inttoptr(args[1], chunk.as_pointer()), align=1)
        where = builder.inttoptr(args[0], chunk.as_pointer())
        written = builder.store(value, where, align=count if stream.literal_value else 1)
        if stream.literal_value:
            written.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(types.int64, types.int64, size, stream), emit


@intrinsic
def keep_loops_rolled(_: Any) -> Any:
    """Most rows have few entries, and an unrolled loop's remainder is one more missed branch.

    A helper must call this too, since Numba optimises it before inlining it.
    """

    def emit(_context: Any, builder: Any, _: Any, _args: Any) -> None:
        builder.function.attributes.add("optsize")

    return types.void(), emit


@intrinsic
def pause(_: Any) -> Any:
    """In a spin loop: leave the core to its other hardware thread."""

    def emit(_context: Any, builder: Any, _: Any, _args: Any) -> None:
        if platform.machine() == "x86_64":
            kind, name = ir.FunctionType(ir.VoidType(), []), "llvm.x86.sse2.pause"
            builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    return types.void(), emit


@intrinsic
def fence(_: Any) -> Any:
    """Order streaming stores before whatever follows."""

    def emit(_context: Any, builder: Any, _: Any, _args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def load_acquire(_: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], _I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def store_release(_: Any, address: Any, value: Any) -> Any:
    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store_atomic(args[1], builder.inttoptr(args[0], _I64.as_pointer()), "release", 8)

    return types.void(types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def filled(_: Any, value: Any, element: Any, lanes: Any, count: Any) -> Any:
    """A block with `value` in every lane."""
    if not _literal(element, lanes, count):
        return None
    block = Block(element.literal_value, lanes.literal_value, count.literal_value)

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _build(builder, block, lambda _: splat(builder, args[0], block.vector))

    return block(getattr(types, block.element), element, lanes, count), emit


@intrinsic
def zeroed(_: Any, block: Any) -> Any:
    def emit(_context: Any, builder: Any, _: Any, _args: Any) -> Any:
        return _build(builder, block, lambda _: block.vector(None))

    return block(block), emit


@intrinsic(prefer_literal=True)
def prefetch_block(
    _: Any, like: Any, address: Any, width: Any, stored: Any, aligned: Any, step: Any
) -> Any:
    """Prefetch what `load` will read, every `step` bytes. Unless `aligned`, also its last byte."""
    if not _literal(stored, aligned, step):
        return None
    size = SIZE[stored.literal_value]

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        for offset in range(0, like.count * like.lanes * size, step.literal_value):
            _prefetch(builder, builder.add(args[1], _I64(offset)))
        if not aligned.literal_value:
            end = builder.add(args[1], builder.mul(args[2], _I64(size)))
            _prefetch(builder, builder.sub(end, _I64(1)))

    return types.void(like, types.int64, types.int64, stored, aligned, step), emit


@intrinsic(prefer_literal=True)
def load(_: Any, like: Any, address: Any, width: Any, stored: Any) -> Any:
    """`width` elements of the type `stored`, as a block of the same kind as `like`."""
    if not _literal(stored):
        return None

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        def register(i: int) -> Any:
            place = _place(builder, args[1], args[2], stored.literal_value, like, i)
            return _widen(builder, builder.load(place, align=1), stored.literal_value, like)

        return _build(builder, like, register)

    return like(like, types.int64, types.int64, stored), emit


@intrinsic(prefer_literal=True)
def store(_: Any, block: Any, address: Any, width: Any, stored: Any, stream: Any) -> Any:
    """The inverse of `load`. To stream, every register's address must be aligned to its size."""
    if not _literal(stored, stream):
        return None

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        name = stored.literal_value
        for i in range(block.count):
            value = _narrow(builder, builder.extract_value(args[0], i), name, block)
            place = _place(builder, args[1], args[2], name, block, i)
            align = block.lanes * SIZE[name] if stream.literal_value else 1
            written = builder.store(value, place, align=align)
            if stream.literal_value:
                written.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(block, types.int64, types.int64, stored, stream), emit


def _combined(builder: Any, how: str, block: Block, total: Any, row: Any, weight: Any) -> Any:
    order = {"sum": "", "max": ">", "min": "<"}[how]
    if block.element == "int64":
        value = builder.mul(row, weight)
        if not order:
            return builder.add(total, value)
        return builder.select(builder.icmp_signed(order, value, total), value, total)
    if not order:
        name = f"llvm.fmuladd.v{block.lanes}f{8 * SIZE[block.element]}"
        kind = ir.FunctionType(block.vector, [block.vector] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(function, [row, weight, total])
    value = builder.fmul(row, weight)
    nan = builder.fcmp_unordered("uno", value, value)
    return builder.select(builder.or_(builder.fcmp_ordered(order, value, total), nan), value, total)


@intrinsic(prefer_literal=True)
def accumulate(_: Any, total: Any, row: Any, weight: Any, how: Any) -> Any:
    """The sum, max or min of `total` and `weight * row`."""
    if not _literal(how):
        return None

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        scale = splat(builder, args[2], total.vector)

        def register(i: int) -> Any:
            old, new = builder.extract_value(args[0], i), builder.extract_value(args[1], i)
            return _combined(builder, how.literal_value, total, old, new, scale)

        return _build(builder, total, register)

    return total(total, total, getattr(types, total.element), how), emit


@intrinsic
def divide(_: Any, block: Any, divisor: Any) -> Any:
    def emit(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        by = splat(builder, args[1], block.vector)
        quotient = builder.sdiv if block.element == "int64" else builder.fdiv
        return _build(builder, block, lambda i: quotient(builder.extract_value(args[0], i), by))

    return block(block, getattr(types, block.element)), emit

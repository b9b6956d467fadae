"""A SIMD vector type for Numba, whose own vectoriser cannot keep sums in registers.

A vector is one cache line of floats. LLVM maps it to whatever registers the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LINE = 64
"""Bytes in a vector."""

_INT = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.count = LINE * 8 // dtype.bitwidth
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        scalar = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(scalar, kind.count))


def _address(context: Any, builder: Any, kind: Any, array: Any, *index: Any) -> Any:
    """Of an array's entry. Missing indices are 0, and none is checked."""
    zeros = [context.get_constant(types.intp, 0)] * (kind.ndim - len(index))
    array = context.make_array(kind)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, kind, array, [*index, *zeros])


def _vector_address(context: Any, builder: Any, kind: Any, *place: Any) -> Any:
    vector = context.get_value_type(Lanes(kind.dtype))
    return builder.bitcast(_address(context, builder, kind, *place), vector.as_pointer())


@intrinsic
def load(typing: Any, array: Any, i: Any, j: Any) -> Any:
    """The vector that starts at ``array[i, j]``."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_vector_address(context, builder, array, *values), align=1)

    return Lanes(array.dtype)(array, types.intp, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, i: Any, j: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _vector_address(context, builder, array, *values[:3]), align=1)

    return types.void(array, types.intp, types.intp, vector), emit


def _masked(builder: Any, name: str, kind: Lanes, result: Any, values: list[Any]) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    name = f"llvm.masked.{name}.v{kind.count}f{kind.dtype.bitwidth}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _first_lanes(builder: Any, kind: Lanes, wanted: Any) -> Any:
    """A mask that is set in the first `wanted` lanes."""
    indices = ir.VectorType(_INT, kind.count)
    first = builder.insert_element(indices(None), builder.trunc(wanted, _INT), _INT(0))
    limit = builder.shuffle_vector(first, first, indices(None))
    return builder.icmp_signed("<", indices(list(range(kind.count))), limit)


@intrinsic
def store_first(typing: Any, array: Any, i: Any, j: Any, vector: Any, count: Any) -> Any:
    """Store no more than the first `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        *place, lanes, wanted = values
        address = _vector_address(context, builder, array, *place)
        with builder.if_else(builder.icmp_signed(">=", wanted, wanted.type(vector.count))) as cases:
            with cases[0]:  # some processors are slow to store under a mask
                builder.store(lanes, address, align=1)
            with cases[1]:
                mask = _first_lanes(builder, vector, wanted)
                _masked(builder, "store", vector, ir.VoidType(), [lanes, address, _INT(1), mask])

    return types.void(array, types.intp, types.intp, vector, types.intp), emit


@intrinsic
def load_first(typing: Any, array: Any, i: Any, j: Any, count: Any) -> Any:
    """Read no more than the first `count` lanes. The others are 0."""
    kind = Lanes(array.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        *place, wanted = values
        address = _vector_address(context, builder, array, *place)
        zeros, mask = context.get_value_type(kind)(None), _first_lanes(builder, kind, wanted)
        return _masked(builder, "load", kind, zeros.type, [address, _INT(1), mask, zeros])

    return kind(array, types.intp, types.intp, types.intp), emit


def _column(context: Any, builder: Any, kind: Any, array: Any, i: Any, j: Any) -> list[Any]:
    rows = [builder.add(i, i.type(lane)) for lane in range(Lanes(kind.dtype).count)]
    return [_address(context, builder, kind, array, row, j) for row in rows]


@intrinsic
def gather(typing: Any, array: Any, i: Any, j: Any) -> Any:
    """The vector ``array[i:, j]``."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(signature.return_type)(None)
        for lane, address in enumerate(_column(context, builder, array, *values)):
            vector = builder.insert_element(vector, builder.load(address), _INT(lane))
        return vector

    return Lanes(array.dtype)(array, types.intp, types.intp), emit


@intrinsic
def prefetch(typing: Any, array: Any, i: Any, j: Any) -> Any:
    """Ask for the cache line of ``array[i, j]``, which may lie past the end."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *values), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(2), _INT(1)])  # read, keep in L2, data

    return types.void(array, types.intp, types.intp), emit


def _broadcast(context: Any, builder: Any, kind: Lanes, value: Any) -> Any:
    vector = context.get_value_type(kind)
    first = builder.insert_element(vector(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, vector.count)(None))


@intrinsic
def splat(typing: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the dtype of the array `like`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast(context, builder, signature.return_type, values[1])

    return Lanes(like.dtype)(like, like.dtype), emit


@intrinsic
def entry(typing: Any, array: Any, i: Any, j: Any) -> Any:
    """``array[i, j]`` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = builder.load(_address(context, builder, array, *values))
        return _broadcast(context, builder, signature.return_type, value)

    return Lanes(array.dtype)(array, types.intp, types.intp), emit


@intrinsic
def lane_count(typing: Any, like: Any) -> Any:
    """The number of lanes for the dtype of the array `like`."""
    lanes = Lanes(like.dtype).count
    return types.intp(like), lambda context, *_: context.get_constant(types.intp, lanes)


def _call(builder: Any, name: str, kind: Lanes, values: Any) -> Any:
    signature = ir.FunctionType(values[0].type, [value.type for value in values])
    name = f"llvm.{name}.v{kind.count}f{kind.dtype.bitwidth}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


@intrinsic
def sqrt(typing: Any, a: Any) -> Any:
    return a(a), lambda context, builder, signature, values: _call(builder, "sqrt", a, values)


@intrinsic
def total(typing: Any, a: Any) -> Any:
    """The sum of the lanes, taken by halves."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = values[0]
        while (half := vector.type.count // 2) > 0:
            halves = (ir.VectorType(_INT, half)(list(range(at, at + half))) for at in (0, half))
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, own) for own in halves))
        return builder.extract_element(vector, _INT(0))

    return a.dtype(a), emit


@intrinsic
def copysign(typing: Any, a: Any, b: Any) -> Any:
    return a(a, a), lambda context, builder, signature, values: _call(
        builder, "copysign", a, values
    )


@intrinsic
def add_product(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``, fused where the processor can."""
    return a(a, a, a), lambda context, builder, _, values: _call(builder, "fmuladd", a, values)


def _selection(comparison: str) -> Any:
    """``select(a, b, then, otherwise)``: `then` where the comparison holds, never for NaN."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, *values[:2]), *values[2:])

    return intrinsic(lambda typing, a, b, then, otherwise: (a(a, a, a, a), emit))


if_less, if_at_most = _selection("<"), _selection("<=")


def _define(operations: tuple[Callable[..., Any], ...], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        return a(a, a), lambda context, builder, _, values: getattr(builder, instruction)(*values)

    def choose(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        # Numba wants this signature to be the same as that of the lambda.
        return (lambda a, b: apply(a, b)) if isinstance(a, Lanes) and a == b else None

    for operation in operations:
        overload(operation)(choose)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul, operator.imul), "fmul")
_define((operator.truediv,), "fdiv")

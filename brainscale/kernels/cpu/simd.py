"""Vector and matrix operations for Numba."""

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from brainscale.runtime.jit import compiled

# A vector of eight float32 lanes for Numba, and the elementary functions that the kernels need.
#
# Explicit LLVM vectors keep the inner loops vectorised on any CPU, whatever the auto-vectoriser decides.

LANES = 8
LOG2E = 1 / math.log(2)

Matrix = np.ndarray  # float32, with two axes
Vector = Any  # exists only in compiled code
# Callers leave out an intrinsic's first argument, which Numba's own annotations do not allow for.
intrinsic: Callable[[Any], Any] = extending.intrinsic
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x8")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _shuffle(builder: Any, value: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.Constant(_INTS, lanes))


def _lanewise(emit: Callable[..., Any], *argument_types: Any) -> Any:
    """The signature and code of an operation whose scalar arguments are broadcast to every lane."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = []
        for value, numba_type in zip(arguments, signature.args, strict=True):
            if numba_type != _vector:
                scalar = context.cast(builder, value, numba_type, types.float32)
                first = builder.insert_element(ir.Constant(_FLOATS, None), scalar, ir.IntType(32)(0))
                value = _shuffle(builder, first, [0] * LANES)
            vectors.append(value)
        return emit(builder, *vectors)

    return _vector(*argument_types), codegen


def _define_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        # "contract" allows fused multiply-add and nothing else, so NaN and infinity propagate.
        return _lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"]), a, b)

    @overload(python_operator, strict=False)
    def select(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if _vector in (a, b) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    return _lanewise(lambda builder, x: x, scalar)


@intrinsic
def at_least(_: Any, value: Any, bound: Any) -> Any:
    return _lanewise(lambda b, x, low: b.select(b.fcmp_ordered(">", low, x), low, x), value, bound)


@intrinsic
def at_most(_: Any, value: Any, bound: Any) -> Any:
    return _lanewise(lambda b, x, high: b.select(b.fcmp_ordered("<", high, x), high, x), value, bound)


@intrinsic
def _two_to_low_bits(_: Any, value: Any) -> Any:
    """The float whose exponent field is the lowest bits of `value`."""
    shift = ir.Constant(_INTS, [23] * LANES)
    return _lanewise(lambda b, x: b.bitcast(b.shl(b.bitcast(x, _INTS), shift), _FLOATS), value)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, dense: bool = True) -> Any:
    """A pointer to `array[index]`. `dense` promises that the last axis is contiguous."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    index = cgutils.unpack_tuple(builder, arguments[1])
    strides = cgutils.unpack_tuple(builder, array.strides)
    if dense:
        strides[-1] = context.get_constant(types.intp, 4)
    offset = context.get_constant(types.intp, 0)
    for position, numba_type, stride in zip(index, signature.args[1], strides, strict=True):
        position = context.cast(builder, position, numba_type, types.intp)
        offset = builder.add(offset, builder.mul(position, stride))
    return builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Eight values along the last axis, from `index` on. Bounds are not checked."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, _FLOATS.as_pointer()), align=4)

    return _vector(array, index), codegen


@intrinsic
def item(_: Any, array: Any, index: Any) -> Any:
    """`array[index]`, without Numba's handling of negative indices."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, dense=False)
        return builder.load(builder.bitcast(address, ir.FloatType().as_pointer()))

    return types.float32(array, index), codegen


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, _FLOATS.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(array, index, value), codegen


@intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes, in a fixed order."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0]
        for distance in (4, 2, 1):
            vector = builder.fadd(vector, _shuffle(builder, vector, [i ^ distance for i in range(LANES)]))
        return builder.extract_element(vector, ir.IntType(32)(0))

    return types.float32(value), codegen


# Adding this rounds a float32 to an integer, and leaves that integer plus the exponent bias in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


@njit(forceinline=True)
def exp2(x: Vector) -> Vector:
    """2**x for x below 128, within 3e-7 relative and exact at 0. It does not fall below 2**-100."""
    x = at_least(x, -100.0)
    rounded = x + _ROUNDER
    f = x - (rounded - _ROUNDER)
    # A minimax polynomial on [-0.5, 0.5] whose constant term is 1, so slow decays stay accurate.
    p = (((0.00132647352 * f + 0.00967151753) * f + 0.0555073377) * f + 0.24022242) * f + 0.693146978
    return (p * f + 1.0) * _two_to_low_bits(rounded)


@njit(forceinline=True)
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(at_most(x * -LOG2E, 100.0)))


@njit(forceinline=True)
def softplus(x: Vector) -> Vector:
    # max(x, 0) + log(1 + e) with e = exp(-|x|), and log(1 + e) = 2 atanh(e / (2 + e)) as a series.
    e = exp2(at_most(x * LOG2E, x * -LOG2E))
    s = e / (2.0 + e)
    q = s * s
    series = (((((q * (2 / 13) + 2 / 11) * q + 2 / 9) * q + 2 / 7) * q + 2 / 5) * q + 2 / 3) * q + 2.0
    return at_least(x, 0.0) + s * series


def kernel(function: Callable[..., None]) -> Any:
    """Compiles once, whatever the strides of each `Matrix`. A kernel allocates nothing."""
    known = {Matrix: types.float32[:, :], int: types.intp}
    signature = types.void(
        *(known[each.annotation] for each in inspect.signature(function).parameters.values())
    )
    return compiled(signature, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)(function)


# Products and sums of small matrices that are already in the cache, where BLAS spends its time packing.
#
# Every matrix but `a` has contiguous rows whose length is a multiple of `LANES`.


@kernel
def matmul(a: Matrix, b: Matrix, start: Matrix, out: Matrix) -> None:
    """out = start + a @ b. `start` may be `out`, or one row that serves for all."""
    rows, depth = a.shape
    columns, last, step = out.shape[1], rows - 1, int(len(start) > 1)
    # Four rows by two vectors stay in registers. Rows past the end repeat the last one.
    for j in range(0, columns - LANES, 2 * LANES):
        k = j + LANES
        for p in range(0, rows, 4):
            q, r, s = min(p + 1, last), min(p + 2, last), min(p + 3, last)
            pj = qj = rj = sj = pk = qk = rk = sk = splat(0.0)
            for i in range(depth):
                b_j, b_k = load(b, (i, j)), load(b, (i, k))
                a_p, a_q, a_r, a_s = item(a, (p, i)), item(a, (q, i)), item(a, (r, i)), item(a, (s, i))
                pj, qj, rj, sj = pj + a_p * b_j, qj + a_q * b_j, rj + a_r * b_j, sj + a_s * b_j
                pk, qk, rk, sk = pk + a_p * b_k, qk + a_q * b_k, rk + a_r * b_k, sk + a_s * b_k
            pj, pk = pj + load(start, (p * step, j)), pk + load(start, (p * step, k))
            qj, qk = qj + load(start, (q * step, j)), qk + load(start, (q * step, k))
            rj, rk = rj + load(start, (r * step, j)), rk + load(start, (r * step, k))
            sj, sk = sj + load(start, (s * step, j)), sk + load(start, (s * step, k))
            store(out, (p, j), pj), store(out, (q, j), qj), store(out, (r, j), rj), store(out, (s, j), sj)
            store(out, (p, k), pk), store(out, (q, k), qk), store(out, (r, k), rk), store(out, (s, k), sk)
    if columns % (2 * LANES):
        j = columns - LANES
        for p in range(0, rows, 4):
            q, r, s = min(p + 1, last), min(p + 2, last), min(p + 3, last)
            pj = qj = rj = sj = splat(0.0)
            for i in range(depth):
                b_j = load(b, (i, j))
                pj, qj = pj + item(a, (p, i)) * b_j, qj + item(a, (q, i)) * b_j
                rj, sj = rj + item(a, (r, i)) * b_j, sj + item(a, (s, i)) * b_j
            pj, qj = pj + load(start, (p * step, j)), qj + load(start, (q * step, j))
            rj, sj = rj + load(start, (r * step, j)), sj + load(start, (s * step, j))
            store(out, (p, j), pj), store(out, (q, j), qj), store(out, (r, j), rj), store(out, (s, j), sj)


@kernel
def add(a: Matrix, b: Matrix, out: Matrix) -> None:
    """out = a + b. Either may be `out`, and `b` may be one row that serves for all."""
    step = int(len(b) > 1)
    for i in range(len(out)):
        for c in range(0, out.shape[1], LANES):
            store(out, (i, c), load(a, (i, c)) + load(b, (i * step, c)))


@kernel
def add_rows(rows: Matrix, out: Matrix) -> None:
    """Adds the sum of `rows` to the one row of `out`."""
    for c in range(0, rows.shape[1], LANES):
        total = splat(0.0)
        for i in range(len(rows)):
            total = total + load(rows, (i, c))
        store(out, (0, c), load(out, (0, c)) + total)


@kernel
def clear(out: Matrix) -> None:
    for i in range(len(out)):
        for c in range(0, out.shape[1], LANES):
            store(out, (i, c), splat(0.0))

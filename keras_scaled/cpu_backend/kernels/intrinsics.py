"""LLVM intrinsics that Numba lacks: SIMD vectors, raw pointers, atomics and C calls.

A vector holds the lanes of one or more planes. LLVM splits it across as many registers as needed,
so the same source compiles for AVX2 and AVX-512.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from keras_scaled.cpu_backend.instructions import LANES

Vector = Any
Pointer = Any
Record = Any

_OPTIONS: Any = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel = njit(**_OPTIONS)
inline = njit(forceinline=True, **_OPTIONS)

_FMA = ("contract",)  # Allow fused multiply-add, but no reassociation.
_I32, _I64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _WORDS = types.CPointer(types.float32), types.CPointer(types.int64)


class _VectorType(types.Type):
    def __init__(self, planes: int) -> None:
        super().__init__(f"lanes{planes}")
        self.planes, self.llvm = planes, ir.VectorType(_FLOAT, planes * LANES)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: _VectorType) -> None:
        super().__init__(manager, value_type, value_type.llvm)


_VECTOR = _VectorType(1)


def _define(result: Any, *arg_types: Any) -> Callable[..., Any]:
    """Return a decorator that turns `emit(builder, *values)` into a Numba intrinsic.

    An argument type of None accepts any type, and a `result` of None is the first argument's type.
    There is one lambda per arity because Numba inspects the signature.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def resolve(*actual_types: Any) -> Any:
            args = [x or actual for x, actual in zip(arg_types, actual_types, strict=True)]
            return (result or args[0])(*args), lambda _, builder, __, xs: emit(builder, *xs)

        return intrinsic(
            (
                lambda _: resolve(),
                lambda _, a: resolve(a),
                lambda _, a, b: resolve(a, b),
                lambda _, a, b, c: resolve(a, b, c),
                lambda _, a, b, c, d: resolve(a, b, c, d),
            )[len(arg_types)]
        )

    return define


def _emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _make_i32s(numbers: Any) -> Any:
    numbers = list(numbers)
    return ir.VectorType(_I32, len(numbers))(numbers)


def _broadcast(builder: Any, value: Any, count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _I32(0))
    return builder.shuffle_vector(vector, vector, _make_i32s([0] * count))


def _cast_to_vector(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, _VECTOR.llvm.as_pointer())


def _make_mask(builder: Any, start: Any, stop: Any) -> Any:
    """Emit a mask of the lanes in `[start, stop)`."""
    start, stop = (_broadcast(builder, builder.trunc(x, _I32), LANES) for x in (start, stop))
    lanes = _make_i32s(range(LANES))
    from_start = builder.icmp_signed(">=", lanes, start)
    return builder.and_(from_start, builder.icmp_signed("<", lanes, stop))


def make_simd(plane_count: int) -> tuple[Any, Any, Any]:
    """Return `splat`, `load` and `store` intrinsics for vectors of `plane_count` planes.

    In `load(pointer, stride)` and `store(pointer, stride, vector)`, planes are `stride` floats
    apart.
    """
    # LLVM passes a vector whose length is not a power of two between basic blocks as scalars, which
    # makes a loop many times slower. A padding plane is never stored, so it is optimized away.
    vector_type = _VectorType(1 << (plane_count - 1).bit_length())
    count = vector_type.planes * LANES

    def get_pointers(builder: Any, pointer: Any, stride: Any) -> list[Any]:
        offsets = (builder.mul(stride, _I64(plane)) for plane in range(plane_count))
        return [_cast_to_vector(builder, builder.gep(pointer, [distance])) for distance in offsets]

    def load(builder: Any, pointer: Any, stride: Any) -> Any:
        vector = vector_type.llvm(None)
        for plane, plane_pointer in enumerate(get_pointers(builder, pointer, stride)):
            part = builder.load(plane_pointer, align=4)
            part = builder.shuffle_vector(part, part, _make_i32s(i % LANES for i in range(count)))
            indices = (i + count * (i // LANES == plane) for i in range(count))
            vector = builder.shuffle_vector(vector, part, _make_i32s(indices))
        return vector

    def store(builder: Any, pointer: Any, stride: Any, vector: Any) -> None:
        for plane, plane_pointer in enumerate(get_pointers(builder, pointer, stride)):
            indices = _make_i32s(range(plane * LANES, (plane + 1) * LANES))
            builder.store(builder.shuffle_vector(vector, vector, indices), plane_pointer, align=4)

    return (
        _define(vector_type, types.float32)(lambda builder, x: _broadcast(builder, x, count)),
        _define(vector_type, _FLOATS, types.int64)(load),
        _define(types.none, _FLOATS, types.int64, vector_type)(store),
    )


splat, _load, _store = make_simd(1)


@inline
def load(pointer: Pointer) -> Vector:
    return _load(pointer, 0)


@inline
def store(pointer: Pointer, vector: Vector) -> None:
    _store(pointer, 0, vector)


@_define(_VECTOR, _FLOATS, types.int64, types.int64)
def _load_masked(builder: Any, pointer: Any, start: Any, stop: Any) -> Any:
    args = _I32(4), _make_mask(builder, start, stop), _VECTOR.llvm(None)
    name = f"llvm.masked.load.v{LANES}f32.p0"
    return _emit_call(builder, name, _VECTOR.llvm, _cast_to_vector(builder, pointer), *args)


@_define(types.none, _FLOATS, types.int64, types.int64, _VECTOR)
def _store_masked(builder: Any, pointer: Any, start: Any, stop: Any, vector: Any) -> None:
    args = _cast_to_vector(builder, pointer), _I32(4), _make_mask(builder, start, stop)
    _emit_call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), vector, *args)


@inline
def load_lanes(pointer: Pointer, start: int, stop: int) -> Vector:
    """Load lanes `[start, stop)`. The others are zero, and their memory is not accessed."""
    return load(pointer) if start <= 0 and stop >= LANES else _load_masked(pointer, start, stop)


@inline
def store_lanes(pointer: Pointer, start: int, stop: int, vector: Vector) -> None:
    if start <= 0 and stop >= LANES:
        store(pointer, vector)
    else:
        _store_masked(pointer, start, stop, vector)


def _overload(function: Any, arg_types: tuple[type, type], emit: Callable[..., Any]) -> None:
    """Overload the operator `function` for operands of `arg_types`."""
    apply = _define(None, None, types.int64 if arg_types[1] is types.Integer else None)(emit)

    @overload(function, jit_options={"forceinline": True})
    def _(x: Any, y: Any) -> Any:
        def implementation(x: Any, y: Any) -> Any:
            return apply(x, y)

        return implementation if all(map(isinstance, (x, y), arg_types)) else None


for _name in ("add", "sub", "mul", "truediv"):
    _method = getattr(ir.IRBuilder, "f" + _name.removeprefix("true"))
    for _function in (getattr(operator, _name), getattr(operator, "i" + _name)):
        _overload(_function, (_VectorType, _VectorType), lambda *xs, m=_method: m(*xs, flags=_FMA))
for _function in (operator.add, operator.iadd):
    _overload(_function, (types.CPointer, types.Integer), lambda builder, p, i: builder.gep(p, [i]))


@_define(None, None, None, None, None)
def select_less(builder: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    """Select `then` in lanes where `x < y`, else `otherwise`. The comparison is false for NaN."""
    return builder.select(builder.fcmp_ordered("<", x, y), then, otherwise)


@_define(None, None, None, None, None)
def select_equal(builder: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    """Select `then` in lanes where `x == y`, else `otherwise`. The comparison is false for NaN."""
    return builder.select(builder.fcmp_ordered("==", x, y), then, otherwise)


@_define(_VECTOR, _VECTOR)
def sqrt(builder: Any, x: Any) -> Any:
    return _emit_call(builder, f"llvm.sqrt.v{LANES}f32", x.type, x)


@_define(None, None)
def shift_to_exponent(builder: Any, x: Any) -> Any:
    """Shift the low bits of each lane into the float32 exponent field."""
    bits = builder.bitcast(x, ir.VectorType(_I32, x.type.count))
    return builder.bitcast(builder.shl(bits, _make_i32s([23] * x.type.count)), x.type)


def make_transform(matrix: np.ndarray) -> Any:
    """Return an intrinsic that writes `matrix @ source @ matrix.T` to `target`.

    It takes `(source, in_strides, target, out_strides)`. Both are square arrays of vectors, with a
    row stride and a column stride.
    """

    def combine(builder: Any, vectors: Any) -> list[Any]:
        sums = []
        for row in matrix:
            # Starting with a coefficient of 1 saves a multiplication.
            pairs = sorted(zip(row.tolist(), vectors, strict=True), key=lambda pair: pair[0] != 1)
            terms = [builder.fmul(_VECTOR.llvm([w] * LANES), x, flags=_FMA) for w, x in pairs if w]
            sums.append(reduce(partial(builder.fadd, flags=_FMA), terms))
        return sums

    def emit(builder: Any, source: Any, in_strides: Any, target: Any, out_strides: Any) -> None:
        def locate(start: Any, strides: Any, *indices: int) -> Any:
            for stride, index in zip(cgutils.unpack_tuple(builder, strides), indices, strict=True):
                start = builder.gep(start, [builder.mul(stride, _I64(index))])
            return _cast_to_vector(builder, start)

        side = range(matrix.shape[1])
        rows = [
            combine(
                builder, [builder.load(locate(source, in_strides, i, j), align=4) for j in side]
            )
            for i in side
        ]
        for j, column in enumerate(zip(*rows, strict=True)):
            for i, vector in enumerate(combine(builder, column)):
                builder.store(vector, locate(target, out_strides, i, j), align=4)

    pair = types.UniTuple(types.int64, 2)
    return _define(types.none, _FLOATS, pair, _FLOATS, pair)(emit)


@_define(types.none, _FLOATS)
def prefetch(builder: Any, pointer: Any) -> None:
    """Prefetch a cache line. `pointer` need not be valid."""
    _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))


def make_stack_allocator(count: int) -> Any:
    """Return an intrinsic that allocates `count` floats in its caller's stack frame."""

    def emit(builder: Any) -> Any:
        buffer = cgutils.alloca_once(builder, _FLOAT, count)
        buffer.align = 4 * LANES
        return buffer

    return _define(_FLOATS)(emit)


def _make_cast(result: Any, llvm: Any) -> Any:
    return _define(result, types.int64)(lambda builder, x: builder.inttoptr(x, llvm.as_pointer()))


as_floats, as_words = _make_cast(_FLOATS, _FLOAT), _make_cast(_WORDS, _I64)
get_address = _define(types.int64, None)(lambda builder, pointer: builder.ptrtoint(pointer, _I64))


@inline
def cast_to_words(pointer: Pointer) -> Pointer:
    return as_words(get_address(pointer))


@inline
def safe_range(start: int, stop: int, step: int) -> range:
    """Return a `range` without the check for `step == 0`, since kernels must not raise."""
    return range(start, stop, max(step, 1))


@inline
def safe_divmod(dividend: int, divisor: int) -> tuple[int, int]:
    """Return the quotient and remainder. Unlike `divmod`, this cannot raise."""
    return dividend // divisor, dividend % divisor


def make_dtype(fields: Any) -> np.dtype:
    """Return the structured dtype of a named tuple from `instructions`."""
    hints = fields.__annotations__.items()
    return np.dtype([(name, "i8" if hint is int else make_dtype(hint)) for name, hint in hints])


def make_record_cast(fields: Any) -> Any:
    """Return an intrinsic that casts an address to a record of the named tuple `fields`."""
    dtype = make_dtype(fields)
    return _make_cast(from_dtype(dtype), ir.ArrayType(ir.IntType(8), dtype.itemsize))


@_define(types.int64, _WORDS)
def atomic_increment(builder: Any, counter: Any) -> Any:
    """Add 1 to `counter` and return its previous value."""
    return builder.atomic_rmw("add", counter, _I64(1), "acq_rel")


@_define(types.int64, _WORDS, types.int64)
def atomic_swap(builder: Any, pointer: Any, value: Any) -> Any:
    """Store `value` at `pointer` and return the previous value."""
    return builder.atomic_rmw("xchg", pointer, value, "acq_rel")


@_define(types.int64, _WORDS)
def atomic_load(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


def bind_symbol(name: str, count: int) -> tuple[Any, Any]:
    """Return two intrinsics: one calls the C function `name`, and one returns its address.

    The call takes a tuple of `count` integers or pointers. The symbol is resolved at load time.
    """
    signature = ir.FunctionType(_I64, [_I64] * count)
    if not binding.address_of_symbol(name):
        binding.add_symbol(name, 1)  # Numba links each function as it goes, though none runs here.

    def declare(builder: Any) -> Any:
        return cgutils.get_or_insert_function(builder.module, signature, name)

    def emit_call(builder: Any, values: Any) -> Any:
        return builder.call(declare(builder), cgutils.unpack_tuple(builder, values, count))

    arguments = types.UniTuple(types.int64, count) if count else types.Tuple(())
    return (
        _define(types.int64, arguments)(emit_call),
        _define(types.int64)(lambda builder: builder.ptrtoint(declare(builder), _I64)),
    )

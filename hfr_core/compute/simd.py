"""Explicit SIMD vectors for Numba kernels.

Numba's loop vectorizer cannot keep a descriptor or a tile of accumulators in registers across loops; these types can.
They compile to LLVM vectors of any width, which run on any CPU. No function here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

# The features of Numba's compilation target, which NUMBA_CPU_FEATURES can restrict.
CPU_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
LANES = 16 if "+avx512f" in CPU_FEATURES else 8

HAS_VNNI = "+avx512vnni" in CPU_FEATURES and LANES == 16
# One instruction multiplies four 8-bit values per 32-bit lane with VNNI, and two 16-bit values without.
ELEMENT_DTYPE = np.int8 if HAS_VNNI else np.int16
ELEMENTS_PER_LANE = 4 // ELEMENT_DTYPE().itemsize
# A tile of integer accumulators, TILE_ROWS by TILE_COLUMNS, occupies half the CPU's vector registers.
TILE_ROWS, TILE_VECTORS = LANES // 2, 2
TILE_COLUMNS = TILE_VECTORS * LANES

FLOAT, INT = ir.FloatType(), ir.IntType(32)
FASTMATH_FLAGS = ("contract", "reassoc", "nnan", "nsz")

kernel: Callable[..., Any] = njit(cache=True, nogil=True, error_model="numpy", fastmath=set(FASTMATH_FLAGS))
# Re-annotated because callers omit an intrinsic's first argument, which Numba's annotation does not express.
intrinsic: Callable[..., Any] = extending.intrinsic


@kernel
def allocate_aligned(length: int) -> np.ndarray:
    """Return an uninitialized float32 array aligned to 64 bytes, so that no vector load crosses a cache line."""
    memory = np.empty(length + 16, np.float32)
    offset = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[offset : offset + length]


class Floats(types.Type):
    """The Numba type of a vector of `width` float32 values."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"float32x{width}")


@register_model(Floats)
class _FloatsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, floats: Floats) -> None:
        super().__init__(manager, floats, ir.VectorType(FLOAT, floats.width))


def emit_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, target: Any) -> Any:
    """Emit the address of element `offset` of a contiguous array, as a pointer to `target`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), target.as_pointer())


def emit_shuffle(builder: Any, lanes: Any, first: Any, second: Any = None) -> Any:
    """Emit a vector of the given `lanes` of `first`, or of `first` concatenated with `second`."""
    mask = ir.Constant(ir.VectorType(INT, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, first if second is None else second, mask)


def emit_splat(builder: Any, scalar: Any, width: int) -> Any:
    """Emit a vector with `scalar` in each of `width` lanes."""
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, INT(0))
    return emit_shuffle(builder, [0] * width, single)


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any, **options: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **options)


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, offset: Any, width: Any) -> Any:
    """Return `array.flat[offset : offset + width]` as a vector. `width` must be a compile-time constant."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(FLOAT, width.literal_value)
        return builder.load(emit_pointer(context, builder, array, arguments[0], arguments[1], vector), align=4)

    return Floats(width.literal_value)(array, types.intp, width), generate_code


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` at `array.flat[offset]`. If `array` is uint8, the values are truncated."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        value = arguments[2]
        if array.dtype == types.uint8:
            integers = builder.fptosi(value, ir.VectorType(INT, vector.width))
            value = builder.trunc(integers, ir.VectorType(ir.IntType(8), vector.width))
        builder.store(value, emit_pointer(context, builder, array, arguments[0], arguments[1], value.type), align=1)

    return types.none(array, types.intp, vector), generate_code


@intrinsic
def concatenate_vectors(_: Any, first: Any, second: Any) -> Any:
    """Return the concatenation of two vectors of equal width."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_shuffle(builder, range(2 * first.width), *arguments)

    return Floats(2 * first.width)(first, first), generate_code


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{vector.width}f32"
        return emit_call(builder, name, FLOAT, FLOAT(0), arguments[0], fastmath=FASTMATH_FLAGS)

    return types.float32(vector), generate_code


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_call(
            builder, f"llvm.vector.reduce.fmax.v{vector.width}f32", FLOAT, arguments[0], fastmath=FASTMATH_FLAGS
        )

    return types.float32(vector), generate_code


def emit_dot_product(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Emit `sums` plus, in each 32-bit lane, the dot product of the ELEMENTS_PER_LANE values of both operands."""
    if HAS_VNNI:
        byte_vectors = [builder.bitcast(operand, ir.VectorType(ir.IntType(8), 64)) for operand in (unsigned, signed)]
        return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, *byte_vectors)
    # LLVM turns this into pmaddwd on x86, and into widening multiplies elsewhere.
    int16_vector, int32_vector = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(INT, 2 * LANES)
    products = builder.mul(
        *(builder.sext(builder.bitcast(operand, int16_vector), int32_vector) for operand in (unsigned, signed))
    )
    even, odd = (emit_shuffle(builder, range(parity, 2 * LANES, 2), products) for parity in (0, 1))
    return builder.add(sums, builder.add(even, odd))


def _register_elementwise(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Overload the binary `function` for a vector and a vector or scalar. `emit` generates the instruction."""

    @intrinsic
    def apply_elementwise(_: Any, left: Any, right: Any) -> Any:
        is_scalar = not isinstance(right, Floats)

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            a, b = arguments
            return emit(builder, a, emit_splat(builder, b, left.width) if is_scalar else b)

        return left(left, types.float32 if is_scalar else left), generate_code

    overload(function)(lambda a, b: (lambda a, b: apply_elementwise(a, b)) if isinstance(a, Floats) else None)


_register_elementwise(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=FASTMATH_FLAGS))
_register_elementwise(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=FASTMATH_FLAGS))
_register_elementwise(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))

"""The Numba kernels of the index. quantization.py derives the mathematics and defines the symbols."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from hfr_core.compute.simd import (
    ELEMENTS_PER_LANE,
    FLOAT,
    INT,
    LANES,
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_VECTORS,
    allocate_aligned,
    emit_dot_product,
    emit_pointer,
    emit_splat,
    intrinsic,
    kernel,
    load_vector,
    reduce_max,
    store_vector,
)

CODE_MIDPOINT = 8  # a four-bit code c ranges from 0 to 15, and m = c - 8


@kernel
def quantize_rows(
    points: np.ndarray, center: np.ndarray, scale: np.ndarray, dither: np.ndarray, planes: np.ndarray, terms: np.ndarray
) -> float:
    """Quantize each row of `points`, and return the largest norm |m|.

    The coarse codes go to `planes[0]`, the fine codes to `planes[1]`, and the step s to `terms[:, 0]`.
    """
    length, half, max_squared_norm = points.shape[1], planes.shape[2], 0
    standardized, codes = np.empty(length, np.float32), np.zeros(2 * half, np.int32)
    # Without the sign bit, these sort like the floats, and the loop vectorizes.
    magnitudes = standardized.view(np.int32)
    for row in range(len(points)):
        max_magnitude = squared_norm = 0
        for index in range(length):
            standardized[index] = (points[row, index] - center[index]) * scale[index]
        for index in range(length):
            max_magnitude = max(max_magnitude, magnitudes[index] & 0x7FFFFFFF)
        terms[row, 0] = max(np.int32(max_magnitude).view(np.float32), np.float32(1e-30)) / np.float32(7.499)
        inverse = np.float32(1) / terms[row, 0]
        for index in range(length):
            codes[index] = np.int32(np.float32(16) * (standardized[index] * inverse + dither[index] + np.float32(0.5)))
            squared_norm += ((codes[index] >> 4) - CODE_MIDPOINT) ** 2
        for index in range(half):
            planes[0, row, index] = codes[index] >> 4 | codes[half + index] & 0xF0
            planes[1, row, index] = codes[index] & 0x0F | codes[half + index] << 4
        max_squared_norm = max(max_squared_norm, squared_norm)
    return np.sqrt(max_squared_norm)


@kernel
def compute_error_products(fine: np.ndarray, rows: np.ndarray, probe: np.ndarray) -> np.ndarray:
    """Return q.e for each of `rows`, in units of the row's step s, from the `fine` codes."""
    half, midpoint = fine.shape[1], np.float32(7.5)
    low, high, products = probe[:half], probe[half:], np.empty(len(rows), np.float32)
    for index, row in enumerate(rows):
        product = np.float32(0)
        for column in range(half):
            byte = np.int32(fine[row, column])
            product += low[column] * (np.float32(byte & 15) - midpoint) + high[column] * (
                np.float32(byte >> 4) - midpoint
            )
        products[index] = product / 16
    return products


@kernel
def scan_blocks(
    codes: np.ndarray,
    terms: np.ndarray,
    subject_numbers: np.ndarray,
    is_excluded: np.ndarray,
    start_block: int,
    end_block: int,
    probes: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Scan blocks [`start_block`, `end_block`), and keep each probe's top `bounds` and `rows` in a min-heap."""
    sums, lanes = allocate_aligned(TILE_ROWS * TILE_COLUMNS), allocate_aligned(TILE_COLUMNS)
    group_count, term_count = codes.shape[1], terms.shape[1]
    for block in range(start_block, end_block):
        for start in range(0, len(weights), TILE_ROWS):
            probe_count = min(TILE_ROWS, len(weights) - start)
            if probe_count == 1:
                _store_dot_products(
                    sums, codes, block * group_count * TILE_COLUMNS, probes, start * probes.shape[1], group_count, 1
                )
            else:
                _store_dot_products(
                    sums,
                    codes,
                    block * group_count * TILE_COLUMNS,
                    probes,
                    start * probes.shape[1],
                    group_count,
                    TILE_ROWS,
                )
            for probe in range(start, start + probe_count):
                products = (
                    load_vector(sums, (probe - start) * TILE_COLUMNS, TILE_COLUMNS) * weights[probe, 0]
                    + weights[probe, 1]
                )
                bound = (
                    products * load_vector(terms, block * term_count * TILE_COLUMNS, TILE_COLUMNS) + weights[probe, 2]
                )
                for term in range(1, term_count):
                    bound = (
                        bound
                        + load_vector(terms, (block * term_count + term) * TILE_COLUMNS, TILE_COLUMNS)
                        * weights[probe, term + 2]
                    )
                if reduce_max(bound) > bounds[probe, 0]:
                    store_vector(lanes, 0, bound)
                    for lane in range(TILE_COLUMNS):
                        row = block * TILE_COLUMNS + lane
                        if lanes[lane] > bounds[probe, 0] and not is_excluded[subject_numbers[row]]:
                            _replace_heap_minimum(bounds, rows, probe, lanes[lane], row)


@kernel
def _replace_heap_minimum(bounds: np.ndarray, rows: np.ndarray, probe: int, bound: float, row: int) -> None:
    """Replace the root of the min-heap `bounds[probe]` with `bound`, and sift it down."""
    index, child = 0, 1
    while child < bounds.shape[1]:
        child += child + 1 < bounds.shape[1] and bounds[probe, child + 1] < bounds[probe, child]
        if bounds[probe, child] >= bound:
            break
        bounds[probe, index], rows[probe, index] = bounds[probe, child], rows[probe, child]
        index, child = child, 2 * child + 1
    bounds[probe, index], rows[probe, index] = bound, row


@intrinsic(prefer_literal=True)
def _store_dot_products(
    _: Any, sums: Any, codes: Any, block: Any, probes: Any, probe: Any, group_count: Any, count: Any
) -> Any:
    """Store in `sums`, as floats, the dot products of one block's rows with `count` probes.

    `block` and `probe` are flat offsets into `codes` and `probes`. `count` must be a compile-time constant.
    """
    vector, octets = ir.VectorType(INT, LANES), ir.VectorType(ir.IntType(8), ELEMENTS_PER_LANE * LANES)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, _, block, _, probe, group_count, _ = arguments

        def emit_address(array: int, target: Any, start: Any, *strides: tuple[Any, int]) -> Any:
            for index, stride in strides:
                start = builder.add(start, builder.mul(index, index.type(stride)))
            return emit_pointer(context, builder, signature.args[array], arguments[array], start, target)

        def emit_nibbles(packed: Any, half: int) -> Any:
            wide = builder.zext(packed, ir.VectorType(ir.IntType(32 // ELEMENTS_PER_LANE), ELEMENTS_PER_LANE * LANES))
            return builder.bitcast(builder.and_(builder.lshr(wide, wide.type(4 * half)), wide.type(15)), vector)

        one, rows = group_count.type(1), range(count.literal_value)
        accumulators = [[cgutils.alloca_once_value(builder, vector(None)) for _ in range(TILE_VECTORS)] for _ in rows]
        with cgutils.for_range(builder, group_count) as loop:
            pointers = (
                emit_address(1, octets, block, (loop.index, TILE_COLUMNS), (one, column * LANES))
                for column in range(TILE_VECTORS)
            )
            packed = [builder.load(pointer, align=1) for pointer in pointers]
            for half in (0, 1):
                templates = [emit_nibbles(loaded, half) for loaded in packed]
                for row in rows:
                    pointer = emit_address(
                        3,
                        INT,
                        probe,
                        (group_count, (2 * row + half) * ELEMENTS_PER_LANE),
                        (loop.index, ELEMENTS_PER_LANE),
                    )
                    group = emit_splat(builder, builder.load(pointer, align=1), LANES)
                    for accumulator, template in zip(accumulators[row], templates, strict=True):
                        builder.store(
                            emit_dot_product(builder, builder.load(accumulator), template, group), accumulator
                        )
        for index, accumulator in enumerate(accumulator for row in accumulators for accumulator in row):
            floats = builder.sitofp(builder.load(accumulator), ir.VectorType(FLOAT, LANES))
            builder.store(floats, emit_address(0, floats.type, group_count.type(index * LANES)), align=4)

    return types.none(sums, codes, types.intp, probes, types.intp, types.intp, count), generate_code

"""Exact nearest-word search on the CPU, in integer arithmetic.

Words are uint8 like descriptors. With w' = w - 128, which fits a signed byte,
|x - w|^2 = |w|^2 - 2 x.w' + (terms in x alone), so the search is one uint8 by int8 product.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from hfr_core.compute.simd import (
    ELEMENT_DTYPE,
    ELEMENTS_PER_LANE,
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
)
from hfr_core.config.schema import DESCRIPTOR_LENGTH

MAX_DISTANCE = np.int32(2**30)  # exceeds every real distance; marks padding words


def find_nearest_words(descriptors: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Return the uint16 index of the nearest of the (n, 128) uint8 `words` for each of (..., 128) uint8 `descriptors`.

    Ties go to the lowest index.
    """
    block_count = -(-len(words) // TILE_COLUMNS)
    signed = np.zeros((block_count * TILE_COLUMNS, DESCRIPTOR_LENGTH), ELEMENT_DTYPE)
    signed[: len(words)] = words.astype(np.int16) - 128
    squared_norms = np.full(block_count * TILE_COLUMNS, MAX_DISTANCE)
    squared_norms[: len(words)] = np.einsum("ij,ij->i", words, words, dtype=np.int32)
    # The layout (block, group of dimensions, word) is the order in which a tile reads them.
    packed = signed.view(np.int32).reshape(block_count, TILE_COLUMNS, -1).transpose(0, 2, 1)
    nearest = np.empty(descriptors.shape[:-1], np.uint16)
    flat = np.ascontiguousarray(descriptors).reshape(-1, DESCRIPTOR_LENGTH).view()
    flat.flags.writeable = False  # so that Numba compiles one specialization for read-only and writable input
    _search_words(flat, packed, squared_norms, nearest.reshape(-1))
    return nearest


@kernel
def _search_words(descriptors: np.ndarray, words: np.ndarray, squared_norms: np.ndarray, nearest: np.ndarray) -> None:
    packed = allocate_aligned(words.size).view(np.int32)
    for index, value in enumerate(words.flat):
        packed[index] = value
    rows = np.zeros(TILE_ROWS * DESCRIPTOR_LENGTH, ELEMENT_DTYPE)
    # For each row and vector lane: the minimum distance so far, and the index of the first word in that vector.
    best = allocate_aligned(2 * TILE_ROWS * LANES).view(np.int32).reshape(2, TILE_ROWS, LANES)
    for start in range(0, len(descriptors), TILE_ROWS):
        row_count = min(TILE_ROWS, len(descriptors) - start)
        source = descriptors[start : start + row_count].ravel()
        for index in range(len(source)):
            rows[index] = source[index]
        best[0] = MAX_DISTANCE
        for first_word in range(0, len(squared_norms), TILE_COLUMNS):
            _search_tile(rows, packed, squared_norms, best, first_word)
        for row in range(row_count):
            min_key = np.int64(MAX_DISTANCE) << 32  # the distance in the high half, the word index in the low half
            for lane in range(LANES):
                min_key = min(min_key, (np.int64(best[0, row, lane]) << 32) + best[1, row, lane] + lane)
            nearest[start + row] = min_key & 0xFFFF


@intrinsic
def _search_tile(_: Any, rows: Any, packed: Any, squared_norms: Any, best: Any, first_word: Any) -> Any:
    """Compare all `rows` with the TILE_COLUMNS words that start at index `first_word`, and update `best`."""
    vector = ir.VectorType(INT, LANES)
    group_count = DESCRIPTOR_LENGTH // ELEMENTS_PER_LANE

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        first_word = arguments[4]

        def emit_address(
            argument: int, offset: int, index: Any = first_word, stride: int = 0, target: Any = vector
        ) -> Any:
            """Emit a pointer to element `index * stride + offset` of the array in `arguments[argument]`."""
            element = builder.add(builder.mul(index, first_word.type(stride)), first_word.type(offset))
            return emit_pointer(context, builder, signature.args[argument], arguments[argument], element, target)

        accumulators = [
            [cgutils.alloca_once_value(builder, vector(None)) for _ in range(TILE_VECTORS)] for _ in range(TILE_ROWS)
        ]
        with cgutils.for_range(builder, first_word.type(group_count)) as loop:
            word_offset = builder.add(
                builder.mul(first_word, first_word.type(group_count)),
                builder.mul(loop.index, first_word.type(TILE_COLUMNS)),
            )
            words = [builder.load(emit_address(1, v * LANES, word_offset, 1), align=4) for v in range(TILE_VECTORS)]
            for row in range(TILE_ROWS):
                group = emit_splat(
                    builder,
                    builder.load(emit_address(0, row * DESCRIPTOR_LENGTH, loop.index, ELEMENTS_PER_LANE, INT), align=1),
                    LANES,
                )
                for pointer, word_vector in zip(accumulators[row], words, strict=True):
                    builder.store(emit_dot_product(builder, builder.load(pointer), group, word_vector), pointer)

        norm_vectors = [builder.load(emit_address(2, v * LANES, first_word, 1), align=4) for v in range(TILE_VECTORS)]
        base_indices = [
            emit_splat(builder, builder.add(builder.trunc(first_word, INT), INT(v * LANES)), LANES)
            for v in range(TILE_VECTORS)
        ]
        for row in range(TILE_ROWS):
            pointers = emit_address(3, row * LANES), emit_address(3, (TILE_ROWS + row) * LANES)
            min_distance, index = (builder.load(pointer, align=4) for pointer in pointers)
            for pointer, norm_vector, base_index in zip(accumulators[row], norm_vectors, base_indices, strict=True):
                product = builder.load(pointer)
                distance = builder.sub(norm_vector, builder.add(product, product))
                is_nearer = builder.icmp_signed("<", distance, min_distance)
                min_distance = builder.select(is_nearer, distance, min_distance)
                index = builder.select(is_nearer, base_index, index)
            for value, pointer in zip((min_distance, index), pointers, strict=True):
                builder.store(value, pointer, align=4)

    return types.none(rows, packed, squared_norms, best, types.intp), generate_code

"""Exact nearest-word search on a GPU: an int8 matrix product with a fused argmin. See `quantization`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hfr_core.config.schema import DESCRIPTOR_LENGTH

TILE_ROWS, TILE_WORDS = 128, 64
MAX_DISTANCE = 2**30  # exceeds every real distance; marks padding words


def find_nearest_words(descriptors: Tensor, words: Tensor) -> Tensor:
    """Return the int32 index of the nearest of the (n, 128) uint8 `words` for each of (..., 128) uint8 `descriptors`.

    Ties go to the lowest index.
    """
    padding = -len(words) % TILE_WORDS
    signed = torch.nn.functional.pad(words.int() - 128, (0, 0, 0, padding))
    squared_norms = signed.square().sum(1, dtype=torch.int32)
    squared_norms[len(words) :] = MAX_DISTANCE
    nearest = descriptors.new_empty(descriptors.shape[:-1], dtype=torch.int32)
    row_count = nearest.numel()
    nearest_word_kernel[(triton.cdiv(row_count, TILE_ROWS),)](
        descriptors.contiguous(),
        signed.to(torch.int8),
        squared_norms,
        nearest,
        row_count,
        len(squared_norms),
        TILE_ROWS,
        TILE_WORDS,
        DESCRIPTOR_LENGTH,
    )
    return nearest


@triton.jit
def nearest_word_kernel(
    descriptors: tl.tensor,
    words: tl.tensor,
    squared_norms: tl.tensor,
    nearest: tl.tensor,
    row_count: int,
    WORD_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    dimensions = tl.arange(0, LENGTH)
    tile = tl.load(descriptors + rows[:, None] * LENGTH + dimensions, mask=rows[:, None] < row_count, other=0)
    signed = (tile.to(tl.int32) - 128).to(tl.int8)
    min_distance = tl.full((TILE_ROWS,), 2**31 - 1, tl.int32)
    best_index = tl.zeros((TILE_ROWS,), tl.int32)
    for first_word in range(0, WORD_COUNT, TILE_WORDS):
        word_indices = first_word + tl.arange(0, TILE_WORDS)
        products = tl.dot(signed, tl.load(words + word_indices * LENGTH + dimensions[:, None]), out_dtype=tl.int32)
        distance, index = tl.min(tl.load(squared_norms + word_indices) - 2 * products, axis=1, return_indices=True)
        best_index = tl.where(distance < min_distance, first_word + index, best_index)
        min_distance = tl.minimum(distance, min_distance)
    tl.store(nearest + rows, best_index, mask=rows < row_count)

"""Visual word counts computed in torch, with no transfer to the host between the stages."""

import numpy as np
import torch
from torch import Tensor

from hfr_core.compute.devices import select_device
from hfr_core.config.schema import PhowSettings
from hfr_core.features.bovw.histograms import HistogramLayout
from hfr_core.features.bovw.phow.torch_backend import compute_descriptor_tensor


def count_words(crops: np.ndarray, phow: PhowSettings, words: np.ndarray, layout: HistogramLayout) -> np.ndarray:
    """Return the (faces, cells, words) counts of (faces, height, width) `crops`."""
    crop_tensor, word_tensor, cells = (torch.tensor(a, device=select_device()) for a in (crops, words, layout.cells))
    return count_words_on_device(crop_tensor, word_tensor, cells, layout.cell_count, phow).cpu().numpy()


def count_words_on_device(crops: Tensor, words: Tensor, cells: Tensor, cell_count: int, phow: PhowSettings) -> Tensor:
    """Like `count_words`, for tensors on one device. `cells` and `cell_count` come from a `HistogramLayout`."""
    word_indices = _quantize_descriptors(compute_descriptor_tensor(crops, phow), words)
    bin_indices = (cells * len(words) + word_indices[:, None]).flatten(1)
    counts = bin_indices.new_zeros((len(crops), cell_count * len(words)), dtype=torch.int32)
    return counts.scatter_add_(1, bin_indices, counts.new_ones(1).expand_as(bin_indices)).unflatten(1, (cell_count, -1))


def _quantize_descriptors(descriptors: Tensor, words: Tensor) -> Tensor:
    if descriptors.is_cuda:
        from hfr_core.features.bovw.quantization_triton import find_nearest_words

        return find_nearest_words(descriptors, words)
    # This is exact in float32, since every sum is an integer below 2^24.
    centers = words.float()
    squared_norms = centers.square().sum(1)
    return torch.stack([(squared_norms - 2 * face.float() @ centers.T).argmin(1) for face in descriptors])

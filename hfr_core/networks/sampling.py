"""Sampling pairs from a trained decoder. The seed and the index of a pair determine it."""

from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from hfr_core.config.schema import GeneratorSettings
from hfr_core.networks.dvg import Decoder
from hfr_core.networks.weights import build_with_weights
from hfr_core.storage.tensors import NamedArrays

BATCH_SIZES = {"cpu": 16, "cuda": 256}


def load_decoder(settings: GeneratorSettings, weights: NamedArrays) -> Decoder:
    return build_with_weights(lambda: Decoder(settings), weights)


def generate_noise(pair_indices: Iterable[int], seed: int, length: int) -> np.ndarray:
    """Return (pairs, length) standard normal noise, with one row for each of `pair_indices`."""
    # The trailing 1 separates these random streams from those of the training steps, which use [seed, step].
    return np.stack([np.random.default_rng([seed, i, 1]).standard_normal(length, np.float32) for i in pair_indices])


def sample_pairs(decoder: Decoder, count: int, seed: int) -> Iterator[Tensor]:
    """Yield the first `count` pairs in (pairs, 2, size, size, 3) uint8 batches on the decoder's device."""
    device = decoder.head.weight.device
    for indices in batched(range(count), BATCH_SIZES[device.type]):
        noise = generate_noise(indices, seed, decoder.noise_length)
        with torch.no_grad():
            pairs = decoder(decoder.compute_codes(torch.tensor(noise, device=device)))
        yield (pairs * 255).round().byte().unflatten(1, (2, 3)).permute(0, 1, 3, 4, 2)

"""Inputs and references that the in-process and subprocess tests of the kernels share."""

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch.nn.functional import instance_norm, leaky_relu

SHAPES = [(2, 8, 4, 4), (3, 24, 18, 10), (1, 96, 32, 32)]


def apply_reference_activation(x):
    return leaky_relu(instance_norm(x, eps=1e-3), 0.2)


def create_random_input(*shape, device="cpu"):
    return (torch.randn(shape, device=device) + 0.5).requires_grad_()


def assert_values_and_gradients_close(actual, expected, inputs):
    """Assert that the values match, and also the gradients with respect to each of `inputs`."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    grad_output = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, inputs, grad_output) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def generate_search_cases():
    """Yield (descriptors, words, expected indices) that cover partial tiles, extreme byte values and ties."""
    rng = np.random.default_rng(0)
    for row_count, word_count in [(1, 2), (7, 33), (301, 600), (130, 2049)]:
        for levels in (np.arange(256), np.array([0, 255]), np.array([0, 1])):
            descriptors, words = (rng.choice(levels, (n, 128)).astype(np.uint8) for n in (row_count, word_count))
            descriptors[0], words[0], words[-1] = 255, 0, words[word_count // 2]
            yield descriptors, words, cdist(descriptors, words, "sqeuclidean").argmin(axis=1)

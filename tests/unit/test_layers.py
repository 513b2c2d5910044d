"""The optimized layers against torch's standard ones, and the networks against their published sizes."""

import pytest
import torch
from torch.nn.functional import interpolate

from hfr_core.config.schema import GeneratorSettings
from hfr_core.networks.dvg import Decoder, Discriminator, Encoder
from hfr_core.networks.layers import ResidualBlock, apply_norm_activation
from tests.support.kernels import (
    SHAPES,
    apply_reference_activation,
    assert_values_and_gradients_close,
    create_random_input,
)


@pytest.mark.parametrize("shape", SHAPES)
def test_norm_activation_matches_instance_norm_and_leaky_relu(shape, device):
    torch.manual_seed(0)
    x, shortcut = create_random_input(*shape, device=device), create_random_input(*shape, device=device)
    half_size_shortcut = create_random_input(*shape[:2], shape[2] // 2, shape[3] // 2, device=device)
    assert_values_and_gradients_close(apply_norm_activation(x), apply_reference_activation(x), [x])
    assert_values_and_gradients_close(
        apply_norm_activation(x, shortcut), apply_reference_activation(x + shortcut), [x, shortcut]
    )
    assert_values_and_gradients_close(
        apply_norm_activation(x, half_size_shortcut),
        apply_reference_activation(x + interpolate(half_size_shortcut, scale_factor=2)),
        [x, half_size_shortcut],
    )


@pytest.mark.parametrize(("out_channels", "upsample"), [(8, False), (8, True), (5, False), (5, True)])
def test_residual_block_matches_reference(out_channels, upsample):
    torch.manual_seed(0)
    block, x = ResidualBlock(8, out_channels, upsample), create_random_input(2, 8, 6, 5)
    upsampled = interpolate(x, scale_factor=2) if upsample else x
    assert_values_and_gradients_close(
        block(x),
        apply_reference_activation(
            block.second(apply_reference_activation(block.first(upsampled))) + block.shortcut(upsampled)
        ),
        [x, *block.parameters()],
    )


def test_fitted_prior_matches_code_moments_and_repeats_noise():
    decoder = Decoder(GeneratorSettings(size=64, width=1 / 16, latent=2))
    shared = torch.tensor([[1.0, 0], [3, 2], [5, 7]])
    decoder.fit_prior(torch.cat([shared + 1, shared - 1], dim=1))
    center, spread = decoder.compute_codes(torch.zeros(1, 2)), decoder.compute_codes(torch.eye(2))
    torch.testing.assert_close(center, torch.full((1, 4), 3.0))
    torch.testing.assert_close((spread - center).T @ (spread - center), torch.tensor([[4.0, 7], [7, 13]]).repeat(2, 2))


def test_parameter_counts_match_published_networks():
    with torch.device("meta"):
        networks = Encoder(GeneratorSettings()), Decoder(GeneratorSettings())
    assert [sum(p.numel() for p in network.parameters()) for network in networks] == [11_692_640, 18_838_918]


@pytest.mark.parametrize("size", [64, 128, 256])
def test_networks_support_each_image_size(size):
    settings = GeneratorSettings(size=size, width=1 / 16, latent=5)
    means, log_variances = Encoder(settings)(torch.rand(2, 3, size, size))
    pairs = Decoder(settings)(torch.cat([means, log_variances], dim=1))
    assert (means.shape, pairs.shape) == ((2, 5), (2, 6, size, size))
    assert 0 <= pairs.min() < pairs.max() <= 1
    assert Discriminator(settings)(pairs).shape == (2, (size // 8) ** 2)
    assert Discriminator(settings.model_copy(update={"method": "cogan"}))(pairs).shape == (2, 2)

"""DVG's encoder, joint decoder and discriminator, at 64, 128 or 256 pixels and any width multiplier."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from hfr_core.config.schema import GeneratorSettings
from hfr_core.networks.layers import NEGATIVE_SLOPE, ResidualBlock, apply_norm_activation, convolve_image, pool_2x2

BOTTLENECK_SIZE = 4  # side of the innermost feature map, in pixels
BASE_CHANNELS = (32, 64, 128, 256, 512, 512, 512, 512)  # per resolution level, at `width` 1


class Encoder(nn.Module):
    """Encodes `image_count` RGB images, stacked along the channels, into `settings.latent` dimensions each."""

    def __init__(self, settings: GeneratorSettings, image_count: int = 1) -> None:
        super().__init__()
        channels = _scale_channels(BASE_CHANNELS[: _count_downsamplings(settings) + 1], settings)
        self.stem = nn.Conv2d(3 * image_count, channels[0], 5, padding=2, bias=False)
        self.blocks = nn.ModuleList(ResidualBlock(*in_out) for in_out in pairwise(channels))
        self.head = nn.Linear(channels[-1] * BOTTLENECK_SIZE**2, 2 * image_count * settings.latent)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return the posterior's means and log-variances, each (batch, image_count * latent)."""
        x = apply_norm_activation(convolve_image(x, self.stem.weight))
        for block in self.blocks:
            x = block(pool_2x2(x))
        return self.head(x.flatten(1)).float().chunk(2, dim=1)


class Decoder(nn.Module):
    """Decodes a latent code into a probe image and a photo. Submodule and buffer names are safetensors keys."""

    centre: Tensor  # mean of the prior
    spread: Tensor  # symmetric square root of the prior's covariance

    def __init__(self, settings: GeneratorSettings) -> None:
        super().__init__()
        self.noise_repeats = 2 if settings.method == "dvg" else 1
        self.noise_length = 2 * settings.latent // self.noise_repeats
        channels = _scale_channels(BASE_CHANNELS[1 : _count_downsamplings(settings) + 2][::-1], settings)
        self.stem = nn.Linear(2 * settings.latent, channels[0] * BOTTLENECK_SIZE**2)
        self.register_buffer("centre", torch.zeros(self.noise_length))
        self.register_buffer("spread", torch.eye(self.noise_length))
        self.blocks = nn.Sequential(
            ResidualBlock(channels[0], channels[0]),
            *(ResidualBlock(*in_out, upsample=True) for in_out in pairwise(channels)),
            ResidualBlock(channels[-1], channels[-1]),
        )
        self.head = nn.Conv2d(channels[-1], 6, 5, padding=2)

    def forward(self, codes: Tensor) -> Tensor:
        """Map (pairs, 2 * latent) codes to (pairs, 6, size, size) in [0, 1]: the probe's RGB, then the photo's."""
        x = self.stem(codes).relu().unflatten(1, (-1, BOTTLENECK_SIZE, BOTTLENECK_SIZE))
        return self.head(self.blocks(x.contiguous(memory_format=torch.channels_last))).float().sigmoid()

    def compute_codes(self, noise: Tensor) -> Tensor:
        """Map standard normal `noise` to codes from the prior. DVG repeats one vector in both halves of a code."""
        return (self.centre + noise @ self.spread).repeat(1, self.noise_repeats)

    def fit_prior(self, codes: Tensor) -> None:
        """Set the prior to the mean and covariance of `codes`, which are far from standard after a short run."""
        shared_codes = codes.unflatten(1, (self.noise_repeats, -1)).mean(1)
        eigenvalues, eigenvectors = torch.linalg.eigh(shared_codes.T.cov().reshape(self.spread.shape))
        self.centre.copy_(shared_codes.mean(0))
        self.spread.copy_(eigenvectors * eigenvalues.clamp(min=0).sqrt() @ eigenvectors.T)


class Discriminator(nn.Module):
    """For DVG, a PatchGAN on the stacked pair. For CoGAN, two whole-image critics that share all but the stem."""

    def __init__(self, settings: GeneratorSettings) -> None:
        super().__init__()
        is_coupled = settings.method == "cogan"
        depth, stem_count = (_count_downsamplings(settings), 2) if is_coupled else (3, 1)
        channels = _scale_channels(BASE_CHANNELS[1 : 1 + depth], settings)
        self.stems = nn.ModuleList(nn.Conv2d(6 // stem_count, channels[0], 4, 2, 1) for _ in range(stem_count))
        self.layers = nn.ModuleList(nn.Conv2d(*in_out, 4, 2, 1, bias=False) for in_out in pairwise(channels))
        kernel_size, padding = (BOTTLENECK_SIZE, 0) if is_coupled else (3, 1)
        self.head = nn.Conv2d(channels[-1], 1, kernel_size, padding=padding)

    def forward(self, pairs: Tensor) -> Tensor:
        """Return (pairs, outputs) scores, whose target is 1 for real pairs and 0 for generated ones."""
        inputs = (2 * pairs - 1).chunk(len(self.stems), dim=1)
        x = torch.cat([stem(images) for stem, images in zip(self.stems, inputs, strict=True)])
        x = leaky_relu(x, NEGATIVE_SLOPE)
        for layer in self.layers:
            x = apply_norm_activation(layer(x))
        return torch.cat(self.head(x).float().flatten(1).chunk(len(self.stems)), dim=1)


def _count_downsamplings(settings: GeneratorSettings) -> int:
    return (settings.size // BOTTLENECK_SIZE).bit_length() - 1


def _scale_channels(channels: Sequence[int], settings: GeneratorSettings) -> list[int]:
    return [round(count * settings.width) for count in channels]

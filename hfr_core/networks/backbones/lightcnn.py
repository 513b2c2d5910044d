"""LightCNN-9, 29 and 29v2 (Wu, He, Sun and Tan, 2018), with the submodule names of their published checkpoints."""

from pathlib import Path

import torch
from torch import Tensor, nn

from hfr_core.imaging.pixel_formats import LUMA
from hfr_core.networks.backbones.base import Backbone
from hfr_core.networks.backbones.checkpoints import read_state_dict
from hfr_core.networks.layers import convolve_image, pool_2x2

FLATTENED_SIZE, DIMENSIONS = 128 * 8 * 8, 256
CLASSIFIER_PREFIXES = ("fc2.", "fc2_.")  # the identity classifier in LightCNN's and DVG's checkpoints; unused here


class MaxFeatureMap(nn.Module):
    """A convolution, or a linear layer if `kernel_size` is None, then the maximum of its two channel halves."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int | None = None) -> None:
        super().__init__()
        self.filter = (
            nn.Conv2d(in_channels, 2 * out_channels, kernel_size, padding=kernel_size // 2)
            if kernel_size
            else nn.Linear(in_channels, 2 * out_channels)
        )

    def forward(self, x: Tensor) -> Tensor:
        # Only training uses the kernel, so that serving works without Triton.
        if x.is_cuda and torch.is_grad_enabled() and isinstance(self.filter, nn.Conv2d):
            from hfr_core.networks.kernels import FusedMaxFeatureMap

            return FusedMaxFeatureMap.apply(convolve_image(x, self.filter.weight), self.filter.bias)
        return torch.maximum(*self.filter(x).chunk(2, dim=1))


class Group(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv_a, self.conv = MaxFeatureMap(in_channels, in_channels, 1), MaxFeatureMap(in_channels, out_channels, 3)


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = MaxFeatureMap(channels, channels, 3), MaxFeatureMap(channels, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(self.conv1(x))


class LightCnn(Backbone):
    dimensions, input_size = DIMENSIONS, 128

    def read_weights(self, file: Path) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in read_state_dict(file).items() if not key.startswith(CLASSIFIER_PREFIXES)}


class LightCnn9(LightCnn):
    def __init__(self) -> None:
        super().__init__()
        pool = nn.MaxPool2d(2)
        layers = [MaxFeatureMap(1, 48, 5), pool, Group(48, 96), pool, Group(96, 192), pool]
        self.features = nn.Sequential(*layers, Group(192, 128), Group(128, 128), pool)
        self.fc1 = MaxFeatureMap(FLATTENED_SIZE, DIMENSIONS)

    def compute_embeddings(self, images: Tensor) -> Tensor:
        return self.fc1(self.compute_feature_maps(images)[0].flatten(1))

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        return [self.features(_convert_to_gray(images))]


class LightCnn29(LightCnn):
    def __init__(self, v2: bool) -> None:
        super().__init__()
        self.v2 = v2
        self.conv1 = MaxFeatureMap(1, 48, 5)
        self.block1, self.group1 = _build_blocks(1, 48), Group(48, 96)
        self.block2, self.group2 = _build_blocks(2, 96), Group(96, 192)
        self.block3, self.group3 = _build_blocks(3, 192), Group(192, 128)
        self.block4, self.group4 = _build_blocks(4, 128), Group(128, 128)
        self.fc = nn.Linear(FLATTENED_SIZE, DIMENSIONS) if v2 else MaxFeatureMap(FLATTENED_SIZE, DIMENSIONS)

    def compute_embeddings(self, images: Tensor) -> Tensor:
        return self.fc(self.compute_feature_maps(images)[0].flatten(1))

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        x = self._pool_features(self.conv1(_convert_to_gray(images)))
        x = self._pool_features(self.group1(self.block1(x)))
        x = self._pool_features(self.group2(self.block2(x)))
        return [self._pool_features(self.group4(self.block4(self.group3(self.block3(x)))))]

    def _pool_features(self, x: Tensor) -> Tensor:
        return pool_2x2(x, 0.25 if self.v2 else 0.0, add_max=True)


def _build_blocks(count: int, channels: int) -> nn.Sequential:
    return nn.Sequential(*(Block(channels) for _ in range(count)))


def _convert_to_gray(images: Tensor) -> Tensor:
    red, green, blue = (plane * float(weight) for plane, weight in zip(images.chunk(3, dim=1), LUMA, strict=True))
    return red + green + blue

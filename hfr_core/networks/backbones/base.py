"""The base class of face recognition backbones."""

from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, normalize

from hfr_core.imaging.alignment import EYE_CENTER, EYES_TO_MOUTH, NETWORK_CROP_SIZE, PORTRAIT_MARGIN
from hfr_core.imaging.arcface import ARCFACE_CROP_SIZE

# In pixels of ArcFace's crop: the midpoint of the eyes, and the distance from there to the mouth.
ARCFACE_EYE_CENTER, ARCFACE_EYES_TO_MOUTH = (55.91, 51.6), 40.685


class Backbone(nn.Module):
    """A face recognition network. Submodule names are safetensors keys of stored models."""

    dimensions: int  # of the embedding
    input_size: int  # in pixels
    crop_size = NETWORK_CROP_SIZE  # the side of its view's portraits without their margin
    center_crop_size = NETWORK_CROP_SIZE  # the central part of that crop that is resized to `input_size`
    # The paper's loss and SGD settings are tuned for LightCNN. These factors adapt them to another network.
    feature_scale, learning_rate_scale = 1.0, 1.0
    matched_map_count = 1  # of the last maps of `compute_outputs`, which the feature `frozen` matches

    def forward(self, crops: Tensor, maps: bool = False) -> Tensor:
        """Map (n, 3, size, size) RGB `crops` of its view, in [0, 1] and of any size, to float32 embeddings.

        With `maps`, return the intermediate feature maps instead, each flattened and L2-normalized, concatenated.
        """
        crops = self._resize_crops(crops)
        if maps:
            return torch.hstack([normalize(x.flatten(1).float()) for x in self.compute_feature_maps(crops)])
        return self.compute_embeddings(crops).float()

    def compute_outputs(self, portraits: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the float32 embeddings and the last maps of whole portraits of ARCFACE_PORTRAIT, in [0, 1]."""
        embeddings, maps = self.compute_embeddings_and_maps(self._resize_crops(self.crop_arcface_portraits(portraits)))
        return embeddings.float(), [x.float() for x in maps]

    def crop_arcface_portraits(self, portraits: Tensor) -> Tensor:
        """Convert whole portraits of ARCFACE_PORTRAIT to crops of its view, by the eyes and the mouth."""
        size, stride = int(portraits.shape[-1]), ARCFACE_EYES_TO_MOUTH / (EYES_TO_MOUTH * NETWORK_CROP_SIZE)
        centers = (
            PORTRAIT_MARGIN + source + ((NETWORK_CROP_SIZE - 1) / 2 - target * NETWORK_CROP_SIZE) * stride
            for source, target in zip(ARCFACE_EYE_CENTER, EYE_CENTER, strict=True)
        )
        columns, rows = (
            _build_resize_matrix(size, center, stride, NETWORK_CROP_SIZE, portraits.device) for center in centers
        )
        return rows @ portraits @ columns.T

    def convert_generated_crops(self, crops: Tensor) -> Tensor:
        """Convert (n, 3, size, size) `crops` with the generator's geometry, LightCNN's, to crops of its view."""
        return crops

    @torch.no_grad()
    def embed_crops(self, crops: Tensor, maps: bool = False) -> np.ndarray:
        """Run `forward` on (n, size, size, 3) uint8 `crops` with LightCNN's geometry, which may be on any device."""
        images = crops.to(next(self.parameters()).device).permute(0, 3, 1, 2) / 255
        return self(self.convert_generated_crops(images), maps).cpu().numpy()

    def embed_portraits(self, portraits: np.ndarray, maps: bool = False) -> np.ndarray:
        """Run `embed_crops` on LightCNN's (n, 144, 144, 3) uint8 `portraits`, after removing their margin."""
        center = slice(PORTRAIT_MARGIN, -PORTRAIT_MARGIN)
        return self.embed_crops(torch.tensor(portraits[:, center, center]), maps)

    def compute_embeddings(self, images: Tensor) -> Tensor:
        """Map (n, 3, input_size, input_size) RGB `images` in [0, 1] to (n, dimensions)."""
        raise NotImplementedError

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return coarse intermediate maps. They encode spatial layout, which sketches preserve and embeddings lose."""
        raise NotImplementedError

    def compute_embeddings_and_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the embeddings and the last maps. A subclass may compute both in one pass."""
        return self.compute_embeddings(images), self.compute_feature_maps(images)

    def read_weights(self, file: Path) -> dict[str, Tensor]:
        """Return the weights in `file`, which has the published format, under this module's state dict keys."""
        raise NotImplementedError

    def _resize_crops(self, crops: Tensor) -> Tensor:
        size, crop_fraction = int(crops.shape[-1]), self.center_crop_size / self.crop_size
        if size == self.input_size and crop_fraction == 1:
            return crops
        # Resizing by two matrix products has a deterministic gradient, also on a GPU.
        stride = size * crop_fraction / self.input_size
        resize = _build_resize_matrix(size, (size - 1) / 2, stride, self.input_size, crops.device)
        return resize @ crops @ resize.T


class ArcFaceBackbone(Backbone):
    """A backbone whose view is `ARCFACE_PORTRAIT`."""

    input_size = crop_size = center_crop_size = ARCFACE_CROP_SIZE

    def crop_arcface_portraits(self, portraits: Tensor) -> Tensor:
        return portraits[..., PORTRAIT_MARGIN:-PORTRAIT_MARGIN, PORTRAIT_MARGIN:-PORTRAIT_MARGIN]

    def convert_generated_crops(self, crops: Tensor) -> Tensor:
        """Apply the similarity that maps the eyes and the mouth. It replicates the border above the forehead."""
        size = crops.shape[-1]
        stride = EYES_TO_MOUTH * size / ARCFACE_EYES_TO_MOUTH
        centers = (
            (source * NETWORK_CROP_SIZE + 0.5) * size / NETWORK_CROP_SIZE
            - 0.5
            + ((ARCFACE_CROP_SIZE - 1) / 2 - eye) * stride
            for source, eye in zip(EYE_CENTER, ARCFACE_EYE_CENTER, strict=True)
        )
        columns, rows = (
            _build_resize_matrix(size, center, stride, ARCFACE_CROP_SIZE, crops.device) for center in centers
        )
        return rows @ crops @ columns.T


class StagedBackbone(ArcFaceBackbone):
    """A backbone that is a sequence of `stages`, from images in [0, 1] to embeddings, and can be split between them."""

    stages: nn.Sequential
    map_pooling: ClassVar[dict[int, int]]  # by stage index, the side of the windows that its feature map averages

    def compute_embeddings(self, images: Tensor) -> Tensor:
        return self.stages(images)

    def compute_embeddings_and_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        *_, second_last, last, embeddings = accumulate(self.stages, lambda x, stage: stage(x), initial=images)
        return embeddings, [second_last, last]

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        maps, x = [], images
        for index, stage in enumerate(self.stages[: max(self.map_pooling) + 1]):
            x = stage(x)
            if index in self.map_pooling:
                maps.append(avg_pool2d(x, self.map_pooling[index]))
        return maps


class PixelNormalization(nn.Module):
    def __init__(self, mean: float, deviation: float) -> None:
        super().__init__()
        self.mean, self.deviation = mean, deviation

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)


class Head(nn.Sequential):
    """The last layers, which run in float32: bfloat16 would lose the small differences between faces."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


@cache
def _build_resize_matrix(
    source_size: int, center: float, stride: float, target_size: int, device: torch.device
) -> Tensor:
    """Return the (target_size, source_size) antialiased linear interpolation of a row around the pixel `center`."""
    centers = ((torch.arange(target_size) - (target_size - 1) / 2) * stride + center).clamp(0, source_size - 1)
    weights = (1 - (centers[:, None] - torch.arange(source_size)).abs() / max(stride, 1)).clamp(min=0)
    return (weights / weights.sum(1, keepdim=True)).to(device)

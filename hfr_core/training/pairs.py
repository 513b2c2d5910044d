"""Sampling of real training pairs, and their augmentation (mirror, warp, shift) on the device."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, grid_sample, interpolate

from hfr_core.imaging.alignment import NETWORK_CROP_SIZE, PORTRAIT_MARGIN
from hfr_core.storage.tensors import NamedArrays
from hfr_core.training.jobs import PortraitDataset

KNOT_COUNT = 5  # control points along each side of a warp grid, which is interpolated bilinearly


class PairSampler(nn.Module):
    """Holds the training portraits as a buffer, so that they move to the device with the task."""

    images: Tensor

    def __init__(self, portraits: PortraitDataset) -> None:
        super().__init__()
        self.register_buffer("images", torch.from_numpy(portraits.images).permute(0, 3, 1, 2), persistent=False)
        self.subjects = portraits.subjects
        self.probes, photos = np.flatnonzero(~portraits.is_photo), np.flatnonzero(portraits.is_photo)
        self.photos_by_subject = photos[np.argsort(self.subjects[photos], kind="stable")]
        self.photo_counts = np.bincount(self.subjects[photos])
        self.photo_offsets = np.cumsum(self.photo_counts) - self.photo_counts
        self.sources = np.full(len(self.subjects), -1) if portraits.sources is None else portraits.sources

    def sample_batch(self, rng: np.random.Generator, count: int) -> NamedArrays:
        """Sample `count` probe images, each with a random photo of its subject: not its source, if there is another.

        Return "rows", the (count, 2) image indices of each probe and its photo, and "subjects", (count,).
        """
        probes = rng.choice(self.probes, count, replace=count > len(self.probes))
        subjects = self.subjects[probes]
        offsets, counts, sources = self.photo_offsets[subjects], self.photo_counts[subjects], self.sources[probes]
        skips_source = (sources >= 0) & (counts > 1)
        photos = self.photos_by_subject[offsets + rng.integers(counts - skips_source)]
        # The last photo was not drawn, so it replaces the source.
        photos = np.where(photos == sources, self.photos_by_subject[offsets + counts - 1], photos)
        return {"rows": np.column_stack([probes, photos]), "subjects": subjects}

    def forward(self, rows: Tensor, grids: Tensor, size: int, crop_size: int = NETWORK_CROP_SIZE) -> Tensor:
        """Return (2 * pairs, 3, size, size) crops in [0, 1] of the (pairs, 2) `rows`, probes and photos interleaved.

        `crop_size` is the side of the portraits' view without its margin.
        """
        portraits = self.images[rows.flatten()] / 255
        if size < crop_size:
            portraits = avg_pool2d(portraits, crop_size // size)
        return apply_warp_grids(portraits, grids, size, crop_size / (crop_size + 2 * PORTRAIT_MARGIN))


def sample_warp_grids(rng: np.random.Generator, count: int, warp: float, shift: float = 0) -> np.ndarray:
    """Return (count, 2, xy, KNOT_COUNT, KNOT_COUNT) source coordinates of the control points, -1 to 1 in a crop.

    `warp` is the standard deviation of a control point and `shift` the maximum translation, both in pixels.
    A pair shares its mirroring and warp, which simulate a new identity. Each image is shifted independently.
    """
    coordinates = np.linspace(-1, 1, KNOT_COUNT)
    offsets = rng.normal(0, warp, (count, 1, 2, KNOT_COUNT, KNOT_COUNT))
    offsets = offsets + rng.uniform(-shift, shift, (count, 2, 2, 1, 1))
    grids = np.stack(np.meshgrid(coordinates, coordinates)) + offsets * 2 / NETWORK_CROP_SIZE
    grids[:, :, 0] *= rng.choice([-1, 1], (count, 1, 1, 1))
    return grids.astype(np.float32)


def apply_warp_grids(images: Tensor, grids: Tensor, size: int, zoom: float = 1) -> Tensor:
    """Resample `images` to `size` pixels along `grids`. `zoom` is the crop's side as a fraction of the image's."""
    with torch.autocast(images.device.type, enabled=False):
        dense_grid = interpolate(grids.flatten(0, 1), size, mode="bilinear", align_corners=True) * zoom * (1 - 1 / size)
        return grid_sample(images.float(), dense_grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)


def stack_pairs(images: Tensor) -> Tensor:
    """Reshape (2 * pairs, 3, h, w) interleaved probes and photos to (pairs, 6, h, w)."""
    return images.reshape(-1, 6, *images.shape[2:]).contiguous(memory_format=torch.channels_last)


def unstack_pairs(pairs: Tensor) -> Tensor:
    """Invert `stack_pairs`."""
    return pairs.reshape(-1, 3, *pairs.shape[2:])

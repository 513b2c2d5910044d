"""PHOW: dense SIFT at several scales, as VLFeat defines it. `geometry` has the derivation."""

from importlib import import_module
from types import ModuleType

import numpy as np

from hfr_core.config.schema import PhowSettings
from hfr_core.errors import HfrError

PAPER_SETTINGS = PhowSettings()


def phow(image: np.ndarray, settings: PhowSettings = PAPER_SETTINGS) -> np.ndarray:
    """Return the (n, 128) uint8 PHOW descriptors of `image`, ordered by scale, then row, then column.

    `image` is a 2-D float array in [0, 1]. The default `settings` are those of the BoVW paper.
    """
    image = np.asarray(image)
    if image.ndim != 2 or image.dtype.kind != "f":
        raise HfrError(f"`image` must be a 2-D float array in [0, 1], not {image.dtype} of shape {image.shape}.")
    # The margin allows for the overshoot of cubic resampling. NaN fails the comparison.
    if image.size and not (image.min() >= -0.5 and image.max() <= 1.5):
        raise HfrError(f"`image` must have values in [0, 1], not from {image.min()} to {image.max()}.")
    return compute_descriptors(image[None], settings)[0]


def compute_descriptors(images: np.ndarray, settings: PhowSettings) -> np.ndarray:
    """Return (images, n, 128) uint8 descriptors of (images, height, width) `images` in [0, 1], without validation."""
    return load_backend(settings).compute_descriptors(np.ascontiguousarray(images, np.float32), settings)


def load_backend(settings: PhowSettings) -> ModuleType:
    """Import the module of `settings.backend`. Raise `HfrError` if a package that it needs is missing."""
    try:
        return import_module(f"{__name__}.{settings.backend}_backend")
    except ModuleNotFoundError as error:
        raise HfrError(
            f"The {settings.backend} back end needs the package {error.name}. "
            'Install it as docs/bovw.md shows, or use `settings={"backend": "numba"}`.'
        ) from None

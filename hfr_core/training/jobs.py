"""The description of a training job, its data and its progress. Importing this module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hfr_core.config.schema import ComputeSettings
from hfr_core.errors import HfrError
from hfr_core.storage.locations import Location

if TYPE_CHECKING:
    from hfr_core.training.task import TrainingTask


class PortraitDataset(NamedTuple):
    """Portraits of subjects that each have at least one photo and one probe image."""

    images: np.ndarray  # (n, side, side, 3) uint8
    subjects: np.ndarray  # (n,) consecutive subject indices from 0
    is_photo: np.ndarray  # (n,) bool
    sources: np.ndarray | None = None  # (n,) the index of the photo that a probe image was made from, or -1


class TrainingProgress(NamedTuple):
    step: int
    losses: dict[str, float]  # means over the steps since the last report


ProgressCallback = Callable[[TrainingProgress], None]


class DivergedError(HfrError):
    """A loss or a weight is no longer finite."""


@dataclass(frozen=True)
class TrainingJob:
    """A picklable description of one training run. `build` is called in the process that trains."""

    name: str
    steps: int
    seed: int
    compute: ComputeSettings
    directory: Location  # named by a hash of all inputs, so that its contents are always safe to reuse
    build: Callable[[], "TrainingTask"]

    @property
    def checkpoint_path(self) -> Location:
        return self.directory / "checkpoint.safetensors"

    @property
    def weights_path(self) -> Location:
        return self.directory / "weights.safetensors"

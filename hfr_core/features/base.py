"""The feature protocol, and the base class of features that are computed from a face's color portrait."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np

from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.compute.mappers import BATCH_SIZE
from hfr_core.config.schema import FeatureSettings
from hfr_core.features.fit_context import FitContext
from hfr_core.imaging.faces import Face
from hfr_core.registry import FEATURES, Component


@runtime_checkable
class Feature(Protocol):
    """Converts faces to vectors of a fixed dimension."""

    settings_class: ClassVar[Any]  # FeatureSettings or a subclass

    @classmethod
    def describe_origin(cls, settings: Any) -> dict[str, str]:
        """Check that the pretrained weights load, and return their hash and license; empty if there are none."""

    @classmethod
    def fit(cls, settings: Any, context: FitContext) -> Self:
        """Learn from the training faces in `context`."""

    @classmethod
    def load(cls, settings: Any, arrays: dict[str, np.ndarray]) -> Self:
        """Restore a feature from the result of `get_arrays`."""

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the learned arrays, which are saved with the matcher."""

    def encode_faces(self, faces: Sequence[Face]) -> np.ndarray:
        """Return (faces, dimensions) vectors."""

    def encode_stored(self, faces: StoredFaces) -> np.ndarray:
        """Return the vectors of `encode_faces` for faces in the feature store."""

    def get_probe_encoder(self) -> "Feature":
        """Return the feature that encodes probe images: this one, unless the two sides have different encoders."""


class BaseFeature(Component):
    """Defaults for a feature that is a frozen dataclass of arrays, learns nothing and has no pretrained weights."""

    settings_class: ClassVar[type[FeatureSettings]] = FeatureSettings

    @classmethod
    def describe_origin(cls, settings: Any) -> dict[str, str]:
        return {}

    @classmethod
    def fit(cls, settings: Any, context: FitContext) -> Self:
        return cls(settings)

    def get_probe_encoder(self) -> Any:
        return self


class PortraitFeature(BaseFeature, ABC):
    """A subclass implements `embed`, and `fit` if it learns."""

    @abstractmethod
    def embed(self, portraits: Sequence[np.ndarray]) -> np.ndarray:
        """Convert uint8 RGB `portraits` of `settings.view` (144 pixels by default) to (faces, dimensions) vectors."""

    def encode_faces(self, faces: Sequence[Face]) -> np.ndarray:
        return self.embed([face.portraits[self.settings.view] for face in faces])

    def encode_stored(self, faces: StoredFaces) -> np.ndarray:
        batches = batched(faces.entries[self.settings.view], BATCH_SIZE)
        return np.concatenate([self.embed([entry.read_array() for entry in batch]) for batch in batches])


def register_feature[Class: type[Feature]](kind: str) -> Callable[[Class], Class]:
    """Return a class decorator that makes a feature available as `feature.kind`."""
    return FEATURES.register(kind, Feature)

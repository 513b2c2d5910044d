"""The faces that a matcher embeds, decoded or stored, behind one interface."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.config.schema import ChannelSettings
from hfr_core.features.base import Feature
from hfr_core.imaging.faces import Face
from hfr_core.matching.scorer_examples import encode_mirrored_faces


class FaceBatch(Protocol):
    def encode(self, feature: Feature) -> np.ndarray:
        """Return the vectors of the faces."""

    def encode_mirrored(self, feature: Feature, settings: ChannelSettings) -> np.ndarray:
        """Return the vectors of their mirror images."""


class DecodedBatch:
    """Channels that have the same network run it once for each face."""

    def __init__(self, faces: Sequence[Face]) -> None:
        self.faces = [face._replace(shared_outputs={}) for face in faces]

    def encode(self, feature: Feature) -> np.ndarray:
        return feature.encode_faces(self.faces)

    def encode_mirrored(self, feature: Feature, settings: ChannelSettings) -> np.ndarray:
        return self._mirrored.encode(feature)

    @cached_property
    def _mirrored(self) -> "DecodedBatch":
        return DecodedBatch([face.mirror_horizontally() for face in self.faces])


class StoredBatch:
    def __init__(self, faces: StoredFaces) -> None:
        self.faces = faces

    def encode(self, feature: Feature) -> np.ndarray:
        return feature.encode_stored(self.faces)

    def encode_mirrored(self, feature: Feature, settings: ChannelSettings) -> np.ndarray:
        return encode_mirrored_faces(feature, settings, self.faces)

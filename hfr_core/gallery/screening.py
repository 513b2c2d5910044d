"""Embeds user-supplied images, and checks that each shows a face of a kind that the release was calibrated on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from hfr_core.errors import ImageError
from hfr_core.gallery.releases import get_release_directory
from hfr_core.imaging.detection import find_landmarks
from hfr_core.imaging.faces import Face, ImageFailure, map_faces
from hfr_core.imaging.sources import ImageSource
from hfr_core.matching.calibration import load_calibration
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.out_of_distribution import ReferenceDistribution
from hfr_core.scorers.base import Side
from hfr_core.storage.workspace import Workspace

NO_FACE_MESSAGE = "it was used as a face crop, but does not show one face; if it does, give its landmarks"
OUTLIER_MESSAGE = "differs in medium, framing or quality from the {} images that the release was tested on"


@dataclass(frozen=True, eq=False)
class Embedding:
    face: Face
    template: np.ndarray
    reference: ReferenceDistribution | None
    side: Side

    @cached_property
    def is_in_distribution(self) -> bool:
        """Whether `reference` contains the face; False without a reference. Computed on first use, and only once."""
        return self.reference is not None and self.reference.contains(self.face.crop, self.side)


def embed_screened(
    matcher: Matcher,
    reference: ReferenceDistribution | None,
    side: Side,
    images: Sequence[ImageSource],
    approximate: bool = False,
) -> list[Embedding | ImageFailure]:
    """Embed `images` like `Matcher.embed_batch`, but reject a precropped image that shows no face."""

    def embed_faces(faces: list[Face]) -> list[Embedding]:
        templates = matcher.embed_faces(faces, side)
        return [Embedding(face, template, reference, side) for face, template in zip(faces, templates, strict=True)]

    results = map_faces(embed_faces, images, matcher.settings.faces, matcher.portrait_views, approximate=approximate)
    return [
        result
        if isinstance(result, ImageFailure) or image.landmarks or _has_face(result)
        else ImageFailure(NO_FACE_MESSAGE)
        for image, result in zip(images, results, strict=True)
    ]


def describe_outlier(reference: ReferenceDistribution, side: Side) -> str:
    """Return the predicate of a sentence that says why an image is out of distribution."""
    return OUTLIER_MESSAGE.format(" and ".join(sorted(reference.get_modalities(side))))


@lru_cache(maxsize=3)
def get_reference(workspace: Workspace, release: str, calibration_count: int) -> ReferenceDistribution | None:
    """Return the release's reference distribution, if it has one.

    It is cached until `calibration_count` changes, so that a search does not depend on the store being reachable.
    """
    calibration = load_calibration(get_release_directory(workspace, release), release)
    return calibration.reference if calibration else None


def _has_face(embedding: Embedding) -> bool:
    """Test the reference distribution before the detector, which misses modalities such as thermal."""
    if embedding.face.landmarks or embedding.is_in_distribution:
        return True
    try:
        find_landmarks(embedding.face.crop)
    except ImageError:
        return False
    return True

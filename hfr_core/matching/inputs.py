"""Converting the image arguments of the Python API, with their landmarks, to image sources."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from numbers import Real
from typing import Any

import numpy as np

from hfr_core.errors import ImageError
from hfr_core.imaging.alignment import Landmarks
from hfr_core.imaging.sources import ImageInput, ImageSource, to_image_sources

ImageInputs = ImageInput | Iterable[ImageInput]
# One image's landmarks: "x,y,x,y[,x,y]", or the same numbers, flat or as (x, y) pairs.
LandmarkInput = str | Sequence[float] | Sequence[Sequence[float]] | np.ndarray | None
LandmarkInputs = LandmarkInput | Iterable[LandmarkInput]


def prepare_images(images: ImageInputs, landmarks: LandmarkInputs = (), cropped: bool = False) -> list[ImageSource]:
    """Return an image source for each of `images`.

    `landmarks` is empty or has one entry for each image. The face is detected where an entry is empty or None.
    A single string or a flat sequence of numbers is the entry of a single image. `cropped` marks every image as a
    face crop.
    """
    sources, entries = to_image_sources(images), _split_landmark_entries(landmarks)
    if entries and len(entries) != len(sources):
        raise ImageError(f"Give landmarks for each of the {len(sources)} image(s), or for none.")
    return [
        replace(source, cropped=source.cropped or cropped, landmarks=_parse_landmarks(entry) or source.landmarks)
        for source, entry in zip_longest(sources, entries)
    ]


def _split_landmark_entries(landmarks: Any) -> list[Any]:
    if isinstance(landmarks, str) or not isinstance(landmarks, Iterable):
        return [] if landmarks is None else [landmarks]
    entries = list(landmarks)
    return [entries] if entries and all(isinstance(entry, Real) for entry in entries) else entries


def _parse_landmarks(entry: LandmarkInput) -> Landmarks | None:
    if entry is None or isinstance(entry, str):
        return Landmarks.parse(entry) if entry else None
    try:
        coordinates = np.asarray(entry, float).ravel().tolist()
    except (TypeError, ValueError):
        raise ImageError(f'Landmarks must be "x,y,x,y[,x,y]" or a sequence of those numbers, not {entry!r}.') from None
    return Landmarks.from_coordinates(coordinates) if coordinates else None

"""The three facial landmarks, and the aligned crop that they define. Points are complex numbers, x + iy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from hfr_core.errors import ImageError

# The geometry of LightCNN's 128-pixel crop as fractions of its side, rendered at the BoVW paper's 150 pixels.
CROP_SIZE = 150
EYE_CENTER = (64 / 128, 40 / 128)
EYES_TO_MOUTH = 48 / 128
# A portrait is that crop in color, as the networks take it, plus a margin for random shifts in training.
NETWORK_CROP_SIZE, PORTRAIT_MARGIN, PORTRAIT_SIZE = 128, 8, 144
# Without a mouth landmark, the mouth is assumed this many eye distances below the eyes (YuNet's median).
MOUTH_OFFSET_RATIO = 1.0


class Landmarks(NamedTuple):
    """Pixel coordinates in the upright image, from its top left corner. Left and right are the viewer's."""

    left_eye_x: float
    left_eye_y: float
    right_eye_x: float
    right_eye_y: float
    mouth_x: float
    mouth_y: float

    @classmethod
    def from_coordinates(cls, values: Sequence[float]) -> "Landmarks":
        """Build from the x, y pairs of both eyes in either order, optionally followed by that of the mouth."""
        if len(values) not in (4, 6) or not all(map(math.isfinite, values)):
            raise ImageError("landmarks are finite numbers: the x and y of both eyes, then optionally of the mouth")
        left, right = complex(values[0], values[1]), complex(values[2], values[3])
        if right.real < left.real:
            left, right = right, left
        eye_midpoint, eye_vector = (left + right) / 2, right - left
        mouth = (
            complex(values[4], values[5]) if len(values) == 6 else eye_midpoint + 1j * MOUTH_OFFSET_RATIO * eye_vector
        )
        if abs(eye_vector) < 2:
            raise ImageError("the eyes are under 2 pixels apart; give landmarks in pixels")
        mouth_offset = ((mouth - eye_midpoint) / eye_vector).imag
        if abs(mouth_offset) < 0.3:
            raise ImageError("the mouth is in line with the eyes; check the landmarks")
        if mouth_offset < 0:  # an upside-down face
            left, right = right, left
        return cls(left.real, left.imag, right.real, right.imag, mouth.real, mouth.imag)

    @classmethod
    def parse(cls, text: str) -> "Landmarks":
        """Parse the comma-separated coordinates of `from_coordinates`."""
        try:
            values = [float(number) for number in text.split(",")]
        except ValueError:
            raise ImageError(f"landmarks are numbers between commas, not {text!r}") from None
        return cls.from_coordinates(values)

    @property
    def eye_mouth_distance(self) -> float:
        """The distance in pixels from the midpoint of the eyes to the mouth."""
        left, right, mouth = self.points
        return abs(mouth - (left + right) / 2)

    @property
    def points(self) -> list[complex]:
        return [complex(*self[index : index + 2]) for index in (0, 2, 4)]

    def rescale(self, size: tuple[int, int], new_size: tuple[int, int]) -> "Landmarks":
        """Return the landmarks after the image is resized from `size` to `new_size`, each (width, height)."""
        if not all(0 <= value <= side for value, side in zip(self, size * 3, strict=True)):
            raise ImageError(
                f"its landmarks lie outside its {size[0]}x{size[1]} pixels; give them for the upright image"
            )
        scales = np.tile(np.divide(new_size, size), 3)
        return Landmarks(*np.clip(scales * self + (scales - 1) / 2, 0, new_size * 3).tolist())


def rescale_points(points: np.ndarray, size: tuple[int, int], new_size: tuple[int, int]) -> np.ndarray:
    """Like `Landmarks.rescale` for complex `points`, which may lie outside the image."""
    scale_x, scale_y = np.divide(new_size, size)
    return scale_x * (points.real + 0.5) + 1j * scale_y * (points.imag + 0.5) - (0.5 + 0.5j)


def align_face(image: np.ndarray, landmarks: Landmarks, side: int = CROP_SIZE, margin: int = 0) -> np.ndarray:
    """Return the `side`-pixel crop with level eyes and a fixed eye-mouth distance, plus `margin` pixels around it."""
    left, right, _ = landmarks.points
    eye_midpoint = (left + right) / 2
    scale = landmarks.eye_mouth_distance / (EYES_TO_MOUTH * side)  # image pixels per crop pixel
    step = (right - left) / abs(right - left) * scale
    origin = eye_midpoint - step * complex(*EYE_CENTER) * side - step * complex(margin, margin)
    return resample_square(image, origin, step, side + 2 * margin)


def get_crop_landmarks(side: int) -> Landmarks:
    """Return the landmarks for which `align_face` keeps the whole of a `side`-pixel image that is already cropped."""
    x, y, mouth_offset = EYE_CENTER[0] * side, EYE_CENTER[1] * side, EYES_TO_MOUTH * side
    return Landmarks(x - mouth_offset / 2, y, x + mouth_offset / 2, y, x, y + mouth_offset)


def resample_square(image: np.ndarray, origin: complex, step: complex, side: int) -> np.ndarray:
    """Return the `side`-pixel square whose pixel z is the pixel `origin + step * z` of `image`."""
    # A large face is oversampled and then averaged, so that pencil lines do not alias.
    oversampling = math.ceil(min(abs(step), 32))
    step /= oversampling
    origin -= step * (oversampling - 1) / 2 * (1 + 1j)
    return cv2.resize(warp_square(image, origin, step, side * oversampling), (side, side), interpolation=cv2.INTER_AREA)


def warp_square(image: np.ndarray, origin: complex, step: complex, side: int) -> np.ndarray:
    """Like `resample_square` without anti-aliasing, for a `step` of about one pixel or less."""
    return cv2.warpAffine(
        image,
        np.array([[step.real, -step.imag, origin.real], [step.imag, step.real, origin.imag]]),
        (side, side),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def resize_crop(image: np.ndarray, side: int = CROP_SIZE, margin: int = 0) -> np.ndarray:
    """Like `align_face` for an image that is already cropped. The margin replicates the border."""
    interpolation = cv2.INTER_AREA if min(image.shape[:2]) >= side else cv2.INTER_LINEAR
    crop = cv2.resize(image, (side, side), interpolation=interpolation)
    return cv2.copyMakeBorder(crop, margin, margin, margin, margin, cv2.BORDER_REPLICATE)

"""Smooth random warps and landmark errors, for augmentation and for robustness evaluation."""

from dataclasses import dataclass

import cv2
import numpy as np

from hfr_core.imaging.alignment import EYES_TO_MOUTH, MOUTH_OFFSET_RATIO, NETWORK_CROP_SIZE, PORTRAIT_SIZE, Landmarks

WARP_GRID_SIZE = 6  # control points along each side of a portrait; a warp interpolates between them
EYE_DISTANCE = EYES_TO_MOUTH * NETWORK_CROP_SIZE / MOUTH_OFFSET_RATIO  # of a typical face, in portrait pixels


def sample_warp(rng: np.random.Generator, deviation: float) -> np.ndarray:
    """Return (WARP_GRID_SIZE, WARP_GRID_SIZE, 2) normally distributed x, y displacements, in portrait pixels."""
    return rng.normal(0, deviation, (WARP_GRID_SIZE, WARP_GRID_SIZE, 2)).astype(np.float32)


def apply_warp(image: np.ndarray, warp: np.ndarray, span: int = PORTRAIT_SIZE) -> np.ndarray:
    """Return the square `image` displaced by `warp`. `image` covers the central `span` pixels of a portrait."""
    side = len(image)
    full_side = round(side * PORTRAIT_SIZE / span)
    center = slice((full_side - side) // 2, (full_side + side) // 2)
    displacements = cv2.resize(warp * (side / span), (full_side, full_side), interpolation=cv2.INTER_CUBIC)[
        center, center
    ]
    flags = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    return cv2.remap(image, displacements[..., 0], displacements[..., 1], flags, borderMode=cv2.BORDER_REPLICATE)


@dataclass(frozen=True)
class Distortion:
    """Random errors to apply to a probe.

    Each field is the standard deviation of a coordinate, as a fraction of the eye distance.
    """

    landmark_error: float = 0
    warp: float = 0

    def __str__(self) -> str:
        fractions = {"probes' landmarks off": self.landmark_error, "probes warped": self.warp}
        return ", ".join(
            f"{description} by {100 * fraction:g}%" for description, fraction in fractions.items() if fraction
        )

    def perturb_landmarks(self, landmarks: Landmarks, size: tuple[int, int], rng: np.random.Generator) -> Landmarks:
        """Return `landmarks` with Gaussian noise, clipped to `size` (width, height)."""
        points = np.reshape(landmarks, (3, 2))
        perturbed = rng.normal(points, self.landmark_error * np.linalg.norm(points[1] - points[0]))
        return Landmarks(*np.clip(perturbed, 0, size).ravel().tolist())


UNDISTORTED = Distortion()

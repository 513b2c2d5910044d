"""ArcFace's crop: the least-squares similarity from five facial points to a template. Points are complex, x + iy."""

from typing import NamedTuple

import numpy as np

from hfr_core.imaging.alignment import PORTRAIT_MARGIN, Landmarks, resample_square

ARCFACE_CROP_SIZE = 112
# Both eyes, the nose and both mouth corners in the crop; in each pair, the viewer's left is first.
ARCFACE_TEMPLATE = np.array(
    [38.2946 + 51.6963j, 73.5318 + 51.5014j, 56.0252 + 71.7366j, 41.5493 + 92.3655j, 70.7299 + 92.2041j]
)
# Distances between landmarks, as fractions of the eye-mouth distance: the first allows for rounding, and beyond the
# second they do not describe the same face.
MAX_ROUNDING_ERROR, MAX_LANDMARK_DEVIATION = 0.01, 0.25


class DetectedLandmarks(NamedTuple):
    landmarks: Landmarks
    points: np.ndarray  # the five points for ArcFace's crop, which may come from another pass of the detector


def reduce_to_three_points(points: np.ndarray) -> np.ndarray:
    """Return both eyes and the center of the mouth, given five `points`."""
    return np.array([points[0], points[1], (points[3] + points[4]) / 2])


def select_points(landmarks: Landmarks, detected: DetectedLandmarks | None) -> np.ndarray:
    """Return the five or three points from which to align a face that has `landmarks`.

    Detected landmarks stand for the detector's five points. Nearby ones move those points by their own offset, so that
    a small correction has a small effect. Any others are used as they are.
    """
    marks, scale = np.array(landmarks.points), landmarks.eye_mouth_distance
    if detected is None:
        return marks
    shifts = marks - detected.landmarks.points
    if np.abs(shifts).max() <= MAX_ROUNDING_ERROR * scale:
        return detected.points
    if np.abs(shifts).max() > MAX_LANDMARK_DEVIATION * scale:
        return marks
    return detected.points + np.array([shifts[0], shifts[1], shifts.mean(), shifts[2], shifts[2]])


def align_arcface(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return ArcFace's crop of `image` for five or three `points`, plus `PORTRAIT_MARGIN` pixels around it."""
    template = ARCFACE_TEMPLATE
    if len(points) == 3:  # the center of the mouth has the weight of both corners
        points, template = points[[0, 1, 2, 2]], reduce_to_three_points(template)[[0, 1, 2, 2]]
    centered = points - points.mean()
    step = complex(np.vdot(centered, centered) / np.vdot(centered, template))
    origin = points.mean() - step * (template.mean() + complex(PORTRAIT_MARGIN, PORTRAIT_MARGIN))
    return resample_square(image, origin, step, ARCFACE_CROP_SIZE + 2 * PORTRAIT_MARGIN)

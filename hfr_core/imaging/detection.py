"""Landmark detection for the dominant face of an image, with YuNet.

YuNet underestimates a face's tilt, reports almost none for a small face, and detects an upside-down face as an upright
one with low confidence. A scan of the whole image therefore only locates the face. The landmarks come from enlarged
crops, each rotated by the tilt measured in the previous one, until the eyes are level. ArcFace's five points come from
the first scan if the face is large and upright in it, because leveling the eyes of a profile tilts it.

Points are complex numbers, x + iy.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from hfr_core.errors import ImageError
from hfr_core.imaging.alignment import Landmarks, resample_square
from hfr_core.imaging.arcface import DetectedLandmarks, reduce_to_three_points
from hfr_core.imaging.yunet import detect_faces

MIN_CONFIDENCE = 0.9  # most upright faces score more, and upside-down ones less
SCAN_SIDES = (256, 1024)  # the image's long side in each scan; the second finds a small face on a page
SCAN_MARGIN = 32  # padding that lets YuNet find a face that fills the image
MIN_RELIABLE_FACE_SIZE = 40  # scan pixels; at this size, a scan does not miss a second, similar face
MIN_IMAGE_SIDE = 8  # pixels; a smaller image is not searched
AMBIGUOUS_SIZE_RATIO = 0.7  # a second face of this size, relative to the largest, makes the image ambiguous
REFINEMENT_SIDE, REFINEMENT_FACE_SIZE = 256, 190  # pixels: the side of a crop, and the face size in it
MAX_TILT_RADIANS, MAX_REFINEMENT_STEPS = np.radians(2), 8
MIN_UPRIGHT_FACE_SIZE, MAX_UPRIGHT_ROLL_RADIANS = 64, np.radians(10)  # scan pixels; the roll of the eye-mouth axis
MIN_PROFILE_CONFIDENCE, MAX_PROFILE_EYE_RATIO = 0.78, 0.6  # the ratio of the eye distance to the eye-mouth distance
NO_FACE_MESSAGE = (
    "no face was found; crop the image closer to the face, give its landmarks, or use `cropped=True` for a tight crop"
)

detection_counts = Counter(found=0, failed=0)  # per process, for the service's metrics


class FaceDetection(NamedTuple):
    center: complex
    size: float  # the square root of the bounding box's area
    points: np.ndarray  # both eyes, the nose and both mouth corners
    confidence: float


Detector = Callable[[np.ndarray, complex, complex], list[FaceDetection]]


def find_landmarks(image: np.ndarray, is_bilevel: bool = False, approximate: bool = False) -> DetectedLandmarks:
    """Return the landmarks of the dominant face in a gray `image` in [0, 1]. Raise `ImageError` if there is none.

    With `approximate`, the landmarks of an upright face are not refined. The five points do not depend on it.
    """
    try:
        landmarks = _find_dominant_face(image, _detect_in_bilevel_view if is_bilevel else _detect_in_view, approximate)
    except ImageError:
        detection_counts["failed"] += 1
        raise
    detection_counts["found"] += 1
    return landmarks


def _find_dominant_face(image: np.ndarray, detect: Detector, approximate: bool) -> DetectedLandmarks:
    if min(image.shape) < MIN_IMAGE_SIDE:
        raise ImageError(NO_FACE_MESSAGE)
    best, upright, ambiguous_count = None, None, 0
    for attempt, (detections, scale) in enumerate(_scan_image(image, detect)):
        if not detections:
            continue
        largest, *others = sorted(detections, key=lambda detection: -detection.size)
        # A face that the image border cuts through does not make the image ambiguous.
        similar_count = sum(
            other.size >= AMBIGUOUS_SIZE_RATIO * largest.size and _is_inside(other, image) for other in others
        )
        if attempt == 0 and not similar_count and _is_large_and_upright(largest, scale):
            best = upright = largest
            if approximate:
                break
        face = _refine_detection(image, largest, detect)
        # Each further scan raises the chance of a false positive, so only the first may have low confidence.
        if face and (attempt == 0 or face.confidence >= MIN_CONFIDENCE):
            best, ambiguous_count = face, similar_count
            if face.confidence >= MIN_CONFIDENCE and (largest.size >= MIN_RELIABLE_FACE_SIZE * scale or scale <= 1):
                break
    if best is None:
        raise ImageError(NO_FACE_MESSAGE)
    if ambiguous_count:
        raise ImageError(
            f"it shows {ambiguous_count + 1} faces of similar size; crop it to one, or give that one's landmarks"
        )
    marks = reduce_to_three_points(best.points)
    coordinates = np.clip(np.column_stack([marks.real, marks.imag]), 0, image.shape[::-1])
    try:
        return DetectedLandmarks(Landmarks.from_coordinates(coordinates.ravel().tolist()), (upright or best).points)
    except ImageError:
        raise ImageError(NO_FACE_MESSAGE) from None


def _is_large_and_upright(face: FaceDetection, scale: float) -> bool:
    """Return whether the points of `face` are reliable without refinement. `scale` is image pixels per scan pixel."""
    left, right, mouth = reduce_to_three_points(face.points)
    axis = mouth - (left + right) / 2
    is_profile = abs(right - left) < MAX_PROFILE_EYE_RATIO * abs(axis)
    return bool(
        face.confidence >= (MIN_PROFILE_CONFIDENCE if is_profile else MIN_CONFIDENCE)
        and face.size >= MIN_UPRIGHT_FACE_SIZE * scale
        and abs(np.angle(axis / 1j)) < MAX_UPRIGHT_ROLL_RADIANS
    )


def _scan_image(image: np.ndarray, detect: Detector) -> Iterator[tuple[list[FaceDetection], float]]:
    """Yield the detections at each scan size and 90-degree rotation, with the image pixels per scan pixel."""
    for long_side in SCAN_SIDES:
        scale = max(image.shape) / long_side
        size = np.maximum(np.rint(np.array(image.shape[::-1]) / scale).astype(int), 1)
        resized = cv2.resize(image, size.tolist(), interpolation=cv2.INTER_AREA if scale > 1 else cv2.INTER_LINEAR)
        side = long_side + 2 * SCAN_MARGIN
        (left, top), (right, bottom) = (side - size) // 2, (side - size + 1) // 2
        canvas = cv2.copyMakeBorder(resized, top, bottom, left, right, cv2.BORDER_REPLICATE)
        canvas_center = (side - 1) / 2 * (1 + 1j)
        center = (canvas_center - complex(left, top) + 0.5 + 0.5j) * scale - (0.5 + 0.5j)
        for quarter_turns in range(4):
            step = scale * 1j**quarter_turns
            yield detect(np.rot90(canvas, quarter_turns), center - step * canvas_center, step), scale
        if scale <= 1:
            return


def _refine_detection(image: np.ndarray, face: FaceDetection, detect: Detector) -> FaceDetection | None:
    """Detect `face` again in rotated crops until its eyes are level. Return None if a crop contains no face."""
    for _ in range(MAX_REFINEMENT_STEPS):
        step = np.exp(1j * np.angle(face.points[1] - face.points[0])) * face.size / REFINEMENT_FACE_SIZE
        origin, previous = face.center - step * REFINEMENT_SIDE / 2 * (1 + 1j), face
        detections = detect(resample_square(image, origin, step, REFINEMENT_SIDE), origin, step)
        if not detections:
            return None
        face = min(detections, key=lambda detection: abs(detection.center - previous.center))
        if abs(np.angle((face.points[1] - face.points[0]) / step)) < MAX_TILT_RADIANS:
            break
    return face


def _detect_in_view(view: np.ndarray, origin: complex, step: complex) -> list[FaceDetection]:
    """Return the faces, in image coordinates, in a square `view` whose pixel z is at `origin + step * z`."""
    return [
        FaceDetection(
            origin + step * center, abs(step) * np.sqrt(extent.real * extent.imag), origin + step * points, confidence
        )
        for center, extent, points, confidence in detect_faces(cv2.convertScaleAbs(view, alpha=255))
    ]


def _detect_in_bilevel_view(view: np.ndarray, origin: complex, step: complex) -> list[FaceDetection]:
    """Blur a 1-bit line drawing or dither into gray tones before detection, because YuNet depends on shading."""
    lines, tones = (cv2.GaussianBlur(1 - view, (0, 0), deviation) for deviation in (1, 4))
    return _detect_in_view(0.85 * np.clip(1 - lines / 2 - 2 * tones, 0, 1), origin, step)


def _is_inside(face: FaceDetection, image: np.ndarray) -> bool:
    height, width = image.shape
    return all(0 <= point.real <= width and 0 <= point.imag <= height for point in reduce_to_three_points(face.points))

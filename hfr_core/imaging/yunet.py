"""The YuNet face detector. ONNX Runtime gives the results of OpenCV's FaceDetectorYN in a third of the time."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from hfr_core.compute.onnx_runtime import create_onnx_session
from hfr_core.storage.pretrained import YUNET

SCORE_THRESHOLD, NMS_IOU_THRESHOLD = 0.5, 0.3
STRIDES = (8, 16, 32)
# The model file has a fixed 640-pixel input. These protobuf encodings of a dimension have equal length.
FIXED_DIMENSION, DYNAMIC_DIMENSION = b"\x0a\x03\x08\x80\x05", b"\x0a\x03\x12\x01n"


class Detection(NamedTuple):
    """Points are complex numbers, x + iy."""

    center: complex
    extent: complex  # width + i * height of the bounding box
    points: np.ndarray  # both eyes, the nose and both mouth corners; in each pair, the viewer's left is first
    confidence: float


def detect_faces(image: np.ndarray) -> list[Detection]:
    """Return the faces in a square uint8 gray `image` whose side is a multiple of 32."""
    outputs = _get_session().run(None, {"input": np.repeat(image[None, None].astype(np.float32), 3, axis=1)})
    detections: list[Detection] = []
    for level, stride in enumerate(STRIDES):
        class_scores, objectness, boxes, points = (output[0] for output in outputs[level :: len(STRIDES)])
        confidences = np.sqrt(class_scores * objectness)[:, 0]
        cells = np.flatnonzero(confidences >= SCORE_THRESHOLD)
        rows, columns = np.divmod(cells, len(image) // stride)
        corners, boxes, points = columns + 1j * rows, boxes[cells].astype(float), points[cells].astype(float)
        centers, extents = corners + boxes.view(complex)[:, 0], np.exp(boxes).view(complex)[:, 1]
        geometry = (stride * values for values in (centers, extents, corners[:, None] + points.view(complex)))
        detections += map(Detection, *geometry, confidences[cells].tolist())
    boxes = [
        [
            int(coordinate)
            for point in (face.center - face.extent / 2, face.extent)
            for coordinate in (point.real, point.imag)
        ]
        for face in detections
    ]
    return [
        detections[index]
        for index in cv2.dnn.NMSBoxes(
            boxes, [face.confidence for face in detections], SCORE_THRESHOLD, NMS_IOU_THRESHOLD
        )
    ]


@cache
def load_detector_model(path: Path) -> bytes:
    """Return the model with a dynamic input size. `path` is the cache key, so each file is verified once."""
    return YUNET.fetch().read_bytes().replace(FIXED_DIMENSION, DYNAMIC_DIMENSION)


@cache
def _get_session() -> Any:
    return create_onnx_session(load_detector_model(YUNET.path))

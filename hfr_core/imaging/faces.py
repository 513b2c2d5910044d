"""Face extraction: from an image file to the aligned crops that features take as input."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cv2
import numpy as np

from hfr_core.config.schema import ARCFACE_PORTRAIT, DEFAULT_PORTRAIT, CachedView, FaceSettings, PortraitSettings
from hfr_core.errors import ImageError, format_list, replace_surrogates
from hfr_core.imaging.alignment import (
    NETWORK_CROP_SIZE,
    PORTRAIT_MARGIN,
    PORTRAIT_SIZE,
    Landmarks,
    align_face,
    get_crop_landmarks,
    rescale_points,
    resize_crop,
)
from hfr_core.imaging.arcface import DetectedLandmarks, align_arcface, select_points
from hfr_core.imaging.augmentation import EYE_DISTANCE, UNDISTORTED, apply_warp, sample_warp
from hfr_core.imaging.decoding import DecodedImage, ImageDecoder
from hfr_core.imaging.detection import find_landmarks
from hfr_core.imaging.pixel_formats import LUMA, convert_to_uint8
from hfr_core.imaging.sources import ImageSource
from hfr_core.imaging.yunet import load_detector_model
from hfr_core.storage.hashing import compute_sha256
from hfr_core.storage.pretrained import YUNET

CROP_VERSION = 3  # of decoding, detection and alignment; part of the cache key of everything computed from crops
MIN_CONTRAST = 2 / 255
# A large image is downscaled, but keeps this many pixels along its long side and from the eyes to the mouth.
MIN_DECODED_SIDE, MIN_EYE_MOUTH_PIXELS = 1000, 96


class Face(NamedTuple):
    crop: np.ndarray  # (150, 150) float32
    pixel_hash: str = ""  # the hash of the whole decoded image, which is equal for all lossless formats
    portraits: Mapping[PortraitSettings, np.ndarray] = {}  # (side, side, 3) uint8 RGB, if requested
    landmarks: Landmarks | None = None  # those used for alignment
    shared_outputs: dict[str, Any] | None = None  # by the hash of a network that several channels run

    @property
    def portrait(self) -> np.ndarray:
        return self.portraits[DEFAULT_PORTRAIT]

    @classmethod
    def from_crop(cls, rgb: np.ndarray) -> "Face":
        """Build from a (height, width, 3) uint8 image that is already cropped."""
        portraits = _DerivedPortraits({DEFAULT_PORTRAIT: _crop_portrait(rgb, DEFAULT_PORTRAIT)})
        return cls(resize_crop(rgb @ LUMA / 255), portraits=portraits)

    @classmethod
    def from_portrait(cls, portrait: np.ndarray, view: PortraitSettings = DEFAULT_PORTRAIT) -> "Face":
        """Build from a portrait in `view`. Only the default view yields the gray crop and the other views."""
        if view != DEFAULT_PORTRAIT:
            return cls(np.empty((0, 0), np.float32), portraits={view: portrait})
        return cls(
            resize_crop(portrait[PORTRAIT_MARGIN:-PORTRAIT_MARGIN, PORTRAIT_MARGIN:-PORTRAIT_MARGIN] @ LUMA / 255),
            portraits=_DerivedPortraits({DEFAULT_PORTRAIT: portrait}),
        )

    def mirror_horizontally(self) -> "Face":
        portraits = {view: cv2.flip(portrait, 1) for view, portrait in self.portraits.items()}
        is_derived = isinstance(self.portraits, _DerivedPortraits)
        return Face(cv2.flip(self.crop, 1), portraits=_DerivedPortraits(portraits) if is_derived else portraits)


class _DerivedPortraits(dict[PortraitSettings, np.ndarray]):
    """Holds the default portrait of a face without an original image, and resamples it for any other view."""

    def __missing__(self, view: PortraitSettings) -> np.ndarray:
        landmarks = Landmarks(*np.add(get_crop_landmarks(NETWORK_CROP_SIZE), PORTRAIT_MARGIN))
        return _crop_portrait(self[DEFAULT_PORTRAIT], view, landmarks)


class ImageFailure(NamedTuple):
    reason: str


def extract_face(
    image: ImageSource,
    settings: FaceSettings,
    *views: PortraitSettings,
    hashed: bool = False,
    approximate: bool = False,
) -> Face | ImageFailure:
    """Decode `image`, detect its landmarks if needed, and return the aligned face or the reason for failure.

    The face has a portrait for each of `views`. `pixel_hash` is computed only if `hashed` is set or the image is
    distorted, because for a large image it takes longer than all other steps. `approximate` saves passes of the
    detector, and changes all but ArcFace's portrait.
    """
    try:
        decoder, distortion = ImageDecoder(image.read_bytes(), with_color=bool(views)), image.distortion
        is_hashed = hashed or distortion != UNDISTORTED
        pixel_hash = compute_sha256(np.ascontiguousarray(decoder.decode().gray).data)[:24] if is_hashed else ""
        rng = np.random.default_rng(int(pixel_hash or "0", 16))  # seeded by content: equal for all matchers
        landmarks, detected = None, None
        if not image.is_precropped(settings):
            landmarks, detected = _locate_face(decoder, image.landmarks, views, approximate)
        if landmarks and distortion.landmark_error:
            landmarks = distortion.perturb_landmarks(landmarks, decoder.size, rng)
        gray, color = decoded = _decode_for_crop(decoder, landmarks)
        marks = landmarks.rescale(decoder.size, decoded.size) if landmarks else None
    except ImageError as error:
        return ImageFailure(str(error))
    if decoder.is_bilevel:  # blur, so that dither dots do not count as edges
        gray, color = cv2.GaussianBlur(gray, (0, 0), 1.5), None
    crop = align_face(gray, marks) if marks else resize_crop(gray)
    if np.ptp(crop) < MIN_CONTRAST:
        return ImageFailure("it is blank where the face should be; check the file and its landmarks")
    portraits = {}
    if views:
        pixels = convert_to_uint8(gray) if color is None else color
        points = rescale_points(select_points(landmarks, detected), decoder.size, decoded.size) if landmarks else None
        portraits = {view: _crop_portrait(pixels, view, marks, points) for view in views}
    if distortion.warp:
        warp = sample_warp(rng, distortion.warp * EYE_DISTANCE)
        portraits = {view: apply_warp(portrait, warp) for view, portrait in portraits.items()}
        return Face(apply_warp(crop, warp, NETWORK_CROP_SIZE), pixel_hash, portraits)
    return Face(crop, pixel_hash, portraits, landmarks)


def _locate_face(
    decoder: ImageDecoder, given: Landmarks | None, views: Sequence[PortraitSettings], approximate: bool
) -> tuple[Landmarks, DetectedLandmarks | None]:
    """Return the `given` or detected landmarks, and the detection if there is one.

    Landmarks lack the nose and the mouth corners, so ArcFace's view runs the detector even if they are given.
    """
    if given is None:
        # The landmarks of a large image select the resolution at which it is decoded, so they must be exact.
        detected = detect_landmarks(decoder, approximate and max(decoder.size) < 2 * MIN_DECODED_SIDE)
        return detected.landmarks, detected
    if ARCFACE_PORTRAIT in views:
        with suppress(ImageError):
            return given, detect_landmarks(decoder)
    return given, None


def detect_landmarks(decoder: ImageDecoder, approximate: bool = False) -> DetectedLandmarks:
    """Return the landmarks in full-size pixels.

    A small face in a large image is detected again at a higher resolution.
    """

    def detect_in_view(view: DecodedImage) -> DetectedLandmarks:
        landmarks, points = find_landmarks(view.gray, decoder.is_bilevel, approximate)
        sizes = view.size, decoder.size
        return DetectedLandmarks(landmarks.rescale(*sizes), rescale_points(points, *sizes))

    try:
        detected = detect_in_view(coarse := _decode_for_crop(decoder, None))
    except ImageError as error:
        raise ImageError(f"on the first of its pages, {error}" if decoder.has_more_pages else str(error)) from None
    if (fine := _decode_for_crop(decoder, detected.landmarks)) is not coarse:
        with suppress(ImageError):
            return detect_in_view(fine)
    return detected


def _decode_for_crop(decoder: ImageDecoder, landmarks: Landmarks | None) -> DecodedImage:
    """Decode at the lowest resolution that suffices for detection or, given `landmarks`, for the crops."""
    return decoder.decode(
        min(
            max(decoder.size) / MIN_DECODED_SIDE,
            landmarks.eye_mouth_distance / MIN_EYE_MOUTH_PIXELS if landmarks else np.inf,
        )
    )


def _crop_portrait(
    image: np.ndarray, view: PortraitSettings, landmarks: Landmarks | None = None, points: np.ndarray | None = None
) -> np.ndarray:
    """Return the RGB portrait of a gray or RGB `image`. Without `landmarks`, the whole image is LightCNN's crop."""
    if view.alignment == "lightcnn":
        margin = view.side * PORTRAIT_MARGIN // PORTRAIT_SIZE
        side = view.side - 2 * margin
        square = align_face(image, landmarks, side, margin) if landmarks else resize_crop(image, side, margin)
    elif landmarks:
        square = align_arcface(image, select_points(landmarks, None) if points is None else points)
    else:
        return _crop_portrait(resize_crop(image, NETWORK_CROP_SIZE), view, get_crop_landmarks(NETWORK_CROP_SIZE))
    return square if square.ndim == 3 else np.dstack([square] * 3)


def map_faces[Result](
    work: Callable[[list[Face]], Iterable[Result]],
    images: Iterable[ImageSource],
    settings: FaceSettings,
    views: Sequence[PortraitSettings] = (),
    hashed: bool = False,
    approximate: bool = False,
) -> list[Result | ImageFailure]:
    """Return the result or the failure of each image. `work` receives all usable faces as one batch."""
    outcomes = [extract_face(image, settings, *views, hashed=hashed, approximate=approximate) for image in images]
    results = iter(work([face for face in outcomes if isinstance(face, Face)]))
    return [face if isinstance(face, ImageFailure) else next(results) for face in outcomes]


def list_failures(images: Iterable[ImageSource], results: Iterable[object]) -> list[str]:
    """Return a line `path: reason` for each image whose result is an `ImageFailure`."""
    pairs = zip(images, results, strict=True)
    return [
        replace_surrogates(f"{image.path}: {result.reason}")
        for image, result in pairs
        if isinstance(result, ImageFailure)
    ]


def raise_image_failures(problems: Sequence[str]) -> None:
    if problems:
        raise ImageError(format_list(f"{len(problems)} image(s) cannot be used", problems))


def prefetch_detector(images: Iterable[ImageSource], settings: FaceSettings, views: Sequence[CachedView] = ()) -> None:
    """Load the detector's weights if any image needs them, so that workers do not each download them."""
    always_detects = ARCFACE_PORTRAIT in views
    if any((always_detects or image.landmarks is None) and not image.is_precropped(settings) for image in images):
        load_detector_model(YUNET.path)

"""Conversion of an opened image of any mode and bit depth to gray and RGB arrays."""

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
UINT16_MAX = 65_535
WHITE_IS_ZERO = 0
ImagePlanes = tuple[np.ndarray, np.ndarray | None]  # gray, and RGB if requested and the image has color


def decode_8_bit(image: Image.Image, reduction: int, with_color: bool) -> ImagePlanes:
    """Return uint8 planes, downscaled by `reduction`, with transparency composited onto white."""
    if image.has_transparency_data:
        image = image.convert("RGBA").reduce(reduction)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    elif reduction > 1:
        image = _convert_mode(image, "L" if image.mode in ("1", "L") else "RGB").reduce(reduction)
    has_color = with_color and image.mode not in ("1", "L")
    return np.asarray(_convert_mode(image, "L")), np.asarray(_convert_mode(image, "RGB")) if has_color else None


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    """Like `Image.convert`, but without a copy if `image` already has `mode`."""
    return image if image.mode == mode else image.convert(mode)


def is_white_zero(image: Image.Image) -> bool:
    """Return whether the TIFF tags of `image` define 0 as white. Pillow inverts only images of up to 8 bits."""
    return image.getexif().get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO


def _read_high_depth_samples(image: ImageFile.ImageFile, content: bytes) -> np.ndarray | None:
    """Return the samples of an image with more than 8 bits, else None. Pillow keeps them only for plain gray."""
    if image.format == "HEIF" and image.info["bit_depth"] > 8:
        return np.asarray(pillow_heif.open_heif(content, convert_hdr_to_8bit=False))
    if image.mode.startswith(("I", "F")):
        gray = np.asarray(image)
        if image.mode != "F" and is_white_zero(image):
            return UINT16_MAX - gray
        return np.where(gray == image.info["transparency"], UINT16_MAX, gray) if image.has_transparency_data else gray
    if image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in image.tile):
        if image.format == "BMP":  # in BMP, 16 bits are per pixel and not per sample
            return None
        samples = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
        if samples is None:
            raise OSError("its 16-bit samples cannot be read")
        return samples[..., [2, 1, 0, 3][: samples.shape[2]]]
    return None


def decode_high_bit_depth(image: ImageFile.ImageFile, content: bytes, with_color: bool) -> ImagePlanes | None:
    """Return float32 gray and uint8 RGB planes of an image with more than 8 bits per sample, else None.

    A narrow range of values, as from a thermal camera, is stretched to [0, 1].
    """
    if (samples := _read_high_depth_samples(image, content)) is None:
        return None
    planes = np.divide(np.atleast_3d(samples), 1 if samples.dtype.kind == "f" else UINT16_MAX, dtype=np.float32)
    gray = planes[..., :3] @ LUMA if planes.shape[2] >= 3 else planes[..., 0]
    low, high = _compute_robust_range(gray)
    needs_stretch = high > low and (high - low < 0.25 or low < 0 or high > 1.001)

    def normalize_planes(values: np.ndarray) -> np.ndarray:
        if needs_stretch:
            values = (values - low) / (high - low)
        if planes.shape[2] in (2, 4):
            values = 1 + (values - 1) * planes[..., -1:]
        return np.clip(values, 0, 1)

    rgb = convert_to_uint8(normalize_planes(planes[..., :3])) if with_color and planes.shape[2] >= 3 else None
    return normalize_planes(gray[..., None])[..., 0], rgb


def _compute_robust_range(gray: np.ndarray) -> tuple[np.number, np.number]:
    """Return the minimum and maximum of `gray`, ignoring isolated outliers such as hot and dead sensor pixels."""
    low, high, smooth = gray.min(), gray.max(), cv2.medianBlur(gray, 3)
    if not np.isfinite(high - low):
        raise ValueError("some pixel values are not finite")
    smooth_low, smooth_high = smooth.min(), smooth.max()
    return (smooth_low, smooth_high) if 0 < 4 * (smooth_high - smooth_low) < high - low else (low, high)


def convert_to_uint8(values: np.ndarray) -> np.ndarray:
    """Quantize `values` from [0, 1] to 0..255."""
    return np.rint(values * 255).astype(np.uint8)

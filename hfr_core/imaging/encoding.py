"""Encoding of PIL images and arrays as lossless image files, so that every input passes through the same decoder.

Inputs are left uncompressed, because compressing a large image takes far longer than embedding it.
"""

import io
from contextlib import suppress

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps
from PIL.PngImagePlugin import PngInfo

from hfr_core.errors import ImageError
from hfr_core.imaging.decoding import FORMATS, MAX_PIXELS, translate_decoder_errors
from hfr_core.imaging.pixel_formats import UINT16_MAX, is_white_zero
from hfr_core.storage.streams import read_stream

CHANNEL_COUNTS = (1, 3, 4)
TIFF_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "F")  # stored without conversion
ALPHA_MODES = {"La": "LA", "RGBa": "RGBA", "PA": "RGBA"}  # the mode to store instead; the default is RGB
FLOAT_TOLERANCE = 1e-5  # rounding error that is accepted in float pixel values


def encode_pil_image(image: Image.Image, max_file_bytes: int) -> bytes:
    """Return an image file that decodes like the file that `image` was opened from. `image` is not modified.

    If Pillow has not loaded the pixels yet, this is the original file. Otherwise it holds the loaded pixels, in which
    Pillow has reduced 16-bit color to 8 bits.
    """
    _validate_size(*image.size)
    with translate_decoder_errors():
        if content := _read_original_file(image, max_file_bytes):
            return content
        copy = image.copy()  # loads `image`; the TIFF reader applies and removes the orientation tag at that point
        if copy.mode.startswith("I;16"):
            copy = Image.fromarray(np.asarray(copy).astype("<u2", copy=False))
        if copy.mode.startswith("I") and is_white_zero(image):
            copy = Image.fromarray(UINT16_MAX - np.asarray(copy))
        # Drop the other metadata: the TIFF writer would reuse `compression`, which may be lossy.
        copy.info = {key: value for key, value in image.info.items() if key == "transparency"}
        with suppress(LookupError):  # the tag is absent or has no value
            copy.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
        ImageOps.exif_transpose(copy, in_place=True)
        if copy.mode not in TIFF_MODES:
            copy = copy.convert(ALPHA_MODES.get(copy.mode, "RGB"))
        if copy.has_transparency_data and copy.mode not in ("LA", "RGBA"):  # TIFF has no transparent color
            return _save_image(copy, "PNG", compress_level=0)
        return _save_image(copy, "TIFF")


def encode_array(array: np.ndarray) -> bytes:
    """Return an image file of `array`: gray (height, width), or (height, width, channels) of gray, RGB or RGBA.

    The dtype is uint8, uint16, bool, or a float with values in [0, 1].
    """
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in CHANNEL_COUNTS):
        hint = ""
        if array.ndim == 3 and len(array) in CHANNEL_COUNTS:
            hint = "; for a channels-first image, use np.moveaxis(array, 0, -1); for several gray images, list(array)"
        raise ImageError(f"the array has shape {array.shape}, not (height, width) or (height, width, 1, 3 or 4){hint}")
    _validate_size(array.shape[1], array.shape[0])
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    array = _convert_dtype(array)
    if array.ndim == 3 and array.dtype == np.uint16:  # Pillow has no mode for 16-bit color
        bgr = cv2.cvtColor(array, cv2.COLOR_RGB2BGR if array.shape[2] == 3 else cv2.COLOR_RGBA2BGRA)
        options = [cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]
        return cv2.imencode(".png", bgr, options)[1].tobytes()
    return _save_image(Image.fromarray(array), "TIFF")


def _validate_size(width: int, height: int) -> None:
    if not width * height:
        raise ImageError(f"the image is empty ({width}x{height} pixels)")
    if width * height > MAX_PIXELS:
        raise ImageError(f"its {width}x{height} pixels exceed {MAX_PIXELS // 10**6} megapixels; scale it down")


def _read_original_file(image: Image.Image, max_bytes: int) -> bytes | None:
    """Return the file behind `image`, or None if the pixels are loaded or the caller changed how they will load."""
    if not (isinstance(image, ImageFile.ImageFile) and image.tile and image.fp and image.format in (*FORMATS, "MPO")):
        return None
    content = read_stream(image.fp, max_bytes)
    # The base class's `getexif`, unlike PNG's, does not load the pixels.
    actual, expected = (
        (each.tell(), each.size, each.mode, each.info.get("transparency"), orientation)
        for each in (image, Image.open(io.BytesIO(content)))
        for orientation in [Image.Image.getexif(each).get(ExifTags.Base.Orientation)]
    )
    return content if actual == expected else None


def _convert_dtype(array: np.ndarray) -> np.ndarray:
    """Return `array` as uint8, as uint16 in native byte order, or as 2-D bool."""
    if array.dtype.kind == "b":
        return array if array.ndim == 2 else array * np.uint8(255)
    if array.dtype.kind == "u" and array.itemsize <= 2:
        return array.astype(f"u{array.itemsize}", copy=False)
    if array.dtype.kind == "f":
        return _quantize_floats(array)
    raise ImageError(f"the array has dtype {array.dtype}; convert it to uint8, uint16, bool, or floats in [0, 1]")


def _quantize_floats(array: np.ndarray) -> np.ndarray:
    """Return uint8 if that is lossless, so that `pixels / 255` decodes exactly like `pixels`; otherwise uint16."""
    minimum, maximum = float(array.min()), float(array.max())
    if not np.isfinite([minimum, maximum]).all():
        raise ImageError("the array contains NaN or infinite values")
    if minimum < -FLOAT_TOLERANCE or maximum > 1 + FLOAT_TOLERANCE:
        raise ImageError(
            f"the array's float values range from {minimum:g} to {maximum:g}; scale them to [0, 1], or convert to uint8"
        )
    scaled = np.multiply(array, UINT16_MAX, dtype=np.float32)
    samples = np.rint(scaled, out=scaled).clip(0, UINT16_MAX, out=scaled).astype(np.uint16, order="C")
    low_bytes = samples.astype(np.uint8)
    return low_bytes if np.array_equal(low_bytes * np.uint16(257), samples) else samples  # 257 = 65,535 / 255


def _save_image(image: Image.Image, image_format: str, **options: object) -> bytes:
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def encode_labeled_png(image: np.ndarray, description: str) -> bytes:
    """Return a PNG file of `image` with the text chunk `Description`."""
    metadata, buffer = PngInfo(), io.BytesIO()
    metadata.add_text("Description", description)
    Image.fromarray(image).save(buffer, "PNG", pnginfo=metadata, compress_level=1)
    return buffer.getvalue()

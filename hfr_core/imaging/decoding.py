"""Decoding of image files to upright pixel arrays."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from hfr_core.errors import ImageError
from hfr_core.imaging import pdf
from hfr_core.imaging.pixel_formats import ImagePlanes, decode_8_bit, decode_high_bit_depth

pillow_heif.register_heif_opener(thumbnails=False)

FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "PPM", "WEBP", "HEIF", "GIF", "JPEG2000", "AVIF"]
UNKNOWN_FORMAT_MESSAGE = (
    "not a JPEG, PNG, TIFF, BMP, PGM, WebP, HEIC, GIF, JPEG 2000 or AVIF image, nor a PDF; or it is truncated"
)
MAX_PIXELS = 80_000_000  # an A4 page at 600 dpi has 35 million
MAX_FILE_BYTES = 700_000_000  # MAX_PIXELS of uncompressed 16-bit RGBA take 640 MB
EXIF_MARKER, HIDDEN_MARKER = b"Exif\0\0", b"exif\0\0"
REDUCTION_FACTORS = (1, 2, 4, 8)  # the factors that the JPEG decoder supports natively
Size = tuple[int, int]  # width and height


class DecodedImage(NamedTuple):
    gray: np.ndarray  # (height, width) float32 in [0, 1]
    color: np.ndarray | None  # (height, width, 3) uint8 RGB; None if not requested, or if the image is gray

    @property
    def size(self) -> Size:
        return self.gray.shape[1], self.gray.shape[0]


class ImageDecoder:
    """Decodes an image file at a requested resolution, applies its EXIF orientation and composites it onto white."""

    def __init__(self, content: bytes, with_color: bool = False) -> None:
        self._content, self._with_color, self._decoded = content, with_color, dict[int, DecodedImage]()
        self._image, self._high_depth_planes, self._orientation = None, None, 1
        with translate_decoder_errors():
            if pdf.is_pdf(content):
                self._stored_size, self.is_bilevel = pdf.measure_page(content, MAX_PIXELS)
            else:
                self._image = image = _open_image(content)
                self._high_depth_planes = decode_high_bit_depth(image, content, with_color)
                self._stored_size, self.is_bilevel = image.size, image.mode in ("1", "P") and bool(image.getcolors(2))
                if image.format not in ("TIFF", "HEIF"):  # these readers apply the orientation themselves
                    with suppress(IndexError):  # the tag has no value
                        self._orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        width, height = self._stored_size
        self.size = (height, width) if self._orientation in (5, 6, 7, 8) else (width, height)

    @property
    def has_more_pages(self) -> bool:
        """Whether the file is a multi-page TIFF, of which only the first page is decoded."""
        return self._image is not None and self._image.format == "TIFF" and getattr(self._image, "is_animated", False)

    def decode(self, max_reduction: float = 1) -> DecodedImage:
        """Return the image, downscaled by the largest of `REDUCTION_FACTORS` that does not exceed `max_reduction`."""
        reduction = max(factor for factor in REDUCTION_FACTORS if factor <= max(max_reduction, 1))
        if reduction not in self._decoded:
            with translate_decoder_errors():
                gray, rgb = self._decode_planes(reduction)
                gray, rgb = self._apply_orientation(gray), rgb if rgb is None else self._apply_orientation(rgb)
            self._decoded[reduction] = DecodedImage(
                np.divide(gray, 255, dtype="f4") if gray.dtype == np.uint8 else gray, rgb
            )
        return self._decoded[reduction]

    def _decode_planes(self, reduction: int) -> ImagePlanes:
        image, size = (
            self._image,
            (max(self._stored_size[0] // reduction, 1), max(self._stored_size[1] // reduction, 1)),
        )
        if image is None:
            return decode_8_bit(pdf.render_page(self._content, size[0]), 1, self._with_color)
        if self._high_depth_planes:
            gray, rgb = self._high_depth_planes
            return _downscale(gray, size), rgb if rgb is None else _downscale(rgb, size)
        if image.format in ("JPEG", "MPO") and reduction > 1:
            image = _open_image(self._content)
            image.draft(None, size)
            reduction = 1
        return decode_8_bit(image, reduction, self._with_color)

    def _apply_orientation(self, pixels: np.ndarray) -> np.ndarray:
        """Rotate or flip `pixels`. Only the orientation tag is copied, so other damaged EXIF tags have no effect."""
        if self._orientation == 1:
            return pixels
        image = Image.fromarray(pixels)
        image.getexif()[ExifTags.Base.Orientation] = self._orientation
        return np.asarray(ImageOps.exif_transpose(image))


def read_pixel_count(content: bytes) -> int:
    """Return the pixel count from the file header, or 0 if it is unreadable; `ImageDecoder` then reports why."""
    with suppress(ImageError), translate_decoder_errors():
        return math.prod(ImageDecoder(content).size if pdf.is_pdf(content) else _open_image(content).size)
    return 0


def is_image_name(name: str) -> bool:
    """Return whether `name` has an image extension. Unsupported formats count, so that they are reported."""
    image_format = Image.registered_extensions().get(name[name.rfind(".") :].lower())
    return image_format in Image.OPEN or image_format in ("MPO", "PDF")


def _open_image(content: bytes) -> ImageFile.ImageFile:
    if not content:
        raise ImageError("the file is empty; copy or save it again")
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:  # Pillow 13.1 rejects a JPEG whose EXIF has an empty resolution tag
        image = Image.open(io.BytesIO(content.replace(EXIF_MARKER, HIDDEN_MARKER, 1)), formats=["JPEG"])
        segments = (data for _, data in getattr(image, "applist", ()) if data.startswith(HIDDEN_MARKER))
        image.info["exif"] = next(segments, b"").removeprefix(HIDDEN_MARKER)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Convert any exception of a decoder, except `MemoryError`, to `ImageError`."""
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise ImageError(UNKNOWN_FORMAT_MESSAGE) from None
    except Image.DecompressionBombError:
        raise ImageError(f"larger than {MAX_PIXELS // 10**6} megapixels; scale it down") from None
    except Exception as error:  # decoders have no common exception type
        raise ImageError(f"the file is damaged or truncated ({error}); copy or save it again") from None


def _downscale(pixels: np.ndarray, size: Size) -> np.ndarray:
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)

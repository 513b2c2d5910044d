"""Conversion of image arguments, in each accepted form, to `ImageSource`."""

import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from hfr_core.config.schema import FaceSettings
from hfr_core.errors import ImageError, RequestError, StoreError, replace_surrogates
from hfr_core.imaging.alignment import Landmarks
from hfr_core.imaging.augmentation import UNDISTORTED, Distortion
from hfr_core.imaging.decoding import MAX_FILE_BYTES
from hfr_core.imaging.encoding import CHANNEL_COUNTS, encode_array, encode_pil_image
from hfr_core.storage.hashing import compute_sha256
from hfr_core.storage.locations import Location, S3Path, parse_location, read_bounded
from hfr_core.storage.streams import read_stream

DEFAULT_NAME = "image"
MIN_STACK_WIDTH = 16  # a shorter last axis of a 3-D array is a channel axis


@dataclass(frozen=True, slots=True)
class ImageSource:
    """An encoded image file, stored or in memory, and what is known about the position of its face."""

    path: Location  # only a name for messages if `content` is set
    landmarks: Landmarks | None = None
    cropped: bool = False
    content: bytes | None = field(default=None, repr=False)
    distortion: Distortion = UNDISTORTED  # for robustness evaluation

    def read_bytes(self) -> bytes:
        try:
            return read_bounded(self.path, MAX_FILE_BYTES) if self.content is None else self.content
        except StoreError:
            raise
        except (OSError, ValueError) as error:
            raise _create_read_error(error) from None

    def load_content(self) -> "ImageSource":
        """Return a copy with `content` set, so that hashing and decoding see the same bytes."""
        try:
            return replace(self, content=self.read_bytes())
        except ImageError:
            return self  # `extract_face` reports the error

    @property
    def sha256(self) -> str:
        """The digest of `content`; empty if the file has not been read."""
        return "" if self.content is None else compute_sha256(self.content)

    def is_precropped(self, settings: FaceSettings) -> bool:
        """Return whether the whole image is the face crop. That is always so for a matcher trained on such crops."""
        return settings.cropped or (self.cropped and self.landmarks is None)


ImageInput = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Image.Image | np.ndarray | ImageSource
_PATH_TYPES = (str, os.PathLike, S3Path)
_BYTES_TYPES = (bytes, bytearray, memoryview)


def to_image_source(image: ImageInput) -> ImageSource:
    """Convert one image to an `ImageSource`.

    Args:
        image: One of these.

            - A path or an `s3://` URL. The file is read later.
            - The bytes of an image file.
            - A binary file object. If seekable, it is read from its start, and its position is restored.
            - A PIL image of any mode. Its EXIF orientation applies.
            - An array of shape (height, width) or (height, width, 1, 3 or 4), in RGB(A) order. Its dtype is uint8,
              uint16, bool, or a float with values in [0, 1].

    Raises:
        RequestError: `image` has another type, or cannot be read or interpreted.
    """
    return _convert_image(image, DEFAULT_NAME)


def to_image_sources(images: ImageInput | Iterable[ImageInput]) -> list[ImageSource]:
    """Convert an iterable of images, an array that stacks images along its first axis, or a single image.

    An image without a file name is named by its index, such as `image[2]`. An array of shape (3 or 4, height, width)
    is rejected, because it may be one channels-first image.
    """
    batch: Any = _unwrap_array(images)
    if not _is_batch(batch):
        return [to_image_source(batch)]
    return [_convert_image(image, f"{DEFAULT_NAME}[{index}]") for index, image in enumerate(batch)]


def _unwrap_array(value: Any) -> Any:
    """Convert an array-like, such as a pandas Series or a CPU tensor, to an ndarray. Return other values unchanged."""
    return np.asarray(value) if hasattr(value, "__array__") and not isinstance(value, np.generic) else value


def _is_batch(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        if value.ndim == 3:
            return value.shape[2] >= MIN_STACK_WIDTH and len(value) not in CHANNEL_COUNTS[1:]
        return value.ndim == 4 or (value.ndim == 1 and value.dtype.kind in "OUT")  # objects or strings
    is_single = isinstance(value, (*_PATH_TYPES, *_BYTES_TYPES, Image.Image, Mapping)) or hasattr(value, "read")
    return isinstance(value, Iterable) and not is_single


def _convert_image(image: Any, default_name: str) -> ImageSource:
    if isinstance(image, ImageSource):
        return image
    if isinstance(image, _PATH_TYPES):
        return ImageSource(parse_location(image))
    image = _unwrap_array(image)
    name = _get_file_name(image) or default_name
    try:
        return ImageSource(Path(name), content=_encode_image(image))
    except RequestError as error:
        raise type(error)(replace_surrogates(f"{name}: {error}")) from None


def _get_file_name(image: Any) -> str:
    name = getattr(image, "filename" if isinstance(image, Image.Image) else "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""  # it may be a file descriptor


def _encode_image(image: Any) -> bytes:
    if isinstance(image, _BYTES_TYPES):
        return bytes(image)
    if isinstance(image, Image.Image):
        return encode_pil_image(image, MAX_FILE_BYTES)
    if isinstance(image, np.ndarray):
        return encode_array(image)
    if hasattr(image, "read"):
        return _read_file_object(image)
    raise RequestError(
        f"an image is a path, bytes, a binary file object, a PIL image or an array, not {type(image).__name__}"
    )


def _read_file_object(file: Any) -> bytes:
    try:
        is_text = isinstance(file.read(0), str)
        content = b"" if is_text else read_stream(file, MAX_FILE_BYTES)
    except io.UnsupportedOperation:
        raise ImageError('the file object is not readable; open it with mode "rb"') from None
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise _create_read_error(error) from None
    if is_text:
        raise ImageError('the file object is in text mode; open it with mode "rb"')
    if not content:
        raise ImageError("the file object is empty, or it is a stream that has already been read")
    return content


def _create_read_error(error: Exception) -> ImageError:
    return ImageError(f"it cannot be read ({getattr(error, 'strerror', None) or error})")

"""Decoding of image files in each supported format, mode and bit depth."""

import io
import struct
import zlib
from contextlib import suppress

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from hfr_core.errors import ImageError
from hfr_core.imaging.decoding import ImageDecoder
from tests.support.images import STORED_ORIENTATIONS, build_exif, decode_gray, encode_image

GRAY = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8), np.uint8), (96, 64))
GRAY_16 = np.linspace(0, 65535, 64 * 96).astype(np.uint16).reshape(64, 96)


def decode_color(content, with_color=True):
    return ImageDecoder(content, with_color).decode().color


def insert_png_chunk(png, kind, body):
    return png[:33] + struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) + png[33:]


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "TIFF", "BMP", "PPM", "WEBP", "HEIF", "GIF", "JPEG2000", "AVIF", "PDF"]
)
def test_each_format_decodes_to_same_pixels(image_format, mode):
    actual = decode_gray(
        encode_image(
            Image.fromarray(GRAY).convert(mode), image_format, **({} if image_format == "TIFF" else {"quality": 95})
        )
    )
    assert actual.dtype == np.float32
    assert np.abs(actual - GRAY / 255).mean() < (
        0.01 if image_format in ("JPEG", "WEBP", "HEIF", "AVIF", "PDF") else 1e-6
    )


@pytest.mark.parametrize(("mode", "image_format"), [("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LA", "PNG")])
def test_each_mode_decodes_to_same_pixels(mode, image_format):
    assert (
        np.abs(decode_gray(encode_image(Image.fromarray(GRAY).convert(mode), image_format)) - GRAY / 255).mean() < 0.01
    )


@pytest.mark.parametrize("orientation", STORED_ORIENTATIONS)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF", "AVIF"])
def test_exif_orientation_is_applied(image_format, orientation):
    actual = decode_gray(
        encode_image(STORED_ORIENTATIONS[orientation](GRAY).copy(), image_format, exif=build_exif(orientation))
    )
    assert np.abs(actual - GRAY / 255).mean() < 0.03


@pytest.mark.parametrize("orientation", STORED_ORIENTATIONS)
def test_16_bit_exif_orientation_is_applied(orientation):
    stored = STORED_ORIENTATIONS[orientation](GRAY_16).copy()
    color_png = insert_png_chunk(
        cv2.imencode(".png", np.dstack([stored] * 3))[1].tobytes(), b"eXIf", build_exif(orientation)[6:]
    )
    for content in (
        *(encode_image(stored, image_format, exif=build_exif(orientation)) for image_format in ("PNG", "TIFF")),
        color_png,
    ):
        np.testing.assert_allclose(decode_gray(content), GRAY_16 / 65535, atol=1e-6)


def test_transparency_is_composited_onto_white():
    ink = np.zeros((*GRAY.shape, 4), np.uint8)
    ink[..., 3] = 255 - GRAY
    for content in (
        encode_image(ink),
        encode_image(ink, "WEBP", lossless=True),
        cv2.imencode(".png", ink * np.uint16(257))[1],
    ):
        np.testing.assert_allclose(decode_gray(bytes(content)), GRAY / 255, atol=1 / 255)
    palette = Image.new("P", (4, 4), 0)
    assert decode_gray(encode_image(palette, transparency=0)).min() == 1


@pytest.mark.parametrize(("suffix", "channel_count"), [(".png", 1), (".tif", 1), (".pgm", 1), (".png", 3), (".tif", 3)])
def test_16_bit_precision_is_preserved(suffix, channel_count):
    content = cv2.imencode(suffix, np.dstack([GRAY_16] * channel_count))[1].tobytes()
    np.testing.assert_allclose(decode_gray(content), GRAY_16 / 65535, atol=1e-6)


def test_16_bit_gray_supports_transparency_and_white_is_zero():
    assert decode_gray(encode_image(GRAY_16, transparency=0))[0, 0] == 1
    tag = struct.pack("<HHI", 262, 3, 1)
    negative = encode_image(65535 - GRAY_16, "TIFF").replace(tag + b"\1", tag + b"\0")
    np.testing.assert_allclose(decode_gray(negative), GRAY_16 / 65535, atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_exif_raises_only_image_error():
    tags = Image.Exif()
    tags.update({0x0112: 6, 0x010F: "camera", 0x011A: 72.0})
    content, rng, decoded_count = encode_image(GRAY, "JPEG", exif=tags), np.random.default_rng(0), 0
    for offset, value in rng.integers((30, 0), (100, 13), (400, 2)):
        with suppress(ImageError):
            decoded_count += decode_gray(content[:offset] + bytes([value]) + content[offset + 1 :]).size == GRAY.size
    assert decoded_count > 350


def test_empty_resolution_tag_preserves_orientation():
    tags = Image.Exif()
    tags.update({0x0112: 6, 0x011A: 72.0})
    content, entry = encode_image(GRAY, "JPEG", exif=tags), struct.pack(">HH", 0x011A, 5)
    empty = content.replace(entry + b"\0\0\0\1", entry + bytes(4))
    assert empty != content
    np.testing.assert_array_equal(decode_gray(empty), decode_gray(content))


def test_16_bit_luma_matches_8_bit():
    rgb = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    png_16 = cv2.imencode(".png", rgb[..., ::-1] * np.uint16(257))[1].tobytes()
    np.testing.assert_allclose(decode_gray(png_16), decode_gray(encode_image(rgb)), atol=1 / 255)


def test_high_depth_heic_preserves_precision():
    content = io.BytesIO()
    pillow_heif.from_bytes("I;16", GRAY_16.shape[::-1], GRAY_16.tobytes()).save(content, quality=-1)
    actual = decode_gray(content.getvalue())
    assert len(np.unique(actual)) > 900
    np.testing.assert_allclose(actual, GRAY_16 / 65535, atol=0.003)


def test_narrow_16_bit_range_is_stretched():
    levels = GRAY - GRAY.min()
    narrow = levels.astype(np.uint16) + 29_000
    np.testing.assert_allclose(decode_gray(encode_image(narrow)), levels / levels.max(), atol=1e-4)
    narrow[20, 20], narrow[40, 40] = 65_535, 0
    assert np.abs(decode_gray(encode_image(narrow)) - levels / levels.max()).mean() < 0.02


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"path,subject\n", "not a JPEG"),
        (encode_image(GRAY, "JPEG")[:-300], "damaged"),
        (encode_image(GRAY)[:-300], "damaged"),
        (encode_image(np.full((4, 4), np.nan, np.float32), "TIFF"), "not finite"),
        (encode_image(GRAY, "PDF")[:-600], "damaged"),
        (encode_image(GRAY, "PDF", save_all=True, append_images=[Image.fromarray(GRAY)]), "has 2 pages"),
        (b"P5 9000 9000 255\n", "megapixels"),
        (b"P5 90000 90000 255\n", "megapixels"),
    ],
    ids=["empty", "text", "short jpeg", "short png", "nan", "short pdf", "two pages", "large", "huge"],
)
def test_invalid_file_error_names_cause(content, message):
    with pytest.raises(ImageError, match=message):
        decode_gray(content)


@pytest.mark.parametrize("orientation", [1, 6])
def test_color_output_applies_orientation_depth_and_transparency(orientation):
    rgb = np.dstack([255 - GRAY, GRAY, GRAY // 2])
    stored = np.dstack([STORED_ORIENTATIONS[orientation](plane) for plane in rgb.transpose(2, 0, 1)])
    np.testing.assert_array_equal(decode_color(encode_image(stored, exif=build_exif(orientation))), rgb)
    png_16 = cv2.imencode(".png", rgb[..., ::-1].astype(np.uint16) * 257)[1].tobytes()
    np.testing.assert_array_equal(decode_color(png_16), rgb)
    assert decode_color(encode_image(np.dstack([rgb, 0 * GRAY]))).min() == 255
    assert decode_color(encode_image(rgb), with_color=False) is decode_color(encode_image(GRAY)) is None

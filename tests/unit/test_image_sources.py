"""Every accepted form of an image argument decodes like the equivalent file."""

import io
import os
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hfr_core.errors import ImageError, RequestError
from hfr_core.imaging import sources
from hfr_core.imaging.decoding import ImageDecoder
from hfr_core.imaging.sources import ImageSource, to_image_source, to_image_sources
from tests.support.images import STORED_ORIENTATIONS, build_exif, encode_image

RGBA = np.random.default_rng(0).integers(0, 256, (24, 32, 4), np.uint8)
RGBA_16 = np.random.default_rng(1).integers(0, 65536, (24, 32, 4), np.uint16)
RGB, GRAY, GRAY_16 = RGBA[..., :3], RGBA[..., 0], RGBA_16[..., 0]
PNG = encode_image(RGB)
PALETTE_IMAGE = Image.fromarray(RGB).quantize(16)
PHOTOMETRIC_TAG = bytes.fromhex("0601 0300 01000000")


def encode_16_bit_png(rgba):
    return cv2.imencode(".png", rgba[..., [2, 1, 0, 3][: rgba.shape[2]]])[1].tobytes()


FILES = {
    "rgb": PNG,
    "rgba": encode_image(RGBA),
    "gray": encode_image(GRAY),
    "gray alpha": encode_image(RGBA[..., :2]),
    "1-bit": encode_image(GRAY > 127),
    "1-bit group4": encode_image(GRAY > 127, "TIFF", compression="group4"),
    "palette": encode_image(PALETTE_IMAGE),
    "palette alpha": encode_image(Image.fromarray(RGBA).quantize(16)),
    "palette transparent index": encode_image(PALETTE_IMAGE, "GIF", transparency=3),
    "two-color transparent": encode_image(Image.fromarray(RGB).quantize(2), transparency=0),
    "gray transparent level": encode_image(GRAY, transparency=int(GRAY[0, 0])),
    "rgb transparent color": encode_image(RGB, transparency=tuple(RGB[0, 0].tolist())),
    "16-bit": encode_image(GRAY_16),
    "16-bit narrow": encode_image(GRAY_16 // 100 + 9000),
    "16-bit transparent level": encode_image(GRAY_16, transparency=int(GRAY_16[0, 0])),
    "16-bit big-endian": encode_image(GRAY_16.astype(">u2"), "TIFF"),
    "16-bit white is zero": encode_image(GRAY_16, "TIFF").replace(PHOTOMETRIC_TAG + b"\1", PHOTOMETRIC_TAG + b"\0"),
    "16-bit pgm": encode_image(GRAY_16, "PPM"),
    "float": encode_image(GRAY.astype(np.float32), "TIFF"),
    "cmyk": encode_image(Image.fromarray(RGB).convert("CMYK"), "JPEG"),
    "jpeg in tiff": encode_image(RGB, "TIFF", compression="jpeg"),
}


def assert_decodes_like(image, content):
    actual, expected = (ImageDecoder(each, True) for each in (to_image_source(image).read_bytes(), content))
    assert (actual.size, actual.is_bilevel) == (expected.size, expected.is_bilevel)
    np.testing.assert_equal(tuple(actual.decode()), tuple(expected.decode()))


def open_loaded(content):
    (image := Image.open(io.BytesIO(content))).load()
    return image


def list_names(images):
    return [str(source.path) for source in to_image_sources(images)]


def test_paths_are_not_read():
    source = ImageSource(Path("missing.png"))
    assert to_image_source("missing.png") == to_image_source(Path("missing.png")) == source
    assert to_image_source(source) is source
    remote = to_image_source("s3://bucket/a.png")
    assert (str(remote.path), remote.content) == ("s3://bucket/a.png", None)
    assert to_image_sources(remote.path) == [remote]


@pytest.mark.parametrize("convert", [bytes, bytearray, memoryview, io.BytesIO])
def test_buffer_is_one_image(convert):
    assert to_image_sources(convert(PNG)) == [ImageSource(Path("image"), content=PNG)]


@pytest.mark.parametrize(
    "create_file", [tempfile.NamedTemporaryFile, tempfile.TemporaryFile, tempfile.SpooledTemporaryFile]
)
def test_seekable_file_is_read_from_start_and_keeps_position(create_file):
    with create_file() as file:
        file.write(PNG)
        assert [source.content for source in to_image_sources(file) + to_image_sources(file)] == [PNG, PNG]
        assert file.tell() == len(PNG)


def test_file_object_keeps_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "faces.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("faces/a.png", PNG)
    with zipfile.ZipFile(tmp_path / "faces.zip") as archive, archive.open("faces/a.png") as member:
        assert to_image_sources(member) == [ImageSource(Path("faces/a.png"), content=PNG)]


def test_unseekable_stream_is_read_once_despite_short_reads():
    buffer = io.BytesIO(PNG)
    stream = SimpleNamespace(read=lambda size: buffer.read(min(size, 100)))
    assert to_image_source(stream).content == PNG
    with pytest.raises(ImageError, match="already been read"):
        to_image_source(stream)


def test_endless_stream_stops_at_size_limit(monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", len(PNG))
    assert to_image_source(io.BytesIO(PNG)).content == PNG
    with pytest.raises(ImageError, match="exceeds the limit"):
        to_image_source(SimpleNamespace(read=os.urandom))


@pytest.mark.parametrize(("mode", "message"), [("r", 'text mode; open it with mode "rb"'), ("ab", "not readable")])
def test_unusable_file_object_is_named(mode, message, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    with path.open(mode) as file, pytest.raises(ImageError, match=rf"a\.png: .*{message}"):
        to_image_sources(file)


def test_closed_file_object_is_rejected():
    (file := io.BytesIO(PNG)).close()
    with pytest.raises(ImageError, match="closed file"):
        to_image_source(file)


@pytest.mark.parametrize("name", FILES)
def test_pil_image_decodes_like_file_and_is_not_modified(name):
    assert_decodes_like(Image.open(io.BytesIO(FILES[name])), FILES[name])
    assert_decodes_like(image := open_loaded(FILES[name]), FILES[name])
    assert image == open_loaded(FILES[name])  # compares mode, size, info, palette and pixels


@pytest.mark.parametrize("orientation", STORED_ORIENTATIONS)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF", "AVIF"])
def test_pil_image_is_rotated_once(image_format, orientation):
    content = encode_image(RGB, image_format, exif=build_exif(orientation))
    image = open_loaded(content)
    for each in (Image.open(io.BytesIO(content)), image, image.copy()):
        assert_decodes_like(each, content)
    assert dict(image.getexif()) == dict(open_loaded(content).getexif())


def test_unloaded_pil_image_gives_original_file():
    content = encode_16_bit_png(RGBA_16)
    image = Image.open(io.BytesIO(content))
    assert to_image_source(image).content == content
    assert image.tobytes() == open_loaded(content).tobytes()


def test_pil_image_edits_override_original_file():
    drawn, rotated, reduced = (Image.open(io.BytesIO(encode_image(RGB, "JPEG"))) for _ in range(3))
    drawn.paste(0, (0, 0, 8, 8))
    rotated.getexif()[0x0112] = 6
    reduced.draft(None, (16, 12))
    pages = Image.open(io.BytesIO(encode_image(RGB, "TIFF", save_all=True, append_images=[Image.fromarray(~RGB)])))
    pages.seek(1)
    for image, turn_count in ((drawn, 0), (rotated, -1), (reduced, 0), (pages, 0)):
        assert_decodes_like(to_image_source(image), encode_image(np.rot90(np.asarray(image), turn_count)))


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_pil_mode_is_decodable(mode):
    assert ImageDecoder(to_image_source(Image.new(mode, (5, 3))).content, True).decode().size == (5, 3)


def test_truncated_pil_image_raises_image_error():
    with pytest.raises(ImageError, match=r"image\[0\]: the file is damaged"):
        to_image_sources([Image.open(io.BytesIO(encode_image(RGB, "TGA")[:-500]))])


ARRAYS = {
    "gray": (GRAY, FILES["gray"]),
    "one channel": (RGBA[..., :1], FILES["gray"]),
    "rgb": (RGB, PNG),
    "fortran order": (np.asfortranarray(RGB), PNG),
    "rgba": (RGBA, FILES["rgba"]),
    "bool": (GRAY > 127, FILES["1-bit"]),
    "bool rgb": (RGB > 127, encode_image((RGB > 127) * np.uint8(255))),
    "uint16": (GRAY_16, FILES["16-bit"]),
    "uint16 big-endian": (GRAY_16.astype(">u2"), FILES["16-bit"]),
    "uint16 rgb": (RGBA_16[..., :3], encode_16_bit_png(RGBA_16[..., :3])),
    "uint16 rgba": (RGBA_16, encode_16_bit_png(RGBA_16)),
    "float64": (RGB / 255, PNG),
    "float32 low contrast": (GRAY // 8 / np.float32(255), encode_image(GRAY // 8)),
    "float from 16 bits": (GRAY_16 / 65535, FILES["16-bit"]),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_array_decodes_like_file(name):
    array, content = ARRAYS[name]
    original = array.copy()
    (source,) = to_image_sources(array)
    assert_decodes_like(source, content)
    np.testing.assert_array_equal(array, original)


@pytest.mark.parametrize("convert", [to_image_source, to_image_sources])
@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.float32([[0, 255]]), r"range from 0 to 255; scale them to \[0, 1\]"),
        (np.float32([[-1, 1]]), "range from -1 to 1"),
        (np.float32([[0, np.nan]]), "NaN"),
        (GRAY.astype(np.int64), "dtype int64"),
        (np.moveaxis(RGB, -1, 0), r"shape \(3, 24, 32\).*channels-first"),
        (RGBA[..., :2], r"shape \(24, 32, 2\)"),
        (GRAY.ravel(), r"shape \(768,\)"),
        (RGB[:0], "empty"),
        (Image.new("L", (0, 0)), "empty"),
        (np.broadcast_to(np.uint8(0), (9000, 9000)), "80 megapixels"),
        (None, "not NoneType"),
        ({"a.png": 1}, "not dict"),
    ],
)
def test_ambiguous_input_is_rejected(convert, image, message):
    with pytest.raises(RequestError, match=f"^image: .*{message}"):
        convert(image)


@pytest.mark.parametrize("create_batch", [list, tuple, iter, np.stack, lambda images: pd.Series(images, index=[7, 3])])
@pytest.mark.parametrize("image", [GRAY, RGB], ids=["gray", "rgb"])
def test_batch_items_are_named_by_index(create_batch, image):
    actual = [(str(source.path), source.content) for source in to_image_sources(create_batch([image, ~image]))]
    assert actual == [("image[0]", to_image_source(image).content), ("image[1]", to_image_source(~image).content)]


def test_batch_accepts_mixed_types_and_path_columns():
    assert list_names(["a.png", PNG, PALETTE_IMAGE, io.BytesIO(PNG)]) == ["a.png", "image[1]", "image[2]", "image[3]"]
    assert list_names(pd.Series(["a.png", "b.png"])) == list_names(np.array(["a.png", "b.png"])) == ["a.png", "b.png"]
    assert (list_names([]), list_names(GRAY[None]), list_names(PALETTE_IMAGE)) == ([], ["image[0]"], ["image"])


def test_batch_error_names_index():
    with pytest.raises(ImageError, match=r"^image\[2\]: .*NaN"):
        to_image_sources([GRAY, PNG, GRAY * np.nan])

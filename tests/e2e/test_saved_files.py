"""One face in many file formats, searched through the command line, Python and HTTP."""

from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import FaceSettings, PortraitSettings
from hfr_core.datasets.manifests import select_photos
from hfr_core.features.extraction import extract_features
from hfr_core.imaging import faces
from hfr_core.imaging.faces import extract_face
from hfr_core.imaging.sources import ImageSource
from hfr_core.matching.matcher import Matcher
from hfr_core.storage.workspace import Workspace
from serve.app import create_app
from tests.support.commands import HfrCommand
from tests.support.galleries import create_gallery
from tests.support.http import build_auth_header
from tests.support.images import STORED_ORIENTATIONS, build_exif, encode_image
from tests.support.settings import SMALL_DENSE_OVERRIDES


def paste_on_page(image, scale):
    """Return a white A4 page at 300 dpi that contains `image`, enlarged by the factor `scale`."""
    page = Image.new("L", (2480, 3508), 255)
    page.paste(image.resize((scale * image.width, scale * image.height), Image.Resampling.BICUBIC), (400, 900))
    return page


def encode_variants(image):
    """Return `image` encoded in many formats, bit depths and orientations, by file name."""
    gray, page = np.asarray(image), paste_on_page(image, 8)
    thermal = (29_000 + 2 * gray.astype(np.uint16)).copy()
    thermal[3, 3], thermal[9, 9] = 65_535, 0  # a hot pixel and a dead pixel
    oriented_variants = {
        f"exif-{orientation}.jpg": encode_image(
            transform(gray).copy(), "JPEG", exif=build_exif(orientation), quality=95
        )
        for orientation, transform in STORED_ORIENTATIONS.items()
    }
    return oriented_variants | {
        "gray.png": encode_image(image),
        "transparent.png": encode_image(np.dstack([0 * gray, 255 - gray])),
        "palette.gif": encode_image(image.convert("RGB").quantize(16), "GIF"),
        "1-bit.png": encode_image(image.resize((400, 400)).convert("1")),
        "cmyk.jpg": encode_image(image.convert("CMYK"), "JPEG", quality=95),
        "16-bit.tif": encode_image(gray * np.uint16(257), "TIFF"),
        "thermal.png": encode_image(thermal),
        "wrong suffix.jpg": encode_image(image, "BMP"),
        "page.pdf": encode_image(image, "PDF"),
        "scan.pdf": encode_image(page, "PDF", resolution=300),
        "1-bit scan.pdf": encode_image(page.convert("1"), "PDF", resolution=300),
        "1-bit scan.tif": encode_image(page.convert("1"), "TIFF", compression="group4"),
        "phone.jpg": encode_image(STORED_ORIENTATIONS[6](np.asarray(page)).copy(), "JPEG", exif=build_exif(6)),
        "small on a page.jpg": encode_image(paste_on_page(image, 2), "JPEG"),
    }


def test_every_file_variant_matches_same_subject_in_every_interface(yunet, fold, store, tmp_path):
    settings, sketch = load_settings("dense", (), SMALL_DENSE_OVERRIDES), fold.test[2]
    matcher = Matcher.fit(settings, extract_features(fold.train, settings, store))
    gallery = create_gallery(Workspace(tmp_path / "workspace"), matcher, select_photos(fold.test))
    variants = encode_variants(Image.open(sketch.image.path))
    files = [tmp_path / name for name in variants]
    for file in files:
        file.write_bytes(variants[file.name])

    python_rows = gallery.search_each(files, 3).model_dump()["results"]
    top_subjects = {
        file.name: row["rejected"] or row["candidates"][0]["subject"]
        for file, row in zip(files, python_rows, strict=True)
    }
    assert top_subjects == dict.fromkeys(variants, sketch.subject)
    client = TestClient(create_app(gallery), headers=build_auth_header(gallery, "examiner"))
    http_response = client.post(
        "/v1/search/batch", files=[("image", upload) for upload in variants.items()], data={"top_k": 3}
    )
    cli_result = HfrCommand(tmp_path / "workspace").run_json("search", "--each", *files, "--top-k", 3)
    for result in (http_response.json(), cli_result):
        assert [row["candidates"] for row in result["results"]] == [row["candidates"] for row in python_rows]
    preview = client.post("/v1/preview", files={"image": variants["phone.jpg"]}).json()
    assert (preview["width"], preview["height"]) == (2480, 3508)
    np.testing.assert_allclose(preview["landmarks"], 8 * np.array(sketch.image.landmarks) + (400, 900) * 3, atol=50)


@pytest.mark.parametrize(("image_format", "orientation"), [("JPEG", 1), ("JPEG", 6), ("PNG", 3), ("PDF", 1)])
def test_reduced_decoding_preserves_crop_and_pixel_hash(image_format, orientation, fold, monkeypatch):
    sample, size = fold.test[0], (2101, 2099)
    large = np.asarray(Image.open(sample.image.path).resize(size, Image.Resampling.BICUBIC))
    content = encode_image(
        STORED_ORIENTATIONS[orientation](large).copy(), image_format, exif=build_exif(orientation), quality=95
    )
    source = ImageSource(Path("large"), sample.image.landmarks.rescale((200, 200), size), content=content)
    reduced = extract_face(source, FaceSettings(), PortraitSettings(), hashed=True)
    monkeypatch.setattr(faces, "MIN_DECODED_SIDE", np.inf)
    full_size = extract_face(source, FaceSettings(), PortraitSettings(), hashed=True)
    assert 0 < np.abs(reduced.crop - full_size.crop).mean() < 0.005
    assert reduced.pixel_hash == full_size.pixel_hash

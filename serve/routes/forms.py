"""The multipart forms of the upload routes, and their limits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from fastapi import Form, UploadFile
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from starlette.formparsers import MultiPartParser

from hfr_core.errors import RequestError
from hfr_core.gallery import DEFAULT_TOP_K
from hfr_core.imaging.decoding import MAX_PIXELS, read_pixel_count
from hfr_core.imaging.sources import ImageSource
from serve.middleware.limits import MAX_BODY_BYTES
from serve.routes.parameters import CASE_DESCRIPTION, MAX_CASE_LENGTH

MAX_IMAGES = 16
MAX_BATCH_IMAGES = 256
MAX_TOP_K = 10_000
MAX_BATCH_TOP_K = 200
MAX_REQUEST_PIXELS = MAX_IMAGES * MAX_PIXELS
MULTIPART = Form(media_type="multipart/form-data")

BoundedText = Annotated[str, Field(max_length=1000)]
_ATTRIBUTES_ADAPTER = TypeAdapter(dict[str, str], config=ConfigDict(coerce_numbers_to_str=True))

# Keep uploads in memory. By default, a probe of more than 1 MiB would be written to a temporary file.
MultiPartParser.spool_max_size = MAX_BODY_BYTES


class UploadFields(BaseModel, extra="forbid"):
    cropped: bool = Field(False, description="Treat each image as a tight face crop, and skip face detection.")
    case: str | None = Field(None, max_length=MAX_CASE_LENGTH, description=CASE_DESCRIPTION)


class FaceFields(UploadFields):
    landmarks: list[BoundedText] = Field(
        [], description="`x,y` of both eyes and optionally the mouth. Send one value for each image, or none."
    )


class ProbeFields(FaceFields):
    modality: str | None = Field(
        None, max_length=200, description="Such as `sketch`. A modality unknown to the release causes a warning."
    )


class PreviewForm(UploadFields):
    image: UploadFile


class SearchForm(ProbeFields):
    image: list[UploadFile] = Field(min_length=1, max_length=MAX_IMAGES, description="Images of one person.")
    top_k: int = Field(DEFAULT_TOP_K, ge=1, le=MAX_TOP_K)
    filter: list[BoundedText] = Field(
        [], max_length=64, description="`NAME=VALUE`, `NAME=LOW..HIGH`, `NAME~TEXT`, or with `<`, `<=`, `>` or `>=`."
    )

    def to_search_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `Gallery.search` and `Gallery.search_each`."""
        return {"filters": self.filter, **self.model_dump(exclude={"image", "filter"})}


class BatchForm(SearchForm):
    image: list[UploadFile] = Field(
        min_length=1, max_length=MAX_BATCH_IMAGES, description="Each image is searched separately."
    )
    top_k: int = Field(DEFAULT_TOP_K, ge=1, le=MAX_BATCH_TOP_K)


class VerifyForm(ProbeFields):
    image: list[UploadFile] = Field(min_length=1, max_length=1)
    subject: BoundedText | None = Field(None, description="An enrolled subject. Send either this or `photo`.")
    photo: list[UploadFile] = Field([], max_length=1)
    false_match_rate: float | None = Field(None, gt=0, lt=1, description="The maximum false match rate; 0.01 is 1%.")


class PhotosForm(FaceFields):
    image: list[UploadFile] = Field(min_length=1, max_length=MAX_IMAGES)
    attributes: str = Field("{}", max_length=20_000, description="A JSON object. An empty value removes the attribute.")

    def parse_attributes(self) -> dict[str, str]:
        try:
            return _ATTRIBUTES_ADAPTER.validate_json(self.attributes)
        except ValidationError:
            raise RequestError('attributes: Send a JSON object of strings or numbers, such as {"age": 31}.') from None


def read_uploads(files: Sequence[UploadFile]) -> list[ImageSource]:
    """Read `files` into memory, and validate their total pixel count from their headers, before any is decoded."""
    images = [ImageSource(Path(file.filename or "image"), content=file.file.read()) for file in files]
    # The decoder limits each image to MAX_PIXELS, so MAX_IMAGES or fewer cannot exceed the total.
    if len(images) > MAX_IMAGES and sum(read_pixel_count(image.read_bytes()) for image in images) > MAX_REQUEST_PIXELS:
        raise RequestError(f"A request may hold at most {MAX_REQUEST_PIXELS // 10**6:,} megapixels. Send fewer images.")
    return images

"""Routes that return an enrolled photo or its preview."""

from typing import Annotated

from fastapi import Path, Query, Response

from hfr_core.gallery.previews import Preview
from hfr_core.gallery.subjects import read_enrolled_image
from serve.routes.parameters import MAX_ROW_NUMBER, CaseReference
from serve.routes.previews import MAX_PREVIEW_SIDE, render_live_preview
from serve.routes.roles import ExaminerGallery
from serve.routes.routing import create_router
from serve.routes.workers import run_in_image_worker

PHOTO_MEDIA_TYPE = "application/octet-stream"

PhotoNumber = Annotated[int, Path(ge=1, le=MAX_ROW_NUMBER)]
PreviewSide = Annotated[int, Query(ge=16, le=MAX_PREVIEW_SIDE, description="The maximum longer side, in pixels.")]

router = create_router()


@router.get("/photos/{photo}", response_class=Response, responses={200: {"content": {PHOTO_MEDIA_TYPE: {}}}})
def get_photo(gallery: ExaminerGallery, photo: PhotoNumber, case: CaseReference = None) -> Response:
    """Return the enrolled file, byte for byte."""
    image = read_enrolled_image(gallery.database, gallery.actor.with_case(case), photo)
    return Response(image.read_bytes(), media_type=PHOTO_MEDIA_TYPE)


@router.get("/photos/{photo}/preview")
async def preview_photo(
    gallery: ExaminerGallery, photo: PhotoNumber, side: PreviewSide = MAX_PREVIEW_SIDE, case: CaseReference = None
) -> Preview:
    """Return the enrolled photo in a format that a browser can display, with its landmarks."""
    actor = gallery.actor.with_case(case)
    return await run_in_image_worker(
        lambda: render_live_preview(gallery, read_enrolled_image(gallery.database, actor, photo), side)
    )

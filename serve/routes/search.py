"""Routes that match probe images: search (1:N) and verification (1:1)."""

from typing import Annotated

from hfr_core.gallery.responses import Answer, Batch, Verdict
from serve.routes.forms import MULTIPART, BatchForm, SearchForm, VerifyForm, read_uploads
from serve.routes.roles import ExaminerGallery
from serve.routes.routing import create_router
from serve.routes.workers import run_in_image_worker

router = create_router()


@router.post("/search")
async def search(gallery: ExaminerGallery, form: Annotated[SearchForm, MULTIPART]) -> Answer:
    """Return the enrolled subjects that are most similar to the person in the images."""
    return await run_in_image_worker(lambda: gallery.search(read_uploads(form.image), **form.to_search_options()))


@router.post("/search/batch")
async def search_each(gallery: ExaminerGallery, form: Annotated[BatchForm, MULTIPART]) -> Batch:
    """Search with each image separately. An image without a usable face keeps its row in the results."""
    return await run_in_image_worker(lambda: gallery.search_each(read_uploads(form.image), **form.to_search_options()))


@router.post("/verify")
async def verify(gallery: ExaminerGallery, form: Annotated[VerifyForm, MULTIPART]) -> Verdict:
    """Decide whether the image matches a subject or a photo, at a threshold calibrated on held-out subjects."""

    def verify_uploads() -> Verdict:
        probe, *photos = read_uploads(form.image + form.photo)
        return gallery.verify(probe, photo=photos[0] if photos else None, **form.model_dump(exclude={"image", "photo"}))

    return await run_in_image_worker(verify_uploads)

"""Routes that list, read, erase and enroll subjects."""

from typing import Annotated

from starlette.convertors import PathConvertor, register_url_convertor

from hfr_core.compute.mappers import map_serially
from hfr_core.errors import ImageError, format_list
from hfr_core.gallery import DEFAULT_PAGE_SIZE
from hfr_core.gallery.enrollment import Enrolment
from hfr_core.gallery.erasure import Erasure
from hfr_core.gallery.subjects import Subject, SubjectPage
from serve.routes.forms import MULTIPART, PhotosForm, read_uploads
from serve.routes.parameters import CaseReference, PageCursor, PageSize
from serve.routes.roles import AdminGallery, ExaminerGallery
from serve.routes.routing import create_router
from serve.routes.workers import run_in_image_worker


class _SubjectIdConvertor(PathConvertor):
    """Matches any non-empty text, because a subject id may contain slashes and line breaks."""

    regex = "(?s:.+)"


register_url_convertor("subject_id", _SubjectIdConvertor())
router = create_router()


@router.get("/subjects")
def list_subjects(
    gallery: ExaminerGallery, after: PageCursor = 0, limit: PageSize = DEFAULT_PAGE_SIZE, case: CaseReference = None
) -> SubjectPage:
    """Return a page of subjects, in the order of their enrollment."""
    return gallery.subjects(after, limit, case=case)


@router.get("/subjects/{id:subject_id}")
def get_subject(gallery: ExaminerGallery, id: str, case: CaseReference = None) -> Subject:
    """Return the subject's attributes and list of photos."""
    return gallery.subject(id, case=case)


@router.delete("/subjects/{id:subject_id}")
def erase_subject(gallery: AdminGallery, id: str, case: CaseReference = None) -> Erasure:
    """Remove the subject's photos, crops, attributes and templates, and list the models trained on the subject."""
    return gallery.erase(id, case=case)


@router.post("/subjects/{id:subject_id}/photos")
async def add_photos(gallery: AdminGallery, id: str, form: Annotated[PhotosForm, MULTIPART]) -> Enrolment:
    """Enroll photos of a new or existing subject. Unusable photos are listed; the request fails only if all are."""
    attributes = form.parse_attributes()
    options = form.model_dump(exclude={"image", "attributes"})
    result = await run_in_image_worker(
        lambda: gallery.enroll(id, read_uploads(form.image), attributes, mapper=map_serially, **options)
    )
    if len(result.rejected) == len(form.image):
        reasons = [f"{rejection.path}: {rejection.reason}" for rejection in result.rejected]
        raise ImageError(format_list("No photo was enrolled", reasons))
    return result

"""The route that previews an uploaded image with its landmarks."""

from dataclasses import replace
from typing import Annotated

from hfr_core.gallery.api import Gallery
from hfr_core.gallery.database.audit_log import append_audit_entries
from hfr_core.gallery.previews import Preview, render_preview
from hfr_core.gallery.releases import get_live_release, get_release_matcher
from hfr_core.imaging.sources import ImageSource
from serve.routes.forms import MULTIPART, PreviewForm, read_uploads
from serve.routes.roles import ExaminerGallery
from serve.routes.routing import create_router
from serve.routes.workers import run_in_image_worker

MAX_PREVIEW_SIDE = 1600  # pixels

router = create_router()


@router.post("/preview")
async def preview(gallery: ExaminerGallery, form: Annotated[PreviewForm, MULTIPART]) -> Preview:
    """Return the image as a search decodes it, with the detected landmarks. The image is not stored."""

    def preview_upload() -> Preview:
        (upload,) = read_uploads([form.image])
        image = replace(upload, cropped=form.cropped)
        result = render_live_preview(gallery, image, MAX_PREVIEW_SIDE)
        actor = gallery.actor.with_case(form.case)
        with gallery.database.begin_write(increment_revision=False) as connection:
            append_audit_entries(connection, actor, "preview", None, {"probes": [image.sha256]})
        return result

    return await run_in_image_worker(preview_upload)


def render_live_preview(gallery: Gallery, image: ImageSource, max_side: int) -> Preview:
    """Render `image` with the face settings of the live release. `max_side` limits its longer side, in pixels."""
    matcher = get_release_matcher(gallery.database.workspace, get_live_release(gallery.database))
    return render_preview(image, matcher.settings.faces, max_side)

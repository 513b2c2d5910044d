"""Routes that describe the service to a client: the filterable attributes, the live release and the caller's key."""

from fastapi import Request
from pydantic import BaseModel

from hfr_core.gallery.attributes.columns import Attribute
from hfr_core.gallery.responses import Status
from serve.routes.roles import ExaminerGallery, ViewerGallery, get_principal
from serve.routes.routing import create_router

router = create_router()


class Caller(BaseModel):
    name: str
    role: str


@router.get("/attributes")
def list_attributes(gallery: ExaminerGallery) -> list[Attribute]:
    """Return the attributes by which a search can be filtered."""
    return gallery.searcher.list_attributes(gallery.actor)


@router.get("/release")
def get_release(gallery: ViewerGallery) -> Status:
    """Return the live release and the size of the gallery."""
    return gallery.status()


@router.get("/me")
async def get_caller(request: Request) -> Caller:
    """Return the name and the role of the request's key."""
    principal = get_principal(request)
    return Caller(name=principal.name, role=principal.role)

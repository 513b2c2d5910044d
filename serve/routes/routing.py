"""The configuration that all routers share: prefix, bearer authentication, query validation and error responses."""

from fastapi import APIRouter, Depends, Request
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from hfr_core.errors import RequestError
from serve.routes.roles import AuthorizedRoute

ERROR_DESCRIPTIONS = {
    400: "The form cannot be parsed",
    401: "The key is missing, invalid or revoked",
    403: "The key's role does not permit this operation",
    404: "No such subject or photo",
    408: "The body stalled or arrived too slowly",
    413: "The request is too large",
    422: "A field is invalid, or an image does not contain exactly one usable face",
    503: "The service is overloaded, or the release, the gallery or the audit log is unavailable",
}


class Problem(BaseModel):
    """The body of an error response."""

    detail: str


def create_router() -> APIRouter:
    return APIRouter(
        prefix="/v1",
        route_class=AuthorizedRoute,
        dependencies=[Depends(HTTPBearer(description="A key from `hfr keys add`.")), Depends(_validate_query_names)],
        responses={status: {"model": Problem, "description": text} for status, text in ERROR_DESCRIPTIONS.items()},
        generate_unique_id_function=lambda route: route.name,
    )


async def _validate_query_names(request: Request) -> None:
    """Reject unknown query parameters, so that a `filter` or a `case` sent in the URL is not silently ignored."""
    known_names = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    if unknown_names := sorted(request.query_params.keys() - known_names):
        remedy = (
            f"It takes: {', '.join(known_names)}."
            if known_names
            else "It takes none; an upload's fields go in its form."
        )
        raise RequestError(f"This route has no query parameter {unknown_names[0]!r}. {remedy}")

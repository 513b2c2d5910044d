"""Authorization: the minimum role of a route, which is checked before FastAPI reads the request body."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute

from hfr_core.gallery.api import Gallery
from hfr_core.gallery.security.keys import ROLES, Principal
from serve.middleware.rejections import request_context
from serve.routes.parameters import MAX_CASE_LENGTH


def get_principal(request: Request) -> Principal:
    """Return the name and the role of the key that `AuthenticationMiddleware` accepted."""
    principal: Principal = request.scope["principal"]
    return principal


@dataclass(frozen=True)
class RoleRequirement:
    """A dependency that returns the gallery with the caller as its actor. `AuthorizedRoute` enforces `min_role`."""

    min_role: str

    async def __call__(self, request: Request) -> Gallery:
        context = request_context.get()
        gallery = replace(request.app.state.gallery, actor=context.actor)
        fields = await request.form() if request.method == "POST" else request.query_params
        if isinstance(case := fields.get("case"), str):  # for the audit entry, should the request be rejected
            context.actor = context.actor.with_case(case[:MAX_CASE_LENGTH] or None)
        return gallery

    def check_role(self, role: str) -> None:
        """Raise 403 if `role` ranks below `min_role`."""
        if role not in (allowed_roles := ROLES[ROLES.index(self.min_role) :]):
            raise HTTPException(403, f"This needs the role {' or '.join(allowed_roles)}.")


class AuthorizedRoute(APIRoute):
    """A route that checks its `RoleRequirement` first; FastAPI resolves dependencies only after reading the body."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        dependencies = (dependency.call for dependency in self.dependant.dependencies)
        requirements = [dependency for dependency in dependencies if isinstance(dependency, RoleRequirement)]

        async def handle_request(request: Request) -> Response:
            for requirement in requirements:
                requirement.check_role(get_principal(request).role)
            return await handler(request)

        return handle_request


ViewerGallery = Annotated[Gallery, Depends(RoleRequirement("viewer"))]
ExaminerGallery = Annotated[Gallery, Depends(RoleRequirement("examiner"))]
AdminGallery = Annotated[Gallery, Depends(RoleRequirement("admin"))]

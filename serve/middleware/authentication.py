"""The checks that precede routing: the API key and the request limits. Every rejected request is audited."""

import logging
import traceback
from collections.abc import Sequence

from fastapi import HTTPException
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hfr_core.errors import HfrError
from hfr_core.gallery.database.audit_log import Actor
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.security.keys import Principal, authenticate_key
from serve.middleware.limits import RequestLimiter
from serve.middleware.rejections import ANONYMOUS, RejectionLog, RequestContext, request_context

log = logging.getLogger(__name__)

PUBLIC_PATHS = ("/", "/healthz", "/readyz")
STATIC_PREFIX = "/page/"  # the page's files, which are public too
MAX_REQUEST_ID_LENGTH = 100
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
INVALID_KEY_MESSAGE = "Send `Authorization: Bearer KEY`, with a key from `hfr keys add` that has not been revoked."
GALLERY_UNAVAILABLE_MESSAGE = "The gallery database is unavailable. The service's log has the cause."
INTERNAL_ERROR_MESSAGE = "Internal server error. The service's log has the traceback."


class AuthenticationMiddleware:
    """Authenticate each non-public request, store its key in `scope["principal"]`, and apply the request limits.

    `routes` supplies the route name for the audit entry of a request that is rejected before it is routed.
    """

    def __init__(
        self, app: ASGIApp, database: Database, rejection_log: RejectionLog, routes: Sequence[BaseRoute]
    ) -> None:
        self._app = app
        self._database = database
        self._rejection_log = rejection_log
        self._routes = routes
        self._limiter = RequestLimiter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        is_public = scope["path"] in PUBLIC_PATHS or scope["path"].startswith(STATIC_PREFIX)
        request_id = headers.get("x-request-id", "")[:MAX_REQUEST_ID_LENGTH] or None
        context = RequestContext(Actor(ANONYMOUS, request=request_id))

        async def send_response(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
                if message["status"] >= 400 and not is_public:
                    await self._rejection_log.record_rejection(context, message["status"], self._find_route_name(scope))
            await send(message)

        try:
            if is_public:
                return await self._app(scope, receive, send_response)
            principal = await run_in_threadpool(self._authenticate_header, headers.get("authorization", ""))
            scope["principal"] = principal
            context.actor = context.actor._replace(who=f"key:{principal.name}")
            declared_size = int(headers.get("content-length", 0))
            with (
                request_context.set(context),
                self._limiter.admit_request(principal.name, declared_size, receive) as receive_limited,
            ):
                return await self._app(scope, receive_limited, send_response)
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        except Exception as error:  # the message may name a subject, so only the type and the traceback are logged
            log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            response = JSONResponse({"detail": INTERNAL_ERROR_MESSAGE}, 500)
        return await response(scope, receive, send_response)

    def _authenticate_header(self, authorization: str) -> Principal:
        """Return the principal of the bearer key in an `Authorization` header, or raise 401."""
        scheme, _, key = authorization.partition(" ")
        try:
            if scheme.lower() == "bearer" and (principal := authenticate_key(self._database, key.strip())):
                return principal
        except HfrError as error:
            log.error("%s", error)
            raise HTTPException(503, GALLERY_UNAVAILABLE_MESSAGE) from None
        raise HTTPException(401, INVALID_KEY_MESSAGE, {"WWW-Authenticate": "Bearer"})

    def _find_route_name(self, scope: Scope) -> str | None:
        """Return the route name to audit. The URL is never audited: it may contain a key or an attribute value."""
        matching_routes = (route for route in self._routes if route.matches(scope)[0] is Match.FULL)
        return getattr(scope.get("route") or next(matching_routes, None), "name", None)

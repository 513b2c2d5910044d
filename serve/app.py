"""The FastAPI application: the API routes, the examiner's page, health checks and metrics."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from starlette.concurrency import run_in_threadpool

from hfr_core.errors import HfrError
from hfr_core.gallery.api import Gallery
from hfr_core.gallery.releases import get_live_release, get_release_matcher, read_current_state
from hfr_core.gallery.responses import NOTICE
from serve.error_handlers import add_error_handlers
from serve.middleware.authentication import STATIC_PREFIX, AuthenticationMiddleware
from serve.middleware.metrics import Metrics
from serve.middleware.rejections import RejectionLog
from serve.routes import ROUTERS

PAGE_DIRECTORY = Path(__file__).parent / "page"


def create_app(gallery: Gallery, metrics: Metrics | None = None) -> FastAPI:
    """Return the application that serves `gallery`. By default, `/metrics` covers only this process."""
    metrics = metrics or Metrics()
    rejection_log = RejectionLog(gallery.database)

    @asynccontextmanager
    async def flush_on_shutdown(app: FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(rejection_log.flush_counts)

    app = FastAPI(
        title="hfr",
        version=version("hfr"),
        summary=NOTICE,
        docs_url=None,  # FastAPI's documentation pages would load scripts from another host
        redoc_url=None,
        redirect_slashes=False,
        lifespan=flush_on_shutdown,
    )
    app.state.gallery = gallery
    app.add_middleware(
        AuthenticationMiddleware,
        database=gallery.database,
        rejection_log=rejection_log,
        routes=[route for router in ROUTERS for route in router.routes],
    )
    app.add_middleware(metrics.instrument_app)
    add_error_handlers(app)
    for router in ROUTERS:
        app.include_router(router)
    app.mount(STATIC_PREFIX.rstrip("/"), StaticFiles(directory=PAGE_DIRECTORY), "page")

    # The names of these route functions are public: they are Prometheus labels and part of the OpenAPI operation ids.

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(PAGE_DIRECTORY / "index.html")

    @app.get("/healthz")
    async def healthy() -> dict[str, bool]:
        """Liveness check. It needs no key."""
        return {"healthy": True}

    @app.get("/readyz", responses={503: {"model": dict[str, bool]}}, response_model=dict[str, bool])
    def ready() -> JSONResponse:
        """Readiness check: a release is live and the gallery is not empty. It needs no key, so it gives no reason."""
        is_ready = _is_ready(gallery)
        return JSONResponse({"ready": is_ready}, 200 if is_ready else 503)

    @app.get("/metrics", response_class=PlainTextResponse)
    def measurements() -> bytes:
        """Return the metrics of all replicas in the Prometheus text format. A key of any role is accepted."""
        return metrics.render_all(read_current_state(gallery.database))

    return app


def _is_ready(gallery: Gallery) -> bool:
    try:
        get_release_matcher(gallery.database.workspace, get_live_release(gallery.database))
        return read_current_state(gallery.database).gallery_size > 0
    except HfrError:
        return False

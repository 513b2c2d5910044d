"""The routes under /v1, one module per resource.

The name of a route function is public: it is the OpenAPI operation id, a Prometheus label and an audit detail. The
docstrings of route functions and of pydantic models are descriptions in the OpenAPI document.
"""

from serve.routes import audit, photos, previews, search, status, subjects

ROUTERS = (search.router, previews.router, subjects.router, photos.router, status.router, audit.router)

"""Every use of MLflow's private and unstable interfaces. Review this module whenever MLflow is upgraded."""

import os

from mlflow.store.db import utils as schema
from sqlalchemy import Engine
from starlette.types import ASGIApp


def get_schema_revision(engine: Engine) -> str | None:
    """Return the database's Alembic revision, or None if it has no schema."""
    return schema._get_schema_version(engine)


def get_latest_schema_revision() -> str:
    return schema._get_latest_schema_revision()


def create_schema(engine: Engine) -> None:
    schema._initialize_tables(engine)


def upgrade_schema(engine: Engine) -> None:
    schema._upgrade_db(engine)


def load_server_app(database_uri: str, artifact_uri: str) -> ASGIApp:
    """Return the application that `mlflow server` runs. It reads its settings from the environment on import."""
    from mlflow.server import constants

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = database_uri
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = artifact_uri
    from mlflow.server.asgi import app

    return app

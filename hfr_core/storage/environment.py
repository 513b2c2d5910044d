"""The `HFR_*` environment variables. Import this module lazily, because pydantic-settings is slow to import."""

import os
from functools import lru_cache

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict


class EnvironmentSettings(BaseSettings):
    """The field `name` holds the variable `HFR_NAME`. An empty variable counts as unset.

    `Workspace.from_environment` validates the URLs, because a pydantic `ValidationError` would include their values.
    They are excluded from the repr, since they may contain a password.
    """

    model_config = SettingsConfigDict(
        alias_generator=lambda name: f"HFR_{name.upper()}", case_sensitive=True, env_ignore_empty=True, frozen=True
    )

    workspace: str = ".hfr"
    models: str = "~/.cache/hfr/models"
    gallery_url: str | None = Field(default=None, repr=False)
    store_url: str | None = Field(default=None, repr=False)
    ray_address: str | None = Field(default=None, repr=False)
    mlflow_url: str | None = Field(default=None, repr=False)
    prefect_url: str | None = Field(default=None, repr=False)


def read_environment() -> EnvironmentSettings:
    """Return the current settings. Every search calls this, so they are rebuilt only when a variable changes."""
    return _build_settings(
        tuple(os.environ.get(str(field.alias)) for field in EnvironmentSettings.model_fields.values())
    )


@lru_cache(maxsize=1)
def _build_settings(cache_key: tuple[str | None, ...]) -> EnvironmentSettings:
    return EnvironmentSettings()

"""The directory that holds all state, and the servers that replace parts of it."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from hfr_core.errors import HfrError
from hfr_core.storage.locations import Location, S3Path, parse_location

HELD_OUT_FILE = "held-out.json"  # in runs/
SERVER_VARIABLES = {
    name: f"HFR_{name.upper()}" for name in ("gallery_url", "store_url", "ray_address", "mlflow_url", "prefect_url")
}


@dataclass(frozen=True)
class Workspace:
    root: Path
    gallery_url: str | None = field(default=None, repr=False)  # a PostgreSQL URL, which may contain a password
    store: Location | None = None  # holds features, releases and the run history
    ray_address: str | None = None
    mlflow_url: str | None = None
    prefect_url: str | None = None

    @classmethod
    def from_environment(cls) -> "Workspace":
        """Return the workspace that the `HFR_*` environment variables describe."""
        from hfr_core.storage.environment import read_environment

        settings = read_environment()
        return cls(
            root=Path(settings.workspace).expanduser().absolute(),
            gallery_url=settings.gallery_url,
            ray_address=settings.ray_address,
            mlflow_url=_validate_http_url(settings.mlflow_url, SERVER_VARIABLES["mlflow_url"]),
            prefect_url=_validate_http_url(settings.prefect_url, SERVER_VARIABLES["prefect_url"]),
            store=_parse_store_url(settings.store_url) if settings.store_url else None,
        )

    def ensure_directory(self, name: str) -> Path:
        """Return the subdirectory `name`, creating it if needed. Only its owner can access it, and git ignores it."""
        directory = self.root / name
        if not (directory / ".gitignore").exists():
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            directory.mkdir(mode=0o700, exist_ok=True)
            (directory / ".gitignore").write_text("*\n")
        if directory.stat().st_mode & 0o077:  # a copy or a restored backup may have wider permissions
            directory.chmod(0o700)
        return directory

    def get_shared_location(self, name: str) -> Location:
        """Return the location `name` for data that every node of a cluster needs: in `store` if set, else in `root`."""
        if isinstance(self.store, S3Path):
            return self.store / name
        return Workspace(self.store or self.root).ensure_directory(name)


WorkspaceInput = str | os.PathLike[str] | Workspace | None


def resolve_workspace(workspace: WorkspaceInput) -> Workspace:
    """A directory replaces HFR_WORKSPACE. The variables that name servers still apply."""
    if isinstance(workspace, Workspace):
        return workspace
    default = Workspace.from_environment()
    return default if workspace is None else replace(default, root=Path(workspace).expanduser().absolute())


def _validate_http_url(url: str | None, variable: str) -> str | None:
    """Return `url`. It is displayed and logged, so it must not contain credentials."""
    if url and ("@" in url or not url.startswith(("http://", "https://"))):
        raise HfrError(f"{variable} must look like https://HOST:PORT, without a user or a password.")
    return url


def _parse_store_url(url: str) -> Location:
    if "?" in url:
        raise HfrError("HFR_STORE_URL takes no options. Set AWS_ENDPOINT_URL and AWS_REGION instead.")
    return parse_location(os.path.expanduser(url)).absolute()  # noqa: PTH111 (Path would collapse the // of a URL)

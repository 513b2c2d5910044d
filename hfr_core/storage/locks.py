"""Advisory locks between processes."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.locations import Location, S3Path

if TYPE_CHECKING:
    from filelock import BaseFileLock


def create_file_lock(path: Location) -> "BaseFileLock":
    """Return a lock on `path`. Use it only to avoid duplicate work: for an S3 path, it covers one host only."""
    from filelock import FileLock

    if isinstance(path, S3Path):
        return create_host_lock(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path)


def create_host_lock(location: Location) -> "BaseFileLock":
    """Return a lock on `location` among the processes of this host. The lock file is in the temporary directory."""
    return create_file_lock(
        Path(tempfile.gettempdir(), f"hfr-locks-{os.getuid()}", compute_content_hash(str(location.resolve())))
    )

"""The file lock that serializes the commands that write to a workspace's local Prefect or MLflow database."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from hfr_core.storage.workspace import Workspace

log = logging.getLogger(__name__)


@contextmanager
def acquire_platform_lock(workspace: Workspace) -> Iterator[None]:
    """Hold the platform lock of `workspace`. If another process has it, log a warning and wait without a timeout."""
    lock = FileLock(workspace.ensure_directory("logs") / ".platform.lock")
    try:
        acquired_lock = lock.acquire(blocking=False)
    except Timeout:
        log.warning("Waiting for another hfr command in %s to finish.", workspace.root)
        acquired_lock = lock.acquire()
    with acquired_lock:
        yield

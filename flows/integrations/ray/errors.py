"""Conversion of Ray's exceptions to errors that the user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray.exceptions import ActorDiedError, OutOfMemoryError, WorkerCrashedError

from hfr_core.errors import HfrError

WORKER_CRASH_MESSAGE = (
    "Ray's workers crashed repeatedly, most likely because memory ran out. See the workspace's logs/ directory."
)


@contextmanager
def translate_worker_crashes() -> Iterator[None]:
    """Convert the errors that Ray raises once it has exhausted its retries to an `HfrError`."""
    try:
        yield
    except (ActorDiedError, OutOfMemoryError, WorkerCrashedError) as error:
        raise HfrError(WORKER_CRASH_MESSAGE) from error


def unwrap_task_error(error: BaseException) -> BaseException:
    """Return the `HfrError` or `OSError` that a worker raised, without Ray's traceback; otherwise `error` itself."""
    cause = getattr(error, "cause", None)
    return cause if isinstance(cause, HfrError | OSError) else error

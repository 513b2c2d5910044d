"""Detection of erasures by a running job. An erasure never waits for a job.

An erasure writes a marker file before it scans the store, and a job checks for markers after each write. Any data of
the erased subject is therefore found by at least one of the two.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from hfr_core.cache.store import FeatureStore
from hfr_core.datasets.manifests import Sample
from hfr_core.errors import HfrError
from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.locations import Location, list_files

ERASED_MESSAGE = "A training subject was erased while the job was running. Run the command again to skip that subject."
SECONDS_PER_DAY = 86_400
MAX_WRITE_RETRIES = 5  # the erasure of another subject may delete the temporary file of a write


def mark_erased(store: FeatureStore, subject: str) -> None:
    """Write the marker that stops the running jobs that use `subject`."""
    erased_at = time.time()
    write_file(
        _get_marker_directory(store, int(erased_at // SECONDS_PER_DAY))
        / f"{compute_content_hash(subject)}-{erased_at}",
        "",
    )


@dataclass(frozen=True)
class ErasureGuard:
    store: FeatureStore
    subjects: frozenset[str]  # hashes of the subject ids
    since: float  # the Unix time at which the job read its manifest

    @classmethod
    def from_samples(cls, store: FeatureStore, samples: Sequence[Sample]) -> "ErasureGuard":
        subjects = frozenset(map(compute_content_hash, {sample.subject for sample in samples}))
        return cls(store, subjects, min(sample.listed_at for sample in samples))

    def check_not_erased(self, undo: Callable[[], None] = lambda: None) -> None:
        """Call `undo` and raise `HfrError` if one of `subjects` has been erased since `since`."""
        for day in range(int(self.since // SECONDS_PER_DAY), int(time.time() // SECONDS_PER_DAY) + 1):
            for subject, erased_at in (
                marker.name.split("-") for marker in list_files(_get_marker_directory(self.store, day), "[!.]*")
            ):
                if subject in self.subjects and float(erased_at) >= self.since:
                    undo()
                    raise HfrError(ERASED_MESSAGE)

    def run_guarded[Result](self, write: Callable[[], Result], undo: Callable[[], None]) -> Result:
        """Return `write()`. If a subject is erased during the write, call `undo` and raise `HfrError`."""

        def attempt_write() -> Result:
            self.check_not_erased()
            try:
                return write()
            finally:  # an erasure may be the cause of a failed write
                self.check_not_erased(undo)

        for _ in range(MAX_WRITE_RETRIES):
            with suppress(FileNotFoundError):
                return attempt_write()
        return attempt_write()


def _get_marker_directory(store: FeatureStore, day: int) -> Location:
    """Markers are grouped by day, so that a job lists only the recent ones."""
    return store.directory / "erasures" / str(day)

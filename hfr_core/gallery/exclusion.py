"""Excludes erased subjects from training and test data, and reports the models and rows that still contain them."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from typing import Self

from hfr_core.datasets.manifests import Sample, normalize_subject_id, read_manifest
from hfr_core.datasets.protocols import Fold
from hfr_core.datasets.tables import TableSource
from hfr_core.errors import HfrError, format_list
from hfr_core.gallery.backup_registry import GALLERY_FILE
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.photos import MAX_QUERY_PARAMETERS
from hfr_core.gallery.database.tombstones import get_tombstones
from hfr_core.gallery.subjects import find_similar_ids
from hfr_core.matching.matcher import Matcher
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.locations import is_file
from hfr_core.storage.workspace import Workspace

log = logging.getLogger(__name__)

TRAINED_ON_ERASED_WARNING = (
    "The model was trained on {} erased subject(s). `hfr retrain` replaces it with one that was not."
)


@dataclass(frozen=True)
class ErasedSubjects:
    """A snapshot of the erased ids. Load it after reading the manifest; the running job detects any later erasure."""

    ids: set[str]

    @classmethod
    def load(cls, workspace: Workspace) -> Self:
        """Read the ids from the gallery of `workspace`, without creating a gallery if there is none."""
        if not (workspace.gallery_url or is_file(workspace.root / GALLERY_FILE)):
            return cls(set())
        with closing(Database(workspace)) as database:
            return cls.read(database)

    @classmethod
    def read(cls, database: Database) -> Self:
        with database.begin_read() as connection:
            return cls(get_tombstones(connection))

    def filter_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return the samples of subjects that are not erased, and log a warning that lists the erased ones."""
        retained = [sample for sample in samples if sample.subject not in self.ids]
        if erased := sorted(self.ids & {sample.subject for sample in samples}):
            message = format_list(f"{len(erased):,} erased subject(s) are skipped until `hfr reinstate`", erased)
            if not retained:
                raise HfrError(f"No image is left. {message}")
            log.warning("%s", message)
        return retained

    def filter_folds(self, folds: Sequence[Fold]) -> list[Fold]:
        retained = set(self.filter_samples([sample for fold in folds for sample in (*fold.train, *fold.test)]))
        return [
            Fold(
                fold.name,
                list(filter(retained.__contains__, fold.train)),
                list(filter(retained.__contains__, fold.test)),
            )
            for fold in folds
        ]

    def count_in_training(self, matcher: Matcher) -> int:
        return len(set(map(compute_content_hash, self.ids)).intersection(matcher.training.subjects))

    def get_warnings(self, matcher: Matcher) -> list[str]:
        return [TRAINED_ON_ERASED_WARNING.format(count)] if (count := self.count_in_training(matcher)) else []


def read_training_manifest(
    path: TableSource, workspace: Workspace, missing_ok: bool = False
) -> tuple[list[Sample], int]:
    """Return the samples of the subjects that are not erased, and the number of erased subjects, which are logged."""
    samples = read_manifest(path, missing_ok=missing_ok)
    erased = ErasedSubjects.load(workspace)
    return erased.filter_samples(samples), len(erased.ids & {sample.subject for sample in samples})


def find_reenrolled(database: Database) -> list[str]:
    """Return the enrolled ids that have a tombstone. Only a gallery migrated from format 2 can have any."""
    with database.begin_read() as connection:
        erased = get_tombstones(connection)
        batches = batched(sorted(erased), MAX_QUERY_PARAMETERS)
        similar_ids = {subject for ids in batches for subject in find_similar_ids(connection, ids)}
        return sorted(subject for subject in similar_ids if normalize_subject_id(subject) in erased)

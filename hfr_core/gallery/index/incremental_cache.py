"""The base class of the in-memory caches that are updated from the database by revision."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from sqlalchemy import Connection, select

from hfr_core.gallery.database.schema import GalleryState, SelectQuery, removals

ROW_BATCH_SIZE = 256


class IncrementalCache(ABC):
    """A copy of per-photo data, indexed by photo number."""

    revision: int  # the gallery revision that the cache reflects; 0 while it is empty

    def __init__(self) -> None:
        self.lock = threading.Lock()  # acquire it before the read transaction begins, so that `revision` only increases
        self._invalidate()

    def refresh(self, connection: Connection, state: GalleryState) -> None:
        """Apply the changes up to `state`, which must have been read through `connection`."""
        if state.revision == self.revision:
            return
        was_restored = state.revision < self.revision
        if was_restored or self._needs_rebuild():
            self._invalidate()
        self._reserve_capacity(state.last_photo)
        query = self._build_change_query(self.revision).execution_options(yield_per=ROW_BATCH_SIZE)
        with connection.execute(query) as result:
            for rows in result.partitions():
                self._store_rows(rows)
        removed = connection.scalars(select(removals.c.photo).where(removals.c.revision > self.revision)).all()
        self._remove_photos(np.array(removed, int))
        self.revision = state.revision

    def _invalidate(self) -> None:
        self.revision = 0
        self._reset_storage()

    def _needs_rebuild(self) -> bool:
        """Return whether the next refresh should reload all rows."""
        return False

    @abstractmethod
    def _reset_storage(self) -> None: ...

    @abstractmethod
    def _reserve_capacity(self, last_photo: int) -> None: ...

    @abstractmethod
    def _build_change_query(self, after_revision: int) -> SelectQuery: ...

    @abstractmethod
    def _store_rows(self, rows: Sequence[Any]) -> None:
        """Insert or overwrite `rows` of the change query."""

    @abstractmethod
    def _remove_photos(self, photo_numbers: np.ndarray) -> None: ...

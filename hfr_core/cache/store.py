"""The feature store: descriptors and portraits of training images, and cached arrays and results.

Every file is keyed by content and written atomically, so it is never stale and is safe to delete. A file with a wrong
or missing checksum is recomputed.
"""

import json
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hfr_core.cache import parquet
from hfr_core.compute.mappers import map_in_threads
from hfr_core.config.schema import DESCRIPTOR_LENGTH, CachedView, PhowSettings
from hfr_core.errors import HfrError
from hfr_core.storage.atomic_writes import TEMP_FILE_PATTERN, format_json, write_file
from hfr_core.storage.hashing import (
    CHECKSUM_PLACEHOLDER,
    compute_code_hash,
    compute_content_hash,
    fill_checksum,
    read_verified,
)
from hfr_core.storage.locations import Location, list_files
from hfr_core.storage.locks import create_file_lock
from hfr_core.storage.workspace import Workspace

STORE_VERSION = 1  # of the file layout and of the algorithms that produce the content


class CacheEntry(NamedTuple):
    """The shard and row that hold one view of one image."""

    key: str
    pixel_hash: str
    shard: Location
    row: int
    view: CachedView

    def read_array(self) -> np.ndarray:
        """Return uint8 (n, 128) descriptors or a (side, side, 3) portrait. A damaged shard is deleted."""
        try:
            data = parquet.read_file(
                self.shard, partial(parquet.read_row, index=self.row, name=_get_view_kind(self.view))
            )
        except OSError:
            self.shard.unlink(missing_ok=True)
            raise HfrError(
                f"{self.shard} was damaged or erased while the job was running. Run the command again."
            ) from None
        shape = (DESCRIPTOR_LENGTH,) if isinstance(self.view, PhowSettings) else (self.view.side, 3)
        return np.frombuffer(data, np.uint8).reshape(-1, *shape)


@dataclass(frozen=True)
class ShardSet:
    """The Parquet files of one view of the training images, with one row, and row group, per image."""

    directory: Location
    view: CachedView

    @property
    def kind(self) -> str:
        return _get_view_kind(self.view)

    def create_lock(self) -> AbstractContextManager[object]:
        return create_file_lock(self.directory / ".lock")

    def load_index(self, keys: Set[str]) -> dict[str, CacheEntry]:
        """Return the verified entries of the shards that hold any of `keys`.

        Call it under the lock: it deletes damaged shards and the temporary files of killed writers.
        """
        for temp_file in list_files(self.directory, TEMP_FILE_PATTERN):
            temp_file.unlink(missing_ok=True)
        batches = map_in_threads(partial(self._verify_shards, keys), list_files(self.directory, "*.parquet"), "Shards")
        return {entry.key: entry for entry in chain.from_iterable(batches)}

    def _verify_shards(self, keys: Set[str], paths: Sequence[Location]) -> list[CacheEntry]:
        entries = []
        for path in paths:
            try:
                entries += parquet.read_file(path, partial(self._verify_shard, keys, path))
            except OSError:
                path.unlink(missing_ok=True)
        return entries

    def _verify_shard(self, keys: Set[str], path: Location, file: Any) -> list[CacheEntry]:
        columns = file.read(["key", "pixels"], use_threads=False).to_pydict()
        if self.get_shard_path(columns["key"]) != path:
            raise OSError(f"The keys in {path} do not match its name.")
        if keys.isdisjoint(columns["key"]):
            return []
        for index in range(len(columns["key"])):
            parquet.read_row(file, index, self.kind)
        return self._build_entries(path, columns["key"], columns["pixels"])

    def _build_entries(self, path: Location, keys: Sequence[str], pixel_hashes: Sequence[str]) -> list[CacheEntry]:
        return [
            CacheEntry(*hashes, path, row, self.view) for row, hashes in enumerate(zip(keys, pixel_hashes, strict=True))
        ]

    def get_shard_path(self, keys: Sequence[str]) -> Location:
        return self.directory / f"{compute_content_hash(keys)}.parquet"

    def write(self, keys: Sequence[str], pixel_hashes: Sequence[str], arrays: Iterable[np.ndarray]) -> list[CacheEntry]:
        path = self.get_shard_path(keys)
        parquet.write_rows(path, self.kind, zip(keys, pixel_hashes, arrays, strict=True))
        return self._build_entries(path, keys, pixel_hashes)


@dataclass(frozen=True)
class FeatureStore:
    directory: Location

    @classmethod
    def from_workspace(cls, workspace: Workspace) -> "FeatureStore":
        return cls(workspace.get_shared_location("features"))

    def get_shards(self, view: CachedView) -> ShardSet:
        return ShardSet(
            self.directory / _get_view_kind(view) / compute_content_hash(STORE_VERSION, view.model_dump()), view
        )

    def get_location(self, kind: str, inputs: Any) -> Location:
        """Return the location, without a suffix, of the `kind` of data that is derived from `inputs`."""
        return self.directory / kind / compute_content_hash(STORE_VERSION, inputs)

    def get_or_compute_array(self, kind: str, inputs: Any, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the array cached for `inputs`, or store and return `compute()`.

        Concurrent callers wait for the first.
        """
        path = self.get_location(kind, inputs).with_suffix(".parquet")
        with create_file_lock(path.with_suffix(".lock")):
            try:
                return parquet.read_array(path)
            except OSError:
                array = compute()
            parquet.write_array(path, kind, array)
        return array

    def delete_derived_arrays(self, with_temp_files: bool = False) -> None:
        """Delete the large cached arrays and the trained probe encoders.

        Each covers a whole set of images, and is useless once one of them changes.
        """
        pattern = "*" if with_temp_files else "[!.]*"
        kinds = ("copies", "graphs", "histograms", "words")
        encoders = list_files(self.directory / "encoders", "*/weights.safetensors")
        for path in chain(encoders, *(list_files(self.directory / kind, pattern) for kind in kinds)):
            path.unlink(missing_ok=True)

    def load_result(self, kind: str, inputs: Any) -> Any:
        """Return the document that this version of the code passed to `save_result` for `inputs`, or None."""
        content = read_verified(self._get_result_path(kind, inputs))
        return json.loads(content)["result"] if content else None

    def save_result(self, kind: str, inputs: Any, document: Any) -> None:
        content = format_json({"checksum": CHECKSUM_PLACEHOLDER, "result": document}).encode()
        write_file(self._get_result_path(kind, inputs), fill_checksum(content))

    def _get_result_path(self, kind: str, inputs: Any) -> Location:
        return self.get_location(kind, (compute_code_hash(), inputs)).with_suffix(".json")


def _get_view_kind(view: CachedView) -> str:
    return "descriptors" if isinstance(view, PhowSettings) else "portraits"

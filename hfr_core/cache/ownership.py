"""The record of which subject each stored image belongs to.

An erasure uses it to delete the subject's images, and to report identical files under other subject ids.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

from hfr_core.cache import parquet
from hfr_core.cache.store import FeatureStore
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.locations import Location, list_files
from hfr_core.storage.locks import create_file_lock

OWNERS_DIRECTORY = "owners"
UNKNOWN_KEY = "unknown"  # stands for unreadable keys; it has no owner, so its shard is an orphan


class Owner(NamedTuple):
    """The subject and file of one training image.

    Release 0.6.0 wrote only the first two fields, from an id that was not normalized.
    """

    key: str
    subject: str  # the hash of `id`, as in a model
    id: str = ""
    path: str = ""
    sha256: str = ""  # of the file


def get_owners_path(store: FeatureStore, owners: Iterable[Owner]) -> Location:
    return store.get_location(OWNERS_DIRECTORY, sorted(owners)).with_suffix(".parquet")


def write_owners(path: Location, owners: Collection[Owner]) -> None:
    """Write `owners` to `path`. Call this before their images are stored, so that an erasure can find them."""
    columns = {name: [getattr(owner, name) for owner in owners] for name in Owner._fields}
    parquet.write_columns(path, columns)


@dataclass(frozen=True)
class OwnerIndex:
    """The store's images, partitioned into those of one subject and all others."""

    store: FeatureStore
    hashes: set[str]  # of the spellings of the subject's id
    subject_owners: set[Owner]
    other_owners: set[Owner]
    files: list[Location]  # owner files that list the subject, or are damaged and might

    @classmethod
    def load(cls, store: FeatureStore, spellings: Iterable[str]) -> Self:
        index = cls(store, set(map(compute_content_hash, spellings)), set(), set(), [])
        for path in list_files(store.directory / OWNERS_DIRECTORY, "*"):
            owners = _read_owners(path)
            subject_owners = {owner for owner in owners if owner.subject in index.hashes}
            index.subject_owners.update(subject_owners)
            index.other_owners.update(set(owners) - subject_owners)
            if subject_owners or not owners:
                index.files.append(path)
        return index

    @property
    def keys(self) -> set[str]:
        return {owner.key for owner in self.subject_owners}

    @property
    def digests(self) -> set[str]:
        return {owner.sha256 for owner in self.subject_owners if owner.sha256}

    def find_other_owners(self, digests: Collection[str]) -> list[Owner]:
        """Return the images of other subjects whose file has one of the SHA-256 `digests`."""
        return sorted(
            {(owner.id, owner.path): owner for owner in self.other_owners if owner.sha256 in digests}.values(),
            key=lambda owner: owner.path,
        )

    def delete_images(self, with_orphans: bool) -> bool:
        """Delete every file that holds data of the subject. Return whether an orphan shard was deleted too.

        An orphan shard has an image without a complete, intact owner record, which may therefore be the subject's.
        `with_orphans` deletes orphans even if the subject has no recorded image.
        """
        subject_keys, known_keys = (
            self.keys,
            {owner.key for owner in self.other_owners if compute_content_hash(owner.id) == owner.subject},
        )
        shards, orphans, directory = [], [], self.store.directory
        if subject_keys or with_orphans:
            for path in chain(*(list_files(directory / kind, "*/*.parquet*") for kind in ("descriptors", "portraits"))):
                if (keys := _read_keys(path)) & subject_keys:
                    shards.append(path)
                elif not keys <= known_keys:
                    orphans.append(path)
        if subject_keys or orphans:
            self.store.delete_derived_arrays(with_temp_files=True)
        results = list_files(directory / "jobs", "*")  # job results list failed files, including those of test subjects
        for path in chain(results, shards, orphans):
            path.unlink(missing_ok=True)
        with create_file_lock(directory / f"{OWNERS_DIRECTORY}.lock"):  # another erasure may rewrite the same files
            for path in self.files:
                if remaining := [owner for owner in _read_owners(path) if owner.subject not in self.hashes]:
                    write_owners(path, remaining)
                else:
                    path.unlink(missing_ok=True)
        return any(path.suffix == ".parquet" for path in orphans)  # the others are temporary files


def _read_keys(shard: Location) -> set[str]:
    try:
        (keys,) = parquet.read_columns(shard, ["key"])
    except OSError:  # a temporary file; its writer, if still running, retries
        return {UNKNOWN_KEY}
    is_intact = shard.name == f"{compute_content_hash(keys)}.parquet"  # otherwise damage may hide rows
    return set(keys) if is_intact else {*keys, UNKNOWN_KEY}


def _read_owners(path: Location) -> list[Owner]:
    try:
        return parquet.read_file(path, lambda file: [Owner(**row) for row in file.read(use_threads=False).to_pylist()])
    except OSError:  # its images are then orphans
        return []

"""The extraction stage: computes the descriptors and portraits of training images that are not yet stored."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain

import numpy as np

from hfr_core.cache.erasure_guard import ErasureGuard
from hfr_core.cache.ownership import Owner, get_owners_path, write_owners
from hfr_core.cache.store import CacheEntry, FeatureStore, ShardSet
from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.compute.mappers import Mapper, map_in_threads
from hfr_core.config.schema import ARCFACE_PORTRAIT, CachedView, FaceSettings, PhowSettings, PortraitSettings, Settings
from hfr_core.datasets.manifests import Sample
from hfr_core.datasets.protocols import find_paired_subjects
from hfr_core.errors import HfrError, format_list, replace_surrogates
from hfr_core.features.bovw.phow import compute_descriptors, load_backend
from hfr_core.imaging.faces import CROP_VERSION, Face, ImageFailure, extract_face, prefetch_detector
from hfr_core.imaging.sources import ImageSource
from hfr_core.storage.hashing import compute_content_hash

log = logging.getLogger(__name__)


def extract_features(
    samples: Sequence[Sample], settings: Settings, store: FeatureStore, mapper: Mapper = map_in_threads
) -> StoredFaces:
    """Store each view of `settings` for `samples`, and return the stored faces.

    Unusable images are skipped. If their fraction exceeds `retraining.bad_share`, one `HfrError` lists them all,
    unless `faces.skip_failed` is set.
    """
    if not samples:
        raise HfrError("There are no training images: every row is marked test.")
    if unpaired := {sample.subject for sample in samples} - find_paired_subjects(samples):
        log.warning("%d training subject(s), such as %r, lack a photo or a probe image.", len(unpaired), min(unpaired))
    owner_batches = map_in_threads(partial(_read_owners, settings.faces), samples, "Reading")
    owners = list(chain.from_iterable(owner_batches))
    keys = {sample: owner.key for sample, owner in zip(samples, owners, strict=True)}
    erasure_guard, path = ErasureGuard.from_samples(store, samples), get_owners_path(store, owners)
    erasure_guard.run_guarded(partial(write_owners, path, owners), partial(path.unlink, missing_ok=True))
    failures: dict[Sample, str] = {}
    entries: dict[CachedView, dict[Sample, CacheEntry]] = {view: {} for view in settings.views}
    shard_sets = sorted(map(store.get_shards, entries), key=lambda shards: str(shards.directory))
    computed: set[Sample] = set()
    with ExitStack() as locks:
        for shards in shard_sets:  # all jobs lock in this order, so they cannot deadlock
            if isinstance(shards.view, PhowSettings):
                load_backend(shards.view)
            locks.enter_context(shards.create_lock())
            index = shards.load_index(set(keys.values()))
            entries[shards.view] = {sample: index[key] for sample, key in keys.items() if key in index}
        samples_by_missing_shards: dict[tuple[ShardSet, ...], list[Sample]] = {}
        for sample in samples:
            if missing_shards := tuple(shards for shards in shard_sets if sample not in entries[shards.view]):
                samples_by_missing_shards.setdefault(missing_shards, []).append(sample)
        for missing_shards, group in samples_by_missing_shards.items():
            images = [sample.image for sample in group]
            prefetch_detector(images, settings.faces, settings.views)
            write = partial(_extract_batch, missing_shards, erasure_guard, settings.faces)
            outcomes = mapper(write, images, missing_shards[0].kind.capitalize())
            for sample, outcome in zip(group, chain.from_iterable(outcomes), strict=True):
                if isinstance(outcome, ImageFailure):
                    failures[sample] = outcome.reason
                    continue
                computed.add(sample)
                for entry in outcome:
                    entries[entry.view][sample] = entry
    erasure_guard.check_not_erased()
    problems = [f"{sample.display_location}: {reason}" for sample, reason in failures.items()]
    if settings.faces.skip_failed and len(failures) == len(samples):
        raise HfrError(format_list(f"None of the {len(samples):,} training images can be used", problems, max_lines=3))
    max_fraction = 1 if settings.faces.skip_failed else settings.retraining.bad_share
    if len(failures) > max_fraction * len(samples):
        heading = f"{len(failures)} of {len(samples)} training images cannot be used, and bad_share is {max_fraction:g}"
        remedy = 'Correct these rows, raise `bad_share`, or skip any number with `settings={"skip_failed": true}`.'
        raise HfrError(f"{format_list(heading, problems)}\n{remedy}")
    usable = sorted(
        (sample for sample in samples if sample not in failures),
        key=lambda sample: (sample.subject, sample.modality, keys[sample]),
    )
    ordered = {view: [entry_by_sample[sample] for sample in usable] for view, entry_by_sample in entries.items()}
    return StoredFaces(erasure_guard, usable, ordered, failures, len(computed))


def compute_dataset_hash(samples: Sequence[Sample], settings: FaceSettings) -> str:
    """Return a hash of the images, landmarks, labels and splits. It does not depend on paths or row order."""
    keys = (
        owner.key for batch in map_in_threads(partial(_read_owners, settings), samples, "Reading") for owner in batch
    )
    labels = ((s.subject, s.modality, s.split or "", s.is_synthetic, *s.source_label) for s in samples)
    return compute_content_hash(sorted(zip(keys, labels, strict=True)))


def _read_owners(settings: FaceSettings, samples: Sequence[Sample]) -> list[Owner]:
    images = (sample.image.load_content() for sample in samples)
    return [
        Owner(
            _compute_image_key(image, settings),
            compute_content_hash(sample.subject),
            replace_surrogates(sample.subject),
            replace_surrogates(str(image.path.absolute())),
            image.sha256,
        )
        for sample, image in zip(samples, images, strict=True)
    ]


def _compute_image_key(image: ImageSource, settings: FaceSettings) -> str:
    alignment = "whole" if image.is_precropped(settings) else image.landmarks
    return compute_content_hash(CROP_VERSION, image.sha256, alignment)


def compute_view(face: Face, view: CachedView) -> np.ndarray:
    """Return the array that the store holds for `view`: PHOW descriptors or the portrait."""
    return compute_descriptors(face.crop[None], view)[0] if isinstance(view, PhowSettings) else face.portraits[view]


def _extract_batch(
    shard_sets: Sequence[ShardSet], erasure_guard: ErasureGuard, settings: FaceSettings, images: Sequence[ImageSource]
) -> list[list[CacheEntry] | ImageFailure]:
    """Decode and detect each image once, and return its entry in each of `shard_sets`."""
    views = [shards.view for shards in shard_sets if isinstance(shards.view, PortraitSettings)]
    approximate = all(shards.view == ARCFACE_PORTRAIT for shards in shard_sets)
    outcomes = [
        (
            _compute_image_key(image, settings),
            extract_face(image, settings, *views, hashed=True, approximate=approximate),
        )
        for image in map(ImageSource.load_content, images)
    ]
    faces = {key: face for key, face in outcomes if isinstance(face, Face)}
    written = [_write_shard(shards, erasure_guard, faces) for shards in shard_sets if faces]
    return [face if isinstance(face, ImageFailure) else [entries[key] for entries in written] for key, face in outcomes]


def _write_shard(shards: ShardSet, erasure_guard: ErasureGuard, faces: Mapping[str, Face]) -> dict[str, CacheEntry]:
    def write_faces() -> list[CacheEntry]:
        arrays = (compute_view(face, shards.view) for face in faces.values())
        return shards.write(list(faces), [face.pixel_hash for face in faces.values()], arrays)

    delete_shard = partial(shards.get_shard_path(list(faces)).unlink, missing_ok=True)
    return dict(zip(faces, erasure_guard.run_guarded(write_faces, delete_shard), strict=True))

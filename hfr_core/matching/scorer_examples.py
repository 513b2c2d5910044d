"""The training set of a scorer: the vectors of the training faces, of augmented copies, and of generated pairs."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from hfr_core.cache.store import CacheEntry
from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.compute.mappers import map_in_threads
from hfr_core.config.schema import ChannelSettings, PortraitSettings
from hfr_core.datasets.protocols import find_paired_subjects
from hfr_core.features.base import Feature
from hfr_core.features.fit_context import FEATURE_VERSION, FitContext
from hfr_core.imaging.augmentation import WARP_GRID_SIZE, apply_warp, sample_warp
from hfr_core.imaging.faces import Face
from hfr_core.registry import FEATURES, SCORERS
from hfr_core.scorers.base import LabeledVectors
from hfr_core.storage.hashing import compute_sha256

# Standard deviations in pixels: of the warp that all images of a copied subject share, and of each image's own warp.
SUBJECT_WARP_DEVIATION, IMAGE_WARP_DEVIATION = 4, 0.8
NO_WARP = np.zeros((WARP_GRID_SIZE, WARP_GRID_SIZE, 2), np.float32)


class AugmentedCopy(NamedTuple):
    portrait: CacheEntry
    is_mirrored: bool
    warp: np.ndarray


def build_scorer_examples(feature: Feature, settings: ChannelSettings, context: FitContext) -> LabeledVectors:
    """Return the examples for the channel's scorer: a single one if it does not learn from examples."""
    faces, seed = context.faces, context.settings.seed
    if not SCORERS.get_class(settings.scorer.kind).learns_from_examples:
        vectors = feature.encode_stored(faces.select_subset(faces.samples[:1]))
        return LabeledVectors(vectors, np.zeros(1, int), np.array([faces.samples[0].is_photo]))
    if settings.scorer.max_images:
        faces = _sample_subjects(faces, settings.scorer.max_images, seed)
    subjects = np.unique([sample.subject for sample in faces.samples], return_inverse=True)[1]
    is_photo = np.array([sample.is_photo for sample in faces.samples])
    if settings.scorer.least_images:
        round_count = max(2, -(-settings.scorer.least_images // len(subjects)))
        copies = _sample_copies(faces.entries[settings.augmented_view], subjects, round_count, seed)
        subjects = (np.arange(round_count)[:, None] * (subjects.max() + 1) + subjects).ravel()
        is_photo = np.tile(is_photo, round_count)

        def encode_rows(encoder: Feature, mask: np.ndarray) -> np.ndarray:
            key = (round_count, seed, np.unique(is_photo[mask]).tolist())
            return _get_or_encode_copies(encoder, settings, faces, list(compress(copies, mask)), key)
    else:

        def encode_rows(encoder: Feature, mask: np.ndarray) -> np.ndarray:
            return encoder.encode_stored(faces.select_subset(list(compress(faces.samples, mask))))

    examples = LabeledVectors(_encode_sides(feature, encode_rows, is_photo), subjects, is_photo)
    if not context.settings.generator.scorer_pairs:
        return examples
    generated = _build_generated_examples(feature, context, first_subject=examples.subjects.max() + 1)
    return LabeledVectors(*map(np.concatenate, zip(examples, generated, strict=True)))


def encode_mirrored_faces(feature: Feature, settings: ChannelSettings, faces: StoredFaces) -> np.ndarray:
    copies = [AugmentedCopy(entry, True, NO_WARP) for entry in faces.entries[settings.augmented_view]]
    return _get_or_encode_copies(feature, settings, faces, copies, "mirrored")


def _sample_subjects(faces: StoredFaces, max_images: int, seed: int) -> StoredFaces:
    """Return the faces of random subjects, paired ones first: as many as fit in `max_images`, but at least two."""
    counts, paired = Counter(sample.subject for sample in faces.samples), find_paired_subjects(faces.samples)
    subjects = sorted(np.random.default_rng(seed).permutation(list(counts)), key=lambda subject: subject not in paired)
    subject_count = np.searchsorted(np.cumsum([counts[subject] for subject in subjects]), max_images, side="right")
    selected = set(subjects[: max(int(subject_count), 2)])
    return faces.select_subset([sample for sample in faces.samples if sample.subject in selected])


def _sample_copies(
    entries: Sequence[CacheEntry], subjects: np.ndarray, round_count: int, seed: int
) -> list[AugmentedCopy]:
    """Return `round_count` copies of the faces. Odd rounds are mirrored, and rounds after the second are warped.

    Each copy of a subject counts as a new subject. PCA finds no more axes than it has images, and a few dozen
    subjects span too little of the face space.
    """
    random, copies = np.random.default_rng(seed), []
    for round_index in range(round_count):
        subject_warps = [sample_warp(random, SUBJECT_WARP_DEVIATION) for _ in range(subjects.max() + 1)]
        for entry, subject in zip(entries, subjects, strict=True):
            warp = (subject_warps[subject] + sample_warp(random, IMAGE_WARP_DEVIATION)) * (round_index > 1)
            copies.append(AugmentedCopy(entry, round_index % 2 == 1, warp))
    return copies


def _encode_sides(
    feature: Feature, encode_rows: Callable[[Feature, np.ndarray], np.ndarray], is_photo: np.ndarray
) -> np.ndarray:
    """Return the vectors of all rows, each from the encoder of its side. `encode_rows` takes a mask of rows."""
    if (probe_encoder := feature.get_probe_encoder()) is feature:
        return encode_rows(feature, np.ones_like(is_photo))
    photos = encode_rows(feature, is_photo)
    vectors = np.empty((len(is_photo), *photos.shape[1:]), photos.dtype)
    vectors[is_photo], vectors[~is_photo] = photos, encode_rows(probe_encoder, ~is_photo)
    return vectors


def _get_or_encode_copies(
    feature: Feature, settings: ChannelSettings, faces: StoredFaces, copies: Sequence[AugmentedCopy], copies_key: Any
) -> np.ndarray:
    """Return the vectors of `copies` of `faces`. `copies_key` identifies those copies in the store."""

    def encode_copies() -> np.ndarray:
        encode_batch = partial(_encode_batch, feature, settings.augmented_view)
        return np.concatenate(list(map_in_threads(encode_batch, copies, "Copies")))

    registration = FEATURES.get_registration(settings.feature.kind)
    if not registration.is_cacheable:
        return encode_copies()
    array_hashes = [compute_sha256(array.tobytes()) for _, array in sorted(feature.get_arrays().items())]
    inputs = [FEATURE_VERSION, faces.fingerprint, settings.feature.model_dump(mode="json"), array_hashes, copies_key]
    if registration.is_plugin:
        inputs.append(registration.source_hash)
    return faces.get_or_compute_array("copies", inputs, encode_copies)


def _encode_batch(feature: Feature, view: PortraitSettings, copies: Sequence[AugmentedCopy]) -> np.ndarray:
    portraits = (apply_warp(entry.read_array()[:, :: -1 if mirrored else 1], warp) for entry, mirrored, warp in copies)
    return feature.encode_faces([Face.from_portrait(portrait, view) for portrait in portraits]).astype(np.float16)


def _build_generated_examples(feature: Feature, context: FitContext, first_subject: int) -> LabeledVectors:
    pair_count = context.settings.generator.scorer_pairs
    batches = context.generator.generate_pairs(pair_count, context.settings.seed, context.settings.compute)

    def encode_pairs(pairs: np.ndarray) -> np.ndarray:
        faces = [Face.from_crop(crop) for pair in pairs for crop in pair]
        is_photo = np.tile([False, True], len(pairs))
        return _encode_sides(feature, lambda encoder, mask: encoder.encode_faces(list(compress(faces, mask))), is_photo)

    vectors = np.concatenate([encode_pairs(batch.cpu().numpy()) for batch in batches])
    subjects = first_subject + np.arange(pair_count).repeat(2)
    return LabeledVectors(vectors, subjects, np.tile([False, True], pair_count))

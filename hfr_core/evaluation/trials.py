"""The trials of a test: which probes count, and which photos are in the gallery when they do."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain, count, islice

import numpy as np

from hfr_core.datasets.manifests import Sample, select_photos
from hfr_core.datasets.mates import find_source_indices, is_source, select_probes_with_valid_mates
from hfr_core.datasets.protocols import find_paired_subjects
from hfr_core.errors import HfrError
from hfr_core.evaluation.metrics import Scores
from hfr_core.storage.hashing import compute_content_hash

MAX_DRAWS, MIN_DRAWS = 100, 2  # two draws give every probe a mate that is not its source
MAX_DRAWN_SCORES = 2**25  # a larger test gets fewer draws
# Maps probes and photos to (probes, subjects) scores, with the photos' subjects in sorted order.
SubjectScorer = Callable[[Sequence[Sample], Sequence[Sample]], np.ndarray]


def select_mated_probes(samples: Sequence[Sample]) -> list[Sample]:
    """Return the probes whose subject has a photo."""
    mated_subjects = find_paired_subjects(samples)
    return [sample for sample in samples if not sample.is_photo and sample.subject in mated_subjects]


def assemble_scores(
    samples: Sequence[Sample], usable: Collection[Sample], score_subjects: SubjectScorer, one_photo: bool = False
) -> Scores:
    """Score the probes of `samples` against the `usable` photos. A mated probe that is not usable keeps its rows.

    With `one_photo`, or if probes have a `source`, each draw's gallery has one photo per subject, and a probe has a row
    in each draw where its mate is not its source. `source` is ignored if no probe has such a mate, or if it names
    no photo of `samples`.
    """
    if not (photos := select_photos(list(usable))):
        raise HfrError("No gallery photo has a usable face. Give landmarks, or use `cropped=True` for tight crops.")
    mated, valid = select_mated_probes(samples), set(select_probes_with_valid_mates(samples))
    mated_subjects, subjects = find_paired_subjects(samples), np.unique([photo.subject for photo in photos])
    unmated = [s for s in samples if not (s.is_photo or s.subject in mated_subjects) and s in usable]
    counted = [probe for probe in mated if probe in valid] or mated
    excludes_sources = bool(valid) and bool((find_source_indices(samples) >= 0).any())
    # A probe whose valid mates are all unusable is a miss, and not excluded.
    matchable = set(select_probes_with_valid_mates([*mated, *photos]) if excludes_sources else mated)
    galleries = [photos]
    if (one_photo or excludes_sources) and len(photos) > len(subjects):
        max_count = MAX_DRAWN_SCORES // ((len(counted) + len(unmated)) * len(subjects))
        galleries = draw_galleries(photos, min(MAX_DRAWS, max(MIN_DRAWS, max_count)))
    probe_indices, values, unmated_values = [], [], []
    for gallery in galleries:
        mates = {photo.subject: photo for photo in gallery}
        indices = [
            index
            for index, probe in enumerate(mated)
            if not excludes_sources
            or (not is_source(mates[probe.subject], probe) if probe in matchable else probe in valid)
        ]
        if probes := [*(mated[index] for index in indices), *unmated]:
            scores = score_subjects(probes, gallery)
            probe_indices += indices
            values.append(scores[: len(indices)])
            unmated_values.append(scores[len(indices) :])
    rows = [mated[index] for index in probe_indices]
    return Scores(
        np.vstack(values) if len(values) > 1 else values[0],
        np.array([probe.subject for probe in rows]),
        subjects,
        np.array([probe not in usable or probe not in matchable for probe in rows]),
        np.vstack(unmated_values),
        np.array([probe.subject for probe in unmated] * len(galleries), str),
        modalities=np.array([probe.modality for probe in rows]),
        probe_indices=np.array(probe_indices),
        excluded=np.array([probe.subject for probe in mated if valid and probe not in valid], str),
        draws=len(galleries),
        excludes_sources=excludes_sources,
        same_picture=not valid or _may_be_same_picture(counted, samples),
    )


def draw_galleries(photos: Sequence[Sample], draw_count: int) -> list[list[Sample]]:
    """Return `draw_count` galleries, each with one photo per subject, sorted by subject.

    A subject's photos are drawn without replacement until none is left, which has less variance than independent draws.
    They are shuffled by hash, so every system gets the same draws, whatever the row order or the training seed.
    """
    photos_by_subject = defaultdict(list)
    for photo in photos:
        photos_by_subject[photo.subject].append(photo)
    columns = (
        islice(chain.from_iterable(map(partial(_shuffle_photos, group), count())), draw_count)
        for _, group in sorted(photos_by_subject.items())
    )
    return list(map(list, zip(*columns, strict=True)))


def _shuffle_photos(photos: list[Sample], seed: int) -> list[Sample]:
    if len(photos) == 1:
        return photos
    return sorted(photos, key=lambda p: compute_content_hash(seed, p.subject, p.source, p.image.path.name))


def _may_be_same_picture(probes: Sequence[Sample], samples: Sequence[Sample]) -> bool:
    """Return whether at least half of `probes` have a subject with only one photo, which may be their source."""
    photo_counts = Counter(photo.subject for photo in select_photos(samples))
    return 2 * sum(photo_counts[probe.subject] == 1 for probe in probes) >= len(probes)

"""Which photos are valid mates of a probe: those of its subject that it was not made from."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np

from hfr_core.datasets.manifests import Sample, select_photos


def is_source(photo: Sample, probe: Sample) -> bool:
    """Return whether `probe` was made from `photo`. Values of `source` are compared within a subject only."""
    return probe.source is not None and (photo.subject, photo.source) == (probe.subject, probe.source)


def find_valid_mates(probes: Sequence[Sample], photos: Sequence[Sample]) -> list[list[int]]:
    """Return, for each probe, the indices of the `photos` of its subject that are not its source."""
    indices_by_subject = defaultdict(list)
    for index, photo in enumerate(photos):
        indices_by_subject[photo.subject].append(index)
    return [
        [index for index in indices_by_subject[probe.subject] if not is_source(photos[index], probe)]
        for probe in probes
    ]


def find_source_indices(samples: Sequence[Sample]) -> np.ndarray:
    """Return, for each of `samples`, the index of the photo among them that it was made from, or -1."""
    photos = {(sample.subject, sample.source): index for index, sample in enumerate(samples) if sample.is_photo}
    return np.array([-1 if s.is_photo or s.source is None else photos.get((s.subject, s.source), -1) for s in samples])


def select_probes_with_valid_mates(samples: Sequence[Sample]) -> list[Sample]:
    """Return the probes of `samples` that have a valid mate among the photos of `samples`."""
    probes = [sample for sample in samples if not sample.is_photo]
    return list(compress(probes, find_valid_mates(probes, select_photos(samples))))

"""Measure the false-match rate of `verify` under domain shift: `python -m benchmarks.verification MODEL DATA`.

MODEL is from `hfr train DATA/fs2k/manifest.csv --preset dense`. Half of FS2K's test subjects calibrate it;
the others are measured.
Each probe is compared with each photo, using the out-of-distribution test and the thresholds of `verify`. The check
against the gallery is omitted, because it can only withhold further decisions.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from hfr_core.compute.mappers import map_in_threads
from hfr_core.datasets.manifests import TEST, TRAIN, Sample, read_manifest
from hfr_core.evaluation.record import Conditions, EvaluationRecord
from hfr_core.evaluation.scoring import EvaluationCase, score_cases
from hfr_core.evaluation.thresholds import compute_calibration
from hfr_core.gallery.screening import embed_screened
from hfr_core.imaging.faces import ImageFailure
from hfr_core.imaging.sources import ImageSource
from hfr_core.matching.matcher import load_matcher
from hfr_core.scorers.base import Side
from hfr_core.storage.hashing import compute_content_hash

FALSE_MATCH_RATES = (0.01, 0.001)
CASES = [
    ("fs2k/sketch", "fs2k/photo"),
    ("cufs/sketch", "cufs/photo"),
    ("fs2k/sketch", "cufs/photo"),
    ("fs2k/sketch", "london/photo"),
    ("cufs/photo", "cufs/photo"),
    ("london/photo", "london/photo"),
    ("cufs/sketch", "cufs/sketch"),
    ("fs2k/sketch", "cufs/sketch"),
    ("fs2k/sketch", "fs2k/sketch"),
    ("cavi/caricature", "cavi/photo"),
    ("cufs/sketch/whole", "cufs/photo/whole"),
    ("fs2k/sketch/whole", "fs2k/photo/whole"),
    ("noise", "noise"),
]


class Measurement(NamedTuple):
    probes: str
    photos: str
    decided: float  # the fraction of pairs that get a decision
    unscreened: list[float]  # for each of FALSE_MATCH_RATES, the false-match rate of the thresholds alone
    screened: list[float]  # the same among the decided pairs; NaN if there are none
    true_matches: float  # the fraction of all mated pairs that match at the first of FALSE_MATCH_RATES


def split_test_subjects(samples: Sequence[Sample], max_count: int) -> list[list[Sample]]:
    """Return the samples of two disjoint random halves, each of at most `max_count` subjects."""
    subjects = sorted({sample.subject for sample in samples if sample.split == TEST}, key=compute_content_hash)
    halves = [subjects[start::2][:max_count] for start in (0, 1)]
    return [[sample for sample in samples if sample.subject in half] for half in halves]


def load_samples(data_directory: Path, name: str, max_count: int) -> list[Sample]:
    """Return the test samples of `name`: `noise`, or DATASET/MODALITY. A suffix /whole treats the images as crops."""
    if name == "noise":
        images = np.random.default_rng(0).integers(256, size=(min(max_count, 50), 150, 150), dtype=np.uint8)
        files = [cv2.imencode(".png", image)[1].tobytes() for image in images]
        return [Sample(ImageSource(Path(name), None, True, file), str(index), name) for index, file in enumerate(files)]
    dataset, modality, *suffix = name.split("/")
    samples = read_manifest(data_directory / dataset / "manifest.csv")
    samples = split_test_subjects(samples, max_count)[1] if dataset == "fs2k" else samples
    samples = [sample for sample in samples if sample.modality == modality and sample.split != TRAIN]
    return [replace(sample, image=replace(sample.image, cropped=bool(suffix))) for sample in samples[:max_count]]


def measure_rates(
    model: Path, data_directory: Path, cases: Sequence[tuple[str, str]] = CASES, max_count: int = 1000
) -> Iterator[Measurement]:
    """Yield the rates of each pair of probe and photo sets in `cases`, from at most `max_count` images per set."""
    matcher = load_matcher(model)
    calibration_samples = split_test_subjects(read_manifest(data_directory / "fs2k/manifest.csv"), max_count)[0]
    outcomes = score_cases([EvaluationCase("1", matcher, calibration_samples)])
    calibration = compute_calibration(EvaluationRecord.from_outcomes(outcomes, Conditions(), {}), matcher.id)
    reference = calibration.reference
    assert reference
    thresholds = [entry.score for entry in calibration.thresholds if entry.false_match_rate in FALSE_MATCH_RATES]

    @cache
    def embed_samples(name: str, side: Side) -> tuple[np.ndarray, ...]:
        """Return the subjects, the templates, and whether each image is in distribution."""

        def embed_batch(batch: Sequence[Sample]) -> list[tuple[str, np.ndarray, bool]]:
            results = embed_screened(matcher, reference, side, [sample.image for sample in batch])
            return [
                (sample.subject, np.full(matcher.template_length, np.nan), False)
                if isinstance(result, ImageFailure)
                else (sample.subject, result.template, reference.contains(result.face.crop, side))
                for sample, result in zip(batch, results, strict=True)
            ]

        rows = chain.from_iterable(map_in_threads(embed_batch, load_samples(data_directory, name, max_count), name))
        return tuple(map(np.array, zip(*rows, strict=True)))

    def compute_rates(scores: np.ndarray) -> list[float]:
        return [float(np.mean(scores > threshold)) if scores.size else np.nan for threshold in thresholds]

    for probes, photos in cases:
        probe_subjects, probe_templates, is_probe_in_distribution = embed_samples(probes, "probe")
        photo_subjects, photo_templates, is_photo_in_distribution = embed_samples(photos, "gallery")
        scores, is_mate = probe_templates @ photo_templates.T, probe_subjects[:, None] == photo_subjects
        is_decided = is_probe_in_distribution[:, None] & is_photo_in_distribution
        rates = compute_rates(scores[~is_mate & np.isfinite(scores)]), compute_rates(scores[~is_mate & is_decided])
        true_matches = compute_rates(np.where(is_decided, scores, -np.inf)[is_mate])[0]
        yield Measurement(probes, photos, float(is_decided.mean()), *rates, true_matches)


if __name__ == "__main__":
    print(f"probes, photos, decided, false matches at {FALSE_MATCH_RATES} unscreened and screened, true matches")
    for row in measure_rates(Path(sys.argv[1]), Path(sys.argv[2])):
        values = [row.decided, *row.unscreened, *row.screened, row.true_matches]
        print(f"{row.probes:20}{row.photos:20}", *(f"{value:7.4f}" for value in values))

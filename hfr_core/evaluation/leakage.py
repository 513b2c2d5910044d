"""Checks that test data is usable, and that it is disjoint from the training data."""

from collections.abc import Collection, Mapping, Sequence

from hfr_core.datasets.manifests import PHOTO, PHOTO_PROBE, Sample
from hfr_core.datasets.protocols import find_paired_subjects
from hfr_core.errors import HfrError, format_list
from hfr_core.storage.hashing import compute_content_hash


def check_subjects_unseen(training_subject_hashes: Collection[str], samples: Sequence[Sample]) -> None:
    hashes = set(training_subject_hashes)
    _raise_if_any(
        "The matcher is trained on these subjects, so they can be neither in its test nor distractors. Hold subjects "
        "out with a `split` column; if these are other people, give them other ids",
        sorted(
            subject for subject in {sample.subject for sample in samples} if compute_content_hash(subject) in hashes
        ),
    )


def check_images_unseen(training_pixel_hashes: Collection[str], pixel_hashes: Mapping[Sample, str]) -> None:
    """Reject a test image that equals a training image, and a probe that equals a gallery photo."""
    training_hashes = set(training_pixel_hashes)
    photo_hashes = {value for sample, value in pixel_hashes.items() if sample.is_photo}
    _raise_if_any(
        "These images are identical to training images, so they cannot be in the test; remove one of each",
        [sample.display_location for sample, value in pixel_hashes.items() if value in training_hashes],
    )
    _raise_if_any(
        "These probes are identical to gallery photos; remove one of each",
        [
            s.display_location
            for s, value in pixel_hashes.items()
            if value in photo_hashes and s.modality not in (PHOTO, PHOTO_PROBE)
        ],
    )


def validate_test_data(
    samples: Sequence[Sample], distractors: Sequence[Sample] = (), training: Sequence[Sample] = ()
) -> None:
    check_subjects_unseen({compute_content_hash(sample.subject) for sample in training}, [*samples, *distractors])
    if not find_paired_subjects(samples):
        raise HfrError(
            "No test subject has both a photo and a probe image. The gallery side has the modality `photo` or `vis`."
        )
    test_subjects = {sample.subject for sample in samples}
    _raise_if_any(
        "A distractor cannot be a test subject",
        [f"{sample.display_location}: {sample.subject}" for sample in distractors if sample.subject in test_subjects],
    )


def _raise_if_any(heading: str, violations: Sequence[str]) -> None:
    if violations:
        raise HfrError(format_list(heading, violations, 10))

"""Evaluation protocols: subject-disjoint splits of samples into training and test sets."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import (
    PHOTO_PROBE,
    TEST,
    TRAIN,
    Sample,
    normalize_subject_id,
    read_manifest,
    resolve_image_path,
    select_photos,
)
from hfr_core.datasets.mates import select_probes_with_valid_mates
from hfr_core.datasets.tables import TableSource, get_base_directory, read_table
from hfr_core.errors import HfrError, format_list
from hfr_core.imaging.augmentation import Distortion
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.locations import Location


@dataclass(frozen=True)
class Fold:
    name: str
    train: list[Sample]
    test: list[Sample]


def select_training_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that are not marked `test`."""
    return [sample for sample in samples if sample.split != TEST]


def select_test_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that are not marked `train`."""
    return [sample for sample in samples if sample.split != TRAIN]


def split_holdout(samples: Sequence[Sample], settings: Settings) -> Fold:
    """Return the manifest's split or, if it has none, hold out the fraction `protocol.holdout` of the subjects."""
    if samples[0].split:
        return Fold("1", select_training_samples(samples), select_test_samples(samples))
    return _build_random_fold("1", samples, 1 - settings.protocol.holdout, settings.seed)


def split_holdout_by_hash(samples: Sequence[Sample], fraction: float, held_out_hashes: Collection[str]) -> Fold:
    """Hold out about `fraction` of the subjects, each by its own hash, so that none moves as the data grows.

    Subjects whose id hash is in `held_out_hashes` are always tested. The hash is that of `split_holdout` at the default
    seed, so the two splits nearly agree.
    """

    def is_tested(sample: Sample) -> bool:
        subject_hash = compute_content_hash(0, "1", sample.subject)
        return sample.split == TEST if sample.split else int(subject_hash, 16) / 16 ** len(subject_hash) >= 1 - fraction

    return _build_fold(
        "1",
        samples,
        {
            sample.subject
            for sample in samples
            if is_tested(sample) or compute_content_hash(sample.subject) in held_out_hashes
        },
    )


def build_protocol_folds(
    samples: Sequence[Sample], settings: Settings, splits: TableSource | None = None
) -> list[Fold]:
    """Return the folds of the table `splits`, else the manifest's split, else `protocol.splits` random folds."""
    if splits:
        return _read_splits(splits, samples)
    if samples[0].split:
        return [split_holdout(samples, settings)]
    names = map(str, range(1, settings.protocol.splits + 1))
    return [_build_random_fold(name, samples, settings.protocol.train_share, settings.seed) for name in names]


def build_cross_validation_folds(samples: Sequence[Sample], fold_count: int, seed: int) -> list[Fold]:
    """Return `fold_count` folds in which each subject with both a photo and a probe is validated once.

    The subjects whose probes have a valid mate are distributed evenly, starting with the first fold.
    """
    subjects = _shuffle_subjects(find_paired_subjects(samples), seed, "validation")
    testable_subjects = {probe.subject for probe in select_probes_with_valid_mates(samples)}
    subjects.sort(key=lambda subject: subject not in testable_subjects)
    if len(subjects) < 2 * fold_count:
        raise HfrError(
            f"A sweep over {fold_count} folds needs at least {2 * fold_count} training subjects with both a photo "
            f"and a probe image, and there are {len(subjects)} besides the test subjects. "
            "Add subjects, lower the setting `folds`, or train without a sweep."
        )
    return [_build_fold(str(index + 1), samples, set(subjects[index::fold_count])) for index in range(fold_count)]


def withhold_mates(fold: Fold, fraction: float, seed: int) -> Fold:
    """Return `fold` without the photos of `fraction` of its test subjects, whose probes become unmated."""
    subjects = _shuffle_subjects(find_paired_subjects(fold.test), seed, "unmated", fold.name)
    withheld = set(subjects[: round(fraction * len(subjects))])
    if fraction and subjects and len(withheld) in (0, len(subjects)):
        raise HfrError(
            f"`unmated={fraction:g}` of {len(subjects)} test subject(s) is {'all' if withheld else 'none'} of them."
        )
    return replace(fold, test=[sample for sample in fold.test if not (sample.is_photo and sample.subject in withheld)])


def replace_probes_with_photos(fold: Fold) -> Fold:
    """Return `fold` with its test photos as the probes. Each is its own source, so its mate is another photo."""
    photos = [
        replace(photo, attributes={"source": f"row {photo.row}"} | photo.attributes)
        for photo in select_photos(fold.test)
    ]
    samples = [*photos, *(replace(photo, modality=PHOTO_PROBE) for photo in photos)]
    if not select_probes_with_valid_mates(samples):
        raise HfrError("`photo_probes=True` needs a test subject with two photos that do not share a `source`.")
    return replace(fold, test=samples)


def distort_probes(folds: Sequence[Fold], distortion: Distortion) -> list[Fold]:
    """Return `folds` with `distortion` on their test probes. A probe in several folds remains one `Sample`."""
    probes = {sample for fold in folds for sample in fold.test if not sample.is_photo}
    distorted = {probe: replace(probe, image=replace(probe.image, distortion=distortion)) for probe in probes}
    return [replace(fold, test=[distorted.get(sample, sample) for sample in fold.test]) for fold in folds]


def find_paired_subjects(samples: Sequence[Sample]) -> set[str]:
    """Return the subjects that have both a photo and an image of another modality."""
    return {sample.subject for sample in samples if sample.is_photo} & {
        sample.subject for sample in samples if not sample.is_photo
    }


def read_distractors(manifests: Sequence[TableSource], cropped: bool = False, missing_ok: bool = False) -> list[Sample]:
    """Return the first photo of each subject in each manifest."""
    distractors: dict[str, Sample] = {}
    for manifest in manifests:
        first_photos: dict[str, Sample] = {}
        for photo in select_photos(read_manifest(manifest, cropped, missing_ok)):
            first_photos.setdefault(photo.subject, photo)
        if not first_photos:
            raise HfrError(f"{manifest} has no photos to serve as distractors.")
        if repeated := first_photos.keys() & distractors.keys():
            raise HfrError(f"{manifest} repeats ids of other distractors, such as {min(repeated)!r}. Use unique ids.")
        distractors |= first_photos
    return list(distractors.values())


def _shuffle_subjects(subjects: Collection[str], *seed: object) -> list[str]:
    """Return `subjects` in hash order, which depends on neither the row order nor a library's random generator."""
    return sorted(subjects, key=lambda subject: compute_content_hash(*seed, subject))


def _build_random_fold(name: str, samples: Sequence[Sample], train_fraction: float, seed: int) -> Fold:
    subjects = _shuffle_subjects(find_paired_subjects(samples), seed, name)
    unmated = {sample.subject for sample in samples} - {photo.subject for photo in select_photos(samples)}
    return _build_fold(name, samples, unmated.union(subjects[round(train_fraction * len(subjects)) :]))


def _build_fold(name: str, samples: Sequence[Sample], test_subjects: set[str]) -> Fold:
    return Fold(
        name,
        [sample for sample in samples if sample.subject not in test_subjects],
        [sample for sample in samples if sample.subject in test_subjects],
    )


def _read_splits(path: TableSource, samples: Sequence[Sample]) -> list[Fold]:
    """Read a table of folds. A row applies to all images of its subject or, if it has a `path`, to that image."""
    samples_by_subject: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        samples_by_subject[sample.subject].append(sample)
    resolve_directory = cache(os.path.realpath)  # the two tables may reach an image through different symlinks

    def get_file_key(file: Location) -> tuple[str, str]:
        return resolve_directory(str(file.parent)), file.name

    sample_by_file = {get_file_key(sample.image.path): sample for sample in samples}
    folds: dict[str, dict[Sample, str]] = defaultdict(dict)
    split_by_subject: dict[tuple[str, str], str] = {}
    problems = []
    for row, record in read_table(path, ("fold", "subject", "split")):
        subject, split = normalize_subject_id(record.get("subject", "")), record.get("split", "").lower()
        image = (
            sample_by_file.get(get_file_key(resolve_image_path(get_base_directory(path), record["path"])))
            if "path" in record
            else None
        )
        if "fold" not in record:
            problems.append(f"row {row}: fold is empty")
        elif subject not in samples_by_subject:
            problems.append(f"row {row}: the manifest has no subject {subject!r}")
        elif "path" in record and (image is None or image.subject != subject):
            problems.append(f"row {row}: the manifest has no image {record['path']} of subject {subject!r}")
        elif split not in (TRAIN, TEST):
            problems.append(f"row {row}: split is {split!r}; it must be train or test")
        elif split_by_subject.setdefault((record["fold"], subject), split) != split:
            problems.append(f"row {row}: subject {subject!r} is on both sides of fold {record['fold']}")
        else:
            folds[record["fold"]] |= dict.fromkeys([image] if image else samples_by_subject[subject], split)
    if problems or not folds:
        raise HfrError(format_list(f"{path} cannot be used", problems or ["it lists no folds"], max_lines=20))
    return [
        Fold(name, *([sample for sample in samples if fold.get(sample) == split] for split in (TRAIN, TEST)))
        for name, fold in folds.items()
    ]

"""Folds from list files. A keyword in a list's name gives its split, and a trailing number gives its fold."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from hfr_core.datasets.importers.discovery import ImageRecord, ListEntries, contains_keyword
from hfr_core.datasets.manifests import TEST, TRAIN
from hfr_core.errors import HfrError, format_list

log = logging.getLogger(__name__)

Folds = dict[str, dict[ImageRecord, str]]  # by fold name, the split of each image that the fold uses
SPLIT_KEYWORDS = {"train": TRAIN, "test": TEST, "gallery": TEST, "probe": TEST}


def build_folds(
    records: Sequence[ImageRecord], list_entries: ListEntries, max_training_subjects: int | None
) -> tuple[list[ImageRecord], Folds]:
    """Return the images that the lists use, and the folds. Lists without a split keyword only select images."""
    splits = {path: _parse_split(path) for path in list_entries}
    if any(splits.values()) and not all(splits.values()):
        raise HfrError(
            f"The name of {min(splits, key=splits.__getitem__)} must contain one of: {', '.join(SPLIT_KEYWORDS)}."
        )
    listed: Folds = defaultdict(dict)
    for path, entries in list_entries.items():
        if not entries:
            raise HfrError(f"{path} lists no images.")
        if missing := [entry for entry, record in entries.items() if record is None]:
            message = format_list(f"{len(missing):,} of the {len(entries):,} images in {path} are missing", missing, 5)
            if splits[path] or len(missing) == len(entries):  # a partial list would be a different protocol
                raise HfrError(message)
            log.warning("%s", message)
        for record in filter(None, entries.values()):
            if listed[_parse_fold_name(path) if splits[path] else ""].setdefault(record, splits[path]) != splits[path]:
                raise HfrError(f"{record.file} is listed for both training and testing.")
    if not listed:
        return list(records), {}
    folds = {
        name: _complete_fold(listed[name], records, max_training_subjects)
        for name in sorted(listed, key=lambda name: (len(name), name))
    }
    used = [record for record in records if any(record in fold for fold in folds.values())]
    return used, folds if any(splits.values()) else {}


def _parse_split(path: Path) -> str:
    splits = {split for word, split in SPLIT_KEYWORDS.items() if contains_keyword(word, path.stem)}
    if len(splits) > 1:
        raise HfrError(f"The name of {path} has keywords for both training and testing. Rename it.")
    return min(splits, default="")


def _parse_fold_name(path: Path) -> str:
    return str(int(number[1])) if (number := re.search(r"_(\d+)$", path.stem)) else "1"


def _complete_fold(
    listed: dict[ImageRecord, str], records: Sequence[ImageRecord], max_training_subjects: int | None
) -> dict[ImageRecord, str]:
    """Return `listed` extended by the images that the lists imply.

    An image of a modality that no list contains gets the split of its subject. If only test images are listed, up to
    `max_training_subjects` other subjects form the training set.
    """
    split_by_subject: dict[str, str] = {}
    for record, split in listed.items():
        if split_by_subject.setdefault(record.subject, split) != split:
            raise HfrError(f"The subject {record.subject} is listed for both training and testing. Ids must be unique.")
    modalities = {record.modality for record in listed}
    fold = listed | {
        record: split_by_subject[record.subject]
        for record in records
        if record.modality not in modalities and record.subject in split_by_subject
    }
    if set(split_by_subject.values()) == {TEST}:
        training_subjects = set(
            sorted({record.subject for record in records} - split_by_subject.keys())[:max_training_subjects]
        )
        fold |= {record: TRAIN for record in records if record.subject in training_subjects}
    return fold

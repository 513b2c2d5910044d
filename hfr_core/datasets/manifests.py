"""Manifests: tables with one row per image, which gives its path, subject and modality."""

import difflib
import logging
import os
import re
import time
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from pydantic import BaseModel

from hfr_core.datasets.tables import NumericCell, TableRow, TableSource, get_base_directory, read_table
from hfr_core.datasets.workbooks import MAX_NUMBER_DIGITS
from hfr_core.errors import HfrError, ImageError, format_list, replace_surrogates
from hfr_core.imaging.alignment import Landmarks
from hfr_core.imaging.sources import ImageSource
from hfr_core.storage.locations import Location, is_file, parse_location
from hfr_core.storage.s3 import S3_SCHEME, S3Path

log = logging.getLogger(__name__)

REQUIRED_COLUMNS = ("path", "subject", "modality")
PHOTO = "photo"
PHOTO_PROBE = "other photo"  # the modality of a gallery photo that is also searched for
TRAIN, TEST = "train", "test"
SCIENTIFIC_NOTATION = re.compile(r"\d([.,]\d+)?E\+\d\d")  # how a spreadsheet writes a long number
SPACES = re.compile(r"[ \xa0\u1680\u2000-\u200a\u202f\u205f\u3000]+")
INVISIBLE_CHARACTERS = re.compile(
    r"[\u034f\u115f\u1160\u3164\uffa0\ufe00-\ufe0f]"
)  # in addition to the Unicode category Cf
DRIVE_LETTER_HINT = "; instead of a drive letter, use a path relative to the manifest"


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """One row of a manifest. Samples are compared by identity."""

    image: ImageSource
    subject: str
    modality: str
    split: str | None = None
    attributes: dict[str, str] = field(default_factory=dict)
    row: int | None = None  # as numbered by `read_table`
    listed_at: float = field(default_factory=time.time)  # an erasure of the subject after this time applies

    @property
    def is_photo(self) -> bool:
        return self.modality == PHOTO

    @property
    def is_synthetic(self) -> bool:
        return self.attributes.get("synthetic", "").lower() in ("true", "yes", "1")

    @property
    def source(self) -> str | None:
        """The name of the photo that a probe was made from. That photo has the same value."""
        return self.attributes.get("source")

    @property
    def source_label(self) -> tuple[str, ...]:
        """`source` as a suffix of hashed labels. It is empty without one, so that the hash is unaffected."""
        return (self.source,) if self.source else ()

    @property
    def display_location(self) -> str:
        """The row and path, for messages."""
        return f"row {self.row}, {self.image.path}" if self.row is not None else str(self.image.path)


def read_manifest(path: TableSource, cropped: bool = False, missing_ok: bool = False) -> list[Sample]:
    """Return a sample for each row, or raise one `HfrError` that lists the problems of all rows.

    Relative paths start from the manifest's directory or, for a DataFrame, from the working directory. `cropped` marks
    the images as already cropped, and `missing_ok` skips the check that they exist.
    """
    samples: list[Sample] = []
    problems: list[str] = []
    first_rows: dict[str, int] = {}
    first_splits: dict[str, tuple[str, int]] = {}
    listed_at, records = time.time(), read_table(path, REQUIRED_COLUMNS)
    has_splits = any("split" in record for _, record in records)
    base_directory, suspect_ids = (
        get_base_directory(path),
        _find_suspect_ids([record.get("subject", "") for _, record in records]),
    )
    for row, record in records:
        row_problems = [f"{column} is empty" for column in REQUIRED_COLUMNS if column not in record]
        file, subject = resolve_image_path(base_directory, record.pop("path", "")), record.pop("subject", "")
        modality, split = normalize_modality(record.pop("modality", "")), record.pop("split", "").lower()
        if "path is empty" not in row_problems:
            if not missing_ok and (problem := _diagnose_file(file)):
                row_problems.append(problem)
            elif (first_row := first_rows.setdefault(os.path.normpath(str(file)), row)) != row:
                row_problems.append(f"{file} is already in row {first_row}")
        if subject in suspect_ids:
            row_problems.append(f"{suspect_ids[subject]}; format the column as text, and enter the ids again")
        if not (subject := normalize_subject_id(str(subject))) and "subject is empty" not in row_problems:
            row_problems.append("subject has only invisible characters")
        if has_splits and split not in (TRAIN, TEST):
            row_problems.append(f"split is {split!r}; it must be train or test in every row")
        elif subject and (first_split := first_splits.setdefault(subject, (split, row)))[0] != split:
            row_problems.append(
                f"subject {subject!r} is in {split} here and in {first_split[0]} in row {first_split[1]}"
            )
        try:
            image = ImageSource(file, _pop_landmarks(record), cropped)
            samples.append(Sample(image, subject, modality, split or None, record, row, listed_at))
        except ImageError as error:
            row_problems.append(str(error))
        problems += [f"row {row}: {problem}" for problem in row_problems]
    if problems:
        raise HfrError(format_list(f"{path} has {len(problems)} problem(s)", problems))
    if not samples:
        raise HfrError(f"{path} lists no images.")
    _warn_about_modality_typos(Counter(sample.modality for sample in samples))
    return samples


def _diagnose_file(file: Location) -> str | None:
    """Return why `file` is not an accessible regular file, or None. An S3 object is checked only when it is read."""
    try:
        if isinstance(file, S3Path) or is_file(file):
            return None
    except (OSError, ValueError) as error:  # ValueError: the path contains a null byte
        return f"{file} cannot be accessed ({getattr(error, 'strerror', error)})"
    return f"there is no file {file}" + (DRIVE_LETTER_HINT if ":/" in str(file) else "")


def check_manifest_replaceable(path: Path, prefix: str) -> None:
    """Raise `HfrError` if the manifest `path` exists and has a subject id that does not start with `prefix`."""
    if path.exists() and not all(
        row.get("subject", "").startswith(prefix) for _, row in read_table(path, REQUIRED_COLUMNS)
    ):
        raise HfrError(f"{path} lists other faces, and would be lost. Choose another directory.")


def select_photos(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.is_photo]


class FailedImage(BaseModel, frozen=True):
    """An image that could not be used."""

    path: str
    row: int | None  # in the manifest
    reason: str

    def __str__(self) -> str:
        return f"row {self.row}, " * (self.row is not None) + f"{self.path}: {self.reason}"


def list_failed_images(failures: Mapping[Sample, str]) -> list[FailedImage]:
    return [
        FailedImage(path=replace_surrogates(str(sample.image.path)), row=sample.row, reason=reason)
        for sample, reason in failures.items()
    ]


def resolve_image_path(base_directory: Location, path: str) -> Location:
    """Return the location of `path`, a table cell that may have Windows separators, relative to `base_directory`."""
    if path.startswith(S3_SCHEME):
        return parse_location(path)
    path = path.replace("\\", "/")
    base = Path() if path.startswith("/") else base_directory
    if not path.isascii() and isinstance(base, Path):  # macOS stores names in another Unicode normal form
        files = (base / name for name in (path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))))
        return next(filter(os.path.exists, files), base / path)
    return base / path


@lru_cache(maxsize=64)
def normalize_modality(text: str) -> str:
    name = unicodedata.normalize("NFKC", text).strip().lower()
    return PHOTO if name == "vis" else name


def normalize_subject_id(text: str) -> str:
    """Return the id in NFC, with invisible characters removed and spaces collapsed.

    Ids that are displayed identically then compare equal.
    """
    if not text.isascii():
        visible = "".join(
            character for character in INVISIBLE_CHARACTERS.sub("", text) if unicodedata.category(character) != "Cf"
        )
        text = unicodedata.normalize("NFC", visible)
    return SPACES.sub(" ", text).strip()


def fold_subject_id(text: str) -> str:
    """Return the normalized id, case-folded."""
    return normalize_subject_id(text).casefold()


def _find_suspect_ids(ids: Collection[str]) -> dict[str, str]:
    """Return the ids that a spreadsheet may have altered, with the reason. They could merge or split subjects."""
    numbers = {subject for subject in ids if isinstance(subject, NumericCell)}
    rounded = [
        *filter(SCIENTIFIC_NOTATION.fullmatch, ids),
        *(subject for subject in numbers if subject.isdigit() and subject[MAX_NUMBER_DIGITS:]),
    ]
    suspect_ids = {subject: f"a spreadsheet has rounded the id to {subject}" for subject in rounded}
    for padded in ids if numbers else ():
        if (unpadded := padded.lstrip("0")) != padded and unpadded in numbers:
            suspect_ids[unpadded] = f"the id {unpadded} is held as a number, and so may be the {padded} of another row"
    return suspect_ids


def _warn_about_modality_typos(modalities: Counter[str]) -> None:
    """Warn about a modality that resembles a more common one. Any name but `photo` is a valid probe modality."""
    most_common = [name for name, _ in modalities.most_common(20)]
    for index, name in enumerate(most_common):
        if name != PHOTO and (similar := difflib.get_close_matches(name, [PHOTO, *most_common[:index]], 1, 0.8)):
            log.warning("%d row(s) have the modality %r, which is not %r.", modalities[name], name, similar[0])


def _pop_landmarks(record: TableRow) -> Landmarks | None:
    """Remove the landmark columns from `record`, and return their value if there is one."""
    if record.keys().isdisjoint(Landmarks._fields):
        return None
    cells = {name: record.pop(name) for name in Landmarks._fields if name in record}
    required = Landmarks._fields if {"mouth_x", "mouth_y"} & cells.keys() else Landmarks._fields[:4]
    if missing := [name for name in required if name not in cells]:
        raise ImageError(f"its landmarks lack {', '.join(missing)}")
    values = []
    for name, text in cells.items():
        try:
            values.append(float(text.replace(",", ".")))
        except ValueError:
            raise ImageError(f"{name} is {text!r}, not a number") from None
    return Landmarks.from_coordinates(values)

"""Discovery of the images in a dataset's directory, with the subject and modality of each."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from typing import Any

from hfr_core.datasets.directories import list_visible_entries
from hfr_core.datasets.importers.layouts import Layout, PathPattern
from hfr_core.datasets.manifests import PHOTO, normalize_modality, normalize_subject_id
from hfr_core.datasets.tables import normalize_column_name, read_text
from hfr_core.errors import HfrError, ImageError, format_list, replace_surrogates
from hfr_core.imaging.alignment import Landmarks
from hfr_core.imaging.decoding import is_image_name
from hfr_core.imaging.pdf import is_pdf_name

PHOTO_DIRECTORY_NAMES = {PHOTO, "photos", "vis", "visible"}
LANDMARK_SUFFIXES = (".3pts", ".pos")
DVG_DOMAINS = {"0": "nir", "1": PHOTO}


@dataclass(frozen=True)
class ImageRecord:
    root: Path = field(compare=False)
    file: str  # relative to `root`
    subject: str
    modality: str
    columns: dict[str, Any] = field(compare=False)


ListEntries = dict[
    Path, dict[str, ImageRecord | None]
]  # by list file, the image of each entry, or None if it is missing


@dataclass(frozen=True)
class FileTree:
    """The sorted paths, relative to `root`, of a directory's files, and of the images among them."""

    root: Path
    files: list[str]
    images: list[str]

    @classmethod
    def from_directory(cls, directory: Path) -> "FileTree":
        errors: list[OSError] = []
        try:
            files = sorted(_walk_files(directory, "", frozenset(), errors))
        except (FileNotFoundError, NotADirectoryError):
            raise HfrError(f"There is no directory {directory}.") from None
        except OSError as error:
            raise HfrError(f"{directory} cannot be read: {error.strerror}.") from None
        if errors:
            problems = sorted(replace_surrogates(f"{error.filename}: {error.strerror}") for error in errors)
            raise HfrError(format_list(f"{len(errors)} path(s) in {directory} cannot be read", problems, 20))
        return cls(directory.resolve(), files, list(filter(is_image_name, files)))

    def find_files(self, expression: str) -> list[Path]:
        """Return the files whose name matches the regular expression `expression`, ignoring case."""
        return [self.root / name for name in self.files if re.fullmatch(expression, name.rpartition("/")[2], re.I)]

    def create_no_match_error(self, expected: str) -> HfrError:
        hint = f"Its first image is {self.images[0]}." if self.images else "It has no images at all."
        return HfrError(f"No image in {self.root} is named like {expected}. {hint}")


def _walk_files(directory: Path, prefix: str, ancestors: frozenset[Path], errors: list[OSError]) -> Iterator[str]:
    """Yield `prefix` plus the relative path of each file in `directory` whose name contains a dot, recursively.

    Hidden entries are skipped. Symlinks are followed unless they lead to one of `ancestors`. An unreadable entry is
    appended to `errors`; `glob` would skip it silently.
    """
    if (resolved := directory.resolve()) in ancestors:
        return
    for entry in list_visible_entries(directory):
        try:
            if not entry.is_dir():
                if "." in entry.name:
                    yield prefix + entry.name
            elif entry.name != "lost+found":  # at the root of a file system, and readable only by root
                yield from _walk_files(Path(entry), f"{prefix}{entry.name}/", ancestors | {resolved}, errors)
        except OSError as error:
            errors.append(error)


def discover_by_layout(tree: FileTree, layout: Layout, lists: Sequence[Path]) -> tuple[list[ImageRecord], ListEntries]:
    rules = [(modality, re.compile(rf"(?<![^/])(?:{expression})$")) for modality, expression in layout.images]

    def match_path(path: str) -> tuple[str, str, dict[str, str]]:
        """Return the part of `path` that identifies the image, its modality, and the match's groups."""
        stem = _strip_suffix(path)
        matches = ((match[0], kind, match.groupdict()) for kind, rule in rules if (match := rule.search(stem)))
        return next(matches, ("", "", {}))

    landmark_files = {
        _get_base_name(name): tree.root / name for name in tree.files if name.lower().endswith(LANDMARK_SUFFIXES)
    }
    copies = defaultdict(list)
    for file in filterfalse(is_pdf_name, tree.images):
        key, modality, groups = match_path(f"{tree.root.as_posix()}/{file}")
        if key:
            columns = {name: groups[name] for name in layout.attributes}
            if not contains_keyword("cropped", file):  # the landmarks refer to the uncropped image
                columns |= _read_landmark_columns(landmark_files.get(_get_base_name(file)))
            subject = normalize_subject_id(layout.subject.format(**groups))
            copies[key].append(
                ImageRecord(tree.root, file, subject, _parse_modality(modality.format(**groups)), columns)
            )
    if not copies:
        raise tree.create_no_match_error(layout.example)
    preferred_copies = {
        key: [record for record in records if contains_keyword(layout.preferred_keyword, record.file)] or records
        for key, records in copies.items()
    }
    if duplicates := [
        " and ".join(record.file for record in records) for records in preferred_copies.values() if len(records) > 1
    ]:
        raise HfrError(format_list("These files are copies of one image; keep only one of each", duplicates, 5))
    records = {key: record for key, (record,) in preferred_copies.items()}

    list_entries: ListEntries = {path: {} for path in lists}
    for path in lists:
        for entry, columns in _read_list_entries(path):
            list_entries[path][entry] = record = records.get(match_path(entry)[0])
            if record:
                record.columns.update(columns)
    return list(records.values()), list_entries


def discover_by_patterns(
    tree: FileTree, patterns: Sequence[PathPattern], lists: Sequence[Path]
) -> tuple[list[ImageRecord], ListEntries]:
    records: dict[str, ImageRecord] = {}
    for pattern in patterns:
        matches = {
            file: fields for file in tree.images if (fields := pattern.match_fields(unicodedata.normalize("NFC", file)))
        }
        if not matches:
            raise tree.create_no_match_error(pattern.text)
        for file, fields in matches.items():
            subject, modality = fields.pop("subject"), _parse_modality(fields.pop("modality"))
            records.setdefault(file, ImageRecord(tree.root, file, subject, modality, fields))
    return list(records.values()), {
        path: {entry: records.get(entry) for entry, _ in _read_list_entries(path)} for path in lists
    }


def discover_by_dvg_lists(tree: FileTree, lists: Sequence[Path]) -> tuple[list[ImageRecord], ListEntries]:
    """Read DVG's lists. Each line has a relative path, a label, and 0 for near infrared or 1 for visible light."""
    lists = lists or [tree.root / name for name in tree.files if re.fullmatch(r"[^/]+\.txt", name)]
    if not lists:
        raise HfrError(f"{tree.root} has no .txt file. Pass DVG's list files with `lists=`.")
    images, list_entries, records = set(tree.images), ListEntries(), dict[str, ImageRecord]()
    for path in lists:
        list_entries[path] = {}
        for line_number, line in enumerate(read_text(path).splitlines(), start=1):
            if match := re.fullmatch(r"\s*(?:\./)?(.+?)\s+(\S+)\s+([01])\s*", line.replace("\\", "/")):
                record = ImageRecord(tree.root, match[1], f"dvg-{match[2]}", DVG_DOMAINS[match[3]], {})
                if records.setdefault(record.file, record) != record:
                    raise HfrError(
                        f"Line {line_number} of {path} gives {record.file} another label or domain than before."
                    )
                list_entries[path][record.file] = record if record.file in images else None
            elif line.strip():
                raise HfrError(
                    f"Line {line_number} of {path} is not a path, a label, and 0 or 1. Select files with `lists=`."
                )
    return [record for record in records.values() if record.file in images], list_entries


def _read_list_entries(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each path of a list file with its annotations.

    A text file has one path per line, optionally followed by labels. Only FS2K's JSON format has annotations.
    """
    text = read_text(path)
    if path.suffix.lower() != ".json":
        lines = (re.sub(r"(\s+\d+)*$", "", line.strip()).replace("\\", "/") for line in text.splitlines())
        yield from ((line.removeprefix("./"), {}) for line in lines if line)
        return
    try:
        for entry in json.loads(text):
            name = str(entry.pop("image_name"))
            yield (
                name,
                {
                    normalize_column_name(key): str(value)
                    for key, value in entry.items()
                    if isinstance(value, int | str)
                },
            )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise HfrError(f"{path} is not a JSON list of objects with an image_name.") from None


def _read_landmark_columns(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        values = [float(word) for word in read_text(path).split()]
        return dict(zip(Landmarks._fields[: len(values)], Landmarks.from_coordinates(values), strict=False))
    except (ValueError, ImageError):
        raise HfrError(f"{path} must hold the x and y of two eyes, and then optionally of the mouth.") from None


def _parse_modality(name: str) -> str:
    return PHOTO if name.lower() in PHOTO_DIRECTORY_NAMES else normalize_modality(name)


def contains_keyword(word: str, path: str) -> bool:
    """Return whether a word in `path` starts with `word`: `train` is in training.txt but not in unconstrained.txt."""
    return bool(re.search(rf"(?<![a-z]){word}", path.lower()))


def _strip_suffix(path: str) -> str:
    return re.sub(r"\.\w+$", "", path).lower()


def _get_base_name(path: str) -> str:
    """Return the lower-case file name up to its first dot."""
    return path.rpartition("/")[2].partition(".")[0].lower()

"""Importers, which write a manifest for a dataset's directory. They copy nothing and open no image."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from hfr_core.datasets.importers.discovery import (
    FileTree,
    ImageRecord,
    discover_by_dvg_lists,
    discover_by_layout,
    discover_by_patterns,
)
from hfr_core.datasets.importers.layouts import LAYOUTS, PathPattern
from hfr_core.datasets.importers.protocol_lists import Folds, build_folds
from hfr_core.datasets.manifests import PHOTO, REQUIRED_COLUMNS, TEST, TRAIN
from hfr_core.datasets.tables import format_csv
from hfr_core.errors import HfrError
from hfr_core.storage.atomic_writes import write_files

KINDS = [*LAYOUTS, "dvg", "pattern"]


class ImportSummary(BaseModel):
    manifest: str
    splits: str | None
    images: dict[str, int]  # by modality
    subjects: int
    paired_subjects: int
    with_landmarks: int
    folds: dict[str, dict[str, int]]  # subject counts, by fold and split
    left_out: list[str]


def import_dataset(
    kind: str, directory: Path, out: Path, patterns: Sequence[str] = (), lists: Sequence[Path] = ()
) -> ImportSummary:
    """Write the manifest `out` for `directory` and, if the protocol has several folds, a table of splits beside it.

    `kind` is one of `KINDS`. `patterns` are the path patterns of the kind `pattern`. `lists` are protocol list files to
    use instead of those in `directory`.
    """
    if kind not in KINDS:
        raise HfrError(f"There is no kind {kind!r}. Choose from: {', '.join(KINDS)}.")
    if (kind == "pattern") != bool(patterns):
        raise HfrError("The kind `pattern`, and no other, needs `patterns=`, such as '{modality}/{subject}_*.jpg'.")
    if out.suffix.lower() != ".csv":
        raise HfrError(f"The manifest is written as CSV, so its name must end in .csv, unlike {out}.")
    tree, layout = FileTree.from_directory(directory), LAYOUTS.get(kind)
    if layout:
        records, list_entries = discover_by_layout(tree, layout, lists or tree.find_files(layout.lists))
    elif kind == "dvg":
        records, list_entries = discover_by_dvg_lists(tree, lists)
    else:
        records, list_entries = discover_by_patterns(tree, [PathPattern.parse(pattern) for pattern in patterns], lists)
    records, folds = build_folds(records, list_entries, layout.max_training_subjects if layout else None)
    photo_subjects, probe_subjects = (
        {record.subject for record in records if (record.modality == PHOTO) == is_photo} for is_photo in (True, False)
    )

    splits = out.with_name(f"{out.stem}-splits.csv") if len(folds) > 1 else None
    _write_tables(
        {out: _format_manifest(records, folds, out), **({splits: _format_splits(folds, splits)} if splits else {})}
    )
    return ImportSummary(
        manifest=str(out),
        splits=splits and str(splits),
        images=Counter(record.modality for record in records),
        subjects=len(photo_subjects | probe_subjects),
        paired_subjects=len(photo_subjects & probe_subjects),
        with_landmarks=sum("left_eye_x" in record.columns for record in records),
        folds={
            name: {split: len({record.subject for record in fold if fold[record] == split}) for split in (TRAIN, TEST)}
            for name, fold in folds.items()
        },
        left_out=sorted(set(tree.images) - {record.file for record in records}),
    )


def _format_manifest(records: Sequence[ImageRecord], folds: Folds, out: Path) -> str:
    split_by_record = next(iter(folds.values())) if len(folds) == 1 else {}
    extra_cells = [
        {**({"split": split_by_record[record]} if split_by_record else {}), **record.columns} for record in records
    ]
    columns = list(dict.fromkeys(name for extra in extra_cells for name in extra))
    paths = _list_relative_paths(records, out)
    cells = (
        [path, record.subject, record.modality, *(extra.get(name, "") for name in columns)]
        for path, record, extra in zip(paths, records, extra_cells, strict=True)
    )
    return format_csv([*REQUIRED_COLUMNS, *columns], cells)


def _format_splits(folds: Folds, out: Path) -> str:
    cells = [
        [name, record.subject, fold[record], path]
        for name, fold in folds.items()
        for record, path in zip(fold, _list_relative_paths(list(fold), out), strict=True)
    ]
    return format_csv(["fold", "subject", "split", "path"], cells)


def _list_relative_paths(records: Sequence[ImageRecord], table: Path) -> list[str]:
    """Return the image paths relative to `table`, so that the table and the images can be moved together."""
    root = os.path.relpath(records[0].root, table.parent.resolve())
    return [record.file if root == "." else f"{root}/{record.file}" for record in records]


def _write_tables(tables: dict[Path, str]) -> None:
    """Write `tables` atomically. An existing file with different content raises `HfrError`."""
    try:
        contents = {path: text.encode() for path, text in tables.items()}
    except UnicodeEncodeError as error:
        name = error.object[: error.end].rpartition("\n")[2]
        raise HfrError(f"The name of the file that starts with {name!r} is not UTF-8. Rename it.") from None
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise HfrError(f"{path} exists and differs, so it would be lost. Delete it, or choose another `out=`.")
    write_files(dict(contents.items()))

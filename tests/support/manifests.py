"""Manifests with a subset of the rows of a synthetic dataset."""

import csv

ROWS_PER_SUBJECT = 5


def read_rows(manifest):
    with manifest.open() as file:
        return list(csv.DictReader(file))


def write_rows(manifest, rows):
    with manifest.open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return manifest


def write_unsplit_manifest(source, subject_count, reverse=False):
    """Write the first `subject_count` subjects of `source` to `unsplit.csv` next to it, without the `split` column."""
    rows = [{key: value for key, value in row.items() if key != "split"} for row in read_rows(source)]
    rows = rows[: ROWS_PER_SUBJECT * subject_count]
    return write_rows(source.with_name("unsplit.csv"), rows[::-1] if reverse else rows)

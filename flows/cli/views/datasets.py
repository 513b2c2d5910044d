"""The text form of an import."""

import shlex
from typing import TYPE_CHECKING

from flows.cli.views.common import print_table
from flows.terminal import print_result, print_status
from hfr_core.errors import format_list

if TYPE_CHECKING:
    from hfr_core.datasets.importers import ImportSummary

UNPAIRED_MESSAGE = (
    "No subject has both a photo and a probe image, so nothing can be trained or tested on it. If that is wrong, "
    "delete it and import again: a pattern can end in .* for any suffix, and start with photo= for the gallery side."
)


def print_import(result: ImportSummary) -> None:
    if result.left_out:
        print_status(format_list(f"{len(result.left_out):,} other image(s) are left out", result.left_out, 3), "yellow")
    image_counts = ", ".join(f"{count:,} {modality}" for modality, count in result.images.items())
    print_result(f"{result.manifest} lists {result.subjects:,} subjects, in these images: {image_counts}.")
    if result.with_landmarks:
        print_result(f"{result.with_landmarks:,} images have landmarks.")
    if not result.paired_subjects:
        print_status(UNPAIRED_MESSAGE, "yellow")
        return
    if unpaired_count := result.subjects - result.paired_subjects:
        print_status(f"{unpaired_count:,} subject(s) lack a photo or a probe image.", "yellow")
    flags = ["--splits", result.splits] if result.splits else []
    if result.folds:
        rows = ([name, f"{counts['train']:,}", f"{counts['test']:,}"] for name, counts in result.folds.items())
        print_table("Subjects of its protocol", ["Fold", "Training", "Test"], rows)
        if not (flags or any(counts["train"] for counts in result.folds.values())):
            flags = ["--train", "OTHER_MANIFEST"]
    else:
        print_result("No list gives it a protocol, so its subjects will be split at random.")
    print_result(f"To measure on it: {shlex.join(['hfr', 'evaluate', result.manifest, *flags, '--out', 'report'])}")

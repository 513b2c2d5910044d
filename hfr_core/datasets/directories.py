"""Reading a directory of photos for enrollment, as an alternative to a manifest."""

import os
from pathlib import Path

from hfr_core.datasets.manifests import PHOTO, TEST, TRAIN, Sample, normalize_subject_id
from hfr_core.errors import HfrError
from hfr_core.imaging.decoding import is_image_name
from hfr_core.imaging.pdf import is_pdf_name
from hfr_core.imaging.sources import ImageSource

NON_SUBJECT_NAMES = {
    "photo",
    "photos",
    "images",
    "mugshots",
    "sketch",
    "sketches",
    "vis",
    "nir",
    "thermal",
    TRAIN,
    TEST,
}


def read_photo_directory(directory: Path, cropped: bool = False) -> list[Sample]:
    """Return a sample for each `SUBJECT.jpg` and `SUBJECT/ANY.jpg`, in any image format, in `directory`."""
    entries = list_visible_entries(directory)
    if manifests := [entry.path for entry in entries if entry.name.startswith("manifest.")]:
        raise HfrError(f"{directory} has a manifest, which identifies its subjects. Pass {manifests[0]} instead.")
    samples = []
    for entry in entries:
        is_nested = entry.is_dir()
        for child in list_visible_entries(entry) if is_nested else [entry]:
            file = Path(child)
            if child.is_dir() or (is_nested and entry.name.lower() in NON_SUBJECT_NAMES):
                raise HfrError(f"The subject of {file} is unclear. Use SUBJECT.jpg or SUBJECT/ANY.jpg, or a manifest.")
            if not file.suffix or is_image_name(file.name):
                subject = normalize_subject_id(entry.name if is_nested else file.stem)
                samples.append(Sample(ImageSource(file.absolute(), cropped=cropped), subject, PHOTO))
    # A PDF next to a subject's images is probably a document, and may show another person.
    subjects_with_images = {sample.subject for sample in samples if not is_pdf_name(sample.image.path.name)}
    return [
        sample
        for sample in samples
        if not (is_pdf_name(sample.image.path.name) and sample.subject in subjects_with_images)
    ]


def list_visible_entries(directory: os.PathLike[str]) -> list[os.DirEntry[str]]:
    """Return the sorted entries that are not hidden.

    Unlike `Path.is_dir`, their `is_dir` raises on any error but absence, such as a denied permission.
    """
    with os.scandir(directory) as entries:
        return sorted((entry for entry in entries if not entry.name.startswith(".")), key=lambda entry: entry.name)

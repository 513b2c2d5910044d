"""Commands that enroll, search, verify, list and erase subjects."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import hfr_core
from flows.cli.options import AsJson, Case, Cropped, LocationArgument, path
from flows.cli.views import gallery as views
from flows.cli.views.common import print_output
from flows.terminal import add_progress_bar
from hfr_core.errors import HfrError
from hfr_core.gallery import DEFAULT_PAGE_SIZE, DEFAULT_TOP_K

app = Typer()
Landmarks = Annotated[
    list[str] | None, Option(metavar="X,Y,X,Y[,X,Y]", help="The eyes and mouth, once for each image.")
]
Modality = Annotated[str | None, Option(help="Such as sketch or nir. An unknown one causes a warning.")]


@app.command("enroll")
def enroll_photos(
    source: Annotated[
        LocationArgument, Argument(parser=path, help="A manifest, or a directory of SUBJECT.jpg or SUBJECT/ANY.jpg.")
    ],
    cropped: Cropped = False,
    case: Case = None,
    as_json: AsJson = False,
) -> None:
    """Add photos to the gallery. Those without a usable face are listed, and make the exit status 1."""
    from flows.pipelines.gallery_mapper import open_gallery_mapper
    from hfr_core.datasets.directories import read_photo_directory
    from hfr_core.datasets.manifests import read_manifest, select_photos
    from hfr_core.gallery.enrollment import enroll_samples
    from hfr_core.gallery.releases import get_live_release
    from hfr_core.imaging.decoding import is_image_name

    if is_image_name(source.name) and source.is_file():
        raise HfrError(f"{source} is one image. Put it in a directory as SUBJECT{source.suffix}, and enroll that.")
    if isinstance(source, Path) and source.is_dir():
        samples = read_photo_directory(source, cropped)
    else:
        samples = read_manifest(source, cropped, missing_ok=True)
    gallery, photos = hfr_core.open_gallery(), select_photos(samples)
    with open_gallery_mapper(gallery.database.workspace, get_live_release(gallery.database)) as mapper:
        result = enroll_samples(gallery.database, gallery.actor.with_case(case), photos, mapper)
    subject_count = len({photo.subject for photo in photos})
    other_modalities = Counter(sample.modality for sample in samples if not sample.is_photo)
    print_text = partial(views.print_enrollment, subject_count=subject_count, other_modalities=other_modalities)
    print_output(result, print_text, as_json, subjects=subject_count, not_photos=other_modalities)
    raise Exit(bool(result.rejected))


@app.command("search")
def search_gallery(
    images: Annotated[list[Path], Argument(help="One or more sketches or infrared images of one person.")],
    top_k: Annotated[int, Option(min=1, help="The number of candidates.")] = DEFAULT_TOP_K,
    case: Case = None,
    filters: Annotated[
        list[str] | None,
        Option("--filter", metavar="NAME=VALUE", help="Or =LOW..HIGH, ~TEXT, <VALUE, >VALUE. Unknown values are kept."),
    ] = None,
    each: Annotated[bool, Option("--each", help="The images show different people: search with each.")] = False,
    modality: Modality = None,
    landmarks: Landmarks = None,
    cropped: Cropped = False,
    as_json: AsJson = False,
) -> None:
    """List the enrolled subjects most similar to the person in the images."""
    gallery = hfr_core.open_gallery()
    options: dict[str, Any] = {"case": case, "filters": filters or (), "modality": modality, "cropped": cropped}
    if not each:
        answer = gallery.search(images, top_k, landmarks=landmarks or (), **options)
        return print_output(answer, partial(views.print_answer, image_names=images), as_json)
    batch = gallery.search_each(images, top_k, landmarks=landmarks or (), mapper=add_progress_bar(), **options)
    print_output(batch, views.print_batch, as_json)
    raise Exit(any(result.rejected for result in batch.results))


@app.command("verify")
def verify_image(
    image: Annotated[Path, Argument(help="A sketch or an infrared image.")],
    subject: Annotated[str | None, Option(help="An enrolled subject to compare it with.")] = None,
    photo: Annotated[Path | None, Option(help="Or a photo.")] = None,
    false_match_rate: Annotated[float | None, Option(help="The maximum rate; 0.01 is 1%.")] = None,
    case: Case = None,
    modality: Modality = None,
    landmarks: Landmarks = None,
    cropped: Cropped = False,
    as_json: AsJson = False,
) -> None:
    """Compare an image with one person, at a threshold that was measured on held-out subjects."""
    verdict = hfr_core.open_gallery().verify(
        image,
        subject=subject,
        photo=photo,
        false_match_rate=false_match_rate,
        case=case,
        modality=modality,
        landmarks=landmarks or (),
        cropped=cropped,
    )
    print_output(verdict, views.print_verdict, as_json)


@app.command("subjects")
def list_subjects(
    subject: Annotated[str | None, Argument(help="One subject's id.")] = None,
    after: Annotated[int, Option(min=0, max=2**31 - 1, help="The cursor that the previous page printed.")] = 0,
    limit: Annotated[int, Option(min=1, max=2**31 - 1, help="The number of subjects.")] = DEFAULT_PAGE_SIZE,
    case: Case = None,
    as_json: AsJson = False,
) -> None:
    """List the enrolled subjects, with their photos and attributes."""
    gallery = hfr_core.open_gallery()
    if subject is None:
        print_output(gallery.subjects(after, limit, case=case), views.print_subject_page, as_json)
    else:
        print_output(gallery.subject(subject, case=case), views.print_subject, as_json)


@app.command("erase")
def erase_subject(subject: str, case: Case = None, as_json: AsJson = False) -> None:
    """Permanently remove a subject's photos, crops, attributes and templates, and name the models trained on them."""
    print_output(hfr_core.open_gallery().erase(subject, case=case), views.print_erasure, as_json)


@app.command("reinstate")
def reinstate_subject(subject: str, case: Case = None, as_json: AsJson = False) -> None:
    """Allow an erased subject to be enrolled and trained on again."""
    print_output(hfr_core.open_gallery().reinstate(subject, case=case), views.print_reinstatement, as_json)

"""Commands that write manifests."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from flows.cli.options import DEMO_SUBJECT_COUNT, AsJson
from flows.cli.views.common import print_json, print_output
from flows.cli.views.datasets import print_import
from flows.terminal import print_result, show_progress

app = Typer()


@app.command("import")
def write_manifest(
    kind: Annotated[str, Argument(help="cufs, fs2k, casia, oulu, buaa, cufsf, iiitd, dvg or pattern.")],
    directory: Annotated[Path, Argument(help="The data set, as it was unpacked.")],
    out: Annotated[Path, Option(help="The manifest to write, as CSV.", dir_okay=False)],
    patterns: Annotated[
        list[str] | None, Option("--pattern", help="For the kind `pattern`, such as '{modality}/{subject}_*.jpg'.")
    ] = None,
    lists: Annotated[
        list[Path] | None, Option("--list", help="A protocol's list of images, instead of those in the directory.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write the manifest of a data set. Nothing is copied or uploaded."""
    from hfr_core.datasets.importers import import_dataset

    print_output(import_dataset(kind.lower(), directory, out, patterns or (), lists or ()), print_import, as_json)


@app.command("synthesize")
def synthesize_faces(
    directory: Annotated[Path, Argument(file_okay=False, help="For the images and manifest.csv.")],
    subjects: Annotated[
        int, Option(min=5, help="Each has two photos, two sketches and a near-infrared image.")
    ] = DEMO_SUBJECT_COUNT,
    seed: Annotated[int, Option(min=0)] = 0,
    as_json: AsJson = False,
) -> None:
    """Draw synthetic faces like the demo's, with a manifest."""
    from hfr_core import synthesize_dataset

    with show_progress("Synthetic faces"):
        manifest = synthesize_dataset(directory, subjects, seed)
    if as_json:
        print_json(manifest=str(manifest), subjects=subjects, synthetic=True)
    else:
        print_result(f"{subjects:,} synthetic subjects are listed in {manifest}.")

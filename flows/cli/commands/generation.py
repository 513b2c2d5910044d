"""Commands for the pair generator and the pretrained networks."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from flows.cli.options import (
    AsJson,
    Assignments,
    Cropped,
    LocationArgument,
    Manifest,
    Params,
    Splits,
    parse_settings,
    path,
)
from flows.cli.views.common import print_json, print_output
from flows.cli.views.evaluation import print_ablation
from flows.terminal import add_progress_bar, print_result, show_progress
from hfr_core.storage.workspace import Workspace

app = Typer()


@app.command("generate")
def generate_pairs(
    model: Annotated[
        LocationArgument, Argument(parser=path, help="The directory of a model that was trained with generated pairs.")
    ],
    pairs: Annotated[int, Option(min=1, max=1_000_000)],
    out: Annotated[Path, Option(help="A directory for the images and manifest.csv.", file_okay=False)],
    seed: Annotated[int, Option(min=0)] = 0,
    as_json: AsJson = False,
) -> None:
    """Sample new pairs from a model's generator, with a manifest."""
    from hfr_core.networks.generator import load_generator, write_pairs

    generator = load_generator(model)
    with show_progress("Pairs", pairs) as advance:
        manifest = write_pairs(generator, out, pairs, seed, advance)
    if as_json:
        print_json(manifest=str(manifest), pairs=pairs, modality=generator.modality, synthetic=True)
    else:
        print_result(f"{pairs:,} generated {generator.modality} and photo pairs are listed in {manifest}.")


@app.command("ablate")
def ablate_generator(
    manifest: Manifest,
    out: Annotated[Path, Option(help="A directory for the table and the sample sheets.", file_okay=False)],
    preset: Annotated[str, Option(help="The settings to start from.")] = "dvg",
    seeds: Annotated[int, Option(min=1, help="Train each row this many times.")] = 1,
    rows: Annotated[list[str] | None, Option("--row", help="Only this row, such as real, dvg or no-dist.")] = None,
    splits: Splits = None,
    params: Params = None,
    assignments: Assignments = None,
    cropped: Cropped = False,
    as_json: AsJson = False,
) -> None:
    """Make the DVG paper's Table 1: DVG against CoGAN and a VAE, its ablations, and the number of pairs."""
    from flows.integrations.platform import open_trainer
    from hfr_core.cache.store import FeatureStore
    from hfr_core.datasets.manifests import read_manifest
    from hfr_core.datasets.protocols import build_protocol_folds, split_holdout
    from hfr_core.evaluation.ablation import build_variants, run_ablation
    from hfr_core.gallery.exclusion import ErasedSubjects

    settings, workspace = parse_settings(preset, params, assignments, cropped), Workspace.from_environment()
    variants, samples = build_variants(settings, rows or ()), read_manifest(manifest)
    folds = build_protocol_folds(samples, settings, splits) if splits else [split_holdout(samples, settings)]
    folds, store = ErasedSubjects.load(workspace).filter_folds(folds), FeatureStore.from_workspace(workspace)
    with open_trainer(workspace, settings) as trainer:
        table = run_ablation(folds, settings, variants, seeds, out, store, add_progress_bar(), trainer)
    print_output(table, partial(print_ablation, directory=str(out)), as_json, report_folder=str(out))


@app.command("models")
def list_pretrained_files(
    download: Annotated[
        bool, Option("--download", help="Download the detector, SFace and dlib now, as a cluster's node must.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the pretrained files that are present, and where to get the others."""
    from hfr_core.storage.pretrained import BACKBONE_FILES, YUNET, get_models_directory

    if download:
        for file in (YUNET, BACKBONE_FILES["sface"], BACKBONE_FILES["dlib"]):
            file.fetch()
    files = [YUNET, *BACKBONE_FILES.values()]
    if as_json:
        keys = ("name", "purpose", "state", "licence", "source", "sha256")
        records = [{key: getattr(file, key) for key in keys} | {"downloads": file.is_downloadable} for file in files]
        print_json(folder=str(get_models_directory()), files=records)
        return
    print_result(f"Pretrained files are kept in {get_models_directory()}; HFR_MODELS names another directory.")
    for file in files:
        print_result(f"\n{file.name}: {(state := file.state)}\n  For: {file.purpose}\n  Licence: {file.licence}")
        if state != "present":
            is_downloadable = file.is_downloadable and state == "missing"
            print_result(f"  {'Downloaded on first use from' if is_downloadable else 'Get it from'} {file.source}")

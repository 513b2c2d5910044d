"""Commands that train models. They import a pipeline only after Prefect's settings are in the environment."""

import os
from typing import Annotated

from typer import Option, Typer

import hfr_core
from flows.cli.options import (
    DEMO_PRESET,
    DEMO_SUBJECT_COUNT,
    AsJson,
    Assignments,
    Cropped,
    DemoPresets,
    LocationArgument,
    Manifest,
    Params,
    Preset,
    Presets,
    parse_preset_settings,
    parse_settings,
    path,
)
from flows.cli.views import training as views
from flows.cli.views.common import print_output
from flows.environment import isolate_environment
from flows.terminal import add_progress_bar, show_progress
from hfr_core.storage.atomic_writes import write_json
from hfr_core.storage.workspace import SERVER_VARIABLES, Workspace

app = Typer()


@app.command("demo")
def run_synthetic_demo(
    presets: DemoPresets = None, params: Params = None, assignments: Assignments = None, as_json: AsJson = False
) -> None:
    """Run the main job on synthetic faces, then one search over HTTP."""
    from flows.integrations.platform import open_platform

    preset_settings = parse_preset_settings(presets or [DEMO_PRESET], params, assignments)
    # A separate workspace keeps synthetic faces and their model out of a real gallery, and off any server.
    os.environ.update(dict.fromkeys(SERVER_VARIABLES.values(), ""))
    isolate_environment()
    with open_platform(Workspace(Workspace.from_environment().ensure_directory("demo"))) as platform:
        with show_progress("Loading"):
            from flows.pipelines.demo import run_demo

        result = run_demo(platform, preset_settings, DEMO_SUBJECT_COUNT)
    print_output(result, views.print_demo, as_json)


@app.command("run")
def run_pipeline(
    manifest: Manifest,
    presets: Presets = None,
    params: Params = None,
    assignments: Assignments = None,
    cropped: Cropped = False,
    as_json: AsJson = False,
) -> None:
    """Extract, sweep, refit, evaluate and register. A first model goes live at once."""
    from flows.integrations.platform import open_platform
    from hfr_core.datasets.protocols import split_holdout
    from hfr_core.datasets.tables import format_table_name
    from hfr_core.evaluation.model_selection import validate_run
    from hfr_core.gallery.exclusion import read_training_manifest

    preset_settings = parse_preset_settings(presets, params, assignments, cropped)
    samples, erased_count = read_training_manifest(manifest, workspace := Workspace.from_environment())
    fold = split_holdout(samples, next(iter(preset_settings.values())))
    validate_run(fold, preset_settings.values())
    with open_platform(workspace) as platform:
        from flows.integrations.prefect.tasks import run_flow
        from flows.pipelines.run import run_job

        result = run_flow(run_job, platform, fold, preset_settings, format_table_name(manifest))
    print_output(result, views.print_run, as_json, erased_count=erased_count)


@app.command("extract")
def extract_training_features(
    manifest: Manifest,
    preset: Preset = None,
    params: Params = None,
    assignments: Assignments = None,
    cropped: Cropped = False,
    out: Annotated[
        LocationArgument | None, Option(parser=path, help="A JSON file for the number and fingerprint of the images.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Store the descriptors or portraits of the training images that are not stored yet."""
    from flows.integrations.platform import open_platform
    from hfr_core.datasets.protocols import select_training_samples
    from hfr_core.gallery.exclusion import read_training_manifest

    settings = parse_settings(preset, params, assignments, cropped)
    samples, erased_count = read_training_manifest(manifest, workspace := Workspace.from_environment())
    with open_platform(workspace) as platform:
        from flows.integrations.prefect.tasks import run_flow
        from flows.pipelines.run import extract_job

        result = run_flow(extract_job, platform, select_training_samples(samples), settings)
    if out:
        write_json(out, result.model_dump(include={"images", "fingerprint", "synthetic"}))
    print_output(result, views.print_extraction, as_json, erased_count=erased_count)


@app.command("sweep")
def sweep_settings(
    manifest: Manifest,
    preset: Preset = None,
    params: Params = None,
    assignments: Assignments = None,
    cropped: Cropped = False,
    out: Annotated[
        LocationArgument | None, Option(parser=path, help="A directory for winner.yaml and trials.json.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Search for the best settings, by cross-validation over the training subjects."""
    from flows.integrations.platform import open_platform
    from hfr_core.datasets.protocols import select_training_samples
    from hfr_core.evaluation.model_selection import validate_sweep
    from hfr_core.gallery.exclusion import read_training_manifest

    settings = parse_settings(preset, params, assignments, cropped)
    samples, erased_count = read_training_manifest(manifest, workspace := Workspace.from_environment())
    validate_sweep(training_samples := select_training_samples(samples), settings)
    with open_platform(workspace) as platform:
        from flows.integrations.prefect.tasks import run_flow
        from flows.pipelines.run import sweep_job

        result = run_flow(sweep_job, platform, training_samples, settings, out)
    print_output(result, views.print_sweep, as_json, erased_count=erased_count)


@app.command("train")
def train_model(
    manifest: Manifest,
    out: Annotated[LocationArgument, Option(parser=path, help="A directory for the model.")],
    preset: Preset = None,
    params: Params = None,
    assignments: Assignments = None,
    cropped: Cropped = False,
    as_json: AsJson = False,
) -> None:
    """Fit one model on the rows that are not marked test. The test rows give it an accuracy and thresholds."""
    from flows.integrations.platform import open_trainer
    from hfr_core.operations.training import TrainingSummary

    settings, summaries = parse_settings(preset, params, assignments, cropped), list[TrainingSummary]()
    with open_trainer(Workspace.from_environment(), settings) as trainer, show_progress("Training"):
        hfr_core.train_matcher(
            manifest,
            settings=settings,
            out=out,
            mapper=add_progress_bar(),
            trainer=trainer,
            on_summary=summaries.append,
        )
    print_output(summaries[0], views.print_training, as_json)

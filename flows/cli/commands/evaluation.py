"""Commands that measure models and external systems."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

import hfr_core
from flows.cli.options import (
    AsJson,
    Assignments,
    Cropped,
    LocationArgument,
    Manifest,
    Params,
    Preset,
    Splits,
    parse_settings,
    path,
)
from flows.cli.views.common import print_output
from flows.cli.views.evaluation import print_report
from flows.terminal import add_progress_bar, show_progress
from hfr_core.config.presets import DEFAULT_PRESET, find_matching_preset
from hfr_core.errors import HfrError
from hfr_core.storage.locations import Location
from hfr_core.storage.workspace import Workspace

if TYPE_CHECKING:
    from hfr_core import Report
    from hfr_core.config.schema import Settings

app = Typer()
Against = Annotated[
    LocationArgument | None,
    Option(parser=path, help="The report directory of another system on the same subjects, to compare with."),
]


@app.command("evaluate")
def evaluate_system(
    manifest: Manifest,
    out: Annotated[LocationArgument, Option(parser=path, help="A directory for the scores, page, tables and plots.")],
    model: Annotated[
        LocationArgument | None,
        Option(parser=path, help="Test this trained model, instead of fitting one in each fold."),
    ] = None,
    scores: Annotated[
        LocationArgument | None,
        Option(parser=path, help="Test an external system: a table with the columns probe, gallery, score."),
    ] = None,
    embeddings: Annotated[
        LocationArgument | None,
        Option(parser=path, help="Test an external system: a table of path and e0, e1, ...; or .npy or .npz."),
    ] = None,
    similarity: Annotated[
        Literal["cosine", "inner_product"] | None, Option(help="Of --embeddings.", show_default="cosine")
    ] = None,
    preset: Preset = None,
    splits: Splits = None,
    train: Annotated[LocationArgument | None, Option(parser=path, help="Train on this other manifest.")] = None,
    distractors: Annotated[
        list[LocationArgument] | None, Option(parser=path, help="A manifest whose subjects join the gallery.")
    ] = None,
    sweep: Annotated[bool, Option("--sweep", help="Sweep the settings on each fold's training subjects.")] = False,
    unmated: Annotated[
        float, Option(min=0, max=0.9, help="Keep this fraction of test subjects out of the gallery.")
    ] = 0,
    photo_probes: Annotated[
        bool, Option("--photo-probes", help="Search with the test photos, each for another photo of its subject.")
    ] = False,
    landmark_error: Annotated[
        float, Option(min=0, max=0.2, help="Move the probes' landmarks by this fraction of the eye distance.")
    ] = 0,
    warp: Annotated[float, Option(min=0, max=0.2, help="Warp the probes by this fraction of the eye distance.")] = 0,
    by: Annotated[list[str] | None, Option(help="Break the rates down by this column of the manifest.")] = None,
    against: Against = None,
    name: Annotated[str | None, Option(help="The system's name in tables and plots.")] = None,
    faces: Annotated[bool, Option("--faces", help="Show crops and the worst misses in the report.")] = False,
    params: Params = None,
    assignments: Assignments = None,
    cropped: Cropped = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model, a preset over the folds of a protocol, or an external system, and write its report."""
    from hfr_core.api import EXTERNAL_SECTIONS, MATCHER_SECTIONS
    from hfr_core.evaluation.plan import check_setting_keys

    systems = {"--model": model, "--scores": scores, "--embeddings": embeddings, "--preset or --sweep": preset or sweep}
    if len(flags := [flag for flag, value in systems.items() if value]) > 1:
        raise HfrError(f"{flags[0]} cannot be combined with {flags[1]}: each selects the system to evaluate.")
    if similarity and not embeddings:
        raise HfrError("--similarity applies only to --embeddings.")
    matcher = hfr_core.load_matcher(model) if model else None
    settings = parse_settings(find_matching_preset(matcher.settings) if matcher else preset, params, assignments)
    if model or scores or embeddings:  # a --params file may also hold the settings of training
        assigned_keys = dict.fromkeys(assignment.partition("=")[0].strip() for assignment in assignments or ())
        check_setting_keys(settings, assigned_keys, MATCHER_SECTIONS if model else EXTERNAL_SECTIONS)
    options: dict[str, Any] = {
        "out": out,
        "name": name or (model.resolve().name if model else None),
        "splits": splits,
        "train": train,
        "distractors": distractors,
        "unmated": unmated,
        "photo_probes": photo_probes,
        "landmark_error": landmark_error,
        "warp": warp,
        "by": by,
        "against": against,
        "faces": faces,
        "cropped": cropped,
    }
    with show_progress("Evaluation"):
        if matcher:
            report = hfr_core.evaluate_matcher(matcher, manifest, settings, mapper=add_progress_bar(), **options)
        elif scores:
            report = hfr_core.evaluate_scores(scores, manifest, settings, **options)
        elif embeddings:
            options["similarity"] = similarity or "cosine"
            report = hfr_core.evaluate_embeddings(embeddings, manifest, settings, **options)
        else:
            report = _evaluate_preset(preset or DEFAULT_PRESET, manifest, settings, sweep, options)
    _print_saved_report(report, out, as_json)


@app.command("report")
def rebuild_report(
    directory: Annotated[LocationArgument, Argument(parser=path, help="A directory that `hfr evaluate` wrote.")],
    against: Against = None,
    as_json: AsJson = False,
) -> None:
    """Rebuild a report from its stored scores, with a comparison only if --against is given."""
    report = hfr_core.load_report(directory, against)
    report.save(directory, with_scores=False)
    _print_saved_report(report, directory, as_json)


def _evaluate_preset(
    preset: str, manifest: Location, settings: Settings, sweep: bool, options: dict[str, Any]
) -> Report:
    from flows.integrations.platform import open_platform, open_trainer

    workspace = Workspace.from_environment()
    with ExitStack() as exit_stack:
        if sweep:
            platform = exit_stack.enter_context(open_platform(workspace, prefect=False))
            options |= {"trainer": platform.trainer, "select_settings": platform.select_best_settings}
        else:
            options["trainer"] = exit_stack.enter_context(open_trainer(workspace, settings))
        return hfr_core.evaluate_preset(preset, manifest, settings, mapper=add_progress_bar(), **options)


def _print_saved_report(report: Report, directory: Location, as_json: bool) -> None:
    print_output(report, partial(print_report, directory=str(directory)), as_json, report_folder=str(directory))

"""The text form of extraction, sweeps, training and releases."""

import shlex
from typing import TYPE_CHECKING

from flows.cli.views.common import print_failures, print_table
from flows.cli.views.evaluation import print_metric_columns
from flows.cli.views.gallery import print_answer
from flows.terminal import print_result

if TYPE_CHECKING:
    from flows.pipelines.demo import DemoResult
    from flows.pipelines.promotion import Registration
    from flows.pipelines.results import RunResult, SweepResult
    from hfr_core.cache.stored_faces import ExtractionSummary
    from hfr_core.evaluation.generator_quality import ExportedGenerator
    from hfr_core.evaluation.model_selection import SweepSummary
    from hfr_core.operations.training import TrainingSummary

MAX_LISTED_TRIALS = 5


def print_demo(result: DemoResult) -> None:
    print_run(result)
    print_result(f"\nPOST /v1/search with two synthetic sketches of {result.probe_subject}:")
    print_answer(result.answer)
    print_result(f"\nTo try the examiner's page, with sketches such as {result.probe}:")
    print_result(f"  export HFR_WORKSPACE={shlex.quote(result.workspace)}")
    print_result("  hfr keys add me --role examiner && hfr serve")


def print_run(result: RunResult) -> None:
    if len(result.presets) > 1:
        rows = (
            [name, f"{rates['mrr']:.3f}", "wins" * (name == result.preset)] for name, rates in result.presets.items()
        )
        print_table("Each preset's best trial, on the same validation subjects", ["Preset", "MRR", ""], rows)
    _print_trials(result.sweep)
    columns = {"Starting settings": result.starting_metrics, "Sweep's winner": result.report.metrics}
    print_metric_columns(f"Held-out subjects. {result.report.caption}", result.report, columns)
    if result.report.metrics["mrr"] < result.starting_metrics["mrr"]:
        print_result("The winner was chosen without these subjects, so it can trail the starting settings on them.")
    _print_generator(result.generator)
    print_result(f"Report: {result.report_directory}/report.html")
    print_registration(result)


def print_registration(result: Registration) -> None:
    state = "is live" if result.live else f"waits for `hfr promote {result.version}`"
    print_result(f"Release {result.release} is model version {result.version} ({result.alias}) and {state}.")
    print_result(f"MLflow: {result.mlflow}")


def print_extraction(result: ExtractionSummary) -> None:
    print_failures("Left out", result.failures)
    kind = "synthetic images" if result.synthetic else "images"
    print_result(f"{result.images:,} {kind} are in the store; {result.computed:,} were computed now.")


def print_sweep(result: SweepResult) -> None:
    print_failures("Left out", result.extraction.failures)
    _print_trials(result.sweep)
    print_result(f"Train the winner with --params {result.params}")


def print_training(result: TrainingSummary) -> None:
    print_extraction(result.extraction)
    _print_generator(result.generator)
    print_result(f"Trained on {result.subjects:,} subjects, and saved in {result.model}, with its card.md.")


def _print_trials(sweep: SweepSummary) -> None:
    """List the best trials and the first one, which has the starting settings."""
    ranked = sorted(enumerate(sweep.trials, start=1), key=lambda entry: (-entry[1].share, -entry[1].mrr))
    has_early_stops = any(trial.share < 1 for trial in sweep.trials)
    rows = (
        [
            str(number) if number > 1 else "start",
            *map(str, trial.choices.values()),
            *[f"{trial.share:.0%}"] * has_early_stops,
            f"{trial.mrr:.3f}" if trial.share else "diverged",
        ]
        for index, (number, trial) in enumerate(ranked)
        if index < MAX_LISTED_TRIALS or number == 1
    )
    title = f"Best of {len(ranked)} trial(s), in cross-validation. {sweep.caption}"
    print_table(title, ["Trial", *sweep.winner, *["Steps"] * has_early_stops, "MRR"], rows)


def _print_generator(generator: ExportedGenerator | None) -> None:
    if generator:
        from hfr_core.evaluation.ablation import format_quality

        kind = "Synthetic faces: pairs" if generator.synthetic else "Pairs"
        qualities = {"Generated": generator.generated, "Training": generator.real}
        rows = ([name, f"{quality.pairs:,}", *format_quality(quality)] for name, quality in qualities.items())
        print_table(f"{kind} of {generator.modality} and photo; lower is better", ["", "Pairs", "MD", "FID"], rows)
        print_result(f"Sample sheet, which may resemble the training subjects: {generator.samples}")

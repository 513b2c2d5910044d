"""The stages that `hfr run` and retraining share: sweep each preset, refit the winner, test it and release it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from flows.integrations.platform import PlatformContext
from flows.integrations.prefect.tasks import run_stage
from flows.pipelines.promotion import publish_release
from flows.pipelines.results import ReleaseResult, SelectionResult
from flows.terminal import add_progress_bar, show_progress
from hfr_core.cache.store import FeatureStore
from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.compute.mappers import Mapper
from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import Sample
from hfr_core.evaluation.generator_quality import export_generator
from hfr_core.evaluation.model_selection import (
    OBJECTIVE,
    SweepSummary,
    Trial,
    build_validation_folds,
    run_trial,
    select_best_trial,
)
from hfr_core.evaluation.record import Conditions, EvaluationRecord
from hfr_core.evaluation.reporting.model_card import ModelMetadata
from hfr_core.evaluation.reporting.report import write_report
from hfr_core.evaluation.scoring import EvaluationCase, EvaluationOutcome, score_cases
from hfr_core.features.extraction import extract_features
from hfr_core.features.fit_context import FitContext
from hfr_core.gallery.releases import get_release_directory
from hfr_core.matching.matcher import Matcher


class SweptPreset(NamedTuple):
    settings: Settings  # before the sweep
    faces: StoredFaces
    run_id: str  # in MLflow
    trials: list[Trial]
    best_trial: Trial


@dataclass(frozen=True)
class CandidateModel:
    """The best trial of all presets, refitted on all training subjects."""

    platform: PlatformContext
    sweeps: dict[str, SweptPreset]
    preset: str
    matcher: Matcher

    @property
    def sweep(self) -> SweptPreset:
        return self.sweeps[self.preset]

    def select_mapper(self, *other_matchers: Matcher) -> Mapper:
        """Use threads for matchers of portraits: each Ray task would reload a network, onto a GPU it does not hold."""
        uses_portraits = any(matcher.portrait_views for matcher in (self.matcher, *other_matchers))
        return add_progress_bar() if uses_portraits else self.platform.mapper

    def score_samples(self, samples: Sequence[Sample], *baselines: Matcher) -> list[EvaluationOutcome]:
        """Return the candidate's outcome, and then that of each of `baselines`."""
        one_photo = self.sweep.settings.protocol.one_photo
        cases = [EvaluationCase("winner", self.matcher, samples, one_photo)]
        cases += [EvaluationCase("start", baseline, samples, one_photo) for baseline in baselines]
        return run_stage("evaluate", score_cases, cases, (), self.select_mapper(*baselines))

    def summarize_selection(self) -> SelectionResult:
        return SelectionResult(
            extraction=self.sweep.faces.summarize(),
            preset=self.preset,
            presets={name: sweep.best_trial.metrics for name, sweep in self.sweeps.items()},
            sweep=SweepSummary.from_trials(self.sweep.trials),
        )

    def release_model(
        self, outcome: EvaluationOutcome, dataset_name: str, should_promote: Callable[[], bool]
    ) -> ReleaseResult:
        """Export any generator, write the report of `outcome`, and publish the release."""
        platform, faces, settings = self.platform, self.sweep.faces, self.sweep.best_trial.settings
        directory = get_release_directory(platform.workspace, self.matcher.id)
        context = FitContext(settings, faces, platform.trainer)
        generator = run_stage("export generator", export_generator, context, directory)
        protocol, report_directory = f"the held-out subjects of {dataset_name}", directory / "report"
        conditions = Conditions(name=self.preset, protocol=protocol, report=settings.report)
        report = write_report(report_directory, EvaluationRecord.from_outcomes([outcome], conditions, faces.failures))
        plots = {name: (report_directory / name).read_bytes() for name in report.files if name.endswith(".png")}
        platform.tracker.log_metrics("test", report.metrics, plots)
        faces.erasure_guard.check_not_erased()
        with show_progress("Register"):
            metadata = ModelMetadata.from_report(self.matcher, dataset_name, report)
            registration = run_stage("register", publish_release, platform, self.matcher, *metadata, should_promote)
        return ReleaseResult(
            **dict(registration), generator=generator, report=report, report_directory=str(report_directory)
        )


@contextmanager
def train_candidate(
    platform: PlatformContext, preset_settings: Mapping[str, Settings], extract: Callable[[Settings], StoredFaces]
) -> Iterator[CandidateModel]:
    """Yield the candidate inside its MLflow run. It is selected without any held-out subject."""
    sweeps = {
        name: _sweep_preset(platform, extract(settings), settings, needs_full_training=len(preset_settings) > 1)
        for name, settings in preset_settings.items()
    }
    preset = max(sweeps, key=lambda name: sweeps[name].best_trial.metrics[OBJECTIVE])  # a tie goes to the first
    for name in sweeps.keys() - {preset}:
        platform.tracker.log_settings(sweeps[name].run_id, sweeps[name].best_trial.settings)
    _, faces, run_id, _, best_trial = sweeps[preset]
    with platform.tracker.open_run("run", faces, run_id):
        with show_progress("Refit"):
            matcher = run_stage("refit", Matcher.fit, best_trial.settings, faces, platform.trainer)
        platform.tracker.log_matcher_settings(run_id, matcher, best_trial.settings)
        yield CandidateModel(platform, sweeps, preset, matcher)


def extract_with_ray(platform: PlatformContext, samples: Sequence[Sample], settings: Settings) -> StoredFaces:
    store = FeatureStore.from_workspace(platform.workspace)
    return run_stage("extract", extract_features, samples, settings, store, platform.mapper)


def _sweep_preset(
    platform: PlatformContext, faces: StoredFaces, settings: Settings, needs_full_training: bool
) -> SweptPreset:
    """With `needs_full_training`, the best trial is rerun at all its steps, so that presets compare fairly."""
    with platform.tracker.open_run("run", faces) as run_id:
        trials = run_stage("sweep", platform.run_trials, faces, settings)
        best_trial = select_best_trial(trials)
        if needs_full_training and best_trial.step_fraction < 1:
            folds = build_validation_folds(faces, settings)
            best_trial = run_stage("validate", run_trial, best_trial.choices, settings, folds, 1, platform.trainer)
        platform.tracker.log_metrics("validation", best_trial.metrics, {})
    return SweptPreset(settings, faces, run_id, trials, best_trial)

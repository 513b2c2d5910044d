"""The jobs of `hfr extract`, `hfr sweep` and `hfr run`. A job's function name is its Prefect flow's name."""

import json
from collections.abc import Mapping, Sequence
from functools import partial

import yaml

from flows.integrations.platform import PlatformContext
from flows.integrations.prefect.tasks import run_stage
from flows.pipelines.candidate import extract_with_ray, train_candidate
from flows.pipelines.promotion import publish_release
from flows.pipelines.results import RunResult, SweepResult
from flows.terminal import print_status, show_progress
from hfr_core.cache.store import FeatureStore
from hfr_core.cache.stored_faces import ExtractionSummary
from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import Sample
from hfr_core.datasets.protocols import Fold
from hfr_core.errors import StoreError
from hfr_core.evaluation.aggregation import summarize_folds
from hfr_core.evaluation.model_selection import SweepSummary
from hfr_core.evaluation.record import REPORT_FILE
from hfr_core.evaluation.reporting.model_card import load_card
from hfr_core.features.extraction import compute_dataset_hash
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.releases import get_release_directory, get_release_matcher
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.provenance import compute_settings_hash
from hfr_core.operations.history import record_run
from hfr_core.storage.atomic_writes import format_json, write_files
from hfr_core.storage.hashing import compute_code_hash
from hfr_core.storage.locations import Location

CACHED_MESSAGE = "The data and the settings are unchanged, so this is the earlier result."


def extract_job(platform: PlatformContext, samples: Sequence[Sample], settings: Settings) -> ExtractionSummary:
    return extract_with_ray(platform, samples, settings).summarize()


def sweep_job(
    platform: PlatformContext, samples: Sequence[Sample], settings: Settings, output_directory: Location | None
) -> SweepResult:
    faces = extract_with_ray(platform, samples, settings)
    cache_key = _build_cache_key(platform, "sweep", faces.fingerprint, faces.synthetic, compute_settings_hash(settings))
    if cached := faces.store.load_result("jobs", cache_key):
        print_status(CACHED_MESSAGE)
        run_id, summary = cached[0], SweepSummary.model_validate(cached[1])
    else:
        run_id, trials = run_stage("sweep", platform.run_sweep, faces, settings)
        summary = SweepSummary.from_trials(trials)
        faces.store.save_result("jobs", cache_key, (run_id, summary.model_dump(mode="json")))
    directory = output_directory or platform.workspace.ensure_directory("sweeps") / run_id
    overrides = {settings.resolve_key(key): value for key, value in summary.winner.items()}
    params_path, trials_json = directory / "winner.yaml", format_json(summary.model_dump(mode="json"))
    write_files({params_path: yaml.safe_dump(overrides), directory / "trials.json": trials_json})
    return SweepResult(extraction=faces.summarize(), sweep=summary, params=str(params_path))


def run_job(
    platform: PlatformContext,
    fold: Fold,
    preset_settings: Mapping[str, Settings],
    dataset_name: str,
    promote: bool = False,
) -> RunResult:
    """Extract, sweep and refit on `fold.train`; then evaluate on `fold.test`, and register."""
    with record_run(Database(platform.workspace), "run") as history:
        store, face_settings = (
            FeatureStore.from_workspace(platform.workspace),
            next(iter(preset_settings.values())).faces,
        )
        cache_key = _build_cache_key(
            platform,
            [compute_dataset_hash(samples, face_settings) for samples in (fold.train, fold.test)],
            [sample.display_location for sample in (*fold.train, *fold.test)],
            [(name, compute_settings_hash(settings)) for name, settings in preset_settings.items()],
            dataset_name,
        )
        cached = store.load_result("jobs", cache_key)
        if not (cached and (result := _republish_result(platform, RunResult.model_validate(cached), promote))):
            result = _train_and_release(platform, fold, preset_settings, dataset_name, promote)
            store.save_result("jobs", cache_key, result.model_dump(mode="json"))
        run = history.runs[-1]
        run.outcome, run.release, run.version = "live" if result.live else "challenger", result.release, result.version
    return result


def _build_cache_key(platform: PlatformContext, *inputs: object) -> tuple[object, ...]:
    """A job's result also depends on the code of `flows`, and refers to one MLflow experiment."""
    return *inputs, compute_code_hash("flows"), platform.tracker.experiment


def _train_and_release(
    platform: PlatformContext, fold: Fold, preset_settings: Mapping[str, Settings], dataset_name: str, promote: bool
) -> RunResult:
    with train_candidate(platform, preset_settings, partial(extract_with_ray, platform, fold.train)) as candidate:
        sweep, baselines = candidate.sweep, []
        if (start := sweep.trials[0].settings) != sweep.best_trial.settings:
            with show_progress("Refit initial settings"):
                baselines = [run_stage("refit starting settings", Matcher.fit, start, sweep.faces, platform.trainer)]
        outcomes = candidate.score_samples(fold.test, *baselines)
        return RunResult(
            **dict(candidate.summarize_selection()),
            starting_metrics=summarize_folds([outcomes[-1].scores], start.report).metrics,
            **dict(candidate.release_model(outcomes[0], dataset_name, lambda: promote)),
        )


def _republish_result(platform: PlatformContext, cached: RunResult, promote: bool) -> RunResult | None:
    """Return `cached` with its release's current registration, or None if that release has changed since."""
    directory = get_release_directory(platform.workspace, cached.release)
    try:
        matcher = get_release_matcher(platform.workspace, cached.release)
        if json.loads((directory / "report" / REPORT_FILE).read_bytes()) != cached.report.model_dump(mode="json"):
            return None
    except StoreError:
        raise
    except ValueError, FileNotFoundError:  # the release is deleted or damaged
        return None
    print_status(CACHED_MESSAGE)
    card = load_card(directory, matcher)
    registration = run_stage("register", publish_release, platform, matcher, card, None, lambda: promote)
    extraction = cached.extraction.model_copy(update={"computed": 0})
    return cached.model_copy(update={**dict(registration), "extraction": extraction})

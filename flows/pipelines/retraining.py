"""The retraining job: if its inputs have changed, train a challenger, and release it if it passes the gate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from prefect.artifacts import create_markdown_artifact

from flows.integrations.platform import PlatformContext
from flows.integrations.prefect.tasks import run_stage
from flows.pipelines.candidate import CandidateModel, extract_with_ray, train_candidate
from flows.pipelines.promotion import assign_release_alias
from flows.pipelines.results import RetrainingResult
from hfr_core.cache.store import FeatureStore
from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.config.schema import Settings
from hfr_core.datasets.protocols import Fold
from hfr_core.datasets.tables import format_markdown_table, format_table_name
from hfr_core.evaluation.gate import GateDecision
from hfr_core.evaluation.reporting.tables import create_rate_cell, format_metric_label
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.exclusion import read_training_manifest
from hfr_core.gallery.releases import get_release_matcher, read_current_state, was_rolled_back
from hfr_core.operations.history import RunHistory, record_run
from hfr_core.operations.holdout import split_persistent_holdout
from hfr_core.operations.retraining import (
    cancel_interrupted_promotion,
    challenge_release,
    compute_input_hash,
    record_skipped_images,
)
from hfr_core.storage.locations import Location

UNCHANGED_MESSAGE = "The data and the settings are unchanged since the last retraining."
SAME_MODEL_MESSAGE = "The training images and the settings give the live model again."
ROLLED_BACK_MESSAGE = " It was rolled back before, so it waits for `hfr promote`."
UNRECORDED_MESSAGE = "It is live, but a server failed after the switch ({}). The next run completes its record."
NO_CHAMPION_DECISION = GateDecision(passed=True, is_promotable=True, reason="There was no champion.")


@dataclass(frozen=True)
class RetrainingPlan:
    manifest: Location
    load_settings: Callable[[], Mapping[str, Settings]]  # by preset; each run rereads the settings files
    promote: bool


def retrain_job(platform: PlatformContext, plan: RetrainingPlan) -> RetrainingResult:
    workspace, database = platform.workspace, Database(platform.workspace)
    with record_run(database, "retrain") as history:
        run, live_release = history.runs[-1], cancel_interrupted_promotion(history)
        preset_settings = plan.load_settings()
        samples, erased_count = read_training_manifest(plan.manifest, workspace, missing_ok=True)
        input_hash = compute_input_hash(database, samples, preset_settings.values(), plan.promote, live_release)
        last_input_hash = next((earlier.inputs for earlier in reversed(history.runs) if earlier.inputs), None)
        result = RetrainingResult(outcome="unchanged", reason=UNCHANGED_MESSAGE)
        if not live_release or input_hash != last_input_hash:
            fold = split_persistent_holdout(workspace, samples, preset_settings.values(), live_release)
            try:
                result = _train_challenger(platform, history, plan, fold, preset_settings)
            except Exception as error:
                if run.release in (None, live_release) or read_current_state(database).live != run.release:
                    raise
                run.outcome, run.reason = "live", UNRECORDED_MESSAGE.format(type(error).__name__)
                return RetrainingResult(
                    outcome=run.outcome, reason=run.reason, release=run.release, erased_count=erased_count
                )
            FeatureStore.from_workspace(workspace).delete_derived_arrays()  # or those of each run would accumulate
        run.outcome, run.reason, run.inputs = result.outcome, result.reason, input_hash
        run.version = result.registration.version if result.registration else None
    return result.model_copy(update={"erased_count": erased_count})


def _train_challenger(
    platform: PlatformContext,
    history: RunHistory,
    plan: RetrainingPlan,
    fold: Fold,
    preset_settings: Mapping[str, Settings],
) -> RetrainingResult:
    workspace, database = platform.workspace, history.database

    def extract_usable_images(settings: Settings) -> StoredFaces:
        faces = extract_with_ray(platform, fold.train, settings.apply_overrides({"faces.skip_failed": True}))
        record_skipped_images(workspace, faces.failures, fold, settings)
        return faces

    with train_candidate(platform, preset_settings, extract_usable_images) as candidate:
        (outcome,), settings = candidate.score_samples(fold.test), candidate.sweep.settings
        failures = candidate.sweep.faces.failures | outcome.failures
        result = RetrainingResult(
            outcome="refused",
            reason="",
            release=(release := candidate.matcher.id),
            selection=candidate.summarize_selection(),
            skipped=record_skipped_images(workspace, failures, fold, settings),
        )
        history.runs[-1].release, champion = release, read_current_state(database).live
        history.save()
        decision = NO_CHAMPION_DECISION
        if champion:
            registration = assign_release_alias(platform, champion)  # MLflow may have missed the last switch
            if champion == release:
                result.outcome, result.reason, result.registration = "live", SAME_MODEL_MESSAGE, registration
                return result
            mapper = candidate.select_mapper(get_release_matcher(workspace, champion))
            decision = run_stage("gate", challenge_release, database, outcome, champion, settings, mapper)
        _log_decision(candidate, decision, len(failures))
        result.reason, result.gate = decision.reason, decision
        if decision.passed:
            is_blocked = plan.promote and was_rolled_back(database, release)

            def should_promote() -> bool:
                """The decision holds only against `champion`, and not against a release that went live since."""
                candidate.sweep.faces.erasure_guard.check_not_erased()
                is_allowed = plan.promote and decision.is_promotable and not is_blocked
                return is_allowed and read_current_state(database).live == champion

            result.registration = candidate.release_model(outcome, format_table_name(plan.manifest), should_promote)
            result.outcome = "live" if result.registration.live else "challenger"
            result.reason += ROLLED_BACK_MESSAGE * is_blocked
        return result


def _log_decision(candidate: CandidateModel, decision: GateDecision, skipped_count: int) -> None:
    """Record `decision` in MLflow and in a Prefect artifact."""
    tracker, status = candidate.platform.tracker, "passed" if decision.passed else "refused"
    tracker.set_tags({"gate": status, "gate_reason": decision.reason, "set_aside": skipped_count})
    title = f"# Model {candidate.matcher.id}: {status}"
    lines = [title, "", decision.reason, f"{skipped_count:,} file(s) were skipped.", ""]
    if decision.champion:
        tracker.log_metrics("gate_challenger", decision.challenger, {})
        tracker.log_metrics("gate_champion", decision.champion, {})
        rows = (
            [
                format_metric_label(name),
                *(create_rate_cell(name, rate) for rate in (value, decision.champion.get(name))),
            ]
            for name, value in decision.challenger.items()
        )
        lines += format_markdown_table(["", "Challenger", "Champion"], rows)
    if decision.interval:
        lines += ["", decision.format_interval()]
    create_markdown_artifact("\n".join(lines), key="hfr-gate", description=decision.reason)

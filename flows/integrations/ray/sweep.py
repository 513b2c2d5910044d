"""The hyperparameter sweep: Ray Tune runs the trials, and MLflow records each as a child run."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

from ray import tune

from flows.integrations.mlflow.tracker import MlflowTracker
from flows.integrations.ray.cluster import RayCluster
from flows.integrations.ray.errors import unwrap_task_error
from flows.integrations.ray.search import SuccessiveHalvingScheduler, build_searcher
from flows.integrations.ray.training import MAX_RESTARTS, wait_for_placement
from flows.integrations.ray.trial import LossHistories, run_tune_trial
from flows.terminal import print_status, show_progress
from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.config.schema import ComputeSettings, Settings
from hfr_core.evaluation.model_selection import OBJECTIVE, Trial, build_search_space, build_validation_folds
from hfr_core.evaluation.reporting.plots import PLOTS
from serve.ray_private_api import HEAD_NODE_RESOURCE


def run_tune_sweep(faces: StoredFaces, settings: Settings, cluster: RayCluster, tracker: MlflowTracker) -> list[Trial]:
    """Return the trials in the order proposed. The first has `settings`, except for values outside `sweep.space`."""
    space, folds = build_search_space(settings), build_validation_folds(faces, settings)
    for key, values in space.items():
        if (value := settings.flatten()[settings.resolve_key(key)]) not in values:
            print_status(f"sweep.space excludes {key}={value}, so the sweep starts from {key}={values[0]}.")
    searcher, trial_count = build_searcher(space, settings)
    max_concurrent_jobs = min(trial_count, settings.sweep.at_once)
    cluster.start()
    resources = _compute_trial_resources(settings, max_concurrent_jobs)
    trainable = tune.with_parameters(
        run_tune_trial, initial_settings=settings, folds=folds, max_concurrent_jobs=max_concurrent_jobs
    )
    # Tune's SIGINT handler would return the finished trials as if the sweep were complete.
    os.environ.update(TUNE_DISABLE_SIGINT_HANDLER="1", TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1")
    with (
        show_progress("Sweep", trial_count) as advance,
        tempfile.TemporaryDirectory(dir=cluster.temporary_directory) as storage_path,
    ):
        recorder = _TrialRecorder(tracker, faces, advance)
        tuner = tune.Tuner(
            tune.with_resources(trainable, resources),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=SuccessiveHalvingScheduler(len(settings.sweep.rungs)),
                num_samples=trial_count,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=storage_path,
                callbacks=[recorder],
                failure_config=tune.FailureConfig(max_failures=MAX_RESTARTS),
                verbose=0,
            ),
        )
        try:
            errors = list(map(unwrap_task_error, tuner.fit().errors))
        except tune.TuneError as wrapper:  # Tune wraps every exception that a callback raises
            errors = [wrapper.__context__ or wrapper]
        if errors:
            raise errors[0]
    return [recorder.trials[number] for number in range(1, trial_count + 1)]


def _compute_trial_resources(settings: Settings, max_concurrent_jobs: int) -> dict[str, float]:
    """Return the Ray resources that one trial reserves."""
    if not (settings.backbones or settings.active_generator):
        wait_for_placement(ComputeSettings(gpus=0))
        return {"CPU": 1}
    placement = wait_for_placement(settings.compute, max_concurrent_jobs)
    if settings.compute.workers == 1:
        return {"CPU": placement.cpus, "GPU": placement.gpus}
    # A trial that reserved a CPU would starve its Ray Train workers. It reserves a fraction of the head node's
    # resource instead, which limits the concurrent trials to those whose workers fit on the cluster.
    return {HEAD_NODE_RESOURCE: round(0.9 / placement.concurrent_job_count, 3)}


class _TrialRecorder(tune.Callback):
    """Collects each trial's latest result, and logs every result to MLflow and the terminal. Trials count from 1."""

    def __init__(self, tracker: MlflowTracker, faces: StoredFaces, advance_progress: Callable[[int], None]) -> None:
        self.tracker, self.faces, self.advance_progress = tracker, faces, advance_progress
        self.trials: dict[int, Trial] = {}
        self.run_ids: dict[int, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks in order to resume, but hfr resumes from the feature store

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: Any, **info: Any) -> None:
        if "error" in result:
            raise result["error"]
        self._record_result(trials.index(trial) + 1, *result["outcome"])

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.advance_progress(1)

    def _record_result(self, number: int, trial: Trial, losses: LossHistories) -> None:
        self.trials[number] = trial
        has_diverged = not trial.step_fraction
        with self.tracker.open_run(f"trial {number}", self.faces, self.run_ids.get(number)) as run_id:
            self.run_ids[number] = run_id
            self.tracker.log_settings(run_id, trial.settings)
            plots = {} if has_diverged else {"cmc.png": PLOTS["cmc"].render({"": trial.cmc}, trial.caption)["png"]}
            self.tracker.log_metrics("validation", trial.metrics, plots, step=round(100 * trial.step_fraction))
            for name, history in losses:
                with self.tracker.open_loss_run(name) as log_losses:
                    for progress in history:
                        log_losses(progress)
        if has_diverged:
            print_status(f"Trial {number} is dropped: its loss is no longer finite.", style="yellow")
        elif losses:
            mrr = trial.metrics[OBJECTIVE]
            print_status(f"Trial {number}, at {trial.step_fraction:.0%} of the steps: MRR {mrr:.3f}")

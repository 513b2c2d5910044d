"""The function that a Tune worker runs. It is separate from the sweep, whose imports would cost each worker seconds."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ray import tune

from flows.integrations.ray.dispatch import dispatch_training
from hfr_core.config.schema import Settings
from hfr_core.errors import HfrError
from hfr_core.evaluation.model_selection import OBJECTIVE, ValidationFolds, create_diverged_trial, run_trial
from hfr_core.training.jobs import DivergedError, ProgressCallback, TrainingJob, TrainingProgress
from hfr_core.training.trainer import Trainer

LossHistories = list[tuple[str, list[TrainingProgress]]]  # the name and progress reports of each trained network


def run_tune_trial(
    choices: dict[str, Any], initial_settings: Settings, folds: ValidationFolds, max_concurrent_jobs: int
) -> None:
    """Evaluate `choices` at each rung, and report the trial and its loss histories, or its error, to Tune."""

    @contextmanager
    def record_losses(job: TrainingJob) -> Iterator[ProgressCallback]:
        losses.append((job.name, []))
        yield losses[-1][1].append

    trainer = Trainer(record_losses, partial(dispatch_training, max_concurrent_jobs=max_concurrent_jobs))
    for rung, step_fraction in enumerate(initial_settings.sweep.rungs):
        losses: LossHistories = []
        try:
            trial = run_trial(choices, initial_settings, folds, step_fraction, trainer)
        except DivergedError:
            trial = create_diverged_trial(choices, initial_settings)
        except (HfrError, OSError) as error:  # if raised, Tune would retry it as it does after a node failure
            tune.report({OBJECTIVE: 0, "budget": 2**rung, "error": error})
            return
        tune.report({OBJECTIVE: trial.metrics[OBJECTIVE], "budget": 2**rung, "outcome": (trial, losses)})
        if not trial.step_fraction:  # diverged
            return

"""The search space of a sweep, and its objective: cross-validation over the training subjects alone."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import Sample
from hfr_core.datasets.mates import select_probes_with_valid_mates
from hfr_core.datasets.protocols import Fold, build_cross_validation_folds
from hfr_core.errors import HfrError
from hfr_core.evaluation.aggregation import Curve, compute_cmc_curve, format_caption, summarize_folds
from hfr_core.evaluation.leakage import validate_test_data
from hfr_core.evaluation.scoring import score_validation_fold
from hfr_core.matching.provenance import compute_settings_hash
from hfr_core.matching.validation import validate_training_data
from hfr_core.training.trainer import LOCAL_TRAINER, Trainer

# The mean reciprocal rank. In a small validation gallery, rank-k is too coarse to separate settings.
OBJECTIVE = "mrr"
ValidationFolds = Sequence[tuple[StoredFaces, StoredFaces]]  # the training and the validation images


@dataclass(frozen=True)
class Trial:
    choices: dict[str, Any]
    settings: Settings
    metrics: dict[str, float]
    cmc: Curve
    caption: str
    step_fraction: float = 1  # of the training steps at its last measurement; 0 if it diverged


class TrialSummary(BaseModel):
    choices: dict[str, Any]
    mrr: float
    share: float  # `Trial.step_fraction`, under its name in trials.json


class SweepSummary(BaseModel):
    """The content of trials.json."""

    caption: str
    winner: dict[str, Any]  # the choices of the best trial
    trials: list[TrialSummary]

    @classmethod
    def from_trials(cls, trials: Sequence[Trial]) -> Self:
        best = select_best_trial(trials)
        summaries = [TrialSummary(choices=t.choices, mrr=t.metrics[OBJECTIVE], share=t.step_fraction) for t in trials]
        return cls(caption=best.caption, winner=best.choices, trials=summaries)


def build_search_space(settings: Settings) -> dict[str, list[Any]]:
    """Return the distinct values of each key of `sweep.space`, with the current value first if it is among them."""
    if not settings.sweep.space:
        raise HfrError('sweep.space is empty. To keep the settings as they are, use `settings={"trials": 1}`.')
    space = {}
    for key, values in settings.sweep.space.items():
        full_key = settings.resolve_key(key)
        variants = [settings.apply_overrides({full_key: value}) for value in values]
        variants.sort(key=lambda variant: variant != settings)
        needs_extraction = any(set(variant.views) - set(settings.views) for variant in variants)
        if needs_extraction or not full_key.startswith(("channels.", "generator.")):
            raise HfrError(f"{key} cannot be swept: all trials share one protocol and one extraction of the images.")
        space[key] = list(dict.fromkeys(variant.flatten()[full_key] for variant in variants))
    return space


def validate_sweep(samples: Sequence[Sample], settings: Settings) -> None:
    """Raise any error that would stop a sweep, before anything is started or extracted."""
    build_search_space(settings)
    build_cross_validation_folds(samples, settings.sweep.folds, settings.seed)
    validate_training_data(samples, settings)


def validate_run(fold: Fold, preset_settings: Iterable[Settings]) -> None:
    """Validate a sweep of each of `preset_settings` on `fold.train`, followed by a test on `fold.test`."""
    for settings in preset_settings:
        validate_sweep(fold.train, settings)
    validate_test_data(fold.test)


def build_validation_folds(faces: StoredFaces, settings: Settings) -> ValidationFolds:
    """Folds in which every mate is its probe's source are omitted, unless all are such."""
    folds = build_cross_validation_folds(faces.samples, settings.sweep.folds, settings.seed)
    folds = [fold for fold in folds if select_probes_with_valid_mates(fold.test)] or folds
    return [(faces.select_subset(f.train), faces.select_subset(f.test)) for f in folds[: settings.sweep.folds_used]]


def run_trial(
    choices: Mapping[str, Any],
    base_settings: Settings,
    folds: ValidationFolds,
    step_fraction: float = 1,
    trainer: Trainer = LOCAL_TRAINER,
) -> Trial:
    """Cross-validate `base_settings` with `choices` applied. Networks train for `step_fraction` of their steps."""
    settings, store = base_settings.apply_overrides(choices), folds[0][0].store
    datasets = [(faces.fingerprint, faces.synthetic) for fold in folds for faces in fold]
    cache_key = (compute_settings_hash(settings, {"sweep", "retraining"}), datasets, step_fraction)
    if (result := store.load_result("trials", cache_key)) is None:
        scores = [score_validation_fold(_scale_steps(settings, step_fraction), *fold, trainer) for fold in folds]
        cmc = [axis.tolist() for axis in compute_cmc_curve(scores)]
        result = summarize_folds(scores, settings.report).metrics, cmc, format_caption(scores, folds[0][0].synthetic)
        store.save_result("trials", cache_key, result)
    metrics, (ranks, rates), caption = result
    return Trial(dict(choices), settings, metrics, (np.array(ranks), np.array(rates)), caption, step_fraction)


def create_diverged_trial(choices: Mapping[str, Any], base_settings: Settings) -> Trial:
    settings = base_settings.apply_overrides(choices)
    return Trial(dict(choices), settings, {OBJECTIVE: 0}, (np.empty(0), np.empty(0)), "", step_fraction=0)


def select_best_trial(trials: Sequence[Trial]) -> Trial:
    """Return the best of the trials that trained longest. A tie goes to the earliest."""
    best = max(trials, key=lambda trial: (trial.step_fraction, trial.metrics[OBJECTIVE]))
    if not best.step_fraction:
        raise HfrError("Every trial diverged: its loss was not finite. Lower a learning_rate, or the weight of a loss.")
    return best


def _scale_steps(settings: Settings, fraction: float) -> Settings:
    step_keys = ("generator.steps", "generator.warm_up", ".feature.tuning.steps")
    values = settings.flatten().items()
    return settings.apply_overrides({key: math.ceil(n * fraction) for key, n in values if key.endswith(step_keys)})

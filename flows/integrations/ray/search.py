"""The sweep's search algorithm, which proposes settings, and its scheduler, which stops poor trials early."""

import math
from itertools import islice, product
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher
from ray.tune.search.optuna import OptunaSearch

from hfr_core.config.schema import Settings
from hfr_core.evaluation.model_selection import OBJECTIVE

SearchSpace = dict[str, list[Any]]  # the candidate values of each setting
RANDOM_TRIAL_COUNT = 8  # trials that Optuna samples at random before it models the results


def build_searcher(space: SearchSpace, settings: Settings) -> tuple[Searcher, int]:
    """Return the search algorithm and the number of trials. The first trial has the first value of each setting."""
    point_count = math.prod(map(len, space.values()))
    trial_count, sampler = min(settings.sweep.trials, point_count), _UniquePointSampler(space, settings.seed)
    # If every point is evaluated and none is stopped early, no trial depends on the result of another.
    is_grid = trial_count == point_count and len(settings.sweep.rungs) == 1
    # The first key varies fastest, so that concurrent trials do not wait for the same visual dictionary.
    grid = (dict(zip(space, reversed(values), strict=True)) for values in product(*reversed(space.values())))
    initial_points = list(islice(grid, trial_count if is_grid else 1))
    searcher: Searcher = OptunaSearch(
        sampler.distributions, metric=OBJECTIVE, mode="max", points_to_evaluate=initial_points, sampler=sampler
    )
    if not is_grid:  # propose in batches, so that the trials depend on the seed and not on their completion order
        searcher = ConcurrencyLimiter(searcher, settings.sweep.at_once, batch=True)
    return searcher, trial_count


class SuccessiveHalvingScheduler(ASHAScheduler):
    """Continue a trial past a rung only if it is in the better half so far. The first trial always continues."""

    def __init__(self, rung_count: int) -> None:
        super().__init__("budget", OBJECTIVE, "max", max_t=2 ** (rung_count - 1), reduction_factor=2)

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(controller, trial, result)
        return self.CONTINUE if trial is controller.get_trials()[0] else decision


class _UniquePointSampler(optuna.samplers.TPESampler):
    """TPE without duplicates. On a grid, TPE keeps proposing its best point; this mutates a repeat until it is new."""

    def __init__(self, space: SearchSpace, seed: int) -> None:
        super().__init__(seed=seed, n_startup_trials=RANDOM_TRIAL_COUNT, multivariate=True)
        self.space, self.random = space, np.random.default_rng(seed)
        self.distributions: dict[str, BaseDistribution] = {
            key: CategoricalDistribution(values) for key, values in space.items()
        }

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(self, study: Any, trial: Any, search_space: Any) -> dict[str, Any]:
        proposal = super().sample_relative(study, trial, search_space)
        point = {key: proposal.get(key, self._sample_value(key)) for key in self.space}
        previous_points = [previous.params for previous in study.get_trials(deepcopy=False)[: trial.number]]
        while point in previous_points:
            key = list(self.space)[self.random.integers(len(self.space))]
            point[key] = self._sample_value(key)
        return point

    def _sample_value(self, key: str) -> Any:
        return self.space[key][self.random.integers(len(self.space[key]))]

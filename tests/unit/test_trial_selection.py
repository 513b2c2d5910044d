"""The search space of a sweep, and the selection of its best trial."""

import pytest

from hfr_core import HfrError
from hfr_core.config.overrides import load_settings
from hfr_core.evaluation.model_selection import (
    OBJECTIVE,
    Trial,
    build_search_space,
    create_diverged_trial,
    select_best_trial,
)


def test_dvg_search_space_starts_with_the_published_values():
    first_values = {key: values[0] for key, values in build_search_space(load_settings("dvg")).items()}
    assert first_values == {"lambda1": 50, "lambda2": 5, "lambda3": 1000, "lambda4": 0.2, "alpha1": 0.001}


def test_stopped_or_diverged_trial_is_never_selected(settings):
    def create_trial(step_fraction, mrr):
        return Trial({}, settings, {OBJECTIVE: mrr}, (), "", step_fraction)

    trials = [create_diverged_trial({}, settings), create_trial(0.1, 0.9), create_trial(1, 0.5), create_trial(1, 0.6)]
    assert select_best_trial(trials) is trials[3]
    with pytest.raises(HfrError, match="Every trial diverged"):
        select_best_trial(trials[:1])

"""Metrics, intervals and breakdowns, against worked cases, scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import binomtest
from sklearn.metrics import det_curve as sklearn_det
from sklearn.metrics import roc_curve, top_k_accuracy_score

from hfr_core import HfrError
from hfr_core.config.schema import ReportSettings
from hfr_core.evaluation.aggregation import compute_det_curve, compute_fold_rates, summarize_folds
from hfr_core.evaluation.breakdown import compute_breakdown
from hfr_core.evaluation.intervals import compare_paired, compute_intervals
from hfr_core.evaluation.metrics import Scores

SETTINGS = ReportSettings(ranks=(1, 3), fars=(0.1, 0.01), fpirs=(0.2,))


def build_scores(values, probes, gallery, failed=(), **fields):
    is_failed = np.isin(np.arange(len(probes)), failed)
    names = (np.array(list(subjects), str) for subjects in (probes, gallery))
    return Scores(np.array(values, float), *names, is_failed, **{name: np.array(part) for name, part in fields.items()})


def get_verification_rate(scores, far):
    return None if (rate := scores.compute_verification_curves().get_hit_rate(far)) is None else rate[0]


def sample_scores(seed, subjects=30, probe_count=3, gap=1.5, decimals=1, unmated=0):
    """Return Gaussian scores, rounded so that many tie."""
    random = np.random.default_rng(seed)
    probes = np.repeat(range(subjects), probe_count)
    values = random.normal(size=(len(probes) + unmated, subjects))
    values[np.arange(len(probes)), probes] += gap
    values = values.round(decimals)
    unmated_fields = {
        "unmated_values": values[len(probes) :],
        "unmated": np.array([f"x{n}" for n in range(unmated)], str),
    }
    return build_scores(values[: len(probes)], probes, range(subjects), **unmated_fields)


def flatten_trials(scores):
    return (scores.probes[:, None] == scores.gallery).ravel(), scores.values.ravel()


def test_rates_match_worked_case_with_tie_failed_probe_and_missing_mate():
    values = [[9, 1, 2], [5, 5, 0], [7, 6, 3], [8, 0, 0], [4, 0, 0]]
    scores = build_scores(values, "abcaz", "abc", failed=[3])
    assert scores.ranks.tolist() == [1, 2, 3, np.inf, np.inf]
    assert scores.compute_cmc([1, 2, 3, 100]).tolist() == [0.2, 0.4, 0.6, 0.6]
    assert compute_fold_rates(scores, SETTINGS)["mrr"] == pytest.approx((1 + 1 / 2 + 1 / 3) / 5)
    # Nine impostor scores, from the top: 7, 6, 5, 4, 2. Accepting the mate at 5 accepts the impostor at 5.
    assert [get_verification_rate(scores, n / 9) for n in (1, 2, 3, 4)] == [0.2, 0.2, 0.4, 0.6]
    assert get_verification_rate(scores, 0.1) is None
    assert scores.compute_verification_curves().compute_eer() == pytest.approx(4 / 9)  # at 3: FRR 2/5, and FAR 4/9
    assert compute_fold_rates(scores, SETTINGS)["eer"] is None


def test_open_set_rates_match_worked_case():
    unmated_fields = {"unmated_values": [[8.0, 0], [0, 6], [1, 2], [0, 0]], "unmated": list("wxyz")}
    scores = build_scores([[9, 0], [0, 6], [7, 7], [5, 1]], "abba", "ab", **unmated_fields)
    # The mate at 6 ties with an unmated probe's maximum, and the one at 7 is not first.
    measured = compute_fold_rates(scores, ReportSettings(fpirs=(0.1, 0.25, 0.5)))
    assert [measured[f"fnir_at_fpir_{fpir}"] for fpir in (0.1, 0.25, 0.5)] == [None, 0.75, 0.25]


def test_constant_scores_give_zero_identification_rate():
    scores = build_scores(np.zeros((20, 20)), range(20), range(20))
    assert scores.compute_cmc([19]) == 0
    assert (
        get_verification_rate(scores, 0.5),
        get_verification_rate(scores, 1),
        compute_fold_rates(scores, SETTINGS)["eer"],
    ) == (0, 1, 1)


@pytest.mark.parametrize("seed", range(5))
def test_rates_match_scikit_learn(seed, monkeypatch):
    monkeypatch.setattr("hfr_core.evaluation.metrics.SCORE_BATCH_SIZE", 10**seed)
    exact, tied = sample_scores(seed, decimals=12), sample_scores(seed)
    expected = [top_k_accuracy_score(exact.probes.astype(int), exact.values, k=k) for k in (1, 5, 10)]
    np.testing.assert_allclose(exact.compute_cmc([1, 5, 10]), expected)
    fars, hits, _ = roc_curve(*flatten_trials(exact), drop_intermediate=False)
    crossing = brentq(lambda far: 1 - far - np.interp(far, fars, hits), 0, 1)
    assert compute_fold_rates(exact, SETTINGS)["eer"] == pytest.approx(crossing, abs=1e-6)
    fars, hits, _ = roc_curve(*flatten_trials(tied), drop_intermediate=False)
    for far in (0.001, 0.01, 0.1, 0.37):
        assert get_verification_rate(tied, far) == pytest.approx(hits[fars <= far][-1])
        assert np.mean(tied.genuine > tied.compute_threshold(far)) == pytest.approx(hits[fars <= far][-1])
    fars, rejects, _ = sklearn_det(*flatten_trials(tied))
    for far, reject in zip(*compute_det_curve([tied]), strict=True):
        assert reject == pytest.approx(np.min(rejects, where=fars <= far + 1e-12, initial=1))


@pytest.mark.parametrize("seed", range(3))
def test_open_set_rates_match_exhaustive_threshold_search(seed):
    scores = sample_scores(seed, gap=2.5, unmated=40)
    best, first = scores.unmated_values.max(axis=1), scores.ranks == 1
    allowed = [threshold for threshold in np.unique(scores.values) if np.mean(best >= threshold) <= 0.2]
    expected = min(1 - np.mean(first & (scores.genuine >= threshold)) for threshold in allowed)
    assert compute_fold_rates(scores, SETTINGS)["fnir_at_fpir_0.2"] == pytest.approx(expected)


def test_subject_weight_equals_repeating_its_probes():
    scores = sample_scores(0, unmated=30)
    weights = np.random.default_rng(0).integers(0, 3, len(scores.subjects))
    mated, unmated = (weights[np.searchsorted(scores.subjects, side)] for side in (scores.probes, scores.unmated))
    unmated_fields = {
        "unmated_values": scores.unmated_values.repeat(unmated, 0),
        "unmated": scores.unmated.repeat(unmated),
    }
    copied = build_scores(scores.values.repeat(mated, 0), scores.probes.repeat(mated), scores.gallery, **unmated_fields)
    weighted = {name: rate[0] for name, rate in scores.compute_rates(SETTINGS, weights[None] * 1.0).items()}
    assert weighted == pytest.approx(compute_fold_rates(copied, SETTINGS))


def test_intervals_are_binomial_in_subjects_regardless_of_repeated_probes_and_folds():
    scores = sample_scores(0, subjects=200, probe_count=1, gap=2.8, decimals=9)
    expected = binomtest(int((scores.ranks == 1).sum()), 200).proportion_ci(method="wilson")
    intervals = compute_intervals([scores], SETTINGS)
    assert intervals["rank_1"] == pytest.approx(list(expected), abs=0.012)
    repeated = build_scores(scores.values.repeat(4, 0), scores.probes.repeat(4), scores.gallery)
    for name, interval in compute_intervals([repeated] * 3, SETTINGS).items():
        assert interval == pytest.approx(intervals[name])


def test_intervals_are_exact_without_errors_and_absent_with_few_subjects():
    intervals = compute_intervals([sample_scores(0, subjects=40, gap=50)], SETTINGS)
    assert intervals["rank_1"] == pytest.approx(list(binomtest(40, 40).proportion_ci()))
    assert intervals["eer"] == pytest.approx(list(binomtest(0, 40).proportion_ci()))
    one_miss = [build_scores(np.eye(40)[[1, *range(1, 40)]], range(40), range(40)), *[sample_scores(0, 40, gap=50)] * 4]
    assert compute_intervals(one_miss, SETTINGS)["rank_1"][0] < intervals["rank_1"][0]
    assert compute_intervals([sample_scores(0, subjects=9)], SETTINGS) == {}


def test_paired_comparison_detects_gain_within_overlapping_intervals():
    worse, better = (sample_scores(0, subjects=200, probe_count=1, gap=gap, decimals=9) for gap in (2.5, 2.7))
    gained = int((better.ranks == 1).sum() - (worse.ranks == 1).sum())
    comparison = compare_paired([better], [worse], SETTINGS)
    assert compute_intervals([better], SETTINGS)["rank_1"][0] < compute_intervals([worse], SETTINGS)["rank_1"][1]
    assert 0 < comparison.intervals["rank_1"][0] < comparison.differences["rank_1"] == pytest.approx(gained / 200)
    assert dict(comparison.rank_1_sign_test) == {
        "better": gained,
        "worse": 0,
        "p": pytest.approx(binomtest(0, gained).pvalue),
    }
    self_comparison = compare_paired([worse], [worse], SETTINGS)
    unobserved_fraction = binomtest(0, 200).proportion_ci().high  # 200 subjects cannot prove two models equal
    assert (self_comparison.intervals["eer"], self_comparison.rank_1_sign_test.p) == (
        pytest.approx([-unobserved_fraction, unobserved_fraction]),
        1,
    )
    with pytest.raises(HfrError, match="other subjects in the probes of fold 1"):
        compare_paired([worse], [sample_scores(0)], SETTINGS)


def test_breakdown_shares_one_threshold_and_omits_rates_of_small_groups():
    plain = sample_scores(0, probe_count=2)
    groups = np.array(["a"] * 30 + ["b"] * 26 + ["c"] * 4)
    values = plain.values + (groups == "b")[:, None]  # leaves ranks alone, and raises false accepts
    scores = build_scores(values, plain.probes, plain.gallery, groups=[groups])
    breakdown = compute_breakdown([scores], ["site"], SETTINGS)["site"]
    is_impostor = scores.probes[:, None] != scores.gallery
    threshold = np.sort(values[is_impostor])[-175]  # a tenth of 1,740 impostor pairs may exceed it
    assert breakdown.thresholds == [threshold]
    for name, counts in breakdown.groups.items():
        is_member = groups == name
        assert counts.false_accepts == (values[is_member][is_impostor[is_member]] > threshold).sum()
        assert counts.false_rejects == (scores.genuine[is_member] <= threshold).sum()
    a, b, c = breakdown.groups.values()
    assert b.far > 3 * a.far
    assert (c.subjects, c.probes, c.impostor_pairs, c.rank_1, c.frr) == (2, 4, 116, None, None)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_scores_raise_error(bad):
    with pytest.raises(HfrError, match="not finite"):
        build_scores([[bad, 0]], "a", "ab")


def test_summary_has_mean_and_sample_deviation_of_measurable_rates():
    folds = [build_scores(np.eye(2), "ab", "ab"), build_scores([[1, 0], [1, 0]], "ab", "ab")]
    summary = summarize_folds(folds, ReportSettings(ranks=(1,)))
    assert summary.metrics == {"rank_1": 0.75, "mrr": 0.875}
    assert summary.deviations["rank_1"] == pytest.approx(0.5 / np.sqrt(2))

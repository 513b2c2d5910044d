"""The stable holdout, the gate of retraining, and recovery from interrupted runs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hfr_core import HfrError
from hfr_core.datasets.manifests import Sample, select_photos
from hfr_core.datasets.protocols import split_holdout, split_holdout_by_hash
from hfr_core.evaluation.gate import run_gate
from hfr_core.evaluation.scoring import score_matcher
from hfr_core.features.extraction import extract_features
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.schema import update_state
from hfr_core.gallery.releases import read_current_state
from hfr_core.imaging.sources import ImageSource
from hfr_core.matching.matcher import Matcher
from hfr_core.operations.history import RunHistory, record_run
from hfr_core.operations.retraining import cancel_interrupted_promotion
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.workspace import Workspace


def build_pairs(subjects, split=None):
    return [Sample(ImageSource(Path()), str(s), modality, split) for s in subjects for modality in ("photo", "sketch")]


def collect_test_subjects(fold):
    return {sample.subject for sample in fold.test}


@pytest.mark.parametrize("seed", range(3))
def test_stable_holdout_keeps_splits_as_data_grows(seed, settings):
    subjects = np.random.default_rng(seed).choice(10**6, 2000, replace=False)
    all_test_subjects = collect_test_subjects(split_holdout_by_hash(build_pairs(subjects), 0.25, ()))
    assert len(all_test_subjects) == pytest.approx(500, abs=60)
    for count in (10, 300):
        assert collect_test_subjects(
            split_holdout_by_hash(build_pairs(subjects[:count]), 0.25, ())
        ) == all_test_subjects & set(map(str, subjects[:count]))
    assert (
        len(all_test_subjects ^ collect_test_subjects(split_holdout(build_pairs(subjects), settings))) < 60
    )  # `hfr run` holds out much the same


def test_recorded_holdout_overrides_manifest_split():
    samples = build_pairs("ab", "train") + build_pairs("c", "test")
    assert collect_test_subjects(
        split_holdout_by_hash(samples, 0.9, {compute_content_hash("b"), compute_content_hash("gone")})
    ) == {
        "b",
        "c",
    }


@pytest.fixture(scope="module")
def weak_matcher(settings, faces):
    return Matcher.fit(settings.apply_overrides({"pca": 2}), faces)


def decide_gate(challenger, champion, samples, settings, **options):
    return run_gate(score_matcher(challenger, samples), champion, settings, **options)


def compute_mrr(matcher, samples):
    photos, probes = select_photos(samples), [sample for sample in samples if not sample.is_photo]
    scores = (
        matcher.embed_images([p.image for p in probes], "probe")
        @ matcher.embed_images([p.image for p in photos], "gallery").T
    )
    photo_subjects = np.array([photo.subject for photo in photos])
    better_subjects = [
        set(photo_subjects[row > row[photo_subjects == probe.subject].max()])
        for row, probe in zip(scores, probes, strict=True)
    ]
    return np.mean([1 / (1 + len(others)) for others in better_subjects])


def test_gate_passes_only_better_model(matcher, weak_matcher, fold, settings):
    better = decide_gate(matcher, weak_matcher, fold.test, settings)
    assert (better.passed, better.subjects) == (True, 12)
    assert [better.challenger["mrr"], better.champion["mrr"]] == pytest.approx(
        [compute_mrr(m, fold.test) for m in (matcher, weak_matcher)]
    )
    assert better.interval[0] < better.challenger["mrr"] - better.champion["mrr"] < better.interval[1]
    decisions = [
        decide_gate(weak_matcher, matcher, fold.test, settings),
        decide_gate(matcher, matcher, fold.test, settings),
        decide_gate(matcher, weak_matcher, fold.test, settings.apply_overrides({"least_gain": 0.9})),
    ]
    assert [(decision.passed, decision.reason.partition(" than")[0]) for decision in decisions] == [
        (False, "Worse"),
        (False, "No better"),
        (False, "Too little better"),
    ]
    assert not any("synthetic-" in decision.model_dump_json() for decision in decisions)


def test_gate_promotes_only_significant_lead_without_lost_rates(matcher, weak_matcher, faces, fold, settings):
    assert decide_gate(matcher, weak_matcher, fold.test, settings).is_promotable
    losing = decide_gate(matcher, weak_matcher, fold.test, settings, lost_rates={0.001})
    assert (losing.passed, losing.is_promotable, "rate(s) 0.001" in losing.reason) == (True, False, True)
    close = decide_gate(matcher, Matcher.fit(settings.apply_overrides({"pca": 10}), faces), fold.test, settings)
    assert (close.interval[0] < 0, close.passed, close.is_promotable) == (True, True, False)


def test_champion_with_erased_subject_loses_to_equal_but_not_to_worse_challenger(matcher, weak_matcher, fold, settings):
    equal, worse = (
        decide_gate(decision, matcher, fold.test, settings, has_erased=True) for decision in (matcher, weak_matcher)
    )
    assert [(decision.passed, decision.is_promotable) for decision in (equal, worse)] == [(True, True), (False, False)]


def test_gate_excludes_champion_training_subjects(matcher, fold, settings, store):
    seen, unseen = fold.test[:20], fold.test[20:]
    champion = Matcher.fit(settings, extract_features(fold.train + seen, settings, store))
    assert decide_gate(matcher, champion, fold.test, settings).reason.startswith("Only 8 held-out subject(s)")
    decision = decide_gate(matcher, champion, fold.test, settings.apply_overrides({"least_subjects": 8}))
    assert [decision.challenger["mrr"], decision.champion["mrr"]] == pytest.approx(
        [compute_mrr(m, unseen) for m in (matcher, champion)]
    )


def test_synthetic_challenger_cannot_replace_real_champion(matcher, weak_matcher, fold, settings):
    real = replace(weak_matcher, training=weak_matcher.training.model_copy(update={"synthetic": False}))
    assert not decide_gate(matcher, real, fold.test, settings).passed


@pytest.mark.parametrize(("next_release", "expected"), [("interrupted", None), ("unrelated", "unrelated")])
def test_retraining_cancels_only_promotion_of_interrupted_run(next_release, expected, gallery, matcher):
    database = gallery.database
    with pytest.raises(KeyboardInterrupt), record_run(database, "retrain") as history:
        history.runs[-1].release = "interrupted"
        raise KeyboardInterrupt
    with database.begin_write() as connection:
        update_state(connection, next=next_release)
    with record_run(database, "retrain") as history:
        assert cancel_interrupted_promotion(history) == matcher.id
    assert read_current_state(database).next == expected


def test_run_history_is_not_written_after_lock_loss(postgresql, tmp_path):
    workspace = Workspace(tmp_path, postgresql.create_database())
    with pytest.raises(HfrError, match="released its lock"), record_run(Database(workspace), "retrain"):
        postgresql.execute_sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory'")
        with record_run(Database(workspace), "run") as other:
            other.runs[-1].outcome = "live"
    assert [run.outcome for run in RunHistory.load(Database(workspace)).runs] == ["interrupted", "live"]

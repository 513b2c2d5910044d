"""Protocols, leakage checks and scoring, with real matchers."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from hfr_core import HfrError
from hfr_core.config.schema import ReportSettings
from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.datasets.protocols import (
    Fold,
    build_cross_validation_folds,
    build_protocol_folds,
    read_distractors,
    split_holdout,
)
from hfr_core.datasets.synthetic import synthesize_dataset
from hfr_core.evaluation.record import Conditions, EvaluationRecord
from hfr_core.evaluation.reporting.report import write_report
from hfr_core.evaluation.scoring import EvaluationCase, fit_folds, score_cases, score_validation_fold
from hfr_core.features.extraction import extract_features
from tests.support.images import encode_image, replace_content, replace_with_blank


def collect_subjects(samples):
    return {sample.subject for sample in samples}


def score_samples(matcher, samples, distractors=()):
    return score_cases([EvaluationCase("1", matcher, samples)], distractors)[0]


@pytest.fixture
def pairs(fold):
    """123 subjects without a split, as the paper has."""
    return [replace(fold.train[index], subject=str(number), split=None) for number in range(123) for index in (0, 2)]


def test_default_protocol_is_five_distinct_splits_of_48_and_75(pairs, settings):
    folds = build_protocol_folds(pairs, settings)
    assert [(len(collect_subjects(f.train)), len(collect_subjects(f.test))) for f in folds] == [(48, 75)] * 5
    assert not any(collect_subjects(f.train) & collect_subjects(f.test) for f in folds)
    assert len({frozenset(collect_subjects(f.test)) for f in folds}) == 5
    assert collect_subjects(build_protocol_folds(pairs[::-1], settings)[0].test) == collect_subjects(folds[0].test)
    assert len(collect_subjects(split_holdout(pairs, settings).test)) == 31


def test_unmated_probes_are_tested_in_every_random_split(pairs, settings):
    assert all("0" in collect_subjects(fold.test) for fold in build_protocol_folds(pairs[1:], settings))


def test_cross_validation_holds_each_subject_out_once(pairs):
    folds = build_cross_validation_folds(pairs, 3, seed=0)
    assert sorted(subject for f in folds for subject in collect_subjects(f.test)) == sorted(collect_subjects(pairs))
    assert not any(collect_subjects(f.train) & collect_subjects(f.test) for f in folds)
    with pytest.raises(HfrError, match="at least 6"):
        build_cross_validation_folds(pairs[:10], 3, seed=0)


def test_splits_file_is_applied_and_validated(pairs, settings, tmp_path):
    splits = tmp_path / "splits.csv"
    splits.write_text("fold,subject,split\na,1,train\na,2,test\nb,2,train\nb,3,test\n")
    folds = [
        (f.name, collect_subjects(f.train), collect_subjects(f.test))
        for f in build_protocol_folds(pairs, settings, splits)
    ]
    assert folds == [("a", {"1"}, {"2"}), ("b", {"2"}, {"3"})]
    splits.write_text("fold,subject,split\na,1,train\na,1,test\na,x,test\n")
    with pytest.raises(HfrError, match=r"(?s)row 3: subject '1' is on both sides.*row 4: .*no subject 'x'"):
        build_protocol_folds(pairs, settings, splits)
    splits.write_text("fold,subject,split,path\na,1,train,absent.png\n")
    with pytest.raises(HfrError, match=r"row 2: .*no image absent\.png"):
        build_protocol_folds(pairs, settings, splits)


def test_fitted_matcher_is_independent_of_test_images(fold, settings, store, matcher):
    swapped = Fold("swapped", fold.test, fold.train)
    (test, _), _ = fit_folds([fold, swapped], settings, store)
    np.testing.assert_array_equal(test.matcher.channels["bovw"].feature.words, matcher.channels["bovw"].feature.words)
    assert test.matcher.training == matcher.training
    for name, array in vars(matcher.channels["bovw"].scorer).items():
        np.testing.assert_array_equal(getattr(test.matcher.channels["bovw"].scorer, name), array)


def test_validation_from_store_equals_evaluation_from_files(fold, settings, store, faces, matcher):
    stored = score_validation_fold(settings, faces, extract_features(fold.test, settings, store))
    assert sorted(stored.ranks) == sorted(score_samples(matcher, fold.test).scores.ranks)


def test_true_labels_beat_chance_and_shuffled_labels_do_not(fold, settings, store, matcher):
    assert score_samples(matcher, fold.test).scores.compute_cmc([1]) > 0.5

    def shuffle_probe_labels(samples, random):
        probes = [sample for sample in samples if not sample.is_photo]
        labels = random.permutation([probe.subject for probe in probes]).tolist()
        return select_photos(samples) + [replace(p, subject=label) for p, label in zip(probes, labels, strict=True)]

    random = np.random.default_rng(0)
    folds = [
        Fold(str(n), shuffle_probe_labels(fold.train, random), shuffle_probe_labels(fold.test, random))
        for n in range(5)
    ]
    ranks = np.concatenate([outcome.scores.ranks for outcome in score_cases(fit_folds(folds, settings, store)[0])])
    assert ranks.mean() == pytest.approx(6.5, abs=0.8)  # uniform over 12, within three standard errors
    assert np.mean(ranks == 1) == pytest.approx(1 / 12, abs=0.06)


def test_leaked_subject_or_image_is_rejected(fold, matcher):
    with pytest.raises(HfrError, match=r"(?s)trained on these subjects.*synthetic-0000"):
        score_samples(matcher, fold.test + fold.train[:5])
    resaved = encode_image(Image.open(fold.train[0].image.path), "BMP")
    with pytest.raises(HfrError, match="identical to training images"):
        score_samples(matcher, [replace_content(fold.test[0], resaved), *fold.test[1:]])
    with pytest.raises(HfrError, match="identical to gallery photos"):
        score_samples(matcher, [*fold.test, replace(fold.test[0], modality="sketch")])
    with pytest.raises(HfrError, match="trained on these subjects"):
        score_samples(matcher, fold.test, fold.train[:1])
    with pytest.raises(HfrError, match="distractor cannot be a test subject"):
        score_samples(matcher, fold.test, [replace(fold.test[0])])


def test_failed_probes_and_mates_count_as_misses_in_report(fold, matcher, tmp_path):
    samples = [
        replace_with_blank(s) if index in (0, 1, 7) else s for index, s in enumerate(fold.test)
    ]  # two photos, and a sketch
    outcome = score_samples(matcher, [*samples, replace(fold.test[2], subject="no photo")])
    report = write_report(
        tmp_path, EvaluationRecord.from_outcomes([outcome], Conditions(report=ReportSettings(ranks=(100,))), {})
    ).model_dump(mode="json")
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert report["metrics"]["rank_100"] == pytest.approx(1 - 4 / 36)
    assert report["caption"] == "Synthetic faces: 36 probes and 1 without a mate, gallery of 11"
    assert (report["folds"][0]["failed_probes"], report["folds"][0]["unmated_probes"]) == (1, 1)
    assert [failure["row"] for failure in report["failures"]] == [samples[index].row for index in (0, 1, 7)]
    np.testing.assert_array_equal(np.load(tmp_path / "scores.npz")["1/values"], outcome.scores.values)


def test_distractors_enlarge_gallery_and_never_improve_rank(fold, matcher, tmp_path):
    others = synthesize_dataset(tmp_path, 10, seed=2)
    distractors = [replace(photo, subject=f"other-{photo.subject}") for photo in read_distractors([others])]
    assert [d.image.path for d in distractors] == [s.image.path for s in read_manifest(others)[::5]]
    with pytest.raises(HfrError, match="repeats ids"):
        read_distractors([others, others])
    before, after = (score_samples(matcher, fold.test, extra).scores for extra in ((), distractors))
    assert len(after.gallery) == 22
    assert (after.ranks >= before.ranks).all()
    np.testing.assert_allclose(after.values[:, 10:], before.values, rtol=1e-4, atol=1e-3)

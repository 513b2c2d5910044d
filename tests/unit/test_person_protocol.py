"""Galleries of one photo per subject, and mates other than the source, against brute force. No image file exists."""

import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_curve

from hfr_core import HfrError, evaluate_embeddings, evaluate_scores, load_report
from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.datasets.protocols import build_cross_validation_folds
from hfr_core.datasets.tables import InMemoryTable
from hfr_core.evaluation import trials
from hfr_core.evaluation.reporting.summary import SAME_PICTURE_WARNING
from hfr_core.evaluation.thresholds import compute_calibration

PHOTO_COUNTS = [1, 1, 1, 1, 1, 1, 2, 2, 2, 4, 5]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HFR_WORKSPACE", str(tmp_path / "workspace"))


def build_rows(photo_counts=PHOTO_COUNTS, modalities=("sketch",)):
    """Each photo has a probe of each modality, whose vector is much closer to it than to the other photos."""
    random, rows = np.random.default_rng(0), []
    for subject, photo_count in enumerate(photo_counts):
        identity = random.normal(size=16)
        for source in range(photo_count):
            picture = identity + 1.2 * random.normal(size=16)
            for modality in ("photo", *modalities):
                vector = picture + 0.3 * random.normal(size=16)
                rows.append((f"{modality}/{subject}-{source}.png", f"s{subject:02}", modality, str(source), vector))
    return pd.DataFrame(rows, columns=["path", "subject", "modality", "source", "vector"])


def read_samples(rows):
    return read_manifest(InMemoryTable(rows.drop(columns="vector")), missing_ok=True)


def evaluate_rows(rows, settings=None, **options):
    vectors, manifest = list(rows.vector), rows.drop(columns="vector")
    return evaluate_embeddings(vectors, manifest, settings, similarity="inner_product", **options)


def split_sides(rows):
    return [list(rows[mask].itertuples()) for mask in (rows.modality != "photo", rows.modality == "photo")]


def list_drawn_galleries(rows):
    photos = {photo.Index: photo for photo in split_sides(rows)[1]}
    return [[photos[p.row] for p in draw] for draw in trials.draw_galleries(select_photos(read_samples(rows)), 100)]


def list_trials(probes, galleries):
    """Return the genuine score and the impostor scores of each probe, in each gallery that lacks its source."""
    results = []
    for gallery, probe in itertools.product(galleries, probes):
        (mate,) = (photo for photo in gallery if photo.subject == probe.subject)
        if not hasattr(probe, "source") or probe.source != mate.source:
            impostors = [photo.vector @ probe.vector for photo in gallery if photo is not mate]
            results.append((mate.vector @ probe.vector, impostors))
    return results


def compute_ranks(results):
    return np.array([1 + sum(score >= genuine for score in impostors) for genuine, impostors in results])


def test_rates_equal_brute_force_on_the_same_draws():
    rows = build_rows()
    report, results = evaluate_rows(rows), list_trials(split_sides(rows)[0], list_drawn_galleries(rows))
    ranks, (genuine, impostors) = compute_ranks(results), map(np.ravel, zip(*results, strict=True))
    labels = np.r_[np.ones(len(genuine)), np.zeros(len(impostors))]
    fars, hit_rates, _ = roc_curve(labels, np.r_[genuine, impostors], drop_intermediate=False)
    expected = {"rank_1": np.mean(ranks == 1), "mrr": np.mean(1 / ranks), "vr_at_far_0.01": hit_rates[fars <= 0.01][-1]}
    assert {name: report.metrics[name] for name in expected} == pytest.approx(expected)
    assert "vr_at_far_0.001" not in report.metrics  # a draw has 100 impostor pairs
    assert report.caption == "15 probes, gallery of 11, 100 draws of one photo each; source photos excluded"
    assert (report.folds[0].excluded_probes, report.folds[0].unmated_probes, report.warnings) == (6, 0, [])


@pytest.mark.parametrize("has_source", [True, False])
def test_rates_approximate_the_mean_over_all_galleries(has_source):
    rows = build_rows() if has_source else build_rows().drop(columns="source")
    probes, photos = split_sides(rows)
    galleries = itertools.product(*(list(group) for _, group in itertools.groupby(photos, lambda p: p.subject)))
    expected = np.mean([np.mean(compute_ranks(list_trials(probes, [gallery])) == 1) for gallery in galleries])
    assert evaluate_rows(rows, {"one_photo": not has_source}).metrics["rank_1"] == pytest.approx(expected, abs=0.02)
    assert expected < 0.9 < evaluate_rows(rows.drop(columns="source", errors="ignore")).metrics["rank_1"]


def test_draws_are_balanced_and_independent_of_row_order():
    rows = build_rows()
    counts = Counter(photo.path for gallery in list_drawn_galleries(rows) for photo in gallery)
    assert list(map(counts.get, rows.path[rows.modality == "photo"])) == [
        100 // n for n in PHOTO_COUNTS for _ in range(n)
    ]
    assert evaluate_rows(rows[::-1]).metrics == pytest.approx(evaluate_rows(rows).metrics)


def test_large_test_has_fewer_draws_and_keeps_every_probe(monkeypatch):
    monkeypatch.setattr(trials, "MAX_DRAWN_SCORES", 1)
    assert evaluate_rows(build_rows()).caption.startswith("15 probes, gallery of 11, 2 draws")


def test_external_scores_equal_embeddings_with_unmated_probes():
    rows = build_rows([2] * 24)
    pairs = [(a.path, b.path, a.vector @ b.vector) for a, b in itertools.product(*split_sides(rows))]
    scores = pd.DataFrame(pairs, columns=["probe", "gallery", "score"])
    report = evaluate_scores(scores, rows.drop(columns="vector"), unmated=0.5)
    assert report.metrics == pytest.approx(evaluate_rows(rows, unmated=0.5).metrics)
    assert report.caption.startswith("24 probes and 24 without a mate, gallery of 12")
    assert ("fnir_at_fpir_0.1" in report.metrics, "fnir_at_fpir_0.01" in report.metrics) == (True, False)


def test_failed_probe_and_failed_only_valid_mate_are_misses():
    rows = build_rows([2, 2, 2])
    rows["vector"] = [row.vector * (row.path not in ("sketch/0-0.png", "photo/1-0.png")) for row in rows.itertuples()]
    # In 100 draws: 50 hits and 50 misses for subject 0, 100 of each for subject 1, and 100 hits for subject 2.
    assert evaluate_rows(rows, {"ranks": [3]}).metrics["rank_3"] == 250 / 400


@pytest.mark.parametrize("dropped_columns", [[], ["source"]])
def test_one_photo_per_subject_is_reported_as_same_picture(dropped_columns):
    report = evaluate_rows(build_rows([1] * 5).drop(columns=dropped_columns))
    assert report.caption == "5 probes, gallery of 5; may be same-picture accuracy"
    assert (report.metrics["rank_1"], report.same_picture, report.warnings) == (1, True, [SAME_PICTURE_WARNING])


def test_each_modality_has_the_rates_of_a_separate_test():
    rows = build_rows(modalities=("sketch", "nir"))
    results = evaluate_rows(rows).modalities
    for modality in ("sketch", "nir"):
        expected = evaluate_rows(rows[rows.modality.isin(["photo", modality])])
        assert (results[modality].probes, expected.modalities) == (15, {})
        assert results[modality].metrics == pytest.approx(expected.metrics)


def test_photo_probes_are_matched_to_other_photos():
    rows = build_rows()
    expected = np.mean(1 / compute_ranks(list_trials(split_sides(rows)[1], list_drawn_galleries(rows))))
    assert evaluate_rows(rows, photo_probes=True).metrics["mrr"] == pytest.approx(expected)
    assert evaluate_rows(rows.drop(columns="source"), photo_probes=True).folds[0].excluded_probes == 6
    with pytest.raises(HfrError, match="needs a test subject with two photos"):
        evaluate_rows(build_rows([1, 1]), photo_probes=True)


def test_calibration_counts_the_pairs_of_one_draw():
    rows = build_rows([1] * 20 + [2] * 12)
    record = evaluate_rows(rows).record
    record.folds[0].matcher = "id"
    calibration = compute_calibration(record, "id")
    assert (calibration.subjects, calibration.impostor_pairs) == (32, 12 * 31)
    (threshold,) = calibration.thresholds
    results = list_trials(split_sides(rows)[0], list_drawn_galleries(rows))
    genuine, impostors = map(np.ravel, zip(*results, strict=True))
    assert np.mean(impostors > threshold.score + 1e-9) <= 0.01 < np.mean(impostors > threshold.score - 1e-9)
    assert threshold.false_non_match_rate == pytest.approx(np.mean(genuine <= threshold.score))


def test_comparison_needs_the_same_draws():
    rows = build_rows().drop(columns="source")
    with pytest.raises(HfrError, match=r"100 gallery draw\(s\) against 1"):
        evaluate_rows(rows, {"one_photo": True}, against=evaluate_rows(rows))


def test_saved_report_keeps_draws_and_exclusions(tmp_path):
    report = evaluate_rows(build_rows(modalities=("sketch", "<b>nir")), out=tmp_path / "report", by="modality")
    assert load_report(tmp_path / "report").model_dump(exclude={"files"}) == report.model_dump(exclude={"files"})
    page = (tmp_path / "report/report.html").read_text()
    assert ("12 probe(s) are excluded" in page, "Each probe modality" in page, "<b>" in page) == (True, True, False)


def test_validation_folds_share_the_subjects_with_valid_mates():
    folds = build_cross_validation_folds(read_samples(build_rows([2] * 3 + [1] * 27)), 3, 0)
    assert [len(select_photos(fold.test)) for fold in folds] == [11] * 3

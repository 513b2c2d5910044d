"""Sweeps, the gate, model cards and training, on a manifest with a `source` column."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from hfr_core import evaluate_matcher, train_matcher
from hfr_core.evaluation.gate import run_gate
from hfr_core.evaluation.model_selection import build_validation_folds, run_trial
from hfr_core.evaluation.reporting.model_card import render_card
from hfr_core.evaluation.scoring import score_matcher
from hfr_core.features.extraction import compute_dataset_hash, extract_features
from hfr_core.matching import fusion
from hfr_core.matching.channels import fit_channel_weights
from hfr_core.matching.fusion import fit_fusion_weights
from hfr_core.training.trainer import LOCAL_TRAINER


@pytest.fixture
def rows(manifest):
    """Every probe's source is the first photo of its subject."""
    frame = pd.read_csv(manifest)
    frame["path"] = [str(manifest.parent / path) for path in frame.path]
    return frame.assign(source=(frame.modality == "photo") * frame.groupby(["subject", "modality"]).cumcount())


def add_sources(samples):
    """Make each subject's first photo the source of its probes."""
    first_photos = {sample.subject: sample for sample in reversed(samples) if sample.is_photo}
    return [
        sample
        if sample.is_photo and sample is not first_photos[sample.subject]
        else replace(sample, attributes=sample.attributes | {"source": "first"})
        for sample in samples
    ]


def test_sources_change_the_hashes_and_exclude_mates_in_sweeps(fold, settings, store, faces):
    samples = add_sources(fold.train)
    sourced = extract_features(samples, settings, store)
    assert sourced.fingerprint != faces.fingerprint
    assert compute_dataset_hash(samples, settings.faces) != compute_dataset_hash(fold.train, settings.faces)
    assert run_trial({}, settings, build_validation_folds(sourced, settings)[:1]).caption.endswith("photos excluded")


def test_weights_are_fitted_on_mates_other_than_the_source(fold, settings, store, faces, monkeypatch):
    def record_scores(scores, mates):
        mate_scores.append(scores[0, np.arange(len(mates)), mates])
        return fit_fusion_weights(scores, mates)

    mate_scores, fitted = [], settings.apply_overrides({"weight": "fitted"})
    monkeypatch.setattr(fusion, "fit_fusion_weights", record_scores)
    for training_faces in (faces, extract_features(add_sources(fold.train), settings, store)):
        fit_channel_weights(fitted, training_faces, LOCAL_TRAINER)
    differences = mate_scores[0] - mate_scores[1]  # the better of two photos, minus the one that is not the source
    assert differences.min() == pytest.approx(0, abs=1e-3) and differences.max() > 0.01


def test_gate_counts_only_subjects_with_valid_mates(fold, settings, matcher):
    samples, subjects = add_sources(fold.test), sorted({sample.subject for sample in fold.test})
    decision = run_gate(score_matcher(matcher, samples), matcher, settings)
    assert (decision.challenger == decision.champion, "source photos excluded" in decision.reason) == (True, True)
    samples = [sample for sample in samples if sample.source or sample.subject in subjects[:9]]
    assert run_gate(score_matcher(matcher, samples), matcher, settings).reason.startswith("Only 9 held-out")


def test_card_states_the_mates_and_each_modality(matcher, rows, tmp_path):
    card = render_card(matcher, report=evaluate_matcher(matcher, rows, workspace=tmp_path))
    assert ("source photos excluded" in card, "same-picture" in card) == (True, False)
    assert "|  | nir | sketch |\n| --- | ---: | ---: |\n| Probes | 12 | 24 |" in card
    one_photo = rows[rows.source == 0].drop(columns="source")
    assert "may be same-picture" in render_card(
        matcher, report=evaluate_matcher(matcher, one_photo, workspace=tmp_path)
    )


def test_source_that_names_no_photo_is_ignored(matcher, rows, tmp_path):
    rows = rows[rows.source == 0]
    rows = rows.assign(source=rows.modality.map({"sketch": "artist", "nir": "camera"}))
    assert evaluate_matcher(matcher, rows, workspace=tmp_path).caption.endswith("12; may be same-picture accuracy")


def test_trained_model_takes_photo_probes_and_one_photo(matcher, rows, tmp_path):
    rows = rows.drop(columns="source")
    report = evaluate_matcher(matcher, rows, photo_probes=True, faces=True, workspace=tmp_path)
    assert "24 probes, gallery of 12, 100 draws" in report.caption
    assert evaluate_matcher(matcher, rows, {"one_photo": True}, workspace=tmp_path).folds[0].draws == 100


def test_training_logs_skipped_images(rows, settings, tmp_path, caplog):
    (tmp_path / "text.png").write_text("not an image")
    rows = rows[:25].assign(split="train")
    rows.loc[0, "path"] = str(tmp_path / "text.png")
    assert len(train_matcher(rows, settings=settings, workspace=tmp_path).training.images) == 24
    assert f"row 0, {tmp_path}/text.png: not a JPEG" in caplog.text

"""Presets, overrides and key resolution."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hfr_core import HfrError
from hfr_core.config.overrides import load_preset_settings, load_settings
from hfr_core.config.presets import PRESET_NAMES
from hfr_core.evaluation.model_selection import build_search_space
from hfr_core.storage.hashing import compute_content_hash
from tests.support.paths import ROOT


def test_bovw_preset_matches_the_paper():
    channel = load_settings("bovw").channels["bovw"]
    phow = channel.feature.phow
    assert (phow.sizes, phow.step, phow.magnification) == ((4, 6, 8, 10), 3, 6)
    assert (channel.feature.words, channel.feature.layout, channel.feature.square_root) == (600, "scales", False)
    assert (channel.scorer.pca, channel.scorer.kind) == (20, "lda")


@pytest.mark.parametrize("assignment", ["pca=250", "sweep.space={ridge: [0.2, 0.8]}"])
def test_key_of_several_default_channels_names_them_and_the_preset_dense(assignment):
    with pytest.raises(HfrError, match=r'channels.sface.scorer.*channels.dlib.scorer.*`preset="dense"`'):
        load_settings(assignments=[assignment])


def test_params_files_equal_their_presets():
    assert load_settings("person", [ROOT / "params.yaml"]) == load_settings()
    assert load_settings("dense", [ROOT / "params-dense.yaml"]) == load_settings("dense")
    assert load_settings("bovw", [ROOT / "params-bovw.yaml"]) == load_settings("bovw")


def test_compared_presets_share_folds_and_apply_only_their_own_keys():
    candidates = load_preset_settings(["dense", "bovw", "dvg"], (), ["words=50", "layout=spatial", "seed=3"])
    assert {(settings.sweep.folds, settings.sweep.folds_used, settings.seed) for settings in candidates.values()} == {
        (3, None, 3)
    }
    assert candidates["dense"] == load_settings("dense", (), ["words=50", "seed=3"])
    assert candidates["bovw"].channels["bovw"].feature.layout == "spatial"
    with pytest.raises(HfrError, match='belongs to `preset="bovw"`'):
        load_preset_settings(["dense", "fusion"], (), ["layout=spatial"])


@pytest.mark.parametrize("assignment", ["words=50", "channels.dense.scorer.kind=lda", "sweep.space={words: [8, 16]}"])
def test_key_of_another_preset_names_that_preset(assignment):
    with pytest.raises(HfrError, match='`preset="dense"`'):
        load_settings("dvg", assignments=[assignment])


def test_params_dvg_file_equals_both_dvg_presets():
    for preset in ("dvg", "dvg-small"):
        assert load_settings(preset, [ROOT / "params-dvg.yaml"]) == load_settings(preset)


def test_release_0_1_0_short_keys_still_resolve():
    short_keys = (
        "seed cropped skip_failed splits train_share holdout ranks fars trials folds space sizes step magnification"
    )
    short_keys += " window contrast backend words samples layout square_root scorer.kind pca ridge weight"
    assert len({load_settings("bovw").resolve_key(key) for key in short_keys.split()}) == 25


@pytest.mark.parametrize("preset", PRESET_NAMES)
def test_default_and_explicit_value_have_the_same_hash(preset):
    assert compute_content_hash(load_settings(preset).model_dump()) == compute_content_hash(
        load_settings(preset, (), ["seed=0"]).model_dump()
    )


def test_assignments_override_files_and_files_override_the_preset(tmp_path):
    (tmp_path / "p.yaml").write_text("seed: 4\nchannels: {bovw: {feature: {words: 50}}}\nscorer.pca: 7\n")
    flat = load_settings("bovw", [tmp_path / "p.yaml"], ["words=9", "ridge=1e-2"]).flatten()
    assert (flat["seed"], flat["channels.bovw.feature.words"]) == (4, 9)
    assert (flat["channels.bovw.scorer.pca"], flat["channels.bovw.scorer.ridge"]) == (7, 0.01)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("wrods=3", "nearest is 'channels.bovw.feature.words'"),
        ("sweep.trails=3", "nearest is 'sweep.trials'"),
        ("scorer=kissme", "nearest is 'channels.bovw.scorer.kind'"),
        ("kind=lda", "could be"),
        ("scorer.kind=ldaa", "no scorer kind 'ldaa'. Choose from: cosine, joint_bayesian, kissme, lda, whitened"),
        ("feature.kind=base", "no feature kind 'base'. Choose from: adapted, bovw, dense, frozen"),
        ("feature.kind=[1]", "no feature kind"),
        ("words=0", "channels.bovw.feature.words = 0: .*greater than"),
        ("ridge=.nan", "finite"),
        ("layout=grid", "'scales' or 'spatial'"),
        ("words", "key=value"),
        ("sizes=[4,", "not valid YAML"),
    ],
)
def test_invalid_setting_error_names_the_cause(assignment, message):
    with pytest.raises(HfrError, match=message):
        load_settings("bovw", assignments=[assignment])


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("[\n " * 1000 + "]" * 1000, "more than 16 levels"),
        ("{a: " * 100 + "1" + "}" * 100, "more than 16 levels"),
        ("&a {b: *a}", "circular alias"),
        ("{space: {pca: &a [*a]}}", "circular alias"),
        ("[&a0 [0]" + "".join(f", &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)) + "]", "100,000 values"),
        ("2020-13-45", "not valid YAML"),
        ("!!bool maybe", "not valid YAML"),
        ("!!timestamp never", "not valid YAML"),
    ],
    ids=["deep list", "deep mapping", "circular mapping", "circular list", "alias expansion", "date", "bool", "time"],
)
def test_pathological_yaml_is_rejected_with_its_origin(document, message, tmp_path):
    (tmp_path / "p.yaml").write_text(f"sweep: {document}")
    with pytest.raises(HfrError, match=rf"p\.yaml .*{message}"):
        load_settings(files=[tmp_path / "p.yaml"])
    with pytest.raises(HfrError, match=f"^The value of the setting 'sweep' .*{message}"):
        load_settings(assignments=[f"sweep={document}"])


def test_user_search_space_is_not_extended_and_lists_the_current_value_first():
    settings = load_settings("bovw", assignments=["words=77", "sweep.space={words: [300, 77], pca: [40, 30, 40]}"])
    assert build_search_space(settings) == {"words": [77, 300], "pca": [40, 30]}
    assert build_search_space(load_settings("dense", [ROOT / "params-dense.yaml"], ["words=300"]))["words"] == [
        100,
        200,
    ]


def test_preset_search_space_starts_from_the_current_values():
    candidates = load_preset_settings(["dense", "bovw"], (), ["words=300"])
    assert build_search_space(candidates["dense"]) == {
        "words": [300, 100, 200],
        "pca": [1000, 700],
        "ridge": [0.4, 0.2, 0.8],
    }
    assert build_search_space(candidates["bovw"])["words"] == [300, 600, 1000]


@pytest.mark.parametrize("space", ["{}", "{step: [2]}", "{seed: [1]}", "{pca: [0]}", "{pcb: [1]}"])
def test_invalid_search_space_is_rejected(space):
    with pytest.raises(HfrError):
        build_search_space(load_settings("bovw", assignments=[f"sweep.space={space}"]))


def test_override_mapping_is_applied_last_and_accepts_numpy_values_and_paths():
    overrides = {
        "file": Path("m.onnx"),
        "scorer": {"pca": np.int64(3)},
        "space": {"pca": np.arange(1, 3)},
        "mean": (1, 2, 3),
    }
    expected = load_settings("onnx", (), ["file=m.onnx", "pca=3", "space={pca: [1, 2]}", "mean=[1, 2, 3]"])
    assert load_settings("onnx", (), ["pca=9"], overrides) == expected


def test_feature_kind_change_resets_the_section_and_drops_its_swept_keys():
    settings = load_settings("dense", overrides={"feature": {"layout": "spatial", "kind": "bovw"}})
    assert settings.channels["dense"].feature == load_settings("bovw", (), ["layout=spatial"]).channels["bovw"].feature
    assert list(load_settings("dense", (), ["feature.kind=onnx"]).sweep.space) == ["pca", "ridge"]
    assert load_settings("dense", (), ["words=9"], {"feature.kind": "dense"}).channels["dense"].feature.words == 9


def test_scorer_kind_change_keeps_the_shared_settings():
    scorer = load_settings("dense", (), ["scorer.kind=kissme"]).channels["dense"].scorer
    assert scorer.model_dump(exclude_none=True) == {"kind": "kissme", "pca": 1000, "ridge": 0.4, "least_images": 1800}


def test_preset_names_import_without_pydantic_or_numpy():
    script = "import sys, hfr_core.config.presets; assert not {'pydantic', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)

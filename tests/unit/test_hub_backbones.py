"""timm and transformers models as backbones, built with random weights in a local directory."""

import json

import numpy as np
import pytest
import torch

from hfr_core import HfrError
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import ARCFACE_PORTRAIT
from hfr_core.evaluation.reporting.model_card import render_card
from hfr_core.features.extraction import extract_features
from hfr_core.matching.matcher import Matcher
from hfr_core.networks.initial_weights import BackboneSource
from hfr_core.networks.serving.export import export_onnx
from hfr_core.networks.serving.runtime import OnnxNetwork

MEAN, DEVIATION = [0.1, 0.4, 0.7], [0.2, 0.3, 0.5]
COLOR = np.array([200, 90, 30], np.uint8)  # resizing leaves a uniform crop unchanged
CROP = np.tile(COLOR, (112, 112, 1))
PIXELS = torch.tensor((COLOR / 255 - MEAN) / DEVIATION, dtype=torch.float32).view(1, 3, 1, 1).repeat(1, 1, 32, 32)


@pytest.fixture(scope="module")
def timm_model(tmp_path_factory):
    """The directory of a ResNet, and its embedding of CROP."""
    import timm

    directory = tmp_path_factory.mktemp("timm")
    config = {"input_size": (3, 32, 32), "mean": MEAN, "std": DEVIATION}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=config).eval()
    timm.models._hub.save_for_hf(model, directory, safe_serialization=True)
    (directory / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    return directory, model.forward_head(model.forward_features(PIXELS), pre_logits=True).detach()


@pytest.fixture(scope="module")
def transformers_model(tmp_path_factory):
    """The directory of a ViT classifier, which has no pooler, and its class token for CROP."""
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    directory = tmp_path_factory.mktemp("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = ViTForImageClassification(ViTConfig(image_size=32, patch_size=8, **sizes)).eval()
    model.save_pretrained(directory)
    ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=MEAN, image_std=DEVIATION).save_pretrained(directory)
    return directory, model.vit(PIXELS).last_hidden_state[:, 0].detach()


@pytest.mark.parametrize("fixture", ["timm_model", "transformers_model"])
def test_exported_backbone_matches_its_library(fixture, request):
    directory, expected = request.getfixturevalue(fixture)
    backbone = BackboneSource(str(directory), None, 0).load().train()
    np.testing.assert_allclose(OnnxNetwork(export_onnx(backbone, 112)).embed([CROP]), expected, atol=1e-4)
    assert not any(module.training for module in backbone.modules())
    expected_maps = backbone(torch.tensor(CROP).permute(2, 0, 1)[None] / 255, maps=True).detach()
    maps = OnnxNetwork(export_onnx(backbone, 112, maps=True)).embed([CROP])
    np.testing.assert_allclose(maps, expected_maps, atol=1e-4)


def test_fine_tuned_model_inherits_the_non_commercial_license(timm_model, fold, store, caplog):
    overrides = {"backbone": timm_model[0], "int8": False, "tuning.steps": 2, "real": 2}
    settings = load_settings("sface").apply_overrides(overrides)
    faces = extract_features(fold.train, settings, store)
    tuned, frozen = (Matcher.fit(settings.apply_overrides({"tuning.steps": steps}), faces) for steps in (2, 0))
    assert "cc-by-nc-4.0, which the trained model inherits" in caplog.text
    assert "cc-by-nc-4.0" in render_card(tuned).replace("\\", "")
    portraits = [faces.entries[ARCFACE_PORTRAIT][0].read_array()]
    assert not np.allclose(*(matcher.channels["embedding"].feature.embed(portraits) for matcher in (tuned, frozen)))


def test_pickled_weights_are_rejected(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "test_resnet"}))
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(HfrError, match=r"has no model\.safetensors"):
        BackboneSource(str(tmp_path), None, 0).load()


def test_custom_code_is_not_run(tmp_path):
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoImageProcessor"), "custom.Custom")
    for name in ("config.json", "preprocessor_config.json"):
        (tmp_path / name).write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    with pytest.raises(HfrError, match="custom code"):
        BackboneSource(str(tmp_path), None, 0).load()
    assert not (tmp_path / "executed").exists()


def test_repository_that_cannot_be_downloaded_leaves_no_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HFR_MODELS", str(tmp_path))
    with pytest.raises(HfrError, match="could not be downloaded"):  # the tests set HF_HUB_OFFLINE
        BackboneSource("owner/name", None, 0).describe_origin()
    assert list((tmp_path / "owner").iterdir()) == []

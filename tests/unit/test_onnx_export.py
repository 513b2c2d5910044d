"""Exported networks against their torch modules, in float and int8, and matchers that serve without torch."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from hfr_core import HfrError, load_matcher
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import ARCFACE_PORTRAIT, DEFAULT_PORTRAIT
from hfr_core.features.extraction import extract_features
from hfr_core.features.network import NetworkFeature
from hfr_core.matching.matcher import Matcher
from hfr_core.networks.backbones import load_backbone
from hfr_core.networks.initial_weights import BackboneSource
from hfr_core.networks.serving.export import export_onnx
from hfr_core.networks.serving.runtime import OnnxNetwork
from hfr_core.networks.weights import export_weights


def create_crops(count, size):
    images = np.random.default_rng(0).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
    return np.stack([cv2.resize(image, (size, size)) for image in images])


@torch.no_grad()
def embed_with_torch(module, crops, **options):
    return module(torch.tensor(crops).permute(0, 3, 1, 2) / 255, **options).numpy()


def compute_min_cosine(actual, expected):
    return torch.cosine_similarity(torch.tensor(actual), torch.tensor(expected)).min()


@pytest.mark.parametrize(
    ("name", "maps"), [("dlib", False), ("dlib", True), ("lightcnn9", False), ("sface", True), ("edgeface_s", False)]
)
def test_exported_backbone_matches_torch_on_the_center_of_a_portrait(name, maps):
    backbone = load_backbone(name, None)
    portraits = create_crops(2, backbone.crop_size + 16)
    network = OnnxNetwork(export_onnx(backbone, backbone.crop_size, maps=maps))
    expected = embed_with_torch(backbone, portraits[:, 8:-8, 8:-8], maps=maps)
    np.testing.assert_allclose(network.embed(portraits), expected, atol=1e-4 * abs(expected).max())


class MixedNetwork(nn.Module):
    """Every quantized operator, with PReLU slopes below 0 and above 1, and channels of very different scales."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.PReLU(8), nn.Conv2d(8, 8, 3, groups=8), nn.PReLU(8))
        self.reduction = nn.Sequential(nn.Conv2d(8, 16, 1, groups=2), nn.ReLU(), nn.MaxPool2d(2))
        self.residual, self.head = nn.Conv2d(16, 16, 3, padding=1), nn.Linear(16 * 6 * 6, 32)
        self.stem[0].weight.data *= torch.logspace(-1, 1, 8).view(-1, 1, 1, 1)
        self.stem[1].weight.data, self.stem[3].weight.data = torch.linspace(-0.8, 3, 8), torch.linspace(2, -1, 8)

    def forward(self, images):
        x = self.reduction(self.stem(images - 0.5))
        return self.head((x + self.residual(x)).relu().flatten(1))


def test_int8_network_matches_float_and_is_reproducible():
    module, crops = MixedNetwork(), create_crops(40, 16)
    graph = export_onnx(module, 16, crops[:32])
    assert graph == export_onnx(MixedNetwork(), 16, crops[:32])
    actual, expected = OnnxNetwork(graph).embed(crops[32:]), embed_with_torch(module, crops[32:])
    assert compute_min_cosine(actual - expected.mean(0), expected - expected.mean(0)) > 0.99


def test_int8_convolution_does_not_saturate_on_maximal_products():
    module = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 8, 1), nn.Flatten())
    for parameter in module.parameters():
        nn.init.ones_(parameter)
    crops = np.full((1, 4, 4, 3), 255, np.uint8)
    np.testing.assert_allclose(OnnxNetwork(export_onnx(module, 4, crops)).embed(crops), 32 * 4 + 1, rtol=0.01)


def test_int8_warns_if_it_changes_the_vectors(caplog):
    module = nn.Sequential(nn.Conv2d(3, 2, 1, bias=False), nn.Flatten(), nn.Linear(32, 16, bias=False))
    module[0].weight.data = torch.tensor([1e4, 1.0]).view(2, 1, 1, 1).repeat(1, 3, 1, 1)
    module[2].weight.data[:, :16] = 0  # the output depends on a channel that is smaller than one quantization step
    export_onnx(module, 4, create_crops(4, 4))
    assert "Set int8=false" in caplog.text


def test_opened_network_is_picklable():
    network, crops = OnnxNetwork(export_onnx(MixedNetwork(), 16)), create_crops(2, 16)
    expected = network.embed(crops)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(network)).embed(crops), expected)


@pytest.fixture(scope="module")
def faces(fold, store):
    settings = load_settings("sface")
    subjects = sorted({sample.subject for sample in fold.train})[:3]
    return extract_features([sample for sample in fold.train if sample.subject in subjects], settings, store)


@pytest.fixture(scope="module")
def sface_matcher(pretrained_models, faces):
    return Matcher.fit(load_settings("sface"), faces)


def test_int8_sface_matches_float(sface_matcher, faces):
    portraits = np.stack([entry.read_array() for entry in faces.entries[ARCFACE_PORTRAIT]])
    expected = embed_with_torch(BackboneSource("sface", None, 0).load(), portraits[:, 8:-8, 8:-8])
    assert compute_min_cosine(sface_matcher.channels["embedding"].feature.embed(portraits), expected) > 0.98


def test_second_fit_reads_the_cached_graph(sface_matcher, faces):
    def list_graphs():
        return {path: path.stat().st_mtime_ns for path in (faces.store.directory / "graphs").glob("*.parquet")}

    cached = list_graphs()
    assert Matcher.fit(load_settings("sface"), faces).id == sface_matcher.id
    assert list_graphs() == cached != {}


def test_saved_matcher_embeds_without_training_packages(sface_matcher, fold, tmp_path):
    sface_matcher.save(tmp_path)
    assert json.loads((tmp_path / "matcher.json").read_text())["format"] == 2
    script = (
        "import json, sys, hfr_core;"
        "templates = hfr_core.load_matcher(sys.argv[1]).embed_images(sys.argv[2], 'probe', cropped=True);"
        "print(json.dumps([templates.tolist(), sorted({'torch', 'onnx', 'timm', 'transformers'} & set(sys.modules))]))"
    )
    path = fold.test[0].image.path
    templates, imported = json.loads(subprocess.check_output([sys.executable, "-c", script, tmp_path, path]))
    assert imported == []
    np.testing.assert_allclose(templates, sface_matcher.embed_images(path, "probe", cropped=True), atol=1e-6)


def test_matcher_with_torch_weights_keeps_format_1_and_its_templates(fold, store, tmp_path):
    settings = load_settings("dvg-small").apply_overrides({"weights": "random", "tuning.steps": 0})
    faces = extract_features(fold.train, settings, store)
    matcher = Matcher.fit(settings, faces)
    feature = NetworkFeature(settings.networks[0], export_weights(load_backbone("dlib", None, settings.seed)))
    replace(matcher, channels={"network": replace(matcher.channels["network"], feature=feature)}).save(tmp_path)
    assert json.loads((tmp_path / "matcher.json").read_text())["format"] == 1
    portraits = [faces.entries[DEFAULT_PORTRAIT][0].read_array()]
    actual, expected = (m.channels["network"].feature.embed(portraits) for m in (load_matcher(tmp_path), matcher))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backbone": "sfaces"}, "edgeface_base, a hub repository"),
        ({"realign": 3}, "realign must be 0"),
        ({"backbone": "owner/name", "weights": "random"}, "weights must be empty"),
    ],
)
def test_invalid_network_settings_are_rejected(overrides, message):
    with pytest.raises(HfrError, match=message):
        load_settings("sface").apply_overrides(overrides)

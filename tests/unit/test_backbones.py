"""Backbones: published architectures, weight files, and ONNX models."""

import os
import pickle
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch.nn.functional import avg_pool2d, conv2d, linear, max_pool2d

from hfr_core import HfrError, load_matcher
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import FaceSettings, PortraitSettings
from hfr_core.features.extraction import extract_features
from hfr_core.features.onnx import OnnxFeature, OnnxSettings
from hfr_core.imaging.faces import extract_face
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.validation import validate_training_data
from hfr_core.networks.backbones import load_backbone
from hfr_core.storage.pretrained import YUNET

PARAMETER_COUNTS = {"lightcnn9": 5_480_864, "lightcnn29": 12_573_280, "lightcnn29v2": 10_475_872}
STAGES = [(48, 96, True), (96, 192, True), (192, 128, False), (128, 128, True)]


def build_reference_lightcnn(name, gray):
    """Return a random checkpoint with the published keys, and its output for `gray`, computed layer by layer."""
    state, generator = {}, torch.Generator().manual_seed(0)

    def apply_layer(key, x, out_channels, kernel_size=0):
        shape = (out_channels, x.shape[1], kernel_size, kernel_size) if kernel_size else (out_channels, x.shape[1])
        weight = state[f"module.{key}.weight"] = torch.randn(shape, generator=generator) / np.prod(shape[1:]) ** 0.5
        bias = state[f"module.{key}.bias"] = torch.randn(out_channels, generator=generator) / 10
        return conv2d(x, weight, bias, padding=kernel_size // 2) if kernel_size else linear(x, weight, bias)

    def apply_mfm(key, x, out_channels, kernel_size=0):
        return torch.max(*apply_layer(f"{key}.filter", x, 2 * out_channels, kernel_size).split(out_channels, 1))

    def apply_pooling(x):
        return max_pool2d(x, 2, ceil_mode=True) + (avg_pool2d(x, 2) if name.endswith("v2") else 0)

    is_lightcnn9 = name == "lightcnn9"
    x = apply_pooling(apply_mfm("features.0" if is_lightcnn9 else "conv1", gray, 48, 5))
    for stage, (in_channels, out_channels, has_pooling) in enumerate(STAGES, start=1):
        for block in range(0 if is_lightcnn9 else stage):
            key = f"block{stage}.{block}"
            x = x + apply_mfm(f"{key}.conv2", apply_mfm(f"{key}.conv1", x, in_channels, 3), in_channels, 3)
        key = f"features.{(2, 4, 6, 7)[stage - 1]}" if is_lightcnn9 else f"group{stage}"
        x = apply_mfm(f"{key}.conv", apply_mfm(f"{key}.conv_a", x, in_channels, 1), out_channels, 3)
        x = apply_pooling(x) if has_pooling else x
    x = (
        apply_layer("fc", x.flatten(1), 256)
        if name.endswith("v2")
        else apply_mfm("fc1" if is_lightcnn9 else "fc", x.flatten(1), 256)
    )
    apply_layer("fc2", x, 10)
    return state, x


@pytest.fixture(scope="module")
def lightcnn9_state():
    return build_reference_lightcnn("lightcnn9", torch.zeros(1, 1, 128, 128))[0]


@pytest.fixture(scope="module")
def portrait(fold):
    return extract_face(fold.train[0].image, FaceSettings(), PortraitSettings()).portrait


@pytest.mark.parametrize("name", PARAMETER_COUNTS)
def test_lightcnn_checkpoint_loads_and_matches_reference_output(name, device, tmp_path):
    rgb = torch.rand(2, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    state, expected = build_reference_lightcnn(name, 0.299 * rgb[:, :1] + 0.587 * rgb[:, 1:2] + 0.114 * rgb[:, 2:])
    file = tmp_path / "checkpoint.pth.tar"
    torch.save({"epoch": 80, "arch": "LightCNN", "state_dict": state}, file, _use_new_zipfile_serialization=False)
    network = load_backbone(name, file).to(device)
    assert sum(parameter.numel() for parameter in network.parameters()) == PARAMETER_COUNTS[name]
    error = (network(rgb.to(device)).cpu() - expected).norm() / expected.norm()
    assert error < (1e-5 if device == "cpu" else 1e-2)  # a GPU convolves in TF32


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"module.fc1.filter.bias": None}, "fc1.filter.bias is missing"),
        ({"module.extra": torch.ones(1)}, "extra is unexpected"),
        ({"module.fc1.filter.bias": torch.ones(3)}, r"has the shape \(3,\), not \(512,\)"),
        ({"module.fc1.filter.bias": torch.full((512,), torch.nan)}, "is not finite"),
    ],
)
def test_load_backbone_rejects_invalid_state_dict(lightcnn9_state, overrides, message, tmp_path):
    torch.save(
        {key: value for key, value in (lightcnn9_state | overrides).items() if value is not None}, tmp_path / "w.pt"
    )
    with pytest.raises(HfrError, match=message):
        load_backbone("lightcnn9", tmp_path / "w.pt")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_load_backbone_rejects_pickled_code(tmp_path):
    class CodeExecutionProbe:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save({"state_dict": {}, "extra": CodeExecutionProbe()}, tmp_path / "new.pt")
    (tmp_path / "old.pt").write_bytes(pickle.dumps(CodeExecutionProbe()))
    for file in ("new.pt", "old.pt"):
        with pytest.raises(HfrError, match="not a weights-only checkpoint"):
            load_backbone("lightcnn9", tmp_path / file)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("name", ["lightcnn9", "dlib"])
@pytest.mark.parametrize("content", [b"", b"<html>Quota exceeded</html>", b"\x01\x05con_4\x01\x02\x02\x80"])
def test_load_backbone_names_file_with_wrong_format(name, content, tmp_path):
    (tmp_path / "weights").write_bytes(content)
    with pytest.raises(HfrError, match="weights is"):
        load_backbone(name, tmp_path / "weights")


def test_dlib_backbone_matches_dlib(dlib_file, portrait):
    import cv2
    import dlib

    reference, backbone = dlib.face_recognition_model_v1(str(dlib_file)), load_backbone("dlib", dlib_file)
    stride = 123 / 150
    corner = 71.5 - 74.5 * stride
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    chip = cv2.warpAffine(portrait, np.array([[stride, 0, corner], [0, stride, corner]]), (150, 150), flags=flags)
    expected = np.array(reference.compute_face_descriptor(chip))
    actual = backbone.compute_embeddings(torch.tensor(chip).permute(2, 0, 1)[None] / 255)
    np.testing.assert_allclose(actual.detach()[0], expected, atol=2e-6)
    # The backbone's preprocessing does not round the chip to uint8, hence the larger tolerance.
    np.testing.assert_allclose(backbone.embed_portraits(portrait[None])[0], expected, atol=0.01)


def test_missing_weights_raise_unless_random_is_requested(fold, tmp_path, monkeypatch):
    monkeypatch.setenv("HFR_MODELS", str(tmp_path))
    with pytest.raises(HfrError, match=r"LightCNN_29Layers_V2_checkpoint.pth.tar is missing. Get it from https"):
        validate_training_data(fold.train, load_settings("dvg"))
    validate_training_data(fold.train, load_settings("dvg", assignments=["weights=random"]))


def write_onnx_model(file, shape):
    """Write a model whose output is its flattened input times 2, and return its path."""
    nodes = [
        helper.make_node("Mul", ["image", "two"], ["doubled"]),
        helper.make_node("Flatten", ["doubled"], ["vector"]),
    ]
    value_infos = [
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)] for n, s in (("image", shape), ("vector", None))
    ]
    graph = helper.make_graph(nodes, "model", *value_infos, [numpy_helper.from_array(np.float32(2), "two")])
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), file)
    return str(file)


def test_onnx_feature_applies_configured_crop_layout_and_normalization(portrait, tmp_path):
    crop = {"eyes_at": 40 / 128, "eyes_to_mouth": 48 / 128}  # LightCNN's
    center = portrait[8:-8, 8:-8] * np.array([1, 0.5, 0.25])
    portrait = np.pad(center.astype(np.uint8), [(8, 8), (8, 8), (0, 0)])
    center = portrait[8:-8, 8:-8].astype(float)
    cases = [
        ([1, 3, 128, 128], {"mean": 100, "scale": 4}, (center.transpose(2, 0, 1) - 100) / 4),
        (["n", 128, 128, 3], {"mean": (1, 2, 3), "scale": 1, "colours": "bgr"}, center[..., ::-1] - [1, 2, 3]),
        ([1, 1, 128, 128], {"mean": 0, "scale": 255}, center @ [0.299, 0.587, 0.114] / 255),
    ]
    for shape, normalization, expected in cases:
        feature = OnnxFeature.fit(
            OnnxSettings(file=write_onnx_model(tmp_path / "m.onnx", shape), **crop, **normalization)
        )
        np.testing.assert_allclose(feature.embed([portrait])[0], 2 * expected.ravel(), rtol=1e-5)


def test_onnx_feature_without_five_points_aligns_eyes_and_mouth(tmp_path):
    markers = np.zeros((144, 144, 3), np.uint8)
    markers[46:51, 70:75, 0] = markers[94:99, 70:75, 1] = 255
    feature = OnnxFeature.fit(
        OnnxSettings(file=write_onnx_model(tmp_path / "m.onnx", ["n", 3, "h", "w"]), mean=0, scale=1, five_points=False)
    )
    model_input = feature.embed([markers]).reshape(3, 112, 112)[:2]
    centroids = [(np.indices((112, 112)) * plane).sum((1, 2)) / plane.sum() for plane in model_input]
    np.testing.assert_allclose(centroids, [[51.6, 56], [92.3, 56]], atol=0.2)


def test_saved_onnx_matcher_includes_model_and_license(yunet, fold, store, tmp_path):
    file = write_onnx_model(tmp_path / "m.onnx", [1, 3, 16, 16])
    settings = load_settings("onnx", (), [f"file={file}", "mean=127.5", "scale=127.5", "licence=CC0"])
    matcher = Matcher.fit(settings, extract_features(fold.train, settings, store))
    matcher.save(tmp_path / "model")
    (tmp_path / "m.onnx").unlink()
    loaded, paths = load_matcher(tmp_path / "model"), [sample.image.path for sample in fold.test[:3]]
    loaded = replace(loaded, settings=loaded.settings.model_copy(update={"faces": FaceSettings(cropped=True)}))
    np.testing.assert_allclose(loaded.score(paths, paths).diagonal(), 1, rtol=1e-5)
    assert loaded.training.pretrained["onnx"]["licence"] == "CC0"


def test_validation_rejects_face_detector_as_onnx_model(yunet, fold):
    with pytest.raises(HfrError, match="its first output has the shape"):
        validate_training_data(fold.train, load_settings("onnx", (), [f"file={YUNET.name}", "mean=0", "scale=1"]))


def test_validation_rejects_unusable_onnx_model(fold, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(b"no model")
    file, normalization = f"file={tmp_path / 'bad.onnx'}", ["mean=0", "scale=1"]
    for assignments, message in (
        ([file], "mean"),
        ([file, *normalization], "cannot be used"),
        (["file=x", *normalization], "no file"),
    ):
        with pytest.raises(HfrError, match=message):
            validate_training_data(fold.train, load_settings("onnx", (), assignments))

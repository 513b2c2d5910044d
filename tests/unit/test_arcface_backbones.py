"""SFace and EdgeFace against their reference implementations, and the conversion of generated crops."""

import cv2
import numpy as np
import pytest
import torch
from torch.nn.functional import prelu

from hfr_core import HfrError
from hfr_core.networks.backbones import load_backbone
from hfr_core.networks.backbones.base import ArcFaceBackbone
from hfr_core.networks.backbones.sface import FixedSlopePrelu
from hfr_core.storage.pretrained import BACKBONE_FILES, YUNET

CROP = cv2.resize(np.random.default_rng(0).integers(256, size=(14, 14, 3), dtype=np.uint8), (112, 112))
IMAGES = torch.tensor(CROP).permute(2, 0, 1)[None] / 255


@torch.no_grad()
def test_sface_matches_opencv(pretrained_models):
    file = BACKBONE_FILES["sface"].fetch()
    expected = cv2.FaceRecognizerSF.create(str(file), "").feature(cv2.cvtColor(CROP, cv2.COLOR_RGB2BGR))
    np.testing.assert_allclose(load_backbone("sface", file)(IMAGES), expected, atol=1e-4)


@torch.no_grad()
def test_edgeface_matches_timm_with_multiplied_factors(pretrained_models):
    import timm

    file = BACKBONE_FILES["edgeface_s"].fetch()
    state = {key.removeprefix("model."): tensor for key, tensor in torch.load(file, "cpu").items()}
    for layer in [key.removesuffix(".linear1.weight") for key in state if ".linear1." in key]:
        state[f"{layer}.weight"] = state.pop(f"{layer}.linear2.weight") @ state.pop(f"{layer}.linear1.weight")
        state[f"{layer}.bias"] = state.pop(f"{layer}.linear2.bias")
    reference = timm.create_model("edgenext_small", num_classes=512).eval()
    reference.load_state_dict(state)
    np.testing.assert_allclose(load_backbone("edgeface_s", file)(IMAGES), reference(IMAGES * 2 - 1), atol=1e-4)


def test_sface_rejects_another_onnx_model(yunet):
    with pytest.raises(HfrError, match="not OpenCV's SFace model"):
        load_backbone("sface", YUNET.path)


def test_fixed_slope_prelu_has_the_gradient_of_prelu():
    x, slopes, grad_output = torch.randn(2, 3, 4, 4, requires_grad=True), torch.randn(3), torch.randn(2, 3, 4, 4)
    actual, expected = (torch.autograd.grad(f(x, slopes), x, grad_output) for f in (FixedSlopePrelu.apply, prelu))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_generated_crops_get_arcface_eye_and_mouth_positions(size):
    coordinates = (torch.arange(size) + 0.5) * 128 / size - 0.5  # in pixels of LightCNN's crop
    ramps = torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy"))
    converted = ArcFaceBackbone().convert_generated_crops(ramps[None])[0].permute(1, 2, 0).numpy()
    for arcface_point, expected in [((55.91, 51.6), (64, 40)), ((56.14, 92.285), (64, 88))]:
        actual = [cv2.getRectSubPix(converted[..., axis].copy(), (1, 1), arcface_point).item() for axis in range(2)]
        np.testing.assert_allclose(actual, expected, atol=0.5)

"""Pretrained face recognition networks. Each includes its preprocessing, so that all accept RGB in [0, 1]."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from hfr_core.errors import HfrError, format_list
from hfr_core.networks.backbones.base import Backbone
from hfr_core.networks.backbones.dlib import DlibResnet
from hfr_core.networks.backbones.edgeface import EdgeFace
from hfr_core.networks.backbones.lightcnn import LightCnn9, LightCnn29
from hfr_core.networks.backbones.sface import SFace
from hfr_core.networks.weights import build_with_weights

BACKBONES: dict[str, Callable[[], Backbone]] = {
    "dlib": DlibResnet,
    "lightcnn9": LightCnn9,
    "lightcnn29": partial(LightCnn29, v2=False),
    "lightcnn29v2": partial(LightCnn29, v2=True),
    "sface": SFace,
    "edgeface_s": partial(EdgeFace, "edgenext_small", low_rank=True),
    "edgeface_base": partial(EdgeFace, "edgenext_base", low_rank=False),
}


def load_backbone(name: str, file: Path | None, seed: int = 0) -> Backbone:
    """Load backbone `name` from `file` in its authors' format or, if `file` is None, initialize it from `seed`."""
    if file is None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return BACKBONES[name]()
    with torch.device("meta"):
        meta_module = BACKBONES[name]()
    loaded, expected = meta_module.read_weights(file), meta_module.state_dict()
    problems = [
        *(f"{key} is missing" for key in expected if key not in loaded),
        *(f"{key} is unexpected" for key in loaded if key not in expected),
        *(
            f"{key} has the shape {tuple(tensor.shape)}, not {tuple(expected[key].shape)}"
            for key, tensor in loaded.items()
            if key in expected and tensor.shape != expected[key].shape
        ),
        *(f"{key} is not finite" for key, tensor in loaded.items() if not tensor.isfinite().all()),
    ]
    if problems:
        raise HfrError(format_list(f"{file} does not hold the weights of the backbone {name}", problems, 10))
    return build_with_weights(BACKBONES[name], loaded)

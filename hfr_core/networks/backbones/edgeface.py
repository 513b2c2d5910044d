"""EdgeFace (George et al., 2024): timm's EdgeNeXt with a 512-dimensional head, and optionally low-rank layers."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hfr_core.errors import require_package
from hfr_core.networks.backbones.base import Head, PixelNormalization, StagedBackbone
from hfr_core.networks.backbones.checkpoints import read_state_dict

KEY_PREFIXES = {
    "model.stem.": "stages.0.1.",
    **{f"model.stages.{index}.": f"stages.{index + 1}." for index in range(4)},
    "model.head.": "stages.5.0.",
}


class EdgeFace(StagedBackbone):
    """The stages' outputs have 28, 28, 14, 7 and 3 pixels; the sixth stage is the embedding layer."""

    dimensions, map_pooling = 512, {2: 2, 3: 1}
    matched_map_count = 2  # the last has only 3x3 pixels

    def __init__(self, architecture: str, low_rank: bool) -> None:
        super().__init__()
        require_package("timm", "hub", "EdgeFace")
        import timm

        model: Any = timm.create_model(architecture, num_classes=self.dimensions)
        if low_rank:
            for name, layer in list(model.named_modules()):
                if isinstance(layer, nn.Linear):
                    model.set_submodule(name, _build_low_rank_layer(layer.in_features, layer.out_features))
        stem = nn.Sequential(PixelNormalization(0.5, 0.5), model.stem)
        self.stages = nn.Sequential(stem, *model.stages, Head(model.head))

    def read_weights(self, file: Path) -> dict[str, Tensor]:
        return {_rename_key(key): tensor for key, tensor in read_state_dict(file).items()}


def _build_low_rank_layer(in_features: int, out_features: int) -> nn.Sequential:
    rank = min(in_features, out_features) // 2
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        linear1=nn.Linear(in_features, rank, bias=False), linear2=nn.Linear(rank, out_features)
    )
    return nn.Sequential(layers)


def _rename_key(key: str) -> str:
    return next((new + key.removeprefix(old) for old, new in KEY_PREFIXES.items() if key.startswith(old)), key)

"""The form in which the features `frozen`, `adapted` and `photo` export a backbone."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hfr_core.networks.backbones.base import Backbone


class PortraitEncoder(nn.Module):
    """Maps whole portraits of ARCFACE_PORTRAIT to the fields of `features.frozen.NetworkOutputs`, in one pass."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, portraits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        embeddings, maps = self.backbone.compute_outputs(portraits)
        vectors = torch.hstack([normalize(x.flatten(1)) for x in maps[-self.backbone.matched_map_count :]])
        return embeddings, vectors, normalize(maps[-1].mean((2, 3)))

"""Locating the initial weights of a backbone, without importing torch."""

import logging
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hfr_core.config.schema import BackboneSettings, NetworkSettings, Settings
from hfr_core.storage.hashing import compute_sha256
from hfr_core.storage.hub_models import HubModel
from hfr_core.storage.pretrained import BACKBONE_FILES, find_model_file

if TYPE_CHECKING:
    from hfr_core.networks.backbones import Backbone

log = logging.getLogger(__name__)

RANDOM_WEIGHTS = "random"
NON_COMMERCIAL_PATTERN = re.compile(r"non-?commercial|\bby-nc\b", re.IGNORECASE)


class BackboneSource(NamedTuple):
    """A picklable reference to a backbone and its weights before fine-tuning."""

    backbone: str  # a key of BACKBONE_FILES, or the name of a `HubModel`
    weights: str | None  # a file path, RANDOM_WEIGHTS, or None for the published weights
    seed: int  # for random weights

    @classmethod
    def from_settings(cls, network: BackboneSettings, seed: int) -> "BackboneSource":
        weights = network.weights
        if weights is not None and weights != RANDOM_WEIGHTS:
            weights = str(find_model_file(weights))
        return cls(network.backbone, weights, seed)

    @property
    def file(self) -> Path | None:
        """The weights file, or None for random weights. It is resolved on access, since a worker may be remote."""
        if self.weights is None:
            return BACKBONE_FILES[self.backbone].fetch()
        return None if self.weights == RANDOM_WEIGHTS else Path(self.weights)

    def load(self) -> "Backbone":
        from hfr_core.networks.backbones import load_backbone
        from hfr_core.networks.backbones.hub import load_hub_backbone

        if self.backbone not in BACKBONE_FILES:
            return load_hub_backbone(HubModel.fetch(self.backbone))
        return load_backbone(self.backbone, self.file, self.seed)

    def describe_origin(self) -> dict[str, str]:
        """Return the provenance of the initial weights, which a model stores."""
        if self.backbone not in BACKBONE_FILES:
            return {"backbone": self.backbone} | HubModel.fetch(self.backbone).describe_origin()
        if (file := self.file) is None:
            return {"backbone": self.backbone, "weights": RANDOM_WEIGHTS}
        published, sha256 = BACKBONE_FILES[self.backbone], compute_sha256(file.read_bytes())
        is_published = file.name == published.name or sha256 == published.sha256
        return {
            "backbone": self.backbone,
            "sha256": sha256,
            "licence": published.licence if is_published else "not stated",
        }

    def validate_weights(self) -> dict[str, str]:
        """Return `describe_origin()`. Once per process, check that the weights load, and warn of their license."""
        origin = self.describe_origin()
        _validate_weights(self, **origin)
        return origin


@cache
def _validate_weights(source: BackboneSource, licence: str = "", **_cache_key: str) -> None:
    source.load()
    if NON_COMMERCIAL_PATTERN.search(licence):
        log.warning("The backbone %s has the licence %s, which the trained model inherits.", source.backbone, licence)


def get_identity_backbone(settings: Settings) -> BackboneSource:
    """Return the backbone for the generator's identity losses: the matcher's first network, or else dlib's."""
    return BackboneSource.from_settings([*settings.networks, NetworkSettings(backbone="dlib")][0], settings.seed)

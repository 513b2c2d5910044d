"""The record of the data, pretrained weights and plugins that a matcher was trained with."""

import uuid

from pydantic import BaseModel

from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.config.schema import MatcherSettings, Settings
from hfr_core.imaging.faces import CROP_VERSION
from hfr_core.networks.initial_weights import get_identity_backbone
from hfr_core.registry import FEATURES
from hfr_core.storage.hashing import compute_content_hash


class Provenance(BaseModel, frozen=True):
    """Subjects and images are stored as hashes, which suffices to reject a test on training data."""

    crop_version: int  # of the code that decoded and aligned the images
    fingerprint: str
    subjects: list[str]
    images: list[str]
    modalities: list[str]
    synthetic: bool
    pretrained: dict[str, dict[str, str]] = {}  # by channel: the initial weights and their license
    plugins: dict[str, str | None] = {}  # source hashes, so that a change to a plugin changes the id of a new matcher

    @classmethod
    def from_faces(cls, faces: StoredFaces, settings: MatcherSettings) -> "Provenance":
        return cls(
            crop_version=CROP_VERSION,
            fingerprint=faces.fingerprint,
            subjects=sorted({compute_content_hash(sample.subject) for sample in faces.samples}),
            images=sorted(faces.pixel_hashes),
            modalities=sorted({sample.modality for sample in faces.samples}),
            synthetic=faces.synthetic,
            pretrained=describe_pretrained_weights(settings),
            plugins=get_plugin_hashes(settings),
        )


def describe_pretrained_weights(settings: MatcherSettings) -> dict[str, dict[str, str]]:
    """Return the origin of each channel's pretrained weights. Raise `HfrError` if they do not load."""
    return {
        name: origin
        for name, channel in settings.channels.items()
        if (origin := FEATURES.get_class(channel.feature.kind).describe_origin(channel.feature))
    }


def get_plugin_hashes(settings: MatcherSettings) -> dict[str, str | None]:
    return {name: plugin.source_hash for name, plugin in settings.plugins.items()}


def compute_settings_hash(settings: Settings, ignored: set[str] | None = None) -> str:
    """Return a cache key of `settings` without the `ignored` sections, and of the weights and plugins that they name.

    If the source of a plugin is unknown, the key is unique, so that no stored result is reused.
    """
    identity_origin = settings.active_generator and get_identity_backbone(settings).describe_origin()
    plugin_hashes = [
        plugin.source_hash if plugin.is_cacheable else uuid.uuid4().hex for plugin in settings.plugins.values()
    ]
    values = settings.model_dump(mode="json", exclude=ignored)
    return compute_content_hash(values, describe_pretrained_weights(settings), identity_origin, *plugin_hashes)

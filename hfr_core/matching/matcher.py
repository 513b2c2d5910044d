"""The matcher: a weighted sum of channels, each a feature with a scorer."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, get_args

import numpy as np

from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.compute.mappers import Mapper, map_in_threads
from hfr_core.config.schema import ARCFACE_PORTRAIT, MatcherSettings, PortraitSettings, Settings
from hfr_core.errors import HfrError
from hfr_core.features.fit_context import FitContext
from hfr_core.features.network import NetworkFeature
from hfr_core.features.photo import PhotoFeature
from hfr_core.imaging.faces import (
    CROP_VERSION,
    Face,
    ImageFailure,
    list_failures,
    map_faces,
    prefetch_detector,
    raise_image_failures,
)
from hfr_core.imaging.sources import ImageSource
from hfr_core.matching.channels import Channel, fit_channel_weights
from hfr_core.matching.encoding import DecodedBatch, FaceBatch, StoredBatch
from hfr_core.matching.inputs import ImageInputs, LandmarkInputs, prepare_images
from hfr_core.matching.provenance import Provenance, get_plugin_hashes
from hfr_core.matching.serialization import compute_matcher_id, read_matcher, serialize_matcher, write_matcher
from hfr_core.matching.similarity import compute_scores
from hfr_core.matching.validation import validate_training_data
from hfr_core.networks.initial_weights import RANDOM_WEIGHTS
from hfr_core.scorers.base import Side
from hfr_core.storage.locations import S3Path, parse_location
from hfr_core.training.trainer import LOCAL_TRAINER, Trainer

SYNTHETIC_WARNING = "The model was trained on synthetic faces; its results on real people mean nothing."
RANDOM_WEIGHTS_WARNING = "The model's face network started from random weights, not from pretrained ones."
CROPPED_WARNING = "The model was trained on pre-cropped images, so face detection was skipped."
OUTDATED_CROPS_WARNING = (
    "The model was trained by an earlier hfr, which cropped faces slightly differently, so its measured rates and "
    "thresholds may not hold. Train it again."
)
CHANGED_PLUGIN_WARNING = (
    "The source of a plugin has changed since the model was trained, so its stored templates, measured rates and "
    "thresholds may not hold. Train it again."
)


@dataclass(frozen=True, eq=False)
class Matcher:
    """A trained model that converts images to templates, whose inner product is the similarity score."""

    settings: MatcherSettings
    channels: dict[str, Channel]
    training: Provenance

    @classmethod
    def fit(cls, settings: Settings, faces: StoredFaces, trainer: Trainer = LOCAL_TRAINER) -> "Matcher":
        """Train every component, including dictionaries and the generator, on `faces` only."""
        validate_training_data(faces.samples, settings)
        if settings.fits_weights:
            settings = fit_channel_weights(settings, faces, trainer)
        context = FitContext(settings, faces, trainer)
        channels = {name: Channel.fit(channel, context) for name, channel in settings.channels.items()}
        faces.erasure_guard.check_not_erased()
        stored_settings = MatcherSettings(
            seed=settings.seed, faces=settings.faces, channels=settings.channels, generator=settings.active_generator
        )
        return cls(stored_settings, channels, Provenance.from_faces(faces, settings))

    def __repr__(self) -> str:
        channels = ", ".join(
            f"{name!r}: '{channel.feature.kind}/{channel.scorer.kind}'"
            for name, channel in self.settings.channels.items()
        )
        return f"Matcher(id={self.id!r}, channels={{{channels}}}, template_length={self.template_length})"

    def score(self, probes: ImageInputs, gallery: ImageInputs, *, cropped: bool = False) -> np.ndarray:
        """Return the (probes, gallery) similarity scores; higher is more similar.

        Each image is a path, bytes, a binary file, a PIL image or an array. A single image counts as a list of one.
        `cropped` says that all are face crops already. To give landmarks, use `embed_images`.
        """
        return compute_scores(
            self.embed_images(probes, "probe", cropped=cropped), self.embed_images(gallery, "gallery", cropped=cropped)
        )

    def embed_images(
        self,
        images: ImageInputs,
        side: Side,
        *,
        landmarks: LandmarkInputs = (),
        cropped: bool = False,
        mapper: Mapper = map_in_threads,
    ) -> np.ndarray:
        """Return (images, template_length) float32 templates, such that `probe @ gallery.T` equals `score`.

        Args:
            images: Paths, bytes, binary files, PIL images or arrays. A single image counts as a list of one.
            side: "probe" for sketches and infrared images, or "gallery" for photos. Their templates differ.
            landmarks: For each image, the eyes and optionally the mouth in pixels, as "x,y,x,y[,x,y]" or as numbers.
                The face is detected where an entry is empty, and in every image by default.
            cropped: Whether the images are face crops already.
            mapper: Runs the batches; by default in threads.

        Raises:
            HfrError: If any image has no usable face. The message names each such image.
        """
        if side not in get_args(Side):
            raise HfrError(f'side must be "probe" or "gallery", not {side!r}.')
        sources = prepare_images(images, landmarks, cropped)
        prefetch_detector(sources, self.settings.faces, self.portrait_views)
        results = list(chain.from_iterable(mapper(partial(self.embed_batch, side), sources, "Templates")))
        raise_image_failures(list_failures(sources, results))
        return np.array(results, np.float32).reshape(len(sources), self.template_length)

    def embed_batch(self, side: Side, sources: Sequence[ImageSource]) -> list[np.ndarray | ImageFailure]:
        """Return the template or the failure of each of `sources`, computed in the calling thread."""
        embed_faces, approximate = partial(self.embed_faces, side=side), self.uses_only_five_points
        return map_faces(embed_faces, sources, self.settings.faces, self.portrait_views, approximate=approximate)

    def embed_faces(self, faces: Sequence[Face], side: Side) -> np.ndarray:
        if not faces:
            return np.empty((0, self.template_length), np.float32)
        return self._compute_fused_templates(DecodedBatch(faces), side)

    def embed_stored(self, faces: StoredFaces, side: Side) -> np.ndarray:
        return self._compute_fused_templates(StoredBatch(faces), side)

    def _compute_fused_templates(self, faces: FaceBatch, side: Side) -> np.ndarray:
        """Concatenate the channels. With weights on the probe side, the inner product is the weighted sum of scores."""
        weights = self._compute_probe_weights(faces) if side == "probe" else {}
        parts = [
            channel.compute_templates(self.settings.channels[name], faces, side) * weights.get(name, 1)
            for name, channel in self.channels.items()
        ]
        return np.hstack(parts, dtype=np.float32)

    def _compute_probe_weights(self, faces: FaceBatch) -> dict[str, Any]:
        """Return each channel's weight. With a `photo` channel, it is (faces, 1) and depends on the kind of probe."""
        weights = {name: float(channel.weight) for name, channel in self.settings.channels.items()}
        features = {name: c.feature for name, c in self.channels.items() if isinstance(c.feature, PhotoFeature)}
        if not features or len(features) == len(weights):
            return weights
        feature = next(iter(features.values()))
        probabilities = feature.compute_photo_probabilities(faces.encode(feature.classifier_encoder))
        return {name: w * (probabilities if name in features else 1 - probabilities) for name, w in weights.items()}

    @property
    def portrait_views(self) -> list[PortraitSettings]:
        """The color portraits that the features need besides the gray crop."""
        views = dict.fromkeys(channel.feature.view for channel in self.settings.channels.values())
        return [view for view in views if isinstance(view, PortraitSettings)]

    @property
    def uses_only_five_points(self) -> bool:
        """Whether every feature takes ArcFace's portrait, so that approximate landmarks give the same templates."""
        return all(channel.feature.view == ARCFACE_PORTRAIT for channel in self.settings.channels.values())

    @property
    def has_photo_channel(self) -> bool:
        """Whether it scores probes that are photos, besides the modalities that it was trained on."""
        return any(isinstance(channel.feature, PhotoFeature) for channel in self.channels.values())

    @property
    def needs_torch(self) -> bool:
        """Whether a network is stored as torch weights, as in matcher format 1. Exported ones run in ONNX Runtime."""
        features = (channel.feature for channel in self.channels.values())
        return any(isinstance(feature, NetworkFeature) and not feature.is_exported for feature in features)

    @property
    def template_length(self) -> int:
        return sum(channel.scorer.template_length for channel in self.channels.values())

    @property
    def offset_mask(self) -> np.ndarray:
        """For each template value, whether it is a scorer's additive term rather than a coordinate."""
        scorers = [channel.scorer for channel in self.channels.values()]
        return np.concatenate(
            [np.arange(scorer.template_length) >= scorer.template_length - scorer.offset_count for scorer in scorers]
        )

    @property
    def warnings(self) -> list[str]:
        """The warnings that the model card and every response must include."""
        conditions = {
            SYNTHETIC_WARNING: self.training.synthetic,
            CROPPED_WARNING: self.settings.faces.cropped,
            OUTDATED_CROPS_WARNING: self.training.crop_version < CROP_VERSION,
            CHANGED_PLUGIN_WARNING: self.training.plugins != get_plugin_hashes(self.settings),
            RANDOM_WEIGHTS_WARNING: any(feature.weights == RANDOM_WEIGHTS for feature in self.settings.backbones),
        }
        return [warning for warning, applies in conditions.items() if applies]

    @cached_property
    def id(self) -> str:
        """A hash of the settings, the training data and the weights."""
        return compute_matcher_id(serialize_matcher(self.settings, self.channels, self.training).description)

    def save(self, directory: str | os.PathLike[str] | S3Path) -> None:
        """Write the matcher to a local or S3 `directory`, atomically replacing any matcher there."""
        write_matcher(parse_location(directory), serialize_matcher(self.settings, self.channels, self.training))


def load_matcher(directory: str | os.PathLike[str] | S3Path) -> Matcher:
    """Load the matcher that was saved in the local or S3 `directory`."""
    return Matcher(*read_matcher(parse_location(directory)))

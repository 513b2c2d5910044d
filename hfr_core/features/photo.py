"""A frozen network's embedding for probes that are photos, with a classifier that recognizes such probes.

What a matcher learns from sketches lowers its accuracy for photos, above all in profile. The matcher therefore scores
a probe by this channel in proportion to the probability that it is a photo, and otherwise by its other channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import cv2
import numpy as np

from hfr_core.compute.mappers import map_in_threads
from hfr_core.config.schema import BackboneSettings
from hfr_core.features.base import register_feature
from hfr_core.features.fit_context import FEATURE_VERSION, FitContext
from hfr_core.features.frozen import GraphFeature, export_encoder

MAX_EXAMPLES = 250  # of the photos, and of the probe images
INPUT_DEVIATION = 0.3  # of each standardized input; with scikit-learn's default penalty, this sets the regularization


class PhotoSettings(BackboneSettings):
    kind: Literal["photo"] = "photo"


class ChannelMeansEncoder(GraphFeature):
    @property
    def output_name(self) -> str:
        return "channel_means"


@register_feature("photo")
@dataclass(frozen=True)
class PhotoFeature(GraphFeature):
    classifier: np.ndarray  # logistic regression: a weight for each channel mean, then the intercept

    settings_class = PhotoSettings

    @classmethod
    def fit(cls, settings: PhotoSettings, context: FitContext) -> Self:
        from sklearn.linear_model import LogisticRegression

        graph, faces = export_encoder(settings, context), context.faces.select_balanced_subset(MAX_EXAMPLES)
        encoder, is_photo = ChannelMeansEncoder(settings, graph), [sample.is_photo for sample in faces.samples]
        # Every second photo is converted to grayscale, or the classifier would learn that photos have color.
        grayscale_indices = np.flatnonzero(is_photo)[1::2].tolist()
        entries = faces.entries[settings.view]

        def encode_examples(indices: Sequence[int]) -> np.ndarray:
            portraits = {index: entries[index].read_array() for index in indices}
            return encoder.embed([_remove_color(p) if i in grayscale_indices else p for i, p in portraits.items()])

        def encode_all_examples() -> np.ndarray:
            return np.concatenate(list(map_in_threads(encode_examples, range(len(entries)), "Photos")))

        inputs = (FEATURE_VERSION, "photo", faces.fingerprint, encoder.graph_hash)
        means = faces.get_or_compute_array("copies", inputs, encode_all_examples).astype(np.float64)
        center, scale = means.mean(axis=0), (means.std(axis=0) + 1e-6) / INPUT_DEVIATION
        model = LogisticRegression(class_weight="balanced", max_iter=1000)
        model.fit((means - center) / scale, is_photo)
        weights = model.coef_[0] / scale
        return cls(settings, graph, np.append(weights, model.intercept_ - center @ weights).astype(np.float32))

    @cached_property
    def classifier_encoder(self) -> ChannelMeansEncoder:
        return ChannelMeansEncoder(self.settings, self.graph)

    def compute_photo_probabilities(self, channel_means: np.ndarray) -> np.ndarray:
        """Map the vectors of `classifier_encoder` to (n, 1) probabilities."""
        logits = channel_means @ self.classifier[:-1, None] + self.classifier[-1]
        return (1 + np.tanh(logits / 2)) / 2


def _remove_color(portrait: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(portrait, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)

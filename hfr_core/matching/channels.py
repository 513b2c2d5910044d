"""Channels, each a feature with a scorer, and the fitting of their fusion weights."""

from dataclasses import dataclass

import numpy as np

from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.config.schema import ChannelSettings, Settings
from hfr_core.datasets.manifests import select_photos
from hfr_core.datasets.mates import find_valid_mates, select_probes_with_valid_mates
from hfr_core.datasets.protocols import build_cross_validation_folds, find_paired_subjects
from hfr_core.errors import HfrError
from hfr_core.features.base import Feature
from hfr_core.features.fit_context import FitContext
from hfr_core.matching.encoding import FaceBatch, StoredBatch
from hfr_core.matching.scorer_examples import build_scorer_examples
from hfr_core.matching.similarity import SubjectTemplates
from hfr_core.registry import FEATURES, SCORERS
from hfr_core.scorers.base import Scorer, Side
from hfr_core.training.trainer import Trainer

WEIGHT_FOLD_COUNT = 3  # one of which is held out to fit the channels' weights
MAX_HELD_OUT_SUBJECTS = 2000  # approximate; bounds the cost of scoring all their pairs


@dataclass(frozen=True)
class Channel:
    feature: Feature
    scorer: Scorer

    @classmethod
    def fit(cls, settings: ChannelSettings, context: FitContext) -> "Channel":
        feature = FEATURES.get_class(settings.feature.kind).fit(settings.feature, context)
        feature.get_arrays()  # a plugin whose state cannot be saved fails here, and not after training
        examples = build_scorer_examples(feature, settings, context)
        if (shape := examples.vectors.shape)[:-1] != examples.subjects.shape:
            raise HfrError(f"The feature {settings.feature.kind} must return (faces, dimensions) vectors, not {shape}.")
        return cls(feature, SCORERS.get_class(settings.scorer.kind).fit(settings.scorer, examples))

    def compute_templates(self, settings: ChannelSettings, faces: FaceBatch, side: Side) -> np.ndarray:
        encoder = self.feature.get_probe_encoder() if side == "probe" else self.feature
        vectors = faces.encode(encoder)
        if settings.mirror and side == "probe":
            vectors = (vectors + faces.encode_mirrored(encoder, settings)) / 2
        return self.scorer.compute_templates(vectors, side)


def fit_channel_weights(settings: Settings, faces: StoredFaces, trainer: Trainer) -> Settings:
    """Return `settings` with weights fitted on held-out subjects, since scores of training subjects are too high."""
    from hfr_core.matching.fusion import fit_fusion_weights

    fold_count = max(WEIGHT_FOLD_COUNT, len(find_paired_subjects(faces.samples)) // MAX_HELD_OUT_SUBJECTS)
    fold = build_cross_validation_folds(faces.samples, fold_count, settings.seed)[0]
    context = FitContext(settings, faces.select_subset(fold.train), trainer)
    photos = faces.select_subset(select_photos(fold.test))
    probe_samples = select_probes_with_valid_mates(fold.test)
    probes = faces.select_subset(probe_samples or [sample for sample in fold.test if not sample.is_photo])
    valid_mates = find_valid_mates(probes.samples, photos.samples) if probe_samples else []
    subjects = [photo.subject for photo in photos.samples]
    mate_columns = np.searchsorted(np.unique(subjects), [probe.subject for probe in probes.samples])

    def score_channel(channel_settings: ChannelSettings) -> np.ndarray:
        channel = Channel.fit(channel_settings, context)
        gallery = channel.compute_templates(channel_settings, StoredBatch(photos), "gallery")
        templates = channel.compute_templates(channel_settings, StoredBatch(probes), "probe")
        scores = SubjectTemplates(subjects, gallery).score(templates)
        for row, indices in enumerate(valid_mates):  # a source photo does not count
            scores[row, mate_columns[row]] = (gallery[indices] @ templates[row]).max()
        return scores

    # A `photo` channel scores only probes that are photos, so its weight is not fitted with the others.
    scores = {name: score_channel(c) for name, c in settings.channels.items() if c.feature.kind != "photo"}
    weights = dict.fromkeys(settings.channels, 1.0)
    if scores:
        weights |= zip(scores, fit_fusion_weights(np.array(list(scores.values())), mate_columns), strict=True)
    return settings.apply_overrides({f"channels.{name}.weight": float(f"{w:.3g}") for name, w in weights.items()})


def validate_weight_fitting(settings: Settings, paired_count: int) -> None:
    """Check that weights can be fitted on `paired_count` subjects with both a photo and a probe image."""
    if any(channel.weight != "fitted" for channel in settings.channels.values()):
        raise HfrError("The weights of the channels are fitted together. Give every channel a weight, or none.")
    if paired_count < 2 * WEIGHT_FOLD_COUNT:
        raise HfrError(
            f"Fitting the channels' weights needs {2 * WEIGHT_FOLD_COUNT} training subjects with both a photo and a "
            f"probe image, and there are {paired_count}. Add subjects, or give every channel a `weight`."
        )

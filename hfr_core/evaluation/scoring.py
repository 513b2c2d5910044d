"""The evaluate stage: from matchers and test images to scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple, get_args

import numpy as np

from hfr_core.cache.store import FeatureStore
from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.compute.mappers import Mapper, map_in_threads
from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import Sample, select_photos
from hfr_core.datasets.mates import is_source
from hfr_core.datasets.protocols import Fold
from hfr_core.evaluation.leakage import check_images_unseen, check_subjects_unseen, validate_test_data
from hfr_core.evaluation.metrics import Scores
from hfr_core.evaluation.trials import assemble_scores, select_mated_probes
from hfr_core.features.extraction import extract_features
from hfr_core.imaging.faces import Face, ImageFailure, map_faces, prefetch_detector
from hfr_core.imaging.sources import ImageSource
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.out_of_distribution import Appearance, compute_appearance
from hfr_core.matching.similarity import SubjectTemplates
from hfr_core.scorers.base import Side
from hfr_core.training.trainer import LOCAL_TRAINER, Trainer

SettingsSelector = Callable[[Settings, StoredFaces], Settings]  # such as a sweep on a fold's training images


class EvaluationCase(NamedTuple):
    name: str  # of the fold
    matcher: Matcher
    samples: Sequence[Sample]
    one_photo: bool = False  # the setting `protocol.one_photo`


@dataclass(frozen=True)
class EvaluationOutcome:
    """The result of one system on one fold."""

    name: str
    matcher: Matcher | None  # None for an external system
    samples: Sequence[Sample]
    distractors: Sequence[Sample]
    scores: Scores
    failures: dict[Sample, str]
    appearances: dict[Sample, Appearance] = field(default_factory=dict)  # empty for one of several folds

    @cached_property
    def probes(self) -> list[Sample]:
        """In the order of the rows of `scores`."""
        mated = select_mated_probes(self.samples)
        return [mated[index] for index in self.scores.probe_indices]

    @cached_property
    def photos(self) -> dict[str, Sample]:
        """The first usable photo of each gallery subject."""
        photos = select_photos([*self.samples, *self.distractors])
        return {photo.subject: photo for photo in reversed(photos) if photo not in self.failures}

    def find_mate(self, probe: Sample) -> Sample:
        """Return a usable photo of the subject of `probe`: its source only if there is no other."""
        photos = [p for p in select_photos(self.samples) if p.subject == probe.subject and p not in self.failures]
        return min(photos, key=lambda photo: is_source(photo, probe))

    @property
    def synthetic(self) -> bool:
        is_model_synthetic = bool(self.matcher and self.matcher.training.synthetic)
        return is_model_synthetic or any(sample.is_synthetic for sample in chain(self.samples, self.distractors))


class _EmbeddedImage(NamedTuple):
    pixel_hash: str
    appearance: Appearance | None
    templates: list[np.ndarray]  # one per case


def extract_folds(folds: Sequence[Fold], settings: Settings, store: FeatureStore, mapper: Mapper) -> StoredFaces:
    """Extract the training images of all `folds`. A protocol is fixed, so an unusable image is skipped."""
    samples = list(dict.fromkeys(sample for fold in folds for sample in fold.train))
    return extract_features(samples, settings.apply_overrides({"faces.skip_failed": True}), store, mapper)


def fit_folds(
    folds: Sequence[Fold],
    settings: Settings,
    store: FeatureStore,
    mapper: Mapper = map_in_threads,
    select_settings: SettingsSelector | None = None,
    trainer: Trainer = LOCAL_TRAINER,
) -> tuple[list[EvaluationCase], dict[Sample, str]]:
    """Fit a matcher in each fold. Return the cases, and the training images that were skipped with their reasons."""
    faces = extract_folds(folds, settings, store, mapper)
    cases = []
    for fold in folds:
        fold_faces = faces.select_subset(fold.train)
        fold_settings = select_settings(settings, fold_faces) if select_settings else settings
        matcher = Matcher.fit(fold_settings, fold_faces, trainer)
        cases.append(EvaluationCase(fold.name, matcher, fold.test, settings.protocol.one_photo))
    return cases, faces.failures


def score_cases(
    cases: Sequence[EvaluationCase], distractors: Sequence[Sample] = (), mapper: Mapper = map_in_threads
) -> list[EvaluationOutcome]:
    """Score each case. An image is decoded once for all matchers, and only its templates are kept."""
    for case in cases:
        validate_test_data(case.samples, distractors)
        check_subjects_unseen(case.matcher.training.subjects, [*case.samples, *distractors])
    embedded = _embed_cases(cases, distractors, mapper)
    outcomes = []
    for index, (name, matcher, samples, one_photo) in enumerate(cases):
        results = {sample: embedded[sample] for sample in chain(samples, distractors)}
        usable = {sample: result for sample, result in results.items() if isinstance(result, _EmbeddedImage)}
        check_images_unseen(matcher.training.images, {sample: image.pixel_hash for sample, image in usable.items()})
        templates = {sample: image.templates[index] for sample, image in usable.items()}
        scores = score_templates(samples, templates, one_photo)
        failures = {sample: result.reason for sample, result in results.items() if isinstance(result, ImageFailure)}
        appearances = {sample: image.appearance for sample, image in usable.items() if image.appearance}
        outcomes.append(EvaluationOutcome(name, matcher, samples, distractors, scores, failures, appearances))
    return outcomes


def score_matcher(
    matcher: Matcher, samples: Sequence[Sample], mapper: Mapper = map_in_threads, one_photo: bool = False
) -> EvaluationOutcome:
    """Score one matcher on one fold."""
    return score_cases([EvaluationCase("1", matcher, samples, one_photo)], (), mapper)[0]


def score_validation_fold(
    settings: Settings, train: StoredFaces, validation: StoredFaces, trainer: Trainer = LOCAL_TRAINER
) -> Scores:
    """Fit and score one fold of a cross-validation, reading only the feature store."""
    matcher = Matcher.fit(settings, train, trainer)
    check_subjects_unseen(matcher.training.subjects, validation.samples)
    check_images_unseen(matcher.training.images, dict(zip(validation.samples, validation.pixel_hashes, strict=True)))
    templates: dict[Sample, np.ndarray] = {}
    for side in get_args(Side):
        faces = validation.select_subset([s for s in validation.samples if s.is_photo == (side == "gallery")])
        templates |= zip(faces.samples, matcher.embed_stored(faces, side), strict=True)
    return score_templates(validation.samples, templates, settings.protocol.one_photo)


def score_templates(
    samples: Sequence[Sample], templates: Mapping[Sample, np.ndarray], one_photo: bool = False
) -> Scores:
    """Score the probes of `samples` against the photos in `templates`, by inner product."""

    def score_subjects(probes: Sequence[Sample], photos: Sequence[Sample]) -> np.ndarray:
        gallery = SubjectTemplates([photo.subject for photo in photos], np.stack([templates[p] for p in photos]))
        zeros = np.zeros_like(templates[photos[0]])
        return gallery.score(np.stack([templates.get(probe, zeros) for probe in probes]))

    return assemble_scores(samples, templates.keys(), score_subjects, one_photo)


def _embed_cases(
    cases: Sequence[EvaluationCase], distractors: Sequence[Sample], mapper: Mapper
) -> dict[Sample, _EmbeddedImage | ImageFailure]:
    matchers = [case.matcher for case in cases]
    samples = list(dict.fromkeys(chain.from_iterable(case.samples for case in cases)))
    views = [view for matcher in matchers for view in matcher.portrait_views]
    prefetch_detector((sample.image for sample in chain(samples, distractors)), matchers[0].settings.faces, views)
    is_single_fold = all(case.samples is cases[0].samples for case in cases)
    groups: list[tuple[str, Side, Sequence[Sample], bool]] = [
        ("Probes", "probe", [sample for sample in samples if not sample.is_photo], is_single_fold),
        ("Gallery", "gallery", select_photos(samples), is_single_fold),
        ("Distractors", "gallery", distractors, False),
    ]
    embedded: dict[Sample, _EmbeddedImage | ImageFailure] = {}
    for label, side, group, with_appearance in groups:
        embed_batch = partial(_embed_batch, matchers, side, with_appearance)
        batches = mapper(embed_batch, [sample.image for sample in group], label)
        embedded |= zip(group, chain.from_iterable(batches), strict=True)
    return embedded


def _embed_batch(
    matchers: Sequence[Matcher], side: Side, with_appearance: bool, images: Sequence[ImageSource]
) -> list[_EmbeddedImage | ImageFailure]:
    def embed_faces(faces: list[Face]) -> list[_EmbeddedImage]:
        matcher_templates = [matcher.embed_faces(faces, side) for matcher in matchers]
        return [
            _EmbeddedImage(face.pixel_hash, compute_appearance(face.crop) if with_appearance else None, templates)
            for face, *templates in zip(faces, *matcher_templates, strict=True)
        ]

    views = list({view for matcher in matchers for view in matcher.portrait_views})
    return map_faces(embed_faces, images, matchers[0].settings.faces, views, True)

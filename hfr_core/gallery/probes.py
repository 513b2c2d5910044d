"""Converts the images of a search to probe templates, and describes the probes that the release was not made for."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, compress, islice
from typing import NamedTuple, Self

import numpy as np

from hfr_core.compute.mappers import BATCH_SIZE, Mapper, map_in_threads, map_serially
from hfr_core.datasets.manifests import PHOTO, normalize_modality
from hfr_core.errors import replace_surrogates
from hfr_core.gallery.screening import Embedding, describe_outlier, embed_screened
from hfr_core.imaging.faces import ImageFailure, list_failures, prefetch_detector
from hfr_core.imaging.sources import ImageSource
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.out_of_distribution import ReferenceDistribution

UNSEEN_MODALITY_WARNING = "The model was not trained on the modality {!r}, only on {}. Its results are unreliable."
OUTLIERS_WARNING = "The candidates are unreliable for {} image(s) ({}): each {}."
MAX_NAMED_OUTLIERS = 5


class _EmbeddedImage(NamedTuple):
    sha256: str
    template: np.ndarray | ImageFailure
    is_outlier: bool = False


class Probe(NamedTuple):
    """The images of one person. Scores are linear in the template, so the mean template gives the mean score."""

    name: str  # the path of the first image
    digests: list[str]
    template: np.ndarray | None  # None if an image was rejected
    rejection: str | None  # one line per rejected image
    outlier_names: list[str]  # the file names of the out-of-distribution images

    @classmethod
    def from_embedded_images(cls, images: Sequence[ImageSource], embedded: Sequence[_EmbeddedImage]) -> Self:
        digests, templates, is_outlier = zip(*embedded, strict=True)
        rejection = "\n".join(list_failures(images, templates)) or None
        outlier_names = [replace_surrogates(image.path.name) for image in compress(images, is_outlier)]
        template = None if rejection else np.mean(templates, axis=0)
        return cls(replace_surrogates(str(images[0].path)), list(digests), template, rejection, outlier_names)


def embed_probes(
    matcher: Matcher,
    reference: ReferenceDistribution | None,
    image_groups: Sequence[Sequence[ImageSource]],
    mapper: Mapper | None = None,
) -> list[Probe]:
    """Return one probe for each of `image_groups`. Without a `mapper`, more than one batch is embedded in threads."""
    images = list(chain.from_iterable(image_groups))
    mapper = mapper or (map_in_threads if len(images) > BATCH_SIZE else map_serially)
    prefetch_detector(images, matcher.settings.faces, matcher.portrait_views)
    embedded = chain.from_iterable(list(mapper(partial(_embed_batch, matcher, reference), images, "Probes")))
    return [Probe.from_embedded_images(group, list(islice(embedded, len(group)))) for group in image_groups]


def list_probe_modalities(matcher: Matcher) -> list[str]:
    return [modality for modality in matcher.training.modalities if modality != PHOTO]


def get_modality_warnings(matcher: Matcher, modality: str | None) -> list[str]:
    """Return a warning if `modality` is given and `matcher` was not trained on it."""
    trained_modalities = list_probe_modalities(matcher)
    if not modality or normalize_modality(modality) in trained_modalities + [PHOTO] * matcher.has_photo_channel:
        return []
    return [UNSEEN_MODALITY_WARNING.format(modality, ", ".join(trained_modalities))]


def get_outlier_warnings(reference: ReferenceDistribution | None, probes: Sequence[Probe]) -> list[str]:
    names = [name for probe in probes for name in probe.outlier_names]
    if not (reference and names):
        return []
    listing = ", ".join(names[:MAX_NAMED_OUTLIERS]) + (", …" if len(names) > MAX_NAMED_OUTLIERS else "")
    return [OUTLIERS_WARNING.format(len(names), listing, describe_outlier(reference, "probe"))]


def _embed_batch(
    matcher: Matcher, reference: ReferenceDistribution | None, images: Sequence[ImageSource]
) -> list[_EmbeddedImage]:
    def is_outlier(embedding: Embedding) -> bool:
        if reference is None or embedding.is_in_distribution:
            return False
        return not (matcher.has_photo_channel and reference.contains(embedding.face.crop, "gallery"))

    images = [image.load_content() for image in images]
    return [
        _EmbeddedImage(image.sha256, result)
        if isinstance(result, ImageFailure)
        else _EmbeddedImage(image.sha256, result.template, is_outlier(result))
        for image, result in zip(images, embed_screened(matcher, reference, "probe", images), strict=True)
    ]

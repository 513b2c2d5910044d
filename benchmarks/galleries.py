"""Large synthetic galleries for the search benchmarks."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from hfr_core.compute.mappers import map_in_threads
from hfr_core.gallery.api import Gallery, open_gallery
from hfr_core.gallery.database.photos import PendingPhoto, PhotoDetails, store_photos
from hfr_core.gallery.releases import activate_release, get_release_directory, read_current_state
from hfr_core.imaging.sources import ImageSource
from hfr_core.matching.matcher import Matcher
from hfr_core.scorers.base import Side
from hfr_core.storage.workspace import Workspace

TEMPLATE_BATCH_SIZE = 5000


def create_gallery(matcher: Matcher, directory: Path) -> Gallery:
    """Open the SQLite gallery in `directory`, never that of HFR_GALLERY_URL, with `matcher` as its live release."""
    gallery = open_gallery(Workspace(directory))
    matcher.save(get_release_directory(gallery.database.workspace, matcher.id))
    activate_release(gallery.database, matcher.id)
    return gallery


def compute_templates(matcher: Matcher, images: list[ImageSource], side: Side) -> np.ndarray:
    """Return the templates of the usable `images`."""
    batches = map_in_threads(lambda batch: matcher.embed_batch(side, batch), images, "Templates")
    return np.array([result for batch in batches for result in batch if isinstance(result, np.ndarray)])


def sample_templates(real_templates: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Yield `count` templates in batches, from a normal distribution fitted to `real_templates`."""
    random = np.random.default_rng(0)
    variances, axes = np.linalg.eigh(np.cov(real_templates.T))
    mean, mixing = real_templates.mean(axis=0), (axes * np.sqrt(variances.clip(min=0))).T.astype(np.float32)
    for start in range(0, count, TEMPLATE_BATCH_SIZE):
        yield mean + random.standard_normal((min(TEMPLATE_BATCH_SIZE, count - start), len(mean)), np.float32) @ mixing


def insert_templates(gallery: Gallery, batches: Iterable[np.ndarray]) -> None:
    """Store each template as a subject with attributes and no image. Its id is its index in the gallery."""
    for templates in batches:
        state = read_current_state(gallery.database)
        photos = [
            PendingPhoto(str(index), "", _build_details(index), b"", {str(state.live): template})
            for index, template in enumerate(templates, state.last_photo)
        ]
        with gallery.database.begin_write() as connection:
            store_photos(connection, photos)


def _build_details(index: int) -> PhotoDetails:
    attributes = {"born": str(1940 + index % 60), "district": f"district {index % 23}", "file": f"F-{index}"}
    return PhotoDetails(name="", attributes=attributes)

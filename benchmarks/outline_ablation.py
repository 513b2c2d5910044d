"""Measure how much a preset relies on hair and face outline.

python -m benchmarks.outline_ablation MANIFEST PRESET [KEY=VALUE...]

Each test probe keeps its inner face, and takes the rest of the image from the training probe of the nearest
brightness. This simulates a forensic composite, whose witness never saw the hair, pose and clothes of the photo.
"""

import sys
from itertools import batched
from pathlib import Path

import cv2
import numpy as np

from hfr_core.cache.store import FeatureStore
from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.compute.mappers import BATCH_SIZE
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import PortraitSettings
from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.datasets.protocols import build_protocol_folds
from hfr_core.evaluation.metrics import Scores
from hfr_core.features.extraction import extract_features
from hfr_core.imaging.alignment import PORTRAIT_SIZE
from hfr_core.imaging.faces import Face
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.similarity import SubjectTemplates
from hfr_core.storage.workspace import Workspace

INNER_FACE_RADII = (42, 50)  # horizontal and vertical, in pixels


def read_probes(faces: StoredFaces) -> tuple[np.ndarray, np.ndarray]:
    """Return the subjects and the portraits of the probes in `faces`."""
    probes = faces.select_subset([sample for sample in faces.samples if not sample.is_photo])
    portraits = [entry.read_array() for entry in probes.entries[PortraitSettings()]]
    return np.array([sample.subject for sample in probes.samples]), np.stack(portraits)


def replace_outlines(portraits: np.ndarray, donors: np.ndarray) -> np.ndarray:
    """Blend the inner face of each portrait into the donor whose inner face has the nearest mean brightness."""
    canvas, center = np.zeros((PORTRAIT_SIZE, PORTRAIT_SIZE), np.float32), (PORTRAIT_SIZE // 2,) * 2
    mask = cv2.GaussianBlur(cv2.ellipse(canvas, center, INNER_FACE_RADII, 0, 0, 360, (1,), -1), (0, 0), 3)[..., None]
    brightness, donor_brightness = ((images * mask).mean(axis=(1, 2, 3)) for images in (portraits, donors))
    nearest_donors = donors[np.abs(brightness[:, None] - donor_brightness).argmin(axis=1)]
    return (mask * portraits + (1 - mask) * nearest_donors).astype(np.uint8)


def main(manifest: str, preset: str, *assignments: str) -> None:
    settings = load_settings(preset, (), [*assignments, "skip_failed=true"])
    store = FeatureStore.from_workspace(Workspace.from_environment())
    fold = build_protocol_folds(read_manifest(Path(manifest)), settings)[0]
    train, test = extract_features(fold.train, settings, store), extract_features(fold.test, settings, store)
    matcher, photos = Matcher.fit(settings, train), test.select_subset(select_photos(test.samples))
    gallery = SubjectTemplates([photo.subject for photo in photos.samples], matcher.embed_stored(photos, "gallery"))
    subjects, portraits = read_probes(test)
    conditions = {"original outline": portraits, "replaced outline": replace_outlines(portraits, read_probes(train)[1])}
    for label, probes in conditions.items():
        faces = [Face.from_portrait(portrait) for portrait in probes]
        templates = np.concatenate([matcher.embed_faces(batch, "probe") for batch in batched(faces, BATCH_SIZE)])
        scores = Scores(gallery.score(templates), subjects, gallery.ids, np.zeros(len(faces), bool))
        rank_1, rank_10 = scores.compute_cmc([1, 10])
        print(f"{label}: rank-1 {rank_1:.1%}, rank-10 {rank_10:.1%}, gallery of {len(gallery.ids):,}")


if __name__ == "__main__":
    main(*sys.argv[1:])

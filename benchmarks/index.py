"""Compare hfr's index with FAISS's flat index: `python -m benchmarks.index MANIFEST MODEL [TEMPLATES]`.

Both get the same templates and return the top 50. hfr's time includes reading its candidates from the database.
"""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.galleries import compute_templates, create_gallery, insert_templates, sample_templates
from benchmarks.measurement import measure_median_milliseconds
from hfr_core import load_matcher, open_gallery
from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.gallery import DEFAULT_TOP_K
from hfr_core.gallery.api import Gallery
from hfr_core.imaging.augmentation import Distortion
from hfr_core.imaging.faces import Face, extract_face
from hfr_core.imaging.sources import ImageSource
from hfr_core.matching.matcher import Matcher
from hfr_core.storage.workspace import Workspace

PROBE_COUNT = 256
PROBE_BATCH_SIZE = 64
CROPS_PER_PHOTO = 8


def augment_images(matcher: Matcher, images: list[ImageSource]) -> list[ImageSource]:
    """Return `CROPS_PER_PHOTO` copies of each image that has a face, each with slightly perturbed landmarks."""
    random, distortion = np.random.default_rng(0), Distortion(landmark_error=0.05)
    faces = ((image, extract_face(image, matcher.settings.faces)) for image in images)
    return [
        replace(image, landmarks=distortion.perturb_landmarks(face.landmarks, (10**6, 10**6), random))
        for image, face in faces
        if isinstance(face, Face) and face.landmarks
        for _ in range(CROPS_PER_PHOTO)
    ]


def search_top_k(gallery: Gallery, release: str, probes: np.ndarray) -> list[list[int]]:
    """Return the gallery indices of each probe's top candidates."""
    ranking = gallery.searcher.rank_templates(release, probes, DEFAULT_TOP_K)
    assert ranking
    return [[int(candidate.subject) for candidate in candidates] for candidates in ranking.candidates]


def compute_recall(actual: list[list[int]], expected: Iterable[np.ndarray]) -> float:
    return float(np.mean([np.isin(exact, returned).mean() for returned, exact in zip(actual, expected, strict=True)]))


def get_resident_megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def measure_first_search(directory: Path, release: str, probe: np.ndarray) -> tuple[float, float]:
    """Return the seconds of a first search, and the resident megabytes after it. Call this in a new process."""
    start, gallery = time.perf_counter(), open_gallery(Workspace(directory))
    search_top_k(gallery, release, probe)
    return time.perf_counter() - start, get_resident_megabytes()


def main(manifest: str, model: str, count: str = "1000000") -> None:
    import faiss

    matcher, samples, template_count = load_matcher(model), read_manifest(Path(manifest)), int(count)
    photos = augment_images(matcher, [photo.image for photo in select_photos(samples)])
    real_templates = compute_templates(matcher, photos, "gallery")
    probe_images = [sample.image for sample in samples if not sample.is_photo][-PROBE_COUNT:]
    probes, release = compute_templates(matcher, probe_images, "probe"), matcher.id
    with tempfile.TemporaryDirectory() as directory:
        gallery = create_gallery(matcher, Path(directory, "real"))
        insert_templates(gallery, np.array_split(real_templates, 10))
        exact = np.argsort(-probes.astype(float) @ real_templates.T)[:, :DEFAULT_TOP_K]
        recall = compute_recall(search_top_k(gallery, release, probes), exact)
        print(f"{len(real_templates):,} real templates of {real_templates.shape[1]:,}: {recall:.3%} exact")

        gallery = create_gallery(matcher, Path(directory, "large"))
        faiss_index = faiss.IndexFlatIP(real_templates.shape[1])
        insert_templates(gallery, sample_templates(real_templates, template_count))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            arguments = (Path(directory, "large"), release, probes[:1])
            first_search_seconds, process_megabytes = pool.apply(measure_first_search, arguments)
        resident_megabytes = [get_resident_megabytes()]
        candidates = search_top_k(gallery, release, probes)
        resident_megabytes.append(get_resident_megabytes())
        for templates in sample_templates(real_templates, template_count):
            faiss_index.add(templates)
        resident_megabytes.append(get_resident_megabytes())
        hfr_megabytes, faiss_megabytes = np.diff(resident_megabytes)
        recall = compute_recall(candidates, faiss_index.search(probes, DEFAULT_TOP_K)[1])
        print(f"{template_count:,} synthetic templates: {recall:.3%} of FAISS's top 50")
        print(f"  memory: hfr {hfr_megabytes:,.0f} MB, {process_megabytes:,.0f} MB with its process")
        print(f"  memory: FAISS {faiss_megabytes:,.0f} MB")
        print(f"  a first search, which reads the gallery: {first_search_seconds:.1f} s")

        searches: dict[str, Callable[[np.ndarray], object]] = {
            "hfr": partial(search_top_k, gallery, release),
            "FAISS": partial(faiss_index.search, k=DEFAULT_TOP_K),
        }
        for batch_size, repeat_count in ((1, 31), (PROBE_BATCH_SIZE, 3)):
            batches = [probes[index * batch_size :][:batch_size] for index in range(repeat_count + 1)]
            hfr_ms, faiss_ms = measure_median_milliseconds(searches, batches).values()
            print(f"  {batch_size} probe(s): hfr {hfr_ms:.1f} ms, FAISS {faiss_ms:.1f} ms: {faiss_ms / hfr_ms:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])

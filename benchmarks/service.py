"""Compare enrollment and HTTP search with dlib: `python -m benchmarks.service MANIFEST MODEL [PYTHON...]`.

Each PYTHON is an interpreter with another build of dlib. dlib_peer.py lists the model files that dlib needs.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx

from benchmarks.commands import start_hfr, start_service
from benchmarks.galleries import compute_templates, create_gallery, insert_templates, sample_templates
from benchmarks.measurement import measure_median_milliseconds
from hfr_core import load_matcher
from hfr_core.compute.cpus import get_cpu_count
from hfr_core.datasets.manifests import Sample, read_manifest, select_photos
from hfr_core.imaging.faces import Face, extract_face
from hfr_core.storage.locations import Location

GALLERY_SIZE = 100_000
SEARCH_COUNT = 200


def measure_dlib(interpreters: Sequence[str], images: Sequence[Location]) -> dict[str, dict[str, float]]:
    """Return the median `total` and `embedding` milliseconds per image, for each interpreter's build of dlib."""
    script, environment = Path(__file__).with_name("dlib_peer.py"), os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    results = (
        json.loads(subprocess.check_output([python, script, *map(str, images)], env=environment))
        for python in interpreters
    )
    return {f"dlib {'with' if result.pop('blas') else 'without'} BLAS": result for result in results}


def link_photos(photos: Sequence[Sample], copy_count: int, directory: Path) -> Path:
    """Create and return `directory`, with links to each photo under `copy_count` different subject ids."""
    directory.mkdir()
    for index, photo in enumerate([*photos] * copy_count):
        (directory / f"photo-{index}{photo.image.path.suffix}").symlink_to(str(photo.image.path))
    return directory


def main(manifest: str, model: str, *other_interpreters: str) -> None:
    matcher, samples = load_matcher(model), read_manifest(Path(manifest))
    photos, interpreters = select_photos(samples), [sys.executable, *other_interpreters]
    probes = [sample.image for sample in samples if not sample.is_photo][-SEARCH_COUNT:]
    sketches = [probe.path for probe in probes if isinstance(extract_face(probe, matcher.settings.faces), Face)]
    with tempfile.TemporaryDirectory() as directory:
        for name, milliseconds in measure_dlib(interpreters, [photo.image.path for photo in photos[::10]]).items():
            rate = 1000 * get_cpu_count() / milliseconds["total"]
            print(f"{name}: at most {rate:.0f} photos/s, assuming linear scaling over the cores")
        for copy_count in (1, 10):
            create_gallery(matcher, workspace := Path(directory, str(copy_count)))
            photo_directory = link_photos(photos, copy_count, Path(directory, f"photos-{copy_count}"))
            start = time.perf_counter()
            count = json.loads(start_hfr(workspace, "enroll", photo_directory, "--json").communicate()[0])["enrolled"]
            print(f"hfr enroll, {count:,} photos, start to end: {count / (time.perf_counter() - start):.0f} photos/s")

        gallery = create_gallery(matcher, Path(directory, "1"))
        real_templates = compute_templates(matcher, [photo.image for photo in photos], "gallery")
        insert_templates(gallery, sample_templates(real_templates, GALLERY_SIZE - gallery.status().gallery_size))
        with start_service(gallery) as (_, options), httpx.Client(**options) as client:

            def post_search(sketch: Location, **fields: str) -> None:
                client.post("/v1/search", files={"image": sketch.read_bytes()}, data=fields).raise_for_status()

            requests: dict[str, Callable[[Location], object]] = {
                "POST /v1/search": post_search,
                "the same with a filter": lambda sketch: post_search(sketch, filter="born=1950..1970"),
                "the same with landmarks": lambda sketch: post_search(sketch, landmarks="80,100,140,100"),
            }
            for name, latency in measure_median_milliseconds(requests, sketches).items():
                print(f"{name}, {GALLERY_SIZE:,} enrolled: {latency:.1f} ms")
        for name, milliseconds in measure_dlib(interpreters, sketches).items():
            total, embedding = milliseconds["total"], milliseconds["embedding"]
            print(f"{name}: {total:.1f} ms from file to vector, {embedding:.1f} ms without face detection")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Compare enrollment with OpenCV's YuNet and SFace pipeline, on the same photos and cores.

python -m benchmarks.enrollment MANIFEST PRESET_OR_MODEL [PRESET_OR_MODEL ...] [--photos N] [--rounds N]

A preset is trained on the manifest first. Every round enrolls the manifest's photos, without landmarks, into an empty
gallery. OpenCV runs in one thread per core, detects once at the size of hfr's first scan, and stores nothing.
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.commands import HFR
from benchmarks.galleries import create_gallery
from benchmarks.measurement import measure_command
from hfr_core import load_matcher
from hfr_core.compute.cpus import get_cpu_count
from hfr_core.config.presets import PRESET_NAMES
from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.imaging.detection import SCAN_SIDES
from hfr_core.imaging.yunet import SCORE_THRESHOLD
from hfr_core.matching.matcher import Matcher
from hfr_core.storage.pretrained import BACKBONE_FILES, YUNET

PEER = "OpenCV"


class Duration(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


class OpenCvPipeline(threading.local):
    """A detector and a recognizer for each thread, since they are not thread-safe."""

    def __init__(self) -> None:
        self.detector = cv2.FaceDetectorYN.create(str(YUNET.fetch()), "", (SCAN_SIDES[0],) * 2, SCORE_THRESHOLD)
        self.recognizer = cv2.FaceRecognizerSF.create(str(BACKBONE_FILES["sface"].fetch()), "")

    def embed_photo(self, path: Path) -> np.ndarray | None:
        image = cv2.imread(str(path))
        assert image is not None
        scale = min(1, SCAN_SIDES[0] / max(image.shape))
        resized = cv2.resize(image, None, fx=scale, fy=scale)
        self.detector.setInputSize(resized.shape[1::-1])
        faces = self.detector.detect(resized)[1]
        return None if faces is None else self.recognizer.feature(self.recognizer.alignCrop(image, faces[0] / scale))


def measure_duration(function: Callable[[], object]) -> Duration:
    """The CPU time includes that of child processes."""
    wall_start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    function()
    return Duration(time.perf_counter() - wall_start, sum(os.times()[:4]) - cpu_start)


def measure_opencv(pool: ThreadPoolExecutor, pipeline: OpenCvPipeline, photos: Sequence[Path]) -> Duration:
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)  # one photo per thread is faster than several threads per photo
    duration = measure_duration(lambda: list(pool.map(pipeline.embed_photo, photos)))
    cv2.setNumThreads(thread_count)
    return duration


def measure_library(matcher: Matcher, photos: Sequence[Path]) -> Duration:
    with tempfile.TemporaryDirectory() as workspace:
        gallery = create_gallery(matcher, Path(workspace))
        gallery.enroll("warm-up", photos[0])
        return measure_duration(partial(gallery.enroll, "subject", photos))


def measure_cli(matcher: Matcher, photos: Sequence[Path]) -> Duration:
    """Include the start of the process, and the loading of the model."""
    with tempfile.TemporaryDirectory() as workspace, tempfile.TemporaryDirectory() as directory:
        create_gallery(matcher, Path(workspace))
        for index, photo in enumerate(photos):
            Path(directory, f"{index}{photo.suffix}").symlink_to(photo.absolute())
        return measure_duration(partial(measure_command, [HFR, "enroll", directory], Path(workspace)))


def load_or_train_matcher(name: str, manifest: Path) -> Matcher:
    if name not in PRESET_NAMES:
        return load_matcher(name)
    with tempfile.TemporaryDirectory() as directory:
        model = Path(directory, "model")
        measure_command([HFR, "train", manifest, "--preset", name, "--out", model], Path(directory, "workspace"))
        return load_matcher(model)


def print_table(durations: dict[str, list[Duration]], photo_count: int) -> None:
    medians = {name: Duration(*map(median, zip(*rounds, strict=True))) for name, rounds in durations.items()}
    print(f"\n{photo_count:,} photos on {get_cpu_count()} cores\n")
    print("| | Photos per second | Speedup | CPU time per photo | Speedup |\n|---|--:|--:|--:|--:|")
    for name, (wall_seconds, cpu_seconds) in medians.items():
        print(
            f"| {name} | {photo_count / wall_seconds:.1f} | {medians[PEER].wall_seconds / wall_seconds:.2f}x "
            f"| {1000 * cpu_seconds / photo_count:.1f} ms | {medians[PEER].cpu_seconds / cpu_seconds:.2f}x |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("models", nargs="+", help="presets, or directories of trained models")
    parser.add_argument("--photos", type=int, help="the maximum number of photos")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    photos = [Path(str(sample.image.path)) for sample in select_photos(read_manifest(arguments.manifest))]
    photos = photos[: arguments.photos]
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        measurements = {PEER: partial(measure_opencv, pool, OpenCvPipeline())}
        measurements[PEER](photos[: 4 * get_cpu_count()])  # loads the networks in each thread
        for name in arguments.models:
            matcher = load_or_train_matcher(name, arguments.manifest)
            measurements[f"`{name}`, `Gallery.enroll`"] = partial(measure_library, matcher)
            measurements[f"`{name}`, `hfr enroll`"] = partial(measure_cli, matcher)
        durations: dict[str, list[Duration]] = {name: [] for name in measurements}
        for _ in range(arguments.rounds):
            for name, measure in measurements.items():
                durations[name].append(measure(photos))
                print(f"{name}: {durations[name][-1].wall_seconds:.1f} s", flush=True)
    print_table(durations, len(photos))


if __name__ == "__main__":
    main()

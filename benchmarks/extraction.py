"""Measure the overhead of Ray, Parquet and Prefect on extraction, against a plain process pool.

python -m benchmarks.extraction MANIFEST [PRESET] [ROUNDS]

Each implementation runs in its own process, and is timed after a warm-up on other files.
"""

import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched, cycle, islice
from pathlib import Path

import numpy as np

from flows.environment import WORKER_VARIABLES, isolate_environment
from hfr_core.compute.mappers import BATCH_SIZE
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import PhowSettings, Settings
from hfr_core.datasets.manifests import Sample, read_manifest
from hfr_core.features.extraction import compute_view
from hfr_core.imaging.faces import Face, extract_face
from hfr_core.storage.workspace import Workspace

FILE_COUNT = 5000
WARM_UP_FILE_COUNT = 200


def write_distinct_files(samples: Sequence[Sample], directory: Path) -> list[Sample]:
    """Return copies of `samples` without landmarks. Each file has unique trailing bytes, so none is a cache hit."""
    copies = []
    for index, sample in enumerate(islice(cycle(samples), WARM_UP_FILE_COUNT + FILE_COUNT)):
        path = directory / f"{index}{sample.image.path.suffix}"
        path.write_bytes(sample.image.read_bytes() + b"%d" % index)
        copies.append(replace(sample, image=replace(sample.image, path=path, landmarks=None)))
    return copies


def extract_batch(settings: Settings, samples: Sequence[Sample]) -> None:
    """Decode, detect, align and run the kernels, without hashing, returning or storing anything."""
    (view,) = settings.views
    portrait_views = [] if isinstance(view, PhowSettings) else [view]
    faces = [extract_face(sample.image, settings.faces, *portrait_views) for sample in samples]
    for face in faces:
        if isinstance(face, Face):
            compute_view(face, view)


def measure_process_pool(worker_count: int, samples: Sequence[Sample], settings: Settings) -> float:
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        return measure_seconds(
            lambda subset: list(pool.map(partial(extract_batch, settings), batched(subset, BATCH_SIZE))), samples
        )


def measure_platform(worker_count: int, samples: Sequence[Sample], settings: Settings) -> float:
    from flows.integrations.platform import open_platform

    os.environ["RAY_OVERRIDE_RESOURCES"] = f'{{"CPU": {worker_count}}}'
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    root = Path(str(samples[0].image.path)).with_name("workspace")
    try:
        with open_platform(Workspace(root)) as platform:
            from flows.integrations.prefect.tasks import run_flow
            from flows.pipelines.run import extract_job

            return measure_seconds(lambda subset: run_flow(extract_job, platform, subset, settings), samples)
    finally:
        shutil.rmtree(root)


def measure_seconds(extract_samples: Callable[[Sequence[Sample]], object], samples: Sequence[Sample]) -> float:
    """Warm up on the first `WARM_UP_FILE_COUNT` samples, and return the seconds that the others take."""
    extract_samples(samples[:WARM_UP_FILE_COUNT])
    start = time.perf_counter()
    extract_samples(samples[WARM_UP_FILE_COUNT:])
    return time.perf_counter() - start


def main(manifest: str, preset: str = "bovw", round_count: str = "3") -> None:
    isolate_environment()
    os.environ.update(WORKER_VARIABLES, OMP_NUM_THREADS="1")
    settings = load_settings(preset, (), ["skip_failed=true"])
    implementations = {"pool": measure_process_pool, "platform": measure_platform}
    durations: dict[tuple[str, int], list[float]] = {}
    with tempfile.TemporaryDirectory() as directory:
        samples = write_distinct_files(read_manifest(Path(manifest)), Path(directory))
        for _ in range(int(round_count)):
            for worker_count in (1, 2):
                for name, measure in implementations.items():
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                        seconds = executor.submit(measure, worker_count, samples, settings).result()
                    durations.setdefault((name, worker_count), []).append(seconds)
                    print(f"{name}, {worker_count} worker(s): {seconds:.1f} s", flush=True)
    for statistic in (np.median, np.min):  # the minimum is informative, because other load can only add time
        summary = {key: statistic(values) for key, values in durations.items()}
        print(f"\nBy the {statistic.__name__} of the rounds:")
        for name in implementations:
            speedup = summary[name, 1] / summary[name, 2]
            print(f"{name}: {FILE_COUNT / summary[name, 2]:.0f} files/s on two workers, {speedup:.2f}x one")
        for worker_count in (1, 2):
            overhead = summary["platform", worker_count] / summary["pool", worker_count] - 1
            print(f"On {worker_count} worker(s), the platform adds {overhead:.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])

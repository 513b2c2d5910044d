"""Benchmark the BoVW kernels against cyvlfeat, scikit-learn and FAISS on one core, and on a GPU if there is one.

python -m benchmarks.kernel [MANIFEST]
"""

import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import cv2
import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from hfr_core import phow
from hfr_core.compute.simd import CPU_FEATURES
from hfr_core.config.schema import FaceSettings
from hfr_core.datasets.manifests import read_manifest
from hfr_core.datasets.synthetic import synthesize_dataset
from hfr_core.features.bovw.dictionary import fit_dictionary
from hfr_core.features.bovw.feature import BovwFeature, BovwSettings
from hfr_core.features.bovw.histograms import get_histogram_layout
from hfr_core.imaging.faces import Face, extract_face

FACE_COUNT, ROUND_COUNT, GPU_BATCH_SIZE = 40, 7, 512
PAPER_SETTINGS = BovwSettings()
# Restricts hfr and every baseline to AVX2 on a CPU that has AVX-512.
AVX2_ONLY_VARIABLES = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi2",
    "OPENBLAS_CORETYPE": "Haswell",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FAISS_OPT_LEVEL": "avx2",
    "FAISS_SIMD_LEVEL": "AVX2",
    "OPENCV_CPU_DISABLE": "AVX512-SKX",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def measure_milliseconds(
    functions: Mapping[str, Callable[[np.ndarray], object]], images: np.ndarray
) -> dict[str, float]:
    """Return each function's median time per image. Runs are interleaved, so that load variation affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUND_COUNT + 1):
        for name, run in functions.items():
            start = time.perf_counter()
            for image in images:
                run(image)
            times[name].append((time.perf_counter() - start) * 1000 / len(images))
    return {name: float(np.median(samples[1:])) for name, samples in times.items()}


def print_comparison(title: str, times: dict[str, float]) -> None:
    hfr_time = times.pop("hfr")
    baselines = ", ".join(f"{name} {elapsed:.2f} ms" for name, elapsed in times.items())
    print(
        f"{title}: hfr {hfr_time:.2f} ms; {baselines}; {min(times.values()) / hfr_time:.1f}x the best baseline",
        flush=True,
    )


def benchmark_cpu(crops: np.ndarray, words: np.ndarray) -> None:
    import faiss
    from cyvlfeat.sift import phow as vlfeat_phow
    from sklearn.cluster import KMeans

    centers = words.astype(np.float32)
    index, kmeans = faiss.IndexFlatL2(128), KMeans(len(words), init=centers, n_init=1, max_iter=1).fit(centers)
    index.add(centers)
    bovw = BovwFeature(PAPER_SETTINGS, words)

    def compute_baseline_descriptors(image: np.ndarray) -> np.ndarray:
        return vlfeat_phow(image, step=PAPER_SETTINGS.phow.step)[1]

    def build_baseline(find_nearest: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
        return lambda image: np.bincount(find_nearest(compute_baseline_descriptors(image).astype(np.float32)).ravel())

    cv2.setNumThreads(1)
    with threadpool_limits(1):
        blas = {pool.get("architecture") for pool in threadpool_info() if pool["user_api"] == "blas"}
        level = "AVX-512" if "+avx512f" in CPU_FEATURES else "no AVX-512"
        print(f"One {platform.machine()} core, {level}; BLAS kernels: {', '.join(sorted(map(str, blas)))}")
        functions = {"hfr": phow, "cyvlfeat": compute_baseline_descriptors}
        print_comparison("  descriptors, 150x150", measure_milliseconds(functions, crops))
        print_comparison(
            "  descriptors, 900x1200", measure_milliseconds(functions, cv2.resize(crops[0], (900, 1200))[None])
        )
        histogram_functions = {
            "hfr": lambda image: bovw.compute_histograms(image[None]),
            "cyvlfeat + scikit-learn": build_baseline(kmeans.predict),
            "cyvlfeat + FAISS": build_baseline(lambda descriptors: index.search(descriptors, 1)[1]),
        }
        print_comparison("  face to 600-word histogram", measure_milliseconds(histogram_functions, crops))


def benchmark_gpu(crops: np.ndarray, words: np.ndarray) -> None:
    import torch

    from hfr_core.features.bovw.histograms_torch import count_words_on_device

    if not torch.cuda.is_available():
        print("No GPU.")
        return
    layout = get_histogram_layout(PAPER_SETTINGS.layout, crops.shape[1:], PAPER_SETTINGS.phow)
    batch = np.resize(crops, (GPU_BATCH_SIZE, *crops.shape[1:]))
    faces, word_tensor, cells = (torch.tensor(array, device="cuda") for array in (batch, words, layout.cells))

    def count_batch(_: np.ndarray) -> None:
        count_words_on_device(faces, word_tensor, cells, layout.cell_count, PAPER_SETTINGS.phow)
        torch.cuda.synchronize()

    elapsed = measure_milliseconds({"hfr": count_batch}, crops)["hfr"]
    faces_per_second = GPU_BATCH_SIZE * 1000 / elapsed
    print(f"{torch.cuda.get_device_name()}: {faces_per_second:,.0f} faces/s, crop to histogram on the device")


def main(manifest: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as directory:
        samples = read_manifest(
            Path(manifest) if manifest else synthesize_dataset(Path(directory), FACE_COUNT // 5, seed=0)
        )
        faces = [extract_face(sample.image, FaceSettings()) for sample in samples[:FACE_COUNT]]
    crops = np.stack([face.crop for face in faces if isinstance(face, Face)])
    words = fit_dictionary(np.concatenate([phow(crop)[::5] for crop in crops]), PAPER_SETTINGS.words, seed=0)
    if "NUMBA_CPU_NAME" not in os.environ:
        print(f"Faces: {manifest or 'synthetic'}")
        benchmark_gpu(crops, words)
    benchmark_cpu(crops, words)
    if "+avx512f" in CPU_FEATURES:
        subprocess.run(
            [sys.executable, "-m", "benchmarks.kernel", *sys.argv[1:]], env=os.environ | AVX2_ONLY_VARIABLES, check=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Compare a sweep of 24 trials with scikit-learn's GridSearchCV: `python -m benchmarks.sweep MANIFEST [PEER...]`.

Both start from stored descriptors, and have the same folds, sample size and cores. The peer `plain` fits every
pipeline from scratch; `memory` caches its dictionaries and training histograms.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.commands import start_hfr
from benchmarks.sweep_peer import FOLD_COUNT, PCA_DIMENSIONS, WORD_COUNTS, measure_grid_search


def measure_hfr_sweep(manifest: Path, workspace: Path) -> tuple[float, list[float]]:
    """Return the seconds of `hfr sweep`, including the start-up of Prefect, MLflow and Ray, and each trial's MRR."""
    overrides = [f"sweep.space={{words: {WORD_COUNTS}, pca: {PCA_DIMENSIONS}}}", f"folds={FOLD_COUNT}", "trials=24"]
    flags = ["--preset=bovw", *(f"--set={override}" for override in overrides), "--json"]
    start = time.perf_counter()
    trials = json.loads(start_hfr(workspace, "sweep", manifest, *flags).communicate()[0])["sweep"]["trials"]
    return time.perf_counter() - start, [trial["mrr"] for trial in trials]


def print_timing(name: str, seconds: float, scores: list[float]) -> None:
    summary = f"MRR of {len(scores)} trials: best {max(scores):.3f}, mean {np.mean(scores):.3f}"
    print(f"{name}: {seconds:.1f} s; {summary}", flush=True)


def main(manifest: str, *peers: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        workspace = Path(directory, "workspace")
        start_hfr(workspace, "extract", manifest, "--preset=bovw").communicate()
        for name in ("hfr sweep", "hfr sweep, repeated"):
            print_timing(name, *measure_hfr_sweep(Path(manifest), workspace))
        for name in peers:
            print_timing(
                f"GridSearchCV, {name}", *measure_grid_search(Path(manifest), Path(directory), name == "memory")
            )


if __name__ == "__main__":
    main(*sys.argv[1:])

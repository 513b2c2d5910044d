"""Feature extraction into the store, atomic writes and mappers."""

import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from hfr_core import HfrError, phow
from hfr_core.cache.store import FeatureStore
from hfr_core.compute.mappers import map_in_threads, map_serially
from hfr_core.features.extraction import extract_features
from hfr_core.imaging.alignment import Landmarks
from hfr_core.imaging.faces import extract_face
from hfr_core.storage.atomic_writes import open_atomic
from tests.support.images import replace_content, replace_with_blank


def test_shard_is_standard_parquet_with_descriptors(fold, settings, tmp_path):
    extract_features(fold.train[:3], settings, FeatureStore(tmp_path))
    (shard,) = tmp_path.glob("descriptors/*/*.parquet")
    expected = [phow(extract_face(sample.image, settings.faces).crop).tobytes() for sample in fold.train[:3]]
    assert pq.read_table(shard)["descriptors"].to_pylist() == expected


def test_extraction_computes_only_missing_or_changed_images(fold, settings, tmp_path):
    def count_computed(samples, settings=settings):
        return extract_features(samples, settings, FeatureStore(tmp_path)).computed

    first, *rest = fold.train[:20]
    assert count_computed(rest) == 19
    assert count_computed([first, *rest]) == 1
    assert count_computed(rest[::-1], settings.apply_overrides({"words": 9})) == 0
    assert count_computed([replace_content(first, fold.test[0].image.read_bytes()), *rest]) == 1
    assert (
        count_computed(
            [replace(first, image=replace(first.image, landmarks=Landmarks.from_coordinates([70, 80, 120, 80])))]
        )
        == 1
    )
    assert count_computed([first], settings.apply_overrides({"step": 4})) == 1
    assert count_computed([first], settings.apply_overrides({"cropped": True})) == 1


def test_damaged_shard_is_rebuilt_and_temp_files_are_deleted(fold, settings, tmp_path):
    extract_features(fold.train[:4], settings, FeatureStore(tmp_path))
    (shard,) = tmp_path.glob("descriptors/*/*.parquet")
    original = shard.read_bytes()
    shard.write_bytes(original[:1000])
    shard.with_name(".left.part").touch()
    assert extract_features(fold.train[:4], settings, FeatureStore(tmp_path)).computed == 4
    assert shard.read_bytes() == original
    assert not list(tmp_path.rglob("*.part"))


def test_fingerprint_depends_on_content_and_labels_not_order(fold, settings, store, faces):
    def compute_fingerprint(samples):
        return extract_features(samples, settings, store).fingerprint

    assert compute_fingerprint(fold.train[::-1]) == faces.fingerprint
    assert compute_fingerprint(fold.train[1:]) != faces.fingerprint
    assert compute_fingerprint([replace(fold.train[0], subject="other"), *fold.train[1:]]) != faces.fingerprint


def test_unusable_images_are_listed_or_skipped(fold, settings, store):
    samples = [replace_with_blank(fold.train[0]), replace_content(fold.train[1], b"text"), *fold.train[2:]]
    message = r"(?s)2 of 39 .* bad_share is 0.05.*row 2, .*0.png: it is blank.*row 3, .*1.png: not a JPEG.*skip_failed"
    with pytest.raises(HfrError, match=message):
        extract_features(samples[:39], settings, store)
    for count, overrides in ((40, {}), (20, {"bad_share": 0.1}), (3, {"skip_failed": True})):
        faces = extract_features(samples[:count], settings.apply_overrides(overrides), store)
        assert (list(faces.failures), len(faces.samples)) == (samples[:2], count - 2)


def test_peak_memory_is_independent_of_image_count(fold, settings, faces, tmp_path):
    def measure_peak_memory(samples):
        tracemalloc.start()
        extract_features(samples, settings, FeatureStore(tmp_path / str(len(samples))), map_serially)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(fold.train + fold.test) < 1.2 * measure_peak_memory(fold.train[:32])


def test_concurrent_callers_compute_array_once(tmp_path):
    calls = []

    def compute_array():
        calls.append(time.sleep(0.1))
        return np.arange(6, dtype=np.uint16).reshape(2, 3)

    with ThreadPoolExecutor(4) as pool:
        arrays = list(
            pool.map(lambda _: FeatureStore(tmp_path).get_or_compute_array("things", "key", compute_array), range(4))
        )
    assert len(calls) == 1
    assert all(array.dtype == np.uint16 and array.tolist() == [[0, 1, 2], [3, 4, 5]] for array in arrays)


def test_failed_atomic_write_keeps_previous_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), open_atomic(tmp_path / "file") as temp_file:
        temp_file.write(b"ne")
        raise OSError("full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_overlapping_mappers_restore_blas_threads():
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        before, (first, second) = get_blas_thread_counts(), (map_in_threads(list, [1], "") for _ in range(2))
        assert (next(first), next(second), list(first), get_blas_thread_counts()) == ([1], [1], [], {1})
        assert (list(second), get_blas_thread_counts()) == ([], before)

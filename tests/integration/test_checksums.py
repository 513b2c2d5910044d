"""Damage at any offset of a stored file is detected or leaves the result unchanged."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from hfr_core import HfrError
from hfr_core.cache.ownership import OwnerIndex
from hfr_core.cache.parquet import write_columns
from hfr_core.cache.store import FeatureStore
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import GeneratorSettings, PortraitSettings
from hfr_core.features.extraction import extract_features
from hfr_core.matching.matcher import Matcher
from hfr_core.networks.generator import GENERATOR_FILE, PairGenerator, load_generator
from tests.support.settings import SMALL_DENSE_OVERRIDES

GENERATOR = PairGenerator(GeneratorSettings(), "sketch", {"weight": np.arange(1, 5, dtype=np.float32)}, "abc")


def damage_each_offset(file):
    """Yield after each change to `file`: a flipped bit and a zeroed run at every offset."""
    original = file.read_bytes()
    for offset, byte in enumerate(original):
        for patch in (bytes([byte ^ (1 << offset % 8)]), bytes(min(8, len(original) - offset))):
            if (content := original[:offset] + patch + original[offset + len(patch) :]) != original:
                file.write_bytes(content)
                yield


def test_damaged_shard_gives_original_rows_or_is_deleted(tmp_path):
    shards = FeatureStore(tmp_path).get_shards(PortraitSettings())
    arrays = np.random.default_rng(0).integers(1, 256, (2, 1, 144, 3), np.uint8)
    expected = {"key0": ("pixels0", arrays[0].tobytes()), "key1": ("pixels1", arrays[1].tobytes())}
    shard = shards.write(list(expected), ["pixels0", "pixels1"], arrays)[0].shard
    for _ in damage_each_offset(shard):
        entries = shards._verify_shards(expected.keys(), [shard])
        assert {entry.key: (entry.pixel_hash, entry.read_array().tobytes()) for entry in entries} == (
            expected if shard.exists() else {}
        )


@pytest.mark.parametrize("preset", ["dense", "bovw"])
def test_zeroed_shard_is_rebuilt_and_trains_same_model(preset, settings, fold, tmp_path):
    settings = load_settings("dense", (), SMALL_DENSE_OVERRIDES) if preset == "dense" else settings
    samples = fold.train[:15]
    expected = Matcher.fit(settings, extract_features(samples, settings, FeatureStore(tmp_path / "intact"))).id
    extract_features(samples, settings, store := FeatureStore(tmp_path / "damaged"))
    (shard,) = store.directory.glob("*/*/*.parquet")
    with shard.open("r+b") as file:
        file.seek(10_000)
        file.write(bytes(20_000))
    faces = extract_features(samples, settings, store)
    assert (faces.computed, Matcher.fit(settings, faces).id) == (15, expected)


def test_row_damaged_after_extraction_raises(settings, fold, tmp_path):
    ((entry,),) = extract_features(fold.train[:1], settings, FeatureStore(tmp_path)).entries.values()
    with entry.shard.open("r+b") as file:
        file.seek(10_000)
        file.write(bytes(20_000))
    with pytest.raises(HfrError, match="damaged"):
        entry.read_array()


def test_shard_without_checksums_is_rebuilt_and_erasable(settings, fold, tmp_path):
    extract_features(fold.train[:2], settings, store := FeatureStore(tmp_path))
    (shard,) = tmp_path.glob("descriptors/*/*.parquet")
    pq.write_table(pq.read_table(shard).drop_columns("checksum"), shard, row_group_size=1)
    legacy = shard.read_bytes()
    assert extract_features(fold.train[:2], settings, store).computed == 2
    shard.write_bytes(legacy)
    OwnerIndex.load(store, [fold.train[0].subject]).delete_images(with_orphans=False)
    assert not shard.exists()


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_damaged_array_gives_original_values(dtype, tmp_path):
    expected, store = np.arange(1, 7, dtype=dtype).reshape(2, 3), FeatureStore(tmp_path)
    store.get_or_compute_array("words", 1, expected.copy)
    (file,) = tmp_path.glob("words/*.parquet")
    for _ in damage_each_offset(file):
        np.testing.assert_array_equal(store.get_or_compute_array("words", 1, expected.copy), expected, strict=True)


def test_array_without_checksum_is_recomputed(tmp_path):
    store = FeatureStore(tmp_path)
    write_columns(store.get_location("words", 1).with_suffix(".parquet"), {"words": [7, 7]}, {"shape": "[2]"})
    assert store.get_or_compute_array("words", 1, lambda: np.arange(2)).tolist() == [0, 1]


def test_damaged_result_is_cache_miss(tmp_path):
    store = FeatureStore(tmp_path)
    store.save_result("trials", 1, {"mrr": 0.75})
    assert store.load_result("trials", 1) == {"mrr": 0.75}
    (file,) = tmp_path.glob("trials/*.json")
    assert all(store.load_result("trials", 1) is None for _ in damage_each_offset(file))


def test_damaged_generator_is_rejected(tmp_path):
    (tmp_path / GENERATOR_FILE).write_bytes(GENERATOR.serialize())
    assert load_generator(tmp_path).weights["weight"].tolist() == [1, 2, 3, 4]
    for _ in damage_each_offset(tmp_path / GENERATOR_FILE):
        with pytest.raises(HfrError, match="is damaged"):
            load_generator(tmp_path)


def test_generator_without_checksum_loads(tmp_path):
    metadata = {"format": 1, "id": "abc", "modality": "sketch", "settings": GENERATOR.settings.model_dump()}
    safetensors.numpy.save_file(GENERATOR.weights, tmp_path / GENERATOR_FILE, {"hfr": json.dumps(metadata)})
    assert load_generator(tmp_path).serialize() == GENERATOR.serialize()

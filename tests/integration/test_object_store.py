"""S3 as the store of features and as the DVC remote."""

import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from hfr_core import HfrError, load_matcher
from hfr_core.cache.erasure_guard import ErasureGuard, mark_erased
from hfr_core.cache.store import FeatureStore
from hfr_core.errors import StoreError
from hfr_core.features.extraction import extract_features
from hfr_core.storage.atomic_writes import write_file
from tests.support.paths import BIN, ROOT
from tests.support.servers import Servers


@pytest.fixture(scope="module")
def servers(program, tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("servers")) as servers:
        servers.start_s3(program("weed"))
        yield servers


@pytest.fixture(scope="module")
def bucket(servers):
    with servers.open_bucket() as bucket:
        return bucket


def test_s3_paths_behave_like_local_paths(bucket, tmp_path):
    for root in (tmp_path, bucket / "like files"):
        for name in ("a/é #1?.txt", "a/b/c.txt", "a/d.gz", "ab.txt"):
            write_file(root / name, name)
        (root / "a/d.gz").with_suffix(".zip").unlink(missing_ok=True)
        assert (root / "a/b/../d.gz").read_bytes() == b"a/d.gz"
        assert [path.name for path in root.glob("*.txt")] == ["ab.txt"]
        assert [path.name for path in root.glob("*/*.txt")] == ["é #1?.txt"]
        assert ((root / "a").is_file(), (root / "ab.txt").is_file(), list((root / "c").glob("*"))) == (False, True, [])
        with pytest.raises(FileNotFoundError):
            (root / "none").read_bytes()


def test_corrupt_object_is_recomputed_but_a_failed_read_raises(bucket):
    store = FeatureStore(bucket / "damage")
    store.get_or_compute_array("words", 1, lambda: np.arange(1000))
    (file,) = (store.directory / "words").glob("*.parquet")
    write_file(file, file.read_bytes()[:-200] + b"\xff" * 192 + file.read_bytes()[-8:])
    assert store.get_or_compute_array("words", 1, lambda: np.arange(3)).tolist() == [0, 1, 2]
    with pytest.raises(StoreError), file.open("rb") as stream:
        file.unlink(missing_ok=False)
        stream.read()


def test_erasure_guard_detects_an_erasure_through_the_bucket(bucket, fold):
    guard = ErasureGuard.from_samples(store := FeatureStore(bucket / "erasure"), fold.train)
    mark_erased(store, fold.test[0].subject)
    guard.check_not_erased()
    mark_erased(store, fold.train[0].subject)
    with pytest.raises(HfrError, match="subject was erased"):
        guard.check_not_erased()


def test_denied_access_is_not_skipped_as_a_failed_image(bucket, fold, settings, tmp_path):
    denied_path = replace(bucket, access=tuple((dict(bucket.access) | {"secret_key": "wrong"}).items())) / "face.png"
    samples = [*fold.train[:9], replace(fold.train[9], image=replace(fold.train[9].image, path=denied_path))]
    with pytest.raises(StoreError, match="s3://faces cannot be used"):
        extract_features(samples, settings.apply_overrides({"skip_failed": True}), FeatureStore(tmp_path))


@pytest.mark.parametrize("url", ["gs://faces/model", "s3:/faces/model", "S3://faces/model"])
def test_unsupported_url_is_rejected(url):
    with pytest.raises(HfrError, match="neither a path"):
        load_matcher(url)


def test_dvc_pushes_to_s3_and_pulls_from_it(program, servers, tmp_path):
    def run_dvc(*arguments):
        env = os.environ | servers.aws_variables | {"DVC_SITE_CACHE_DIR": str(tmp_path / "cache")}
        subprocess.run([BIN / "dvc", *arguments], cwd=project, env=env, check=True, capture_output=True)

    def read_model_files():
        return {file: file.read_bytes() for file in model.rglob("*") if file.is_file()}

    project = tmp_path / "project"
    shutil.copytree(ROOT / ".dvc", project / ".dvc", ignore=shutil.ignore_patterns("cache", "tmp"))
    subprocess.run([program("git"), "init", "-q"], cwd=project, check=True)
    model = shutil.copytree(ROOT / "tests/stored", project / "model")
    expected = read_model_files()
    run_dvc("remote", "add", "--local", "--default", "store", "s3://faces/dvc")
    run_dvc("add", "model")
    run_dvc("push")
    for directory in (model, project / ".dvc/cache"):
        shutil.rmtree(directory)
    run_dvc("pull")
    assert read_model_files() == expected != {}

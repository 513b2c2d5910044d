"""The object store, on SeaweedFS with the settings of infra/compose.yaml."""

import secrets
import time
from contextlib import suppress

import pytest

from hfr_core.cache.parquet import read_file, write_columns
from hfr_core.cache.store import FeatureStore
from hfr_core.config.overrides import load_settings
from hfr_core.errors import StoreError
from hfr_core.features.extraction import extract_features
from hfr_core.storage.locations import list_files, parse_location, read_bounded, read_with
from hfr_core.storage.workspace import Workspace
from tests.support.commands import HfrCommand
from tests.support.galleries import create_gallery
from tests.support.servers import Servers

COMPACTION_TIMEOUT_SECONDS = 200


@pytest.fixture(scope="module")
def servers(program, tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("seaweedfs")) as servers:
        servers.start_s3(program("weed"))
        yield servers


@pytest.fixture
def bucket(servers):
    with servers.open_bucket() as bucket:
        yield bucket


def find_on_disk(directory, patterns):
    """Return the `patterns` that occur in any file under `directory`."""
    while True:
        with suppress(FileNotFoundError):  # compaction renamed a file
            contents = [file.read_bytes() for file in directory.rglob("*") if not file.is_dir()]
            return {pattern for pattern in patterns if any(pattern in content for content in contents)}


@pytest.mark.parametrize("replacement", [b"longer than before", b"short", b""], ids=["grown", "shrunk", "emptied"])
def test_object_replaced_between_head_and_get_is_read_consistently(bucket, replacement):
    (path := bucket / "replaced").write_bytes(b"original")
    pending = [replacement]

    def replace_and_read(file):
        if pending:
            path.write_bytes(pending.pop())
        return file.read()

    assert read_with(path, replace_and_read) == replacement


def test_parquet_object_replaced_after_footer_read_is_reread(bucket):
    write_columns(path := bucket / "replaced.parquet", {"key": ["old"]})
    expected = {"key": [str(index) for index in range(100)]}
    pending = [expected]

    def replace_and_read(file):
        if pending:
            write_columns(path, pending.pop())
        return file.read().to_pydict()

    assert read_file(path, replace_and_read) == expected


def test_object_deleted_between_head_and_get_is_missing(bucket):
    (path := bucket / "deleted").write_bytes(b"original")
    with pytest.raises(FileNotFoundError):
        read_with(path, lambda file: path.unlink(missing_ok=False) or file.read())


def test_object_replaced_during_every_read_raises_store_error(bucket):
    (path := bucket / "unstable").write_bytes(b"original")
    with pytest.raises(StoreError, match="replaced during each of 20 reads"):
        read_with(path, lambda file: path.write_bytes(secrets.token_bytes(8)))


def test_object_over_size_limit_is_rejected(bucket):
    (path := bucket / "large").write_bytes(b"0123456789")
    assert read_bounded(path, 10) == b"0123456789"
    with pytest.raises(OSError, match="size of 10 bytes exceeds the limit of 9"):
        read_bounded(path, 9)


def test_damaged_shard_object_is_rebuilt(bucket, fold, settings):
    store = FeatureStore(bucket / "damaged")
    extract_features(fold.train[:2], settings, store)
    (shard,) = list_files(store.directory / "descriptors", "*/*.parquet")
    original = shard.read_bytes()
    shard.write_bytes(original[:5000] + bytes(5000) + original[10000:])
    assert extract_features(fold.train[:2], settings, store).computed == 2
    assert shard.read_bytes() == original


@pytest.mark.parametrize(
    ("present", "missing"),
    [
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"),
        ("AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
    ],
)
def test_incomplete_credentials_error_names_missing_variable(bucket, present, missing, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        patch.setenv(present, "value")
        with pytest.raises(StoreError, match=rf"incomplete\. Set {missing}\.$"):
            parse_location("s3://faces/hfr")
        stderr = HfrCommand(tmp_path, HFR_STORE_URL="s3://faces/hfr")("status", status=1).stderr
    assert missing in " ".join(stderr.split())


def test_compaction_removes_erased_bytes_and_keeps_other_objects(servers, bucket, matcher, fold, tmp_path):
    workspace = Workspace(tmp_path, store=bucket / "erasure")
    subject, settings, store = fold.train[0].subject, load_settings("dense"), FeatureStore.from_workspace(workspace)
    gallery = create_gallery(workspace, matcher, fold.train[:1])

    def extract_patterns(samples):
        (entries,) = extract_features(samples, settings, store).entries.values()
        return {entry.read_array()[72].tobytes() for entry in entries}  # the middle row of each portrait

    erased = extract_patterns([sample for sample in fold.train if sample.subject == subject])
    other_samples = [sample for sample in fold.train if sample.subject != subject]
    retained = extract_patterns(other_samples)
    (bucket / "overwritten").write_bytes(overwritten := secrets.token_bytes(32))
    erased.add(overwritten)
    # These put the garbage ratio of the volumes far below SeaweedFS's default threshold of 0.3.
    expected = {bucket / f"retained/{index}": secrets.token_bytes(1_000_000) for index in range(30)}
    for path, content in expected.items():
        path.write_bytes(content)
    assert find_on_disk(servers.directory, erased | retained) == erased | retained

    gallery.erase(subject)
    (bucket / "overwritten").write_bytes(b"new")
    deadline = time.monotonic() + COMPACTION_TIMEOUT_SECONDS
    while find_on_disk(servers.directory, erased):
        assert time.monotonic() < deadline
        for _ in range(100):
            path = bucket / f"concurrent/{len(expected)}"
            path.write_bytes(expected.setdefault(path, secrets.token_bytes(100)))
            time.sleep(0.03)

    assert all(path.read_bytes() == content for path, content in expected.items())
    assert find_on_disk(servers.directory, retained) == retained
    assert extract_features(other_samples, settings, store).computed == 0

"""The audit log and erasure, on SQLite and on PostgreSQL."""

import csv
import hashlib
import json
import shutil
import stat
import subprocess
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from sqlalchemy import select, text

from hfr_core import HfrError
from hfr_core.cache import parquet
from hfr_core.cache.store import FeatureStore, ShardSet
from hfr_core.compute.mappers import map_serially
from hfr_core.datasets.manifests import select_photos
from hfr_core.errors import NotFoundError
from hfr_core.features import extraction
from hfr_core.features.bovw.feature import BovwFeature
from hfr_core.features.extraction import extract_features
from hfr_core.gallery.database import backend, schema
from hfr_core.gallery.database.photos import PendingPhoto, PhotoDetails, store_photos
from hfr_core.gallery.security.audit import export_audit_log, verify_audit_log
from hfr_core.gallery.security.keys import add_key, revoke_key
from hfr_core.matching.channels import Channel
from hfr_core.matching.matcher import Matcher
from tests.support.galleries import activate_matcher, enroll_photos, list_candidate_ids, read_audit_log
from tests.support.images import replace_with_blank


def verify_log(gallery, anchor=None):
    with gallery.database.begin_read() as connection:
        return verify_audit_log(connection, anchor)


def execute_sql(gallery, statement, **values):
    with gallery.database.begin_write() as connection:
        connection.execute(text(statement), values)


def read_database_files(request, workspace):
    """Return the content of all database files, except PostgreSQL's write-ahead log."""
    url = workspace.gallery_url
    files = request.getfixturevalue("postgresql").list_database_files(url) if url else workspace.root.glob("gallery/*")
    return subprocess.check_output(["cat", *files])  # closing them in this process would release SQLite's locks


def test_audit_log_records_actor_action_and_details(gallery, matcher, fold):
    sketch = fold.test[2]
    answer = gallery.search(sketch.image, 2, case="2041-A")
    with pytest.raises(HfrError, match="blank"):
        gallery.search(replace_with_blank(sketch).image)
    gallery.verify(sketch.image, subject=sketch.subject)
    gallery.subject(sketch.subject)
    add_key(gallery.database, "desk", "admin")
    revoke_key(gallery.database, "desk")
    gallery.erase(sketch.subject, case="order 7")

    log = read_audit_log(gallery)
    actions = "promote enroll enroll search search verify view add_key revoke_key erase"
    assert [entry.action for entry in log] == actions.split()
    assert (log[3].who, log[3].case, log[3].release) == (gallery.actor.who, "2041-A", matcher.id)
    assert log[3].details["probes"] == [hashlib.sha256(sketch.image.read_bytes()).hexdigest()]
    assert log[3].details["candidates"] == [[candidate.subject, candidate.score] for candidate in answer.candidates]
    assert (log[4].details["refused"], log[-1].case, log[-1].details["subject"]) == (True, "order 7", sketch.subject)
    assert verify_log(gallery).model_dump() == {
        "entries": 10,
        "intact": True,
        "problems": [],
        "anchor": f"10:{log[-1].hash}",
    }


def test_operations_fail_when_audit_log_is_unwritable(gallery, fold):
    execute_sql(gallery, "ALTER TABLE hfr_audit RENAME TO renamed_audit")
    sketch = fold.test[2]
    for operation in (
        lambda: gallery.search(sketch.image),
        lambda: gallery.verify(sketch.image, subject=sketch.subject),
        lambda: gallery.subject(sketch.subject),
        lambda: gallery.erase(sketch.subject),
        lambda: enroll_photos(gallery, fold.train[:1]),
    ):
        with pytest.raises(HfrError, match="cannot be used"):
            operation()
    execute_sql(gallery, "ALTER TABLE renamed_audit RENAME TO hfr_audit")
    assert sorted(list_candidate_ids(gallery.search(sketch.image))) == sorted({sample.subject for sample in fold.test})


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("UPDATE hfr_audit SET entry = replace(entry, 'enroll', 'view') WHERE number = 2", "Entry 2 was changed"),
        ("DELETE FROM hfr_audit WHERE number = 1", "missing after entry 0"),
        ("DELETE FROM hfr_audit WHERE number = 3", "should end with entry 3"),
    ],
)
def test_tampering_is_detected_after_further_entries(gallery, statement, problem):
    execute_sql(gallery, statement)
    assert problem in " ".join(verify_log(gallery).problems)
    gallery.subjects()
    assert not verify_log(gallery).intact


def test_anchor_detects_rewritten_log(gallery):
    anchor, second = verify_log(gallery).anchor, read_audit_log(gallery)[1]
    gallery.subjects()
    assert verify_log(gallery, anchor).intact
    execute_sql(gallery, "DELETE FROM hfr_audit WHERE number > 2")
    execute_sql(gallery, "UPDATE hfr_state SET last_entry = 2, last_hash = :hash", hash=second.hash)
    gallery.subjects()
    assert (verify_log(gallery).intact, verify_log(gallery, anchor).intact) == (True, False)


def test_export_is_independently_verifiable_and_escapes_formulas(gallery, fold, tmp_path):
    gallery.search(fold.test[2].image, case='=HYPERLINK("é")')
    for name in ("log.jsonl", "log.csv"):
        assert export_audit_log(read_audit_log(gallery), tmp_path / name) == 4
        with pytest.raises(HfrError, match="exists"):
            export_audit_log([], tmp_path / name)
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600
    last_hash = ""
    for entry in map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()):
        stored_hash = entry.pop("hash")
        assert (last_hash := hashlib.sha256((last_hash + json.dumps(entry)).encode()).hexdigest()) == stored_hash
    *_, row = csv.DictReader((tmp_path / "log.csv").read_text("utf-8-sig").splitlines())
    assert (row["case"], row["hash"]) == ('\'=HYPERLINK("é")', last_hash)


def test_erasure_removes_secret_from_database_files(gallery, workspace, second_matcher, fold, request):
    photo = replace(fold.train[0], attributes={"address": "9 Quince Lane"})
    enroll_photos(gallery, [photo])
    activate_matcher(gallery, second_matcher)
    vector = np.zeros(second_matcher.template_length, np.float32)
    with gallery.database.begin_write() as connection:  # enough to split the tables' pages
        filler_photos = [
            PendingPhoto(str(index), "", PhotoDetails(name=""), b"", {second_matcher.id: vector})
            for index in range(1500)
        ]
        store_photos(connection, filler_photos)
        connection.execute(text("ANALYZE"))
        query = select(schema.subjects.c.id, schema.secrets.c.secret)
        secrets = dict(connection.execute(query.where(schema.secrets.c.subject == schema.subjects.c.number)).all())
    erased = [photo.subject, *map(str, range(0, 1500, 149))]
    before = read_database_files(request, workspace)
    assert all(secrets[subject] in before for subject in erased)

    result, *_ = map(gallery.erase, erased)

    after = read_database_files(request, workspace)
    assert [subject for subject, secret in secrets.items() if secret not in after] == [
        subject for subject in secrets if subject in erased
    ]
    assert not any(trace in before + after for trace in (b"Quince", photo.image.read_bytes()[2000:2040]))
    assert (result.photos, result.models) == (1, sorted(entry.release for entry in read_audit_log(gallery, "promote")))
    with gallery.database.begin_read() as connection:
        for table in (schema.files, schema.templates):
            assert 25 not in connection.scalars(select(table.c.photo)).all()
    with pytest.raises(HfrError, match=r"No subject .* were trained on the subject"):
        gallery.erase(photo.subject)


def test_erasure_blocked_by_reader_raises_and_completes_on_retry(gallery, workspace, fold, request, monkeypatch):
    monkeypatch.setattr(backend, "LOCK_TIMEOUT_SECONDS", 0)
    with gallery.database.begin_read() as connection:
        secret = connection.scalar(select(schema.secrets.c.secret).where(schema.secrets.c.subject == 1))
        subject = connection.scalar(select(schema.subjects.c.id).where(schema.subjects.c.number == 1))
        with pytest.raises(HfrError, match="Erase again"):
            gallery.erase(subject)
        assert subject not in list_candidate_ids(gallery.search(fold.test[2].image))
    monkeypatch.undo()
    with pytest.raises(HfrError, match="now finished"):
        gallery.erase(subject)
    assert secret not in read_database_files(request, workspace)


@pytest.mark.parametrize("workspace", ["sqlite"], indirect=True)
def test_erasure_deletes_feature_store_entries(gallery, workspace, fold, settings):
    store, subject = FeatureStore.from_workspace(workspace), fold.train[0].subject
    faces = extract_features(fold.train, settings, store)
    Matcher.fit(settings, faces)
    assert list(store.directory.glob("histograms/*.parquet"))
    assert gallery.erase(select_photos(fold.test)[0].subject).training_images == 0
    assert extract_features(fold.train, settings, store).computed == 0

    result = gallery.erase(subject)
    assert (result.photos, result.training_images, len(result.models)) == (0, 5, 1)
    subject_keys = {key for key, sample in zip(faces.keys, faces.samples, strict=True) if sample.subject == subject}
    remaining = store.get_shards(*settings.views).load_index(set(faces.keys))
    assert (len(remaining), subject_keys & remaining.keys()) == (90 - 16, set())
    assert not list(store.directory.glob("histograms/*")) + list(store.directory.glob("words/*"))

    shutil.rmtree(store.directory / "owners")  # a store of hfr 0.3.0 has no owner records
    with pytest.raises(HfrError, match="No subject"):
        gallery.erase("mistyped")
    assert store.get_shards(*settings.views).load_index(set(faces.keys)) == remaining
    assert "not on record" in gallery.erase(select_photos(fold.test)[2].subject).warnings[0]
    assert store.get_shards(*settings.views).load_index(set(faces.keys)) == {}


def inject_erasure(monkeypatch, gallery, subject, owner, name, before):
    """Patch `owner.name` so that its first call erases `subject`, either `before` or after the original function."""
    original = getattr(owner, name)

    def erase_subject():
        monkeypatch.undo()
        with suppress(NotFoundError):
            gallery.erase(subject)

    def call_with_erasure(*arguments, **options):
        if before:
            erase_subject()
        result = original(*arguments, **options)
        if not before:
            erase_subject()
        return result

    monkeypatch.setattr(owner, name, call_with_erasure)


@pytest.mark.parametrize("workspace", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    "injection_point",
    [
        (extraction, "_read_owners", True),
        (parquet, "write_rows", True),
        (extraction, "compute_view", True),
        (ShardSet, "write", False),
        (BovwFeature, "encode_stored", True),
        (Channel, "fit", False),
    ],
    ids=["starting", "before a shard", "within a shard", "after a shard", "fitting", "fitted"],
)
def test_running_job_fails_and_stores_nothing_of_erased_subject(
    gallery, workspace, fold, settings, monkeypatch, injection_point
):
    store = FeatureStore.from_workspace(workspace)
    inject_erasure(monkeypatch, gallery, fold.train[0].subject, *injection_point)
    with pytest.raises(HfrError, match="subject was erased"):
        Matcher.fit(settings, extract_features(fold.train, settings, store, map_serially))
    assert not [*store.directory.glob("histograms/*.parquet"), *store.directory.rglob("*.part")]
    relisted_samples = [replace(sample, listed_at=time.time()) for sample in fold.train[:5]]
    assert extract_features(relisted_samples, settings, store).computed == 5
    with pytest.raises(HfrError, match="subject was erased"):
        extract_features(fold.train, settings, store)


@pytest.mark.parametrize("workspace", ["sqlite"], indirect=True)
def test_running_job_survives_erasure_of_unrelated_subject(gallery, workspace, fold, settings, monkeypatch):
    inject_erasure(monkeypatch, gallery, select_photos(fold.test)[0].subject, extraction, "compute_view", True)
    assert (
        extract_features(fold.train[:10], settings, FeatureStore.from_workspace(workspace), map_serially).computed == 10
    )
    assert read_audit_log(gallery)[-1].action == "erase"

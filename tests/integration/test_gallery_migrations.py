"""Migration of stored galleries: format 1 (hfr 0.3.0, SQLite only) and format 2 (hfr 0.4.0)."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, text

from hfr_core import load_matcher, open_gallery
from hfr_core.gallery.database import migrations, schema
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.migrations.versions import format_2
from hfr_core.gallery.exclusion import ErasedSubjects
from hfr_core.gallery.releases import activate_release, get_release_directory, read_current_state
from hfr_core.gallery.security.audit import verify_audit_log
from hfr_core.gallery.security.keys import authenticate_key
from hfr_core.gallery.subjects import read_enrolled_image
from hfr_core.storage.hashing import compute_sha256
from hfr_core.storage.workspace import Workspace
from tests.support.galleries import (
    STORED_GALLERIES,
    activate_matcher,
    create_raw_engine,
    install_stored_gallery,
    read_audit_log,
)

EXPECTED = json.loads((STORED_GALLERIES / "expected.json").read_text())
all_stored_galleries = pytest.mark.parametrize(
    ("workspace", "version"),
    [("sqlite", "0.3.0"), ("sqlite", "0.4.0"), ("postgresql", "0.4.0")],
    indirect=["workspace"],
)


def read_format_and_tables(workspace):
    with create_raw_engine(workspace).connect() as connection:
        return migrations.read_format(connection), sorted(inspect(connection).get_table_names())


@all_stored_galleries
def test_migration_preserves_content(workspace, version):
    install_stored_gallery(workspace, version)
    older, live = (load_matcher(STORED_GALLERIES.parent / f"matcher-{name}") for name in ("0.1.0", "0.3.0"))
    live.save(get_release_directory(workspace, live.id))
    gallery, probe = open_gallery(workspace), STORED_GALLERIES / "probe.jpg"

    answer = gallery.search(probe, landmarks=",".join(map(str, EXPECTED["landmarks"])))
    scores = {candidate.subject: candidate.score for candidate in answer.candidates}
    assert scores == pytest.approx(EXPECTED["scores"], abs=2e-3)
    photos = [(subject.subject, photo) for subject in gallery.subjects().subjects for photo in subject.photos]
    assert [[subject, photo.sha256, photo.name, photo.attributes] for subject, photo in photos] == EXPECTED["photos"]
    for _, photo in photos:
        image = read_enrolled_image(gallery.database, gallery.actor, photo.photo)
        assert compute_sha256(image.read_bytes()) == photo.sha256
    assert authenticate_key(gallery.database, EXPECTED["key"]) == ("desk", "examiner")
    with gallery.database.begin_read() as connection:
        assert verify_audit_log(connection).intact
        assert workspace.gallery_url or connection.scalar(text("PRAGMA user_version")) == 3
    activate_matcher(gallery, older)
    activate_release(gallery.database, live.id)
    assert gallery.search(probe, cropped=True).gallery_size == 3
    assert gallery.enroll("new", probe, landmarks=EXPECTED["landmarks"]).gallery_size == 4


@all_stored_galleries
def test_migrated_schema_equals_current_schema(workspace, version):
    install_stored_gallery(workspace, version)
    with Database(workspace).begin_read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        for table in schema.metadata.tables.values():  # compare_metadata ignores primary keys
            primary_key = inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert primary_key == table.primary_key.columns.keys()
    assert read_format_and_tables(workspace) == (schema.GALLERY_FORMAT, sorted(schema.metadata.tables))


def test_format_2_definitions_equal_stored_gallery(tmp_path):
    install_stored_gallery(workspace := Workspace(tmp_path), "0.4.0")
    with create_raw_engine(workspace).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), format_2.metadata) == []


def test_each_format_has_one_revision():
    revisions = ScriptDirectory(Path(migrations.__file__).parent).walk_revisions()
    assert [int(script.revision) for script in revisions] == list(range(schema.GALLERY_FORMAT, 0, -1))


def test_format_1_migration_removes_plaintext_and_is_audited(tmp_path):
    install_stored_gallery(workspace := Workspace(tmp_path), "0.3.0")
    assert b"north-0-ward" in (tmp_path / "gallery/gallery.db").read_bytes()
    gallery = open_gallery(workspace)
    assert not any(b"north-0-ward" in path.read_bytes() for path in tmp_path.glob("gallery/gallery.db*"))
    assert [(entry.action, entry.details) for entry in read_audit_log(gallery)] == [("migrate", {"from_format": 1})]


def test_format_2_migration_adds_tombstones_and_no_audit_entry(workspace):
    install_stored_gallery(workspace, "0.4.0")
    entries = [json.dumps({"action": "erase", "details": {"subject": subject}}) for subject in ("X 7", "X\xa07")]
    with create_raw_engine(workspace).begin() as connection:
        for number, entry in enumerate([*entries, '"action": "erase", tampered'], start=1000):
            connection.execute(format_2.audit.insert(), {"number": number, "entry": entry, "hash": ""})
        original_log = connection.execute(format_2.audit.select().order_by("number")).all()
    database = Database(workspace)
    assert "X 7" in ErasedSubjects.read(database).ids
    with database.begin_read() as connection:
        assert connection.execute(schema.audit.select().order_by("number")).all() == original_log


@all_stored_galleries
def test_failed_migration_rolls_back_all_revisions(workspace, version, monkeypatch):
    install_stored_gallery(workspace, version)
    original = read_format_and_tables(workspace)
    monkeypatch.setattr(Operations, "bulk_insert", None)  # the last step of the last revision
    with pytest.raises(TypeError, match="not callable"):
        Database(workspace)
    assert read_format_and_tables(workspace) == original
    monkeypatch.undo()
    assert read_current_state(Database(workspace)).gallery_size == 3


@all_stored_galleries
def test_concurrent_openers_all_succeed(workspace, version):
    install_stored_gallery(workspace, version)
    with ThreadPoolExecutor(4) as pool:
        states = list(map(read_current_state, pool.map(Database, [workspace] * 4)))
    assert [(state.format, state.gallery_size) for state in states] == [(3, 3)] * 4


def test_migration_ignores_version_table_of_other_application(postgresql, tmp_path):
    workspace = Workspace(tmp_path, postgresql.create_database())
    install_stored_gallery(workspace, "0.4.0")
    with create_raw_engine(workspace).begin() as connection:
        connection.execute(text("CREATE TABLE alembic_version AS SELECT 'mlflow' AS version_num"))
    with Database(workspace).begin_read() as connection:
        assert connection.scalars(text("SELECT version_num FROM alembic_version")).all() == ["mlflow"]
        query = "SELECT attstattarget FROM pg_attribute WHERE attrelid = 'hfr_secrets'::regclass AND attname = 'secret'"
        assert (migrations.read_format(connection), connection.scalar(text(query))) == (3, 0)


def test_new_or_current_gallery_does_not_import_alembic(tmp_path):
    script = (
        "import sys, hfr_core; [hfr_core.open_gallery(sys.argv[1]) for _ in (1, 2)]; print('alembic' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "False\n"

"""Helpers that create galleries and check their search results."""

import shutil

import numpy as np
from sqlalchemy import create_engine
from sqlalchemy.pool import NullPool

from hfr_core import open_gallery
from hfr_core.gallery.database.audit_log import read_audit_entries
from hfr_core.gallery.database.migrations.versions import format_2
from hfr_core.gallery.enrollment import enroll_samples
from hfr_core.gallery.releases import activate_release, get_release_directory
from tests.support.paths import ROOT

STORED_GALLERIES = ROOT / "tests/stored/galleries"  # of synthetic faces


def activate_matcher(gallery, matcher):
    matcher.save(get_release_directory(gallery.database.workspace, matcher.id))
    activate_release(gallery.database, matcher.id)


def enroll_photos(gallery, samples):
    return enroll_samples(gallery.database, gallery.actor, samples)


def create_gallery(workspace, matcher, photos):
    gallery = open_gallery(workspace)
    activate_matcher(gallery, matcher)
    enroll_photos(gallery, photos)
    return gallery


def create_raw_engine(workspace):
    """Connect to the gallery's database without migrating it."""
    if workspace.gallery_url:
        return create_engine(workspace.gallery_url.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool)
    return create_engine(f"sqlite:///{workspace.ensure_directory('gallery')}/gallery.db", poolclass=NullPool)


def install_stored_gallery(workspace, version):
    """Give `workspace` the unmigrated gallery that hfr `version` wrote. PostgreSQL takes only format 2 (0.4.0)."""
    path = shutil.copy(STORED_GALLERIES / f"{version}.db", workspace.ensure_directory("gallery") / "gallery.db")
    if workspace.gallery_url:
        source_engine = create_engine(f"sqlite:///{path}", poolclass=NullPool)
        with source_engine.connect() as source, create_raw_engine(workspace).begin() as target:
            format_2.metadata.create_all(target)
            for table in format_2.metadata.sorted_tables:
                if rows := source.execute(table.select()).mappings().all():
                    target.execute(table.insert(), list(map(dict, rows)))
        path.unlink()


def read_audit_log(gallery, *actions):
    with gallery.database.begin_read() as connection:
        return [entry for entry in read_audit_entries(connection) if entry.action in actions or not actions]


def list_candidate_ids(answer):
    return [candidate.subject for candidate in answer.candidates]


def assert_matches_brute_force(answer, matcher, probes, photos):
    """Compare `answer` with each subject's best exact score over `photos`, averaged over `probes`."""
    scores = (
        matcher.embed_images(probes, "probe") @ matcher.embed_images([photo.image for photo in photos], "gallery").T
    )
    by_score = sorted(zip(scores.mean(axis=0), (photo.subject for photo in photos), strict=True))
    expected = sorted({subject: score for score, subject in by_score}.items(), key=lambda item: -item[1])
    expected_ids, expected_scores = zip(*expected, strict=True)
    assert [(candidate.rank, candidate.subject) for candidate in answer.candidates] == list(enumerate(expected_ids, 1))
    actual_scores = [candidate.score for candidate in answer.candidates]
    np.testing.assert_allclose(actual_scores, expected_scores, rtol=1e-4, atol=1e-3)
    assert answer.release == matcher.id

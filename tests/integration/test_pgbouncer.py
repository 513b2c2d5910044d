"""A gallery behind PgBouncer."""

import os
import subprocess

import pytest
from sqlalchemy import make_url

from hfr_core import open_gallery
from hfr_core.datasets.manifests import select_photos
from hfr_core.gallery.releases import read_current_state
from hfr_core.storage.workspace import Workspace
from tests.support.galleries import assert_matches_brute_force, create_gallery, install_stored_gallery
from tests.support.processes import wait_until


@pytest.fixture(params=["session", "transaction"])
def workspace(request, postgresql, program, tmp_path):
    name, directory = make_url(postgresql.create_database()).database, postgresql.directory
    (tmp_path / "users").write_text('"hfr" ""')
    (tmp_path / "pgbouncer.ini").write_text(
        f"[databases]\n* = host={directory}\n[pgbouncer]\nunix_socket_dir = {directory}\nlisten_port = 6432\n"
        f"auth_type = trust\nauth_file = {tmp_path}/users\npool_mode = {request.param}\n"
    )
    unshare = ["unshare", "--map-user=1", "--map-group=1"] * (os.geteuid() == 0)
    command = [*unshare, program("/usr/sbin/pgbouncer"), "--quiet", tmp_path / "pgbouncer.ini"]
    with subprocess.Popen(command) as process:
        wait_until((socket := directory / ".s.PGSQL.6432").exists, 30)
        yield Workspace(tmp_path / "workspace", f"postgresql://hfr@/{name}?host={directory}&port=6432")
        process.kill()
    for path in (socket, socket.with_name(f"{socket.name}.lock")):
        path.unlink(missing_ok=True)


def test_search_locks_and_erasure_work_through_pooler(workspace, matcher, fold):
    gallery = create_gallery(workspace, matcher, photos := select_photos(fold.test))
    replica = open_gallery(workspace)
    with gallery.database.acquire_lock("run") as is_acquired, replica.database.acquire_lock("run") as is_acquired_twice:
        assert (is_acquired, is_acquired_twice) == (True, False)
        assert replica.erase(photos[0].subject).photos == 2  # the lock's transaction does not block it
    with replica.database.acquire_lock("run", 10) as is_acquired_later:
        assert is_acquired_later
    for client in (gallery, replica) * 6:  # psycopg would prepare a statement at its sixth use
        answer = client.search(probes := [fold.test[2].image])
    assert_matches_brute_force(answer, matcher, probes, photos[2:])


def test_migration_works_through_pooler(workspace):
    install_stored_gallery(workspace, "0.4.0")
    gallery = open_gallery(workspace)
    assert (read_current_state(gallery.database).format, len(gallery.subjects().subjects)) == (3, 3)

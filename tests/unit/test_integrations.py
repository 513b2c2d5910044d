"""The parts of the Ray and Prefect integrations that need no server."""

import asyncio
import socket
import sqlite3
from contextlib import closing

import pytest
from ray.exceptions import WorkerCrashedError

from flows.integrations.prefect.database import get_template_path, initialize_database
from flows.integrations.ray.cluster import RayCluster
from flows.integrations.ray.dispatch import needs_ray_train
from hfr_core.config.schema import ComputeSettings
from hfr_core.errors import HfrError
from hfr_core.storage.workspace import Workspace
from serve.ports import select_free_port

HOST = "127.0.0.1"


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def open_test_database(database):
    """Initialize `database` and add a run. Return whether its schema had to be created, and its number of runs."""
    was_empty = []

    async def run_migrations():
        with closing(sqlite3.connect(database)) as connection:
            was_empty.append(not connection.execute("SELECT name FROM sqlite_master").fetchall())
            connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS flow_run (id)")

    asyncio.run(initialize_database(database, run_migrations))
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("INSERT INTO flow_run VALUES (1)")
        return *was_empty, *connection.execute("SELECT count(*) FROM flow_run").fetchone()


def test_prefect_template_has_schema_and_no_runs(cache_directory, tmp_path):
    assert open_test_database(tmp_path / "first.db") == (True, 1)
    assert open_test_database(tmp_path / "first.db") == (False, 2)
    assert open_test_database(tmp_path / "second.db") == (False, 1)


def test_prefect_template_is_not_made_from_used_database(cache_directory, tmp_path):
    open_test_database(tmp_path / "first.db")
    get_template_path().unlink()
    open_test_database(tmp_path / "first.db")
    assert not get_template_path().exists()


def test_corrupt_prefect_template_is_replaced(cache_directory, tmp_path):
    open_test_database(tmp_path / "first.db")
    get_template_path().write_bytes(get_template_path().read_bytes()[:-100])
    assert open_test_database(tmp_path / "second.db") == (True, 1)
    assert open_test_database(tmp_path / "third.db") == (False, 1)


def test_prefect_database_is_created_without_cache_directory(cache_directory, tmp_path):
    cache_directory.touch()  # a file, so nothing can be stored under it
    assert open_test_database(tmp_path / "first.db") == (True, 1)


def test_select_free_port_skips_ports_in_use():
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
        assert select_free_port(HOST, port, 0) not in (0, port)
        with pytest.raises(HfrError, match=f"{port} is in use.*`port=`"):
            select_free_port(HOST, port)
    assert select_free_port(HOST, port, 0) == port


@pytest.mark.parametrize(("workers", "address", "expected"), [(1, None, False), (2, None, True), (1, "auto", True)])
def test_ray_train_is_used_for_several_workers_or_external_cluster(workers, address, expected):
    assert needs_ray_train(ComputeSettings(workers=workers), address) == expected


def test_cluster_translates_worker_crash(tmp_path):
    with pytest.raises(HfrError, match="workers crashed"), RayCluster(Workspace(tmp_path)):
        raise WorkerCrashedError

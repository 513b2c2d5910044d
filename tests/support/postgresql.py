"""A temporary PostgreSQL server for tests."""

import os
import secrets
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg
from sqlalchemy import make_url

from tests.support.processes import wait_until


@dataclass
class PostgresqlServer:
    directory: Path

    def create_database(self):
        name = f"gallery_{secrets.token_hex(4)}"
        self.execute_sql(f"CREATE DATABASE {name} OWNER hfr")
        return f"postgresql://hfr@/{name}?host={self.directory}"

    def execute_sql(self, statement):
        with psycopg.connect(host=str(self.directory), user="root", dbname="postgres", autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchone()[0]

    def list_database_files(self, url):
        """Return the data files of the database at `url`, after a checkpoint."""
        self.execute_sql("CHECKPOINT")
        oid = self.execute_sql(f"SELECT oid FROM pg_database WHERE datname = '{make_url(url).database}'")
        return list((self.directory / "base" / str(oid)).iterdir())


@contextmanager
def start_postgresql(bin_directory):
    """Run a server on a Unix socket in a private directory, with an unprivileged role `hfr`."""
    unshare = ["unshare", "--map-user=1", "--map-group=1"] if os.geteuid() == 0 else []  # PostgreSQL rejects uid 0
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        initdb = [bin_directory / "initdb", "-D", directory, "-U", "root", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([*unshare, *initdb], check=True, capture_output=True)
        command = [*unshare, bin_directory / "postgres", "-D", directory, "-k", directory, "-h", "", "-F"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                wait_until(lambda: not subprocess.call([bin_directory / "pg_isready", "-qh", directory]), 30)
                server = PostgresqlServer(Path(directory))
                server.execute_sql("CREATE ROLE hfr LOGIN")
                yield server
            finally:
                process.send_signal(signal.SIGQUIT)

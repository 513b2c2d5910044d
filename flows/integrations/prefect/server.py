"""The Prefect server of a command: the one at HFR_PREFECT_URL, or else a local one.

The local server runs this module as a subprocess. It listens on loopback, requires a password, and exits with its
parent.
"""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from flows.integrations.dashboards import HOST, USER
from flows.integrations.prefect.database import initialize_database
from hfr_core.operations.sqlite_files import format_sqlite_url, prepare_database
from hfr_core.storage.workspace import Workspace

# A server records the flow of one command, triggers scheduled runs, or serves the dashboard. All share one database.
ServerMode = Literal["record", "schedule", "dashboard"]
DATABASE_NAME = "prefect.db"
STOP_TIMEOUT_SECONDS = 15


@contextmanager
def start_prefect_server(
    workspace: Workspace, mode: ServerMode = "record", port: int = 0, secret: str = ""
) -> Iterator[None]:
    """Point Prefect's client at the server, and start the server if it is local, without waiting for it.

    Enter this before importing Prefect, which reads its settings on import. `port` and `secret`, the password, default
    to a free port and a random value.
    """
    home, credentials = workspace.ensure_directory("prefect"), f"{USER}:{secret or secrets.token_hex(16)}"
    os.environ.update(PREFECT_HOME=str(home), PREFECT_PROFILES_PATH=str(home / "profiles.toml"))
    if url := workspace.prefect_url:
        os.environ["PREFECT_API_URL"] = url if "/api" in url.partition("//")[2] else f"{url.rstrip('/')}/api"
        yield
        return
    prepare_database(home / DATABASE_NAME, required_table="flow_run")
    with (
        socket.create_server((HOST, port)) as listener,
        (workspace.ensure_directory("logs") / "platform.log").open("a") as log,
    ):
        os.environ.update(
            PREFECT_API_URL=f"http://{HOST}:{listener.getsockname()[1]}/api", PREFECT_API_AUTH_STRING=credentials
        )
        server_variables = {
            "PREFECT_SERVER_API_AUTH_STRING": credentials,
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": format_sqlite_url(home / DATABASE_NAME, "sqlite+aiosqlite"),
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_SERVER_UI_ENABLED": str(mode == "dashboard"),
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "page"),
        }
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno()), mode],
            env=os.environ | server_variables,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # so that it survives Ctrl-C and records the interrupted run
        )
    try:
        yield
    finally:
        try:
            with suppress(subprocess.TimeoutExpired):  # a slow shutdown must not discard the command's result
                server.communicate(timeout=STOP_TIMEOUT_SECONDS)
        finally:
            server.kill()


async def _run_server(listener: socket.socket, mode: str) -> None:
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database import provide_database_interface

    await initialize_database(Path(os.environ["PREFECT_HOME"], DATABASE_NAME), provide_database_interface().create_db)
    app = create_app(ephemeral=mode == "record", webserver_only=mode == "dashboard", final=True)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=5))

    def stop_with_parent() -> None:
        sys.stdin.read()  # returns when the parent closes the pipe or is killed
        server.should_exit = True

    threading.Thread(target=stop_with_parent, daemon=True).start()
    await server.serve([listener])


if __name__ == "__main__":
    asyncio.run(_run_server(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]))

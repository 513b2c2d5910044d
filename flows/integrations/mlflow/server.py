"""The MLflow dashboard of a workspace, served on loopback with HTTP Basic authentication."""

import base64
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from flows.integrations.dashboards import HOST, USER
from flows.integrations.mlflow.database import open_local_database
from flows.integrations.mlflow.private_api import load_server_app
from hfr_core.storage.workspace import Workspace


@contextmanager
def start_mlflow_server(workspace: Workspace, port: int, secret: str) -> Iterator[None]:
    """Run the server in a thread, which is joined when the block exits. `secret` is the password."""
    app = _require_password(load_server_app(*open_local_database(workspace)), secret)
    # After a second Ctrl-C the thread outlives the interpreter, and uvloop would then crash the process.
    server = uvicorn.Server(uvicorn.Config(app, loop="asyncio", log_level="error", timeout_graceful_shutdown=5))
    thread = threading.Thread(target=server.run, args=([socket.create_server((HOST, port))],))
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def _require_password(app: ASGIApp, secret: str) -> ASGIApp:
    """Add authentication, which MLflow lacks: without it, other users of this machine could modify the models."""
    expected_header = b"Basic " + base64.b64encode(f"{USER}:{secret}".encode())

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        is_authorized = scope["type"] == "lifespan" or secrets.compare_digest(
            Headers(scope=scope).get("authorization", "").encode(), expected_header
        )
        rejection = PlainTextResponse("Use the password that `hfr ui` printed.", 401, {"WWW-Authenticate": "Basic"})
        await (app if is_authorized else rejection)(scope, receive, send)

    return handle_request

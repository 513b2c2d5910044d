"""An HTTP server for a gallery, and helpers that build its requests."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from hfr_core.gallery.security.keys import add_key
from serve.app import create_app
from tests.support.images import format_landmarks


@contextmanager
def start_http_server(gallery):
    """Serve `gallery` on a free loopback port, without Ray, and yield the base URL."""
    server = uvicorn.Server(uvicorn.Config(create_app(gallery), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def build_auth_header(gallery, role):
    """Add a key whose name and role are both `role`, and return its `Authorization` header."""
    return {"Authorization": f"Bearer {add_key(gallery.database, role, role)}"}


def post_images(client, *samples, route="/v1/search", headers=None, **data):
    """POST the images of `samples` with their landmarks; `data` adds or overrides form fields."""
    data = {"landmarks": list(map(format_landmarks, samples)), **data}
    files = [("image", ("probe.png", sample.image.read_bytes())) for sample in samples]
    return client.post(route, files=files, data=data, headers=headers)

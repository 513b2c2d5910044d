"""Selection of a free TCP port."""

import socket
from contextlib import suppress

from hfr_core.errors import HfrError


def select_free_port(host: str, *candidates: int) -> int:
    """Return the first of `candidates` that can be bound on `host`. A candidate of 0 stands for any free port."""
    for port in candidates:
        with suppress(OSError), socket.create_server((host, port)) as listener:
            return listener.getsockname()[1]
    raise HfrError(f"{host}:{candidates[0]} is in use or not allowed. Choose another `port=` or `host=`.")

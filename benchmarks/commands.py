"""Running `hfr` commands in a benchmark's workspace."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hfr_core.gallery.api import Gallery
from hfr_core.gallery.security.keys import add_key
from hfr_core.storage.workspace import SERVER_VARIABLES

HFR = Path(sys.executable).with_name("hfr")


def build_environment(workspace: Path) -> dict[str, str]:
    """Return the environment of a command that uses `workspace` and none of the user's servers."""
    return os.environ | dict.fromkeys(SERVER_VARIABLES.values(), "") | {"HFR_WORKSPACE": str(workspace)}


def start_hfr(workspace: Path, *arguments: object) -> subprocess.Popen[str]:
    command, environment = list(map(str, [HFR, *arguments])), build_environment(workspace)
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


@contextmanager
def start_service(gallery: Gallery) -> Iterator[tuple[int, dict[str, Any]]]:
    """Run `hfr serve`. Yield its PID, and the `httpx.Client` options for a client with an admin key."""
    headers = {"Authorization": f"Bearer {add_key(gallery.database, 'benchmark', 'admin')}"}
    with start_hfr(gallery.database.workspace.root, "serve", "--port", 0) as server:
        try:
            assert server.stdout
            (url,) = re.findall(r"http://[\d.:]+", server.stdout.readline())
            yield server.pid, {"base_url": url, "headers": headers, "timeout": 120}
        finally:
            server.terminate()

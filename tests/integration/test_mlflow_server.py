"""The thread that serves MLflow's dashboard."""

import subprocess
import sys

from tests.support.commands import HfrCommand

# In a subprocess, because the server sets environment variables and MLflow's global state.
SCRIPT = """
import threading, httpx
from flows.integrations.mlflow.server import start_mlflow_server
from hfr_core.storage.workspace import Workspace
from serve.ports import select_free_port

port, workspace = select_free_port("127.0.0.1", 0), Workspace.from_environment()
with httpx.Client(auth=("hfr", "secret"), timeout=60) as client, start_mlflow_server(workspace, port, "secret"):
    print(client.get(f"http://127.0.0.1:{port}/health").text)
server_threads = [thread.name for thread in threading.enumerate() if thread.name.endswith("(run)")]
print(server_threads, select_free_port("127.0.0.1", port, 0) == port)
"""


def test_server_thread_ends_and_frees_its_port_on_exit(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=HfrCommand(tmp_path).env, text=True)
    assert output == "OK\n[] True\n"

"""Running the `hfr` executable in a subprocess."""

import json
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.paths import BIN

COMMAND_TIMEOUT_SECONDS = 600
# Ray starts one worker per CPU, and each spends seconds on imports. For tests that are not about parallelism.
SINGLE_CPU_VARIABLES = {"PYTHON_CPU_COUNT": "1"}


class HfrCommand:
    """The installed `hfr` executable, bound to `workspace` and to extra environment `variables`."""

    def __init__(self, workspace, **variables):
        self.workspace = Path(workspace)
        self.env = {**os.environ, "HFR_WORKSPACE": str(workspace), **{k: str(v) for k, v in variables.items()}}

    def start(self, *arguments):
        """Start the command in a new process group, and return its `Popen`."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([BIN / "hfr", *map(str, arguments)], env=self.env, start_new_session=True, **pipes)

    def __call__(self, *arguments, status=0):
        """Run the command, and assert that it exits with `status` and prints no traceback."""
        process = self.start(*arguments)
        try:
            stdout, stderr = process.communicate(timeout=COMMAND_TIMEOUT_SECONDS)
        finally:
            process.kill()
        assert process.returncode == status, stderr
        assert "Traceback" not in stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def run_json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)

    @contextmanager
    def start_service(self, *options):
        """Run `hfr serve` on a free port, and yield its process and base URL."""
        with self.start("serve", "--port", 0, *options) as process:
            try:
                line = process.stdout.readline()
                assert line, process.stderr.read()
                yield process, re.search(r"http://[\d.:]+", line).group()
            finally:
                process.terminate()
                process.wait(30)

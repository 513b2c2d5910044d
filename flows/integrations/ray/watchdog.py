"""Cleanup of a local Ray cluster's processes and temporary directory.

Run as a program, this module cleans up after its parent is killed, which Ray's agents would otherwise survive.
"""

import os
import select
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def start_watchdog(temporary_directory: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start a watchdog over the processes that the block starts.

    It kills them when its standard input closes, so the caller must keep a reference to the yielded process.
    """
    command = [sys.executable, "-P", "-m", __name__, str(temporary_directory), str(os.getpid())]
    watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    yield watchdog
    assert watchdog.stdin
    watchdog.stdin.write(b"started")


def kill_processes(processes: Collection[psutil.Process], temporary_directory: Path) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
    shutil.rmtree(temporary_directory, ignore_errors=True)


def _run_watchdog(temporary_directory: Path, parent_pid: int) -> None:
    processes: set[psutil.Process] = set()  # psutil compares start times, so a reused PID is never killed
    with suppress(psutil.NoSuchProcess):
        is_started = False
        while not is_started:
            is_started = bool(select.select([sys.stdin], [], [], 0.2)[0])
            processes.update(psutil.Process(parent_pid).children(recursive=True))
    sys.stdin.read()
    kill_processes(processes - {psutil.Process()}, temporary_directory)


if __name__ == "__main__":
    _run_watchdog(Path(sys.argv[1]), int(sys.argv[2]))

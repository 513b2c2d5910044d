"""Measurement of the wall time and peak memory of a command or a function call. Linux only."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.commands import build_environment

PROCESS_TREE_INTERVAL_SECONDS = 1  # between samples of the whole process tree, which are expensive


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure_command(command: Sequence[object], workspace: Path, until: str = "") -> Cost:
    """Measure `command` and its descendants. A server is timed until it prints `until`, and is then terminated."""
    peak_megabytes, finished, start = 0.0, threading.Event(), time.perf_counter()

    def sample_memory() -> None:
        nonlocal peak_megabytes
        last_tree_sample_time = time.monotonic()
        while not finished.wait(0.02):
            with suppress(psutil.Error, OSError, IndexError):
                peak_megabytes = max(peak_megabytes, _read_peak_megabytes(process.pid))
                if time.monotonic() - last_tree_sample_time > PROCESS_TREE_INTERVAL_SECONDS:
                    if children := (parent := psutil.Process(process.pid)).children(recursive=True):
                        total_bytes = sum(member.memory_full_info().pss for member in (parent, *children))
                        peak_megabytes = max(peak_megabytes, total_bytes / 1e6)
                    last_tree_sample_time = time.monotonic()

    with (
        tempfile.TemporaryFile("w+") as stderr,
        subprocess.Popen(
            list(map(str, command)), env=build_environment(workspace), stdout=subprocess.PIPE, stderr=stderr
        ) as process,
    ):
        threading.Thread(target=sample_memory).start()
        assert process.stdout
        is_ready = any(until and until.encode() in line for line in process.stdout)
        has_failed = not is_ready and process.wait() != 0
        finished.set()
        cost = Cost(time.perf_counter() - start, peak_megabytes)
        process.terminate()
        process.communicate()
        if has_failed:
            stderr.seek(0)
            sys.exit(f"{command[:3]} failed:\n{stderr.read()[-2000:]}")
    return cost


def measure_call(function: Callable[[], object], repeat_count: int = 5, pid: int | None = None) -> Cost:
    """Return the median time of `function`, and the growth in peak memory of process `pid`, by default this one."""
    pid, durations = pid or os.getpid(), []
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak to the current resident size
    initial_megabytes = _read_peak_megabytes(pid)
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return Cost(median(durations), max(0, _read_peak_megabytes(pid) - initial_megabytes))


def measure_median_milliseconds[Item](
    functions: Mapping[str, Callable[[Item], object]], inputs: Iterable[Item]
) -> dict[str, float]:
    """Return each function's median time over `inputs`. The calls are interleaved, and the first input is a warm-up."""
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for item in inputs:
        for name, function in functions.items():
            start = time.perf_counter()
            function(item)
            durations[name].append(1000 * (time.perf_counter() - start))
    return {name: median(values[1:]) for name, values in durations.items()}


def _read_peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6

"""The number of usable CPUs, including the quota of Linux control groups.

joblib and Ray read only the root group, so they miss systemd's CPUQuota.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}  # by controller: v2, v1


def get_cpu_count() -> int:
    """Return the number of CPUs in the affinity mask, capped by the cgroup quota."""
    cpu_count = getattr(os, "process_cpu_count", os.cpu_count)() or 1  # Python 3.12 on GPU hosts lacks the first
    return min(cpu_count, read_cpu_quota() or cpu_count)


@cache
def read_cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the lowest quota of this process's cgroup and its ancestors in CPUs, rounded up, or None if unlimited."""
    quotas = []
    for files in _list_quota_files(root):
        with suppress(OSError, ValueError):  # no such group in this mount, or the quota is "max"
            quota, period = (int(token) for file in files for token in file.read_text().split())
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _list_quota_files(root: Path) -> Iterator[list[Path]]:
    with suppress(OSError):  # not Linux
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for controller in QUOTA_FILES.keys() & controllers.split(","):
                for ancestor in (group, *group.parents):
                    yield [root / "sys/fs/cgroup" / controller / ancestor / name for name in QUOTA_FILES[controller]]

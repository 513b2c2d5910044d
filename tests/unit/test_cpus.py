"""Reading the cgroup CPU quota."""

import pytest

from hfr_core.compute.cpus import read_cpu_quota
from hfr_core.storage.atomic_writes import write_files


def create_v1_files(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": f"{quota}\n", f"cpu/{group}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "5000 50000"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000", "c/cpu.max": "1 100000"}, 3),
        ("2:cpuset:/\n1:cpu,cpuacct:/a\n0::/", create_v1_files("", -1) | create_v1_files("a", 400_000), 4),
        ("1:cpu:/docker/unmounted", create_v1_files("", 200_000), 2),
        ("1:cpu:/", create_v1_files("", -1), None),
        (None, {}, None),
    ],
)
def test_quota_is_minimum_over_group_and_ancestors(membership, files, expected, tmp_path):
    write_files({tmp_path / "sys/fs/cgroup" / name: content for name, content in files.items()})
    if membership:
        write_files({tmp_path / "proc/self/cgroup": membership})
    assert read_cpu_quota(tmp_path) == expected

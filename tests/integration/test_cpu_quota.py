"""Thread pools under a cgroup CPU quota."""

import os
import subprocess
import sys

from hfr_core.storage.atomic_writes import write_files


def test_cli_thread_pools_respect_quota(program, tmp_path):
    files = {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n", "cpu.max": "50000 100000"}
    write_files({tmp_path / name: content for name, content in files.items()})
    script = """
import contextlib, io, sys
from flows.cli import main
sys.argv = ["hfr", "--help"]
with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
    main()
import cv2, pyarrow, scipy.linalg, threadpoolctl, torch
from hfr_core.compute.cpus import get_cpu_count
pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
print({get_cpu_count(), cv2.getNumThreads(), pyarrow.cpu_count(), torch.get_num_threads(), *pools})
"""
    namespace = [program("unshare"), *["--map-root-user"] * (os.geteuid() != 0), "--mount"]
    mount = ["sh", "-c", 'mount --bind "$0" /sys/fs/cgroup && exec "$@"', tmp_path]
    environment = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    output = subprocess.check_output([*namespace, *mount, sys.executable, "-c", script], env=environment, text=True)
    assert output == "{1}\n"

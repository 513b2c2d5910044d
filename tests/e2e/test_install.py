"""The demo, installed from a git URL and run outside the checkout, with every network call traced."""

import ipaddress
import os
import re
import subprocess
import sys

from tests.support.commands import SINGLE_CPU_VARIABLES
from tests.support.paths import copy_numba_cache, copy_project
from tests.support.settings import build_set_flags

DEMO_FLAGS = build_set_flags("sweep.space={ridge: [0.4, 0.8]}", "folds_used=1", "words=64", "least_images=600")


def test_installed_demo_prints_only_progress_and_connects_only_to_loopback(program, tmp_path):
    strace, _ = program("strace"), program("git")
    project, site, home = copy_project(tmp_path / "project"), tmp_path / "site", tmp_path / "home"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-compile", "--target", site, f"git+{project.as_uri()}"], check=True)
    copy_numba_cache(site)
    home.mkdir()
    # Without the variables that conftest.py sets: the command itself must disable telemetry.
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(site), "LANG": "C.UTF-8"}
    env |= SINGLE_CPU_VARIABLES
    env |= {name: value for name, value in os.environ.items() if name.startswith(("OPENBLAS", "OMP_"))}
    trace = [strace, "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,bind,sendto,sendmmsg", "-o", tmp_path / "trace"]

    # strace exits only after every process that the demo started.
    demo = subprocess.run(
        [*trace, site / "bin/hfr", "demo", *DEMO_FLAGS],
        cwd=home,
        env=env,
        capture_output=True,
        text=True,
        timeout=900,
    )

    assert demo.returncode == 0, demo.stderr
    assert list(site.glob("hfr_core/features/**/*.pyc")), "hfr_core was not imported from the installed package"
    subject = re.search(r"synthetic sketches of (\S+):", demo.stdout).group(1)
    assert re.search(rf"^ +\d +{subject} ", demo.stdout, re.MULTILINE)
    starting_rank_1, best_rank_1 = map(float, re.search(r"Rank-1 +([\d.]+)% +([\d.]+)%", demo.stdout).groups())
    assert min(starting_rank_1, best_rank_1) > 75  # percent, with 32 subjects in the gallery
    assert all(re.search(r"\d:\d\d:\d\d", line) and "━" in line for line in demo.stderr.splitlines()), demo.stderr
    assert {path.name for path in home.iterdir()} <= {".hfr", ".cache", ".config"}  # caches and Matplotlib's settings

    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    assert len(addresses) > 20
    assert {a for a in addresses if not ipaddress.ip_address(a.removeprefix("::ffff:")).is_loopback} == set()
    assert "htons(53)" not in (tmp_path / "trace").read_text()

"""Paths of the checkout and its virtual environment, and copies of the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def get_session_directory(tmp_path_factory):
    """Return the temporary directory that contains those of all xdist workers."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


def copy_project(destination):
    """Create a git repository in `destination` with the files of the working tree that git does not ignore."""
    names = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True).split("\0")
    _copy_files([ROOT / name for name in names if (ROOT / name).is_file()], destination)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *command], cwd=destination, check=True)
    return destination


def copy_numba_cache(destination):
    """Copy the compiled kernels to the copy of `hfr_core` in `destination`. Numba validates them by source content."""
    _copy_files((ROOT / "hfr_core").rglob("*.nb[ic]"), destination)


def _copy_files(files, destination):
    for file in files:
        target = destination / file.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)

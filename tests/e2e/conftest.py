"""Datasets and workspaces that are expensive to build, and so are built once for all xdist workers."""

import json
import shutil

import pytest
from filelock import FileLock

from hfr_core.datasets.synthetic import synthesize_dataset
from tests.support.commands import SINGLE_CPU_VARIABLES, HfrCommand
from tests.support.manifests import write_unsplit_manifest
from tests.support.paths import get_session_directory
from tests.support.processes import filter_running, list_descendants, wait_until
from tests.support.servers import reserve_closed_address
from tests.support.settings import RETRAINING_FLAGS, SWEEP_FLAGS
from tests.support.workspaces import SharedWorkspace, read_run_outcomes


@pytest.fixture(scope="session")
def session_cache(tmp_path_factory):
    """A function `(name, build)` that returns a directory and the JSON result of `build(directory)`, called once."""
    root = get_session_directory(tmp_path_factory)

    def get_or_build(name, build):
        directory, result_file = root / name, root / f"{name}.json"
        with FileLock(root / f"{name}.lock"):
            if not result_file.exists():
                shutil.rmtree(directory, ignore_errors=True)  # left by a failed build
                directory.mkdir()
                result_file.write_text(json.dumps(build(directory)))
        return directory, json.loads(result_file.read_text())

    return get_or_build


def get_dataset(session_cache, subject_count, seed):
    directory, name = session_cache(
        f"faces-{subject_count}-{seed}", lambda directory: synthesize_dataset(directory, subject_count, seed=seed).name
    )
    return directory / name


@pytest.fixture(scope="session")
def small_manifest(session_cache):
    """15 synthetic subjects: 9 to train on and 6 to test."""
    return get_dataset(session_cache, 15, seed=2)


@pytest.fixture(scope="session")
def large_manifest(session_cache):
    """70 synthetic subjects, whose 210 training images take long enough to extract that a test can interrupt it.

    `scheduled_workspace` has seen the first 40.
    """
    return get_dataset(session_cache, 70, seed=7)


@pytest.fixture(scope="session")
def foreign_variables():
    """Another project's servers and proxy, which hfr must ignore. They refuse connections."""
    names = ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "RAY_ADDRESS", "HTTP_PROXY", "http_proxy")
    with reserve_closed_address() as address:
        yield dict.fromkeys(names, f"http://{address}") | {"no_proxy": "", "NO_PROXY": ""}


@pytest.fixture(scope="session")
def workspace_name():
    """A directory name that needs escaping in URLs, and is too long for the path of a Unix socket."""
    return f"wörk space%20?#{'x' * 90}"


@pytest.fixture(scope="session")
def trained_workspace(session_cache, manifest, foreign_variables, workspace_name):
    """An empty workspace after two identical `hfr run` commands. `results` holds their output: `run` and `rerun`."""

    def create_command(directory):
        return HfrCommand(directory / workspace_name, **foreign_variables)

    def run_twice(directory):
        hfr = create_command(directory)
        return {name: hfr.run_json("run", manifest, *SWEEP_FLAGS) for name in ("run", "rerun")}

    directory, results = session_cache("trained", run_twice)
    return SharedWorkspace(create_command(directory), results)


@pytest.fixture
def trained_hfr(trained_workspace, foreign_variables, workspace_name, tmp_path):
    """An `HfrCommand` for a private copy of `trained_workspace`."""
    return trained_workspace.copy_to(tmp_path / workspace_name, **foreign_variables)


@pytest.fixture(scope="session")
def scheduled_workspace(session_cache, large_manifest):
    """A workspace whose schedule trained a champion, ran once more, and was killed during its third run.

    `results` holds the schedule's `stdout` and `stderr`, and the `duplicate_stderr` of a second, concurrent schedule.
    """

    def run_schedule(directory):
        hfr, manifest = HfrCommand(directory, **SINGLE_CPU_VARIABLES), write_unsplit_manifest(large_manifest, 40)
        with hfr.start("schedule", manifest, "--cron", "* * * * * */5", *RETRAINING_FLAGS) as schedule:
            try:
                assert "Retraining on" in schedule.stdout.readline(), schedule.stderr.read()
                wait_until(lambda: read_run_outcomes(hfr)[:1] == ["live"], 300, 0.2)
                duplicate = hfr("schedule", manifest, "--cron", "0 3 * * *", status=1)  # with the default preset
                wait_until(lambda: read_run_outcomes(hfr)[:2] == ["live", "unchanged"], 300, 0.2)
                wait_until(lambda: read_run_outcomes(hfr)[-1] == "running")
                descendants = list_descendants(schedule)
            finally:
                schedule.kill()
            wait_until(lambda: not filter_running(descendants), 60)
            stdout, stderr = schedule.communicate()
        return {"stdout": stdout, "stderr": stderr, "duplicate_stderr": duplicate.stderr}

    directory, results = session_cache("scheduled", run_schedule)
    return SharedWorkspace(HfrCommand(directory), results)

"""Commands that receive SIGTERM or SIGKILL while Ray and Prefect are running."""

import os
import signal

import pyarrow.parquet as pq

from tests.support.commands import SINGLE_CPU_VARIABLES, HfrCommand
from tests.support.processes import filter_running, list_descendants, wait_until
from tests.support.settings import DENSE_FLAGS, SMALL_BOVW_FLAGS
from tests.support.workspaces import query_prefect


def test_sigterm_during_a_sweep_stops_all_processes_and_publishes_no_release(small_manifest, tmp_path):
    hfr = HfrCommand(tmp_path)
    with hfr.start("run", small_manifest, *SMALL_BOVW_FLAGS) as process:
        try:
            wait_until(lambda: any(tmp_path.glob("features/histograms/*.parquet")), 300, 0.05)
            descendants = list_descendants(process)
        finally:
            os.killpg(process.pid, signal.SIGTERM)  # as a service manager does
        _, stderr = process.communicate(timeout=45)
    assert (process.returncode, "Traceback" in stderr) == (130, False), stderr
    assert len(descendants) > 4
    assert filter_running(descendants) == []
    assert not (tmp_path / "releases").exists()
    assert query_prefect(hfr, "SELECT state_type FROM flow_run") == [("CRASHED",)]


def test_sigkill_during_extraction_stops_all_processes_and_the_rerun_resumes(large_manifest, tmp_path):
    hfr, shard_pattern = HfrCommand(tmp_path, **SINGLE_CPU_VARIABLES), "features/portraits/*/*.parquet"
    with hfr.start("extract", large_manifest, *DENSE_FLAGS) as process:
        try:
            wait_until(lambda: any(tmp_path.glob(shard_pattern)))
            descendants = list_descendants(process)
        finally:
            process.kill()
    wait_until(lambda: not filter_running(descendants), 60)
    stored_count = sum(pq.read_metadata(shard).num_rows for shard in tmp_path.glob(shard_pattern))
    assert 0 < stored_count < 210
    assert hfr.run_json("extract", large_manifest, *DENSE_FLAGS)["computed"] == 210 - stored_count

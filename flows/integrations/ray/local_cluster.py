"""A single-node Ray cluster that listens on loopback, requires a token, and lasts for one `with` block."""

import os
import shutil
import signal
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from flows.environment import WORKER_VARIABLES, get_quota_variables, get_user_cache_directory, override_environment
from flows.integrations.ray.watchdog import kill_processes, start_watchdog
from flows.terminal import show_progress
from hfr_core.compute.cpus import get_cpu_count
from hfr_core.storage.pretrained import get_models_directory
from hfr_core.storage.workspace import Workspace
from serve.ray_private_api import disconnect_from_local_ray, init_local_ray

# Ray's default of 1 s kills the task workers during a sweep, and their replacements repeat seconds of imports.
IDLE_WORKER_TIMEOUT_SECONDS = 60


@contextmanager
def start_local_cluster(workspace: Workspace, token: str, dashboard_port: int | None = None) -> Iterator[Path]:
    """Start the cluster, connect to it, and yield its temporary directory. On exit, its logs move to `workspace`."""
    # Ray's Unix sockets need a short path, which the workspace may not have.
    temporary_directory = Path(tempfile.mkdtemp(prefix="hfr-", dir="/tmp"))
    existing_processes = _get_descendant_processes()
    # Unless their HOME has this file, Ray's processes probe the cloud metadata addresses.
    (temporary_directory / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["RAY_AUTH_TOKEN"] = token
    sigterm_handler = signal.getsignal(signal.SIGTERM)  # `ray.init` replaces it
    try:
        with (
            show_progress("Starting Ray"),
            start_watchdog(temporary_directory) as _watchdog,
            override_environment(_build_cluster_variables(temporary_directory)),
            _block_termination_signals(),
        ):
            # Ray's own CPU count ignores the affinity mask and nested cgroups.
            init_local_ray(temporary_directory, get_cpu_count(), dashboard_port)
        signal.signal(signal.SIGTERM, sigterm_handler)
        yield temporary_directory
    finally:
        sigint_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not abort the cleanup
        processes = _get_descendant_processes()
        disconnect_from_local_ray()
        processes |= _get_descendant_processes()
        log_directory = workspace.ensure_directory("logs") / "ray"
        shutil.rmtree(log_directory, ignore_errors=True)
        with suppress(OSError):
            shutil.move(temporary_directory / "session_latest" / "logs", log_directory)
        kill_processes(processes - existing_processes, temporary_directory)
        signal.signal(signal.SIGINT, sigint_handler)


def _build_cluster_variables(home: Path) -> dict[str, str | None]:
    """Return the environment of Ray's processes. Paths that default to the user's HOME are set explicitly."""
    return {
        **WORKER_VARIABLES,
        # Ray sizes a worker's thread pools by its task's CPUs, unless it inherits the limit of the whole command.
        **{name: None for name, value in get_quota_variables().items() if os.environ.get(name) == value},
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": str(get_user_cache_directory()),
        "HFR_MODELS": str(get_models_directory()),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "RAY_idle_worker_killing_time_threshold_ms": str(1000 * IDLE_WORKER_TIMEOUT_SECONDS),
    }


def _get_descendant_processes() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


@contextmanager
def _block_termination_signals() -> Iterator[None]:
    """Block SIGTERM and SIGHUP in the processes that the block starts, which inherit the signal mask.

    A service manager signals all processes simultaneously. If Ray's exited first, the command would wait a minute
    for them to respond.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

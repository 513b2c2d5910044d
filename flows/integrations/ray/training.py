"""Network training on Ray Train: placement of the workers, and a restart from the checkpoint if one of them dies."""

import socket
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.train import RunConfig, ScalingConfig, WorkerGroupError
from ray.train.collective import broadcast_from_rank_zero
from ray.util.queue import Empty, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from flows.integrations.ray.capacity import NodeResources, count_cpus, get_node_resources, wait_for_capacity
from flows.integrations.ray.cluster import get_node_code_hashes
from flows.integrations.ray.errors import WORKER_CRASH_MESSAGE
from hfr_core.config.schema import ComputeSettings
from hfr_core.errors import HfrError
from hfr_core.training.jobs import ProgressCallback, TrainingJob, TrainingProgress
from hfr_core.training.trainer import train_in_process
from serve.ray_private_api import run_data_parallel

MAX_RESTARTS = 3  # of one training job or trial whose worker died


class Placement(NamedTuple):
    cpus: int  # per worker
    gpus: float  # per worker
    concurrent_job_count: int  # jobs whose workers fit on the cluster simultaneously


def compute_placement(
    compute: ComputeSettings, nodes: Sequence[NodeResources], max_concurrent_jobs: int = 1
) -> Placement:
    """Return the placement that runs up to `max_concurrent_jobs` jobs, with the most CPUs per worker.

    Raises `HfrError` if not even one job fits on `nodes`, because Ray would wait forever for the missing resources.
    """
    node_sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    gpu_count = sum(gpus for _, gpus in node_sizes)
    gpus_per_worker = min(gpu_count, 1) if compute.gpus is None else compute.gpus

    def count_worker_slots(cpus_per_worker: int) -> int:
        """Count the workers that fit. A worker cannot span two nodes, nor a fractional worker two GPUs."""
        if not gpus_per_worker:
            return sum(cpus // cpus_per_worker for cpus, _ in node_sizes)
        workers_per_gpu = int(1 / gpus_per_worker + 1e-9)
        return sum(min(cpus // cpus_per_worker, gpus * workers_per_gpu) for cpus, gpus in node_sizes)

    if count_worker_slots(1) < compute.workers:
        requirement = f"a CPU and {gpus_per_worker:g} of a GPU" if gpus_per_worker else "a CPU"
        raise HfrError(
            f"Training needs {compute.workers} worker(s), each with {requirement}, but the cluster has "
            f"{count_cpus(nodes)} CPU(s) and {gpu_count} GPU(s). Lower `workers` or `gpus`."
        )
    job_count = min(count_worker_slots(1) // compute.workers, max_concurrent_jobs)
    candidates = range(1, max(cpus for cpus, _ in node_sizes) + 1)
    cpus_per_worker = max(cpus for cpus in candidates if count_worker_slots(cpus) >= job_count * compute.workers)
    return Placement(cpus_per_worker, gpus_per_worker, job_count)


def wait_for_placement(
    compute: ComputeSettings, max_concurrent_jobs: int = 1, lost_placement: Placement | None = None
) -> Placement:
    """Return a placement on the live nodes. If there is none, first wait for new nodes.

    These come from an autoscaler, or replace a dead node of `lost_placement`.
    """
    with suppress(HfrError):
        return compute_placement(compute, get_node_resources(), max_concurrent_jobs)
    gpus_per_worker = lost_placement.gpus if lost_placement else compute.gpus or 0
    nodes = wait_for_capacity(compute.workers, gpus_per_worker, after_node_loss=bool(lost_placement))
    return compute_placement(compute, nodes, max_concurrent_jobs)


def train_on_ray(job: TrainingJob, report: ProgressCallback, max_concurrent_jobs: int) -> None:
    """Train `job` as one of up to `max_concurrent_jobs`. If a worker dies, resume on a new placement."""
    placement = wait_for_placement(job.compute, max_concurrent_jobs)
    for _ in range(MAX_RESTARTS):
        with suppress(WorkerGroupError):
            return _run_attempt(placement, job, report)
        get_node_code_hashes()  # blocks until Ray has detected any dead node
        placement = wait_for_placement(job.compute, max_concurrent_jobs, placement)
    try:
        return _run_attempt(placement, job, report)
    except WorkerGroupError as error:
        raise HfrError(WORKER_CRASH_MESSAGE) from error


def _run_attempt(placement: Placement, job: TrainingJob, report: ProgressCallback) -> None:
    """Run the workers once. Their progress and errors return through a queue on this node."""
    on_this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": on_this_node})
    completion: Future[None] = Future()
    # In the main thread, Ray Train would handle Ctrl-C by exiting with status 0.
    threading.Thread(target=_run_worker_group, args=(placement, job, queue, completion), daemon=True).start()
    try:
        while not (completion.done() and queue.empty()):
            with suppress(Empty):
                message: TrainingProgress | Exception = queue.get(timeout=0.2)
                if isinstance(message, Exception):
                    completion.exception()  # waits until the workers have exited
                    raise message
                report(message)
        return completion.result()
    finally:
        queue.shutdown(force=True)


def _run_worker_group(placement: Placement, job: TrainingJob, queue: Queue, completion: Future[None]) -> None:
    resources = {"CPU": placement.cpus} | ({"GPU": placement.gpus} if placement.gpus else {})
    scaling = ScalingConfig(num_workers=job.compute.workers, use_gpu=placement.gpus > 0, resources_per_worker=resources)
    try:
        with tempfile.TemporaryDirectory() as storage_path:
            run_data_parallel(
                lambda: _run_worker(placement, job, queue, Path(storage_path, "rendezvous")),
                scaling,
                RunConfig(storage_path=storage_path),
            )
        completion.set_result(None)
    except BaseException as error:
        completion.set_exception(error)


def _run_worker(placement: Placement, job: TrainingJob, queue: Queue, rendezvous_file: Path) -> None:
    from hfr_core.training.distributed import join_process_group

    rank, world_size = ray.train.get_context().get_world_rank(), job.compute.workers
    try:
        if world_size == 1:
            return train_in_process(job, queue.put)
        store = _create_rendezvous_store(rendezvous_file, rank, world_size)
        with join_process_group(store, rank, world_size, placement.gpus == 1):
            return train_in_process(job, queue.put)
    except (HfrError, OSError) as error:  # through the queue, it reaches the user without Ray's wrapper
        queue.put(error)
        raise


def _create_rendezvous_store(rendezvous_file: Path, rank: int, world_size: int) -> Any:
    """Return a FileStore on a single node, and otherwise a TCPStore that listens on rank 0's node address.

    TorchTrainer's store would listen on all interfaces.
    """
    from torch.distributed import FileStore, TCPStore

    if rank or len(ray.nodes()) == 1:
        address = broadcast_from_rank_zero(None)
        return TCPStore(address[0], address[1], world_size) if address else FileStore(str(rendezvous_file), world_size)
    listener = socket.create_server((ray.util.get_node_ip_address(), 0))
    host, port = broadcast_from_rank_zero(listener.getsockname())
    return TCPStore(host, port, world_size, is_master=True, master_listen_fd=listener.detach(), use_libuv=False)

"""The choice between training a network in this process and on Ray Train. Ray is imported only for the latter."""

from collections.abc import Callable

from hfr_core.config.schema import ComputeSettings
from hfr_core.training.jobs import ProgressCallback, TrainingJob
from hfr_core.training.trainer import train_in_process


def needs_ray_train(compute: ComputeSettings, ray_address: str | None) -> bool:
    """Return whether training needs several workers, or belongs on the external cluster at `ray_address`."""
    return compute.workers > 1 or bool(ray_address)


def dispatch_training(
    job: TrainingJob,
    report: ProgressCallback,
    *,
    ray_address: str | None = None,
    start_cluster: Callable[[], None] = lambda: None,
    max_concurrent_jobs: int = 1,
) -> None:
    """Train `job` in this process or on Ray Train, where it shares the cluster among `max_concurrent_jobs` jobs.

    A Tune trial already runs on the cluster, so it passes neither `ray_address` nor `start_cluster`.
    """
    if not needs_ray_train(job.compute, ray_address):
        return train_in_process(job, report)
    from flows.integrations.ray.training import train_on_ray

    start_cluster()
    return train_on_ray(job, report, max_concurrent_jobs)

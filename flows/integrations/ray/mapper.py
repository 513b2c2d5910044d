"""The mapper that runs batches as Ray tasks."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayTaskError

from flows.integrations.ray.capacity import count_cpus, get_node_resources, wait_for_capacity
from flows.integrations.ray.errors import unwrap_task_error
from hfr_core.compute.mappers import BATCH_SIZE
from hfr_core.datasets.manifests import Sample
from hfr_core.errors import HfrError
from hfr_core.imaging.sources import ImageSource

MAX_BATCHES_PER_TASK = 8
MAX_PENDING_TASKS_PER_CPU = 3  # bounds the memory that inputs and results occupy
RECOUNT_INTERVAL_TASKS_PER_CPU = 50  # pending tasks make an autoscaler add nodes, so the CPUs are recounted


def map_in_tasks[Item, Result](
    work: Callable[[Sequence[Item]], Result], items: Sequence[Item], label: str, *, send_images: bool
) -> Iterator[Result]:
    """Yield `work(batch)` for each batch of `items`, in order, from the connected cluster.

    `send_images` embeds the content of local image files in the tasks, for nodes that cannot read them. Ray retries
    the tasks of a lost node.
    """
    work_reference = ray.put(work)
    cpu_count = count_cpus(get_node_resources()) or count_cpus(wait_for_capacity(1, 0))
    if not cpu_count:
        raise HfrError("The Ray cluster has no CPU to run tasks on. Add a node with `ray start --address`.")
    max_batch_count = 1 if send_images else MAX_BATCHES_PER_TASK  # sent images stay in memory until their task ends
    pending: deque[Any] = deque()
    start = task_count = 0
    try:
        while start < len(items):
            task_count += 1
            if task_count % (RECOUNT_INTERVAL_TASKS_PER_CPU * cpu_count) == 0:
                cpu_count = count_cpus(get_node_resources()) or 1
            # A task has milliseconds of overhead, so it takes several batches. Near the end it takes fewer, so that
            # all workers finish together.
            batch_count = min(max_batch_count, (len(items) - start) // (16 * BATCH_SIZE * cpu_count) + 1)
            task_items = items[start : start + batch_count * BATCH_SIZE]
            start += len(task_items)
            if send_images:
                task_items = list(map(_load_local_image, task_items))
            pending.append(_apply_to_batches.remote(work_reference, task_items))
            if len(pending) > MAX_PENDING_TASKS_PER_CPU * cpu_count:
                yield from ray.get(pending.popleft())
        while pending:
            yield from ray.get(pending.popleft())
    except RayTaskError as error:
        raise unwrap_task_error(error) from error


@ray.remote
def _apply_to_batches(work: Any, items: Any) -> Any:
    return list(map(work, batched(items, BATCH_SIZE, strict=False)))


def _load_local_image(item: Any) -> Any:
    """Return `item` with the content of its local image file loaded. Other items are returned unchanged."""
    if isinstance(item, Sample):
        return replace(item, image=_load_local_image(item.image))
    return item.load_content() if isinstance(item, ImageSource) and isinstance(item.path, Path) else item

"""Map functions that are passed to a stage, so that it does not depend on where its batches run."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import batched
from typing import Protocol

from hfr_core.compute.cpus import get_cpu_count

BATCH_SIZE = 16


class Mapper(Protocol):
    """Applies `work` to each batch of `items` and yields the results in order. `label` names the progress display."""

    def __call__[Item, Result](
        self, work: Callable[[Sequence[Item]], Result], items: Sequence[Item], label: str
    ) -> Iterator[Result]: ...


def map_serially[Item, Result](
    work: Callable[[Sequence[Item]], Result], items: Sequence[Item], label: str
) -> Iterator[Result]:
    """Map in the calling thread."""
    return map(work, batched(items, BATCH_SIZE))


class _BlasThreadLimit:
    """A reference-counted context that limits BLAS to one thread.

    Otherwise BLAS threads would busy-wait on the cores that other batches need. The last exit restores the limit.
    """

    def __init__(self) -> None:
        self._user_count, self._lock, self._limit = 0, threading.Lock(), ExitStack()

    def __enter__(self) -> None:
        from threadpoolctl import threadpool_limits

        with self._lock:
            if not self._user_count:
                self._limit.enter_context(threadpool_limits(1, "blas"))
            self._user_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._limit.close()


_blas_thread_limit = _BlasThreadLimit()


def map_in_threads[Item, Result](
    work: Callable[[Sequence[Item]], Result], items: Sequence[Item], label: str
) -> Iterator[Result]:
    """Map in a thread pool with one thread per CPU. The decoders, the detector and the kernels release the GIL."""
    thread_count = get_cpu_count()
    # A bounded buffer keeps memory flat. Python 3.12, which training on GPU hosts must support, has no such option.
    options = {"buffersize": 3 * thread_count + 1} if sys.version_info >= (3, 14) else {}
    with _blas_thread_limit, ThreadPoolExecutor(thread_count, thread_name_prefix=label) as pool:
        yield from pool.map(work, batched(items, BATCH_SIZE), **options)

"""The thread pool of the routes that decode images.

Its small size bounds the memory of decoded images, and leaves the default thread pool free for the other routes.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from hfr_core.compute.cpus import get_cpu_count

_executor = ThreadPoolExecutor(2 * get_cpu_count(), thread_name_prefix="Images")


async def run_in_image_worker[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in the pool, with the context variables of the current request."""
    return await asyncio.wrap_future(_executor.submit(copy_context().run, function))

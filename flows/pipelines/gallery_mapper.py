"""The mapper that embeds gallery photos: Ray tasks for many photos, and threads for few."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from flows.integrations.platform import PlatformContext
from flows.terminal import add_progress_bar, redirect_output
from hfr_core.compute.mappers import Mapper
from hfr_core.gallery.releases import get_release_matcher
from hfr_core.matching.matcher import Matcher
from hfr_core.storage.workspace import Workspace

MIN_RAY_PHOTO_COUNT = 5000  # for fewer, starting Ray would take a large part of the time


def create_gallery_mapper(platform: PlatformContext, matcher: Matcher) -> Mapper:
    def map_batches[Item, Result](
        work: Callable[[Sequence[Item]], Result], items: Sequence[Item], label: str
    ) -> Iterator[Result]:
        # The nodes of an external cluster cannot open a local SQLite file.
        is_gallery_unreachable = platform.workspace.ray_address and not platform.workspace.gallery_url
        if len(items) < MIN_RAY_PHOTO_COUNT or is_gallery_unreachable or _uses_gpu(matcher):
            return add_progress_bar()(work, items, label)
        redirect_output(platform.workspace)
        return platform.mapper(work, items, label)

    return map_batches


@contextmanager
def open_gallery_mapper(workspace: Workspace, release: str) -> Iterator[Mapper]:
    """Yield the mapper without taking the platform lock, for work that needs neither MLflow nor Prefect."""
    with ExitStack() as exit_stack:
        yield create_gallery_mapper(PlatformContext(workspace, exit_stack), get_release_matcher(workspace, release))


def _uses_gpu(matcher: Matcher) -> bool:
    """If so, every Ray worker would load its own copy of the network onto the GPU."""
    if not matcher.needs_torch:
        return False  # exported networks run on the CPU, without torch
    from hfr_core.compute.devices import select_device

    return select_device().type == "cuda"

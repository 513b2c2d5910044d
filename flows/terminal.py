"""Terminal output: results go to standard output, progress to standard error, and third-party logs to a file."""

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

from rich.console import Console

from flows.errors import translate_parameters
from hfr_core.compute.mappers import BATCH_SIZE, Mapper, map_in_threads
from hfr_core.storage.workspace import Workspace

if TYPE_CHECKING:
    from hfr_core.training import jobs

STDOUT, STDERR = 1, 2
LOSS_PRINT_INTERVAL_SECONDS = 30
PIPE_WIDTH = 200  # columns, so that a table redirected to a file is not wrapped
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@cache
def get_console(stream: int) -> Console:
    """Return a console on a duplicate of the file descriptor `stream`, which `redirect_output` does not affect.

    Markup is disabled, because the output contains user-supplied text.
    """
    file = os.fdopen(os.dup(stream), "w", errors="backslashreplace")
    width = None if file.isatty() or stream == STDERR else PIPE_WIDTH
    return Console(file=file, width=width, markup=False, highlight=False, emoji=False)


def strip_control_characters(text: str) -> str:
    """Replace each control character with "?", so that user-supplied text cannot inject escape sequences."""
    return CONTROL_CHARACTER_PATTERN.sub("?", text)


def print_result(text: str) -> None:
    print(strip_control_characters(text), file=get_console(STDOUT).file, flush=True)


def print_status(text: str, style: str = "") -> None:
    """Print a notice, warning or error on standard error, with library parameters translated to flags."""
    get_console(STDERR).print(strip_control_characters(translate_parameters(text)), style=style, soft_wrap=True)


def wait_for_interrupt() -> None:
    with suppress(KeyboardInterrupt):
        while True:
            signal.pause()


def redirect_output(workspace: Workspace) -> None:
    """Redirect all further output of libraries and child processes to the workspace's logs/platform.log."""
    with (workspace.ensure_directory("logs") / "platform.log").open("a") as log:
        for stream, buffered in ((STDOUT, sys.stdout), (STDERR, sys.stderr)):
            get_console(stream)  # duplicates the descriptor before it is replaced
            buffered.flush()
            os.dup2(log.fileno(), stream)


@contextmanager
def show_progress(label: str, total: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, and yield a function that advances it. With `total` 0, the bar is indeterminate."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    count_column = MofNCompleteColumn() if total else TextColumn("")
    columns = (TextColumn(f"{label:<22}", markup=False), BarColumn(30), TimeElapsedColumn(), count_column)
    with Progress(
        *columns, console=get_console(STDERR), refresh_per_second=4, redirect_stdout=False, redirect_stderr=False
    ) as progress:
        task_id = progress.add_task(label, total=total or None)
        yield lambda steps: progress.update(task_id, completed=min(progress.tasks[task_id].completed + steps, total))
        progress.update(task_id, total=total or 1, completed=total or 1)


@contextmanager
def show_training_progress(job: jobs.TrainingJob) -> Iterator[jobs.ProgressCallback]:
    """Show a bar for the steps of `job`, and periodically print its losses as a line that a log file retains."""
    label, last_step, last_print_time = job.name.capitalize(), 0, time.monotonic()

    def report_progress(progress: jobs.TrainingProgress) -> None:
        nonlocal last_step, last_print_time
        advance(progress.step - last_step)
        last_step = progress.step
        if last_step == job.steps or time.monotonic() - last_print_time > LOSS_PRINT_INTERVAL_SECONDS:
            last_print_time = time.monotonic()
            losses = ", ".join(f"{name} {loss:.4g}" for name, loss in progress.losses.items())
            print_status(f"{label}, step {last_step:,} of {job.steps:,}: {losses}", style="dim")

    with show_progress(label, job.steps) as advance:
        yield report_progress


def add_progress_bar(mapper: Mapper = map_in_threads, before: Callable[[], None] = lambda: None) -> Mapper:
    """Wrap `mapper` in a progress bar. `before` runs first; neither is called if there are no items."""

    def map_with_progress[Item, Result](
        work: Callable[[Sequence[Item]], Result], items: Sequence[Item], label: str
    ) -> Iterator[Result]:
        if items:
            before()
            with show_progress(label, len(items)) as advance:
                for result in mapper(work, items, label):
                    advance(BATCH_SIZE)
                    yield result

    return map_with_progress

"""The trainer: runs a job unless its weights are cached, through an injected launcher and progress monitor."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import safetensors.numpy

from hfr_core.errors import HfrError
from hfr_core.storage.atomic_writes import TEMP_FILE_PATTERN
from hfr_core.storage.hashing import read_verified
from hfr_core.storage.locations import list_files
from hfr_core.storage.locks import create_file_lock
from hfr_core.storage.tensors import NamedArrays
from hfr_core.training.jobs import ProgressCallback, TrainingJob


def train_in_process(job: TrainingJob, report: ProgressCallback) -> None:
    from hfr_core.training.loop import run_training

    run_training(job, report)


def ignore_progress(job: TrainingJob) -> AbstractContextManager[ProgressCallback]:
    return nullcontext(lambda progress: None)


@dataclass(frozen=True)
class Trainer:
    """`monitor` opens the progress callback for a job, and `launch` runs the job, locally or on a cluster."""

    monitor: Callable[[TrainingJob], AbstractContextManager[ProgressCallback]] = ignore_progress
    launch: Callable[[TrainingJob, ProgressCallback], None] = train_in_process

    def get_or_train_weights(self, job: TrainingJob) -> NamedArrays:
        """Return the weights of `job`, training or resuming it if necessary. Concurrent callers wait for the first."""
        with create_file_lock(job.directory / ".lock"):
            if (content := read_verified(job.weights_path)) is None:
                for temporary_file in list_files(job.directory, TEMP_FILE_PATTERN):
                    temporary_file.unlink(missing_ok=True)
                with self.monitor(job) as report:
                    self.launch(job, report)
                if (content := read_verified(job.weights_path)) is None:
                    raise HfrError(
                        f"{job.weights_path} is missing or damaged right after training. Run the command again."
                    )
        return safetensors.numpy.load(content)


LOCAL_TRAINER = Trainer()

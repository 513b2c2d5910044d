"""The training loop for every network: on a CPU or a GPU, in one process or data-parallel.

All random inputs of a step are sampled for the global batch from the seed and the step index, so the batches
do not depend on whether the run was resumed or on the number of workers.
"""

import gc
import logging
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from hfr_core.compute.devices import create_autocast, select_training_device
from hfr_core.config.schema import ComputeSettings
from hfr_core.storage.locations import is_file
from hfr_core.training.checkpoints import restore_checkpoint, save_checkpoint, save_tensors
from hfr_core.training.distributed import all_reduce_mean, get_rank, get_world_size
from hfr_core.training.jobs import DivergedError, ProgressCallback, TrainingJob, TrainingProgress
from hfr_core.training.task import NamedTensors, TrainingTask

log = logging.getLogger(__name__)
REPORT_INTERVAL_STEPS = 10  # the host synchronizes with the GPU only when it reports
STEPS_BEFORE_CAPTURE = 2  # eager steps in which cuDNN, Triton and the optimizer initialize


class StepRunner:
    """Runs a task's optimization steps. With a single worker on a GPU, it replays each step as one CUDA graph."""

    def __init__(self, build: Callable[[], TrainingTask], seed: int, compute: ComputeSettings) -> None:
        self.seed, self.compute, self.device = seed, compute, select_training_device(compute)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.task = build().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = self.task.create_optimizer()
        for group in self.optimizer.param_groups:
            group["lr"] = torch.zeros((), device=self.device)  # a tensor, so that a captured graph reads updates
        self.module: nn.Module = self.task
        if get_world_size() > 1:
            self.module = nn.parallel.DistributedDataParallel(self.task, init_sync=False, find_unused_parameters=True)
            self.module.broadcast_buffers = False  # they include every training image
        self._step_count = 0
        self._graph: tuple[torch.cuda.CUDAGraph, NamedTensors, NamedTensors] | None = None

    def run_step(self, step: int) -> NamedTensors:
        """Run optimization step `step` and return its losses, which the next step may overwrite in place."""
        for group, rate in zip(self.optimizer.param_groups, self.task.get_learning_rates(step), strict=True):
            group["lr"].fill_(rate)
        inputs = self.load_inputs(step)
        self._step_count += 1
        if self.device.type == "cpu" or get_world_size() > 1 or self._step_count <= STEPS_BEFORE_CAPTURE:
            return self._update_weights(inputs)
        if self._graph is None:
            gc.collect()  # an earlier graph must not be freed during the capture
            for group in self.optimizer.param_groups:
                group["capturable"] = True
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                self._graph = graph, inputs, self._update_weights(inputs)
        graph, static_inputs, losses = self._graph
        for name, static_input in static_inputs.items():
            static_input.copy_(inputs[name])
        graph.replay()
        return losses

    def load_inputs(self, step: int) -> NamedTensors:
        """Return this worker's shard of the inputs of `step`, on the device."""
        global_inputs = self.task.sample_inputs(step, np.random.default_rng([self.seed, step]))
        shard = {name: torch.tensor(rows[get_rank() :: get_world_size()]) for name, rows in global_inputs.items()}
        if self.device.type == "cpu":
            return shard
        return {name: rows.pin_memory().to(self.device, non_blocking=True) for name, rows in shard.items()}

    def _update_weights(self, inputs: NamedTensors) -> NamedTensors:
        with torch.backends.cudnn.flags(
            enabled=True, deterministic=True, allow_tf32=self.compute.precision != "float32"
        ):
            with create_autocast(self.device, self.compute):
                losses = self.module(inputs)
            losses["total"].backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {name: loss.detach() for name, loss in losses.items()}


def run_training(job: TrainingJob, report: ProgressCallback) -> None:
    """Train `job`, resuming from its checkpoint if there is one, and write its weights.

    Only rank 0 calls `report` and writes files. Raise `DivergedError` if a loss or a weight becomes non-finite.
    """
    runner = StepRunner(job.build, job.seed, job.compute)
    task, is_primary = runner.task, get_rank() == 0
    history = restore_checkpoint(job.checkpoint_path, task, runner.optimizer)
    if history and is_primary:
        log.warning("The %s resumes from step %d.", job.name, history[-1].step)
        for progress in history:
            report(progress)
    last_save_time = time.monotonic()
    for start_step in range(history[-1].step if history else 0, job.steps, REPORT_INTERVAL_STEPS):
        end_step, step_losses = min(start_step + REPORT_INTERVAL_STEPS, job.steps), []
        for step in range(start_step, end_step):
            losses = runner.run_step(step)
            step_losses.append(torch.stack(list(losses.values())))
        means = all_reduce_mean(torch.stack(step_losses).mean(0))
        if not (means.isfinite().all() and nn.utils.get_total_norm(task.parameters()).isfinite()):
            raise DivergedError(_format_divergence_message(job, end_step))
        history.append(TrainingProgress(end_step, dict(zip(losses, means.tolist(), strict=True))))
        if is_primary:
            if time.monotonic() - last_save_time >= job.compute.checkpoint_seconds:
                save_checkpoint(job.checkpoint_path, task, runner.optimizer, history)
                last_save_time = time.monotonic()
            report(history[-1])
    if is_primary:
        task.finalize_network()
        save_tensors(job.weights_path, task.network.state_dict(), history)
        job.checkpoint_path.unlink(missing_ok=True)


def _format_divergence_message(job: TrainingJob, step: int) -> str:
    checkpoint_note = (
        f" The last good checkpoint is {job.checkpoint_path}."
        if is_file(job.checkpoint_path)
        else " It had no checkpoint yet."
    )
    return (
        f"The {job.name}'s loss was no longer finite by step {step:,}, so training stopped. "
        f"Lower its learning_rate, or the weight of a loss.{checkpoint_note}"
    )

"""Checkpoints: a training run's weights, optimizer state and loss history in one safetensors file.

Optimizer state is stored under the keys "PARAMETER_NAME/STATE_NAME".
"""

import logging
from collections.abc import Mapping, Sequence

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.hashing import fill_checksum, read_verified
from hfr_core.storage.locations import Location, is_file
from hfr_core.storage.tensors import build_metadata, parse_metadata
from hfr_core.training.jobs import TrainingProgress

log = logging.getLogger(__name__)


def save_tensors(path: Location, tensors: Mapping[str, Tensor], history: Sequence[TrainingProgress]) -> None:
    """Write `tensors` atomically, with `history` and a checksum in the metadata."""
    cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_file(path, fill_checksum(safetensors.torch.save(cpu_tensors, build_metadata({"history": history}))))


def save_checkpoint(path: Location, task: nn.Module, optimizer: Optimizer, history: Sequence[TrainingProgress]) -> None:
    tensors = task.state_dict()
    for name, parameter in task.named_parameters():
        tensors |= {f"{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    save_tensors(path, tensors, history)


def restore_checkpoint(path: Location, task: nn.Module, optimizer: Optimizer) -> list[TrainingProgress]:
    """Load the checkpoint at `path` into `task` and `optimizer`, and return its history.

    If it is missing, is corrupt or has the keys of another hfr version, change nothing and return an empty history.
    """
    if (content := read_verified(path)) is None:
        if is_file(path):
            log.warning("%s has no valid checksum, so training restarts from step 0.", path)
        return []
    tensors = safetensors.torch.load(content)
    task_state = {key: tensor for key, tensor in tensors.items() if "/" not in key}
    if task_state.keys() != task.state_dict().keys():
        log.warning("%s was written by another version of hfr, so training restarts from step 0.", path)
        return []
    task.load_state_dict(task_state)
    parameters = dict(task.named_parameters())
    for key, tensor in tensors.items():
        name, _, state_name = key.partition("/")
        if state_name:
            parameter = parameters[name]
            # Fused optimizers require a moment tensor to have the memory layout of its parameter.
            state = torch.empty_like(parameter) if tensor.ndim else parameter.new_empty(())
            optimizer.state[parameter][state_name] = state.copy_(tensor)
    return [TrainingProgress(*entry) for entry in parse_metadata(content)["history"]]

"""The interface between the training loop and the networks that it trains."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hfr_core.storage.tensors import NamedArrays

NamedTensors = dict[str, Tensor]
WARM_UP_FRACTION = 0.05


class TrainingTask(nn.Module):
    """The networks that are trained together, with their data and losses.

    `forward` maps the result of `sample_inputs`, as tensors, to named losses; the loop minimizes "total".
    Submodule names are checkpoint keys, so renaming one restarts interrupted runs from step 0.
    """

    network: nn.Module  # the module whose weights are saved when training ends

    def sample_inputs(self, step: int, rng: np.random.Generator) -> NamedArrays:
        """Return the inputs of `step` for the global batch. Each array is sharded among the workers by row."""
        raise NotImplementedError

    def create_optimizer(self) -> torch.optim.Optimizer:
        raise NotImplementedError

    def get_learning_rates(self, step: int) -> Sequence[float]:
        """Return the learning rate at `step` for each of the optimizer's parameter groups."""
        raise NotImplementedError

    def finalize_network(self) -> None:
        """Update `network` after the last step, before its weights are saved. The default does nothing."""


def compute_cosine_schedule(step: int, step_count: int) -> float:
    """Return the factor of the learning rate at `step`: a linear warm-up times half a period of a cosine."""
    progress = (step + 0.5) / step_count
    return min(progress / WARM_UP_FRACTION, 1) * (1 + math.cos(math.pi * progress)) / 2

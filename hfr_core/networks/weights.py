"""Conversion between torch modules and the NumPy arrays that a model stores."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from hfr_core.storage.tensors import NamedArrays


def build_with_weights[Module: nn.Module](build: Callable[[], Module], weights: Mapping[str, Any]) -> Module:
    """Build a module with a copy of `weights`, skipping initialization so that it consumes no random numbers."""
    with torch.device("meta"):
        module = build()
    return assign_weights(module, weights)


def assign_weights[Module: nn.Module](module: Module, weights: Mapping[str, Any]) -> Module:
    """Replace the weights of `module` with a copy of `weights`, and return it."""
    module.load_state_dict({key: torch.asarray(value, copy=True) for key, value in weights.items()}, assign=True)
    return module.to(dtype=torch.float32, memory_format=torch.channels_last)  # type: ignore[call-overload]


def export_weights(module: nn.Module) -> NamedArrays:
    """Return the state dict of `module` as contiguous NumPy arrays."""
    return {key: tensor.cpu().contiguous().numpy() for key, tensor in module.state_dict().items()}

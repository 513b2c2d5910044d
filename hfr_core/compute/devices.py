"""Selection of the torch device and of the autocast precision."""

import torch

from hfr_core.config.schema import ComputeSettings
from hfr_core.errors import HfrError

DEFAULT_COMPUTE = ComputeSettings()


def select_device(compute: ComputeSettings = DEFAULT_COMPUTE) -> torch.device:
    """Return the CUDA device if one is available and `compute.gpus` is not 0, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() and compute.gpus != 0 else "cpu")


def select_training_device(compute: ComputeSettings) -> torch.device:
    """Like `select_device`, but raise `HfrError` if `compute.gpus` requests a GPU and there is none.

    Only training is this strict, since the rest of a command may run on a cluster node without a GPU.
    """
    if compute.gpus and not torch.cuda.is_available():
        raise HfrError(
            f'compute.gpus is {compute.gpus}, and torch finds no GPU. Use `settings={{"gpus": 0}}` to train on the CPU.'
        )
    return select_device(compute)


def create_autocast(device: torch.device, compute: ComputeSettings) -> torch.autocast:
    """Return a bfloat16 autocast context, enabled only with hardware support: emulation is slower than float32."""
    is_native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    enabled = is_native and compute.precision == "fastest"
    # Autocast's weight cache is incompatible with CUDA graph capture.
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)

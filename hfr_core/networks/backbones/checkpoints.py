"""Reading a state dict from a checkpoint file, without unpickling anything but weights."""

import pickle
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from hfr_core.errors import HfrError
from hfr_core.networks.backbones.legacy_checkpoint import load_legacy_checkpoint


def read_state_dict(file: Path) -> dict[str, Tensor]:
    """Return the tensors of a torch or safetensors `file`, without the prefix `module.` of DataParallel."""
    try:
        if file.suffix == ".safetensors":
            checkpoint = safetensors.torch.load_file(file)
        elif zipfile.is_zipfile(file):
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        else:
            checkpoint = load_legacy_checkpoint(file)
    except pickle.UnpicklingError:
        raise HfrError(f"{file} is not a weights-only checkpoint. Other pickled objects are not loaded.") from None
    except Exception as error:  # the three readers raise many exception types
        raise HfrError(f"{file} is damaged, or not a torch checkpoint ({type(error).__name__}).") from None
    state = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(state, dict) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise HfrError(f"{file} contains no state dict, at the top level or under the key `state_dict`.")
    return {str(key).removeprefix("module."): tensor for key, tensor in state.items()}

"""A restricted reader for checkpoints from before torch 1.6, such as LightCNN's.

torch 2.16 reads this format only with unrestricted unpickling, which can execute arbitrary code.
The file holds five pickles: a magic number, a protocol, system information, the object, and the keys of its storages.
Each storage then follows as its element count and its elements.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
STORAGE_DTYPES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2", "LongStorage": "<i8"}


class _WeightsUnpickler(pickle.Unpickler):
    """An unpickler that resolves only the globals of tensors and ordered dictionaries."""

    def __init__(self, file: BinaryIO, storages: dict[str, np.ndarray]) -> None:
        super().__init__(file, encoding="latin1")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: storage.as_strided(shape, strides, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed.")

    def persistent_load(self, identifier: Any) -> torch.Tensor:
        _, dtype, key, _, size, view = identifier
        if dtype not in STORAGE_DTYPES.values():
            raise pickle.UnpicklingError(f"{dtype!r} is not a storage type.")
        storage = self._storages.setdefault(key, np.zeros(size, dtype))
        return torch.from_numpy(storage[view[1] : view[1] + view[2]] if view else storage)


def load_legacy_checkpoint(path: Path) -> Any:
    """Return the object saved in `path`. Raise `pickle.UnpicklingError` if it references any other global."""
    storages: dict[str, np.ndarray] = {}
    with path.open("rb") as file:
        if _WeightsUnpickler(file, storages).load() != MAGIC_NUMBER:
            raise pickle.UnpicklingError(f"{path} has no magic number.")
        *_, checkpoint, storage_keys = (_WeightsUnpickler(file, storages).load() for _ in range(4))
        for storage in map(storages.__getitem__, storage_keys):
            if int.from_bytes(file.read(8), "little") != storage.size or file.readinto(storage) != storage.nbytes:
                raise EOFError(f"{path} is truncated.")
    return checkpoint

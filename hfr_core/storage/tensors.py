"""Metadata of safetensors files."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from hfr_core.storage.hashing import CHECKSUM_PLACEHOLDER

NamedArrays = dict[str, np.ndarray]


def build_metadata(document: Mapping[str, Any]) -> dict[str, str]:
    """Return safetensors metadata for `fill_checksum`. It has one key, since several are written in varying order."""
    return {"hfr": json.dumps({"checksum": CHECKSUM_PLACEHOLDER, **document})}


def parse_metadata(safetensors: bytes) -> dict[str, Any]:
    """Return the document of `build_metadata` from file content. safetensors itself reads it only from a path."""
    header = json.loads(safetensors[8 : 8 + int.from_bytes(safetensors[:8], "little")])
    return json.loads(header["__metadata__"]["hfr"])

"""Exporting a feature's network for serving, cached in the feature store."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.config.schema import PortraitSettings
from hfr_core.imaging.alignment import PORTRAIT_MARGIN
from hfr_core.storage.hashing import compute_code_hash, compute_sha256

if TYPE_CHECKING:
    from torch import nn

GRAPH_KEY = "graph"  # of the exported network among a feature's arrays
CALIBRATION_COUNT = 24  # of the photos, and of the probe images


def get_or_export_graph(
    module: "nn.Module",
    faces: StoredFaces,
    view: PortraitSettings,
    int8: bool,
    margin: int = PORTRAIT_MARGIN,
    **options: Any,
) -> np.ndarray:
    """Return the bytes of `export_onnx` for a `module` of the portraits of `view` without their `margin`.

    `faces` calibrate an `int8` graph.
    """
    from hfr_core.networks.serving.export import export_onnx
    from hfr_core.networks.weights import export_weights

    entries = faces.select_balanced_subset(CALIBRATION_COUNT).entries[view] if int8 else []
    size = view.side - 2 * margin

    def export_graph() -> np.ndarray:
        portraits = [entry.read_array() for entry in entries] or None
        return np.frombuffer(export_onnx(module, size, portraits, **options), np.uint8)

    weight_hashes = {key: compute_sha256(array.data) for key, array in export_weights(module).items()}
    inputs = (compute_code_hash(), repr(module), weight_hashes, size, options, [entry.key for entry in entries])
    return faces.get_or_compute_array("graphs", inputs, export_graph)

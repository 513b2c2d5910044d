"""Exporting a torch module as an ONNX graph. Equal weights give equal bytes, so a model's id is reproducible."""

import io
import logging
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from hfr_core.errors import HfrError
from hfr_core.networks.serving.quantization import Int8Rewriter
from hfr_core.networks.serving.rewriting import PreluRewriter
from hfr_core.networks.serving.runtime import INPUT_NAME, OnnxNetwork

log = logging.getLogger(__name__)

OPSET_VERSION = 20
MIN_INT8_COSINE, CHECK_COUNT = 0.98, 4  # int8 warns below this mean cosine to float, on this many portraits
_EXPORT_LOCK = threading.Lock()  # the exporter has global state


class CropEncoder(nn.Module):
    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        super().__init__()
        self.module, self.options = module, options

    def forward(self, crops: Tensor) -> Tensor:
        return self.module(crops.permute(0, 3, 1, 2).float() / 255, **self.options)


def export_onnx(
    module: nn.Module, input_size: int, calibration_portraits: Sequence[np.ndarray] | None = None, **options: Any
) -> bytes:
    """Return the graph, for `OnnxNetwork`, of `module(images, **options)`.

    `module` is on the CPU and maps (1, 3, input_size, input_size) RGB in [0, 1] to (1, dimensions). With
    `calibration_portraits`, which are inputs of `OnnxNetwork.embed`, the graph is quantized to int8.
    """
    stream, crop = io.BytesIO(), torch.zeros(1, input_size, input_size, 3, dtype=torch.uint8)
    with _EXPORT_LOCK, warnings.catch_warnings(action="ignore"), torch.no_grad():
        # The tracing exporter takes half a second for SFace, and the dynamo exporter twelve.
        arguments: dict[str, Any] = {"input_names": [INPUT_NAME], "opset_version": OPSET_VERSION, "dynamo": False}
        try:
            torch.onnx.export(CropEncoder(module, options), (crop,), stream, **arguments)  # type: ignore[arg-type]
        except RuntimeError as error:
            raise HfrError(f"The network cannot be exported to ONNX: {str(error).splitlines()[0]}") from error
    model = onnx.load_from_string(stream.getvalue())
    float_graph = PreluRewriter(model).build_model().SerializeToString(deterministic=True)
    if calibration_portraits is None:
        return float_graph
    graph = Int8Rewriter(model, calibration_portraits).build_model().SerializeToString(deterministic=True)
    portraits = calibration_portraits[:: max(len(calibration_portraits) // CHECK_COUNT, 1)]
    actual, expected = (torch.tensor(OnnxNetwork(content).embed(portraits)) for content in (graph, float_graph))
    if not (cosine := torch.cosine_similarity(actual, expected).mean()) >= MIN_INT8_COSINE:
        log.warning("With int8, this network's vectors have a cosine of only %.3f to float. Set int8=false.", cosine)
    return graph

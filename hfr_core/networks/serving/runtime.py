"""Running an exported network."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from hfr_core.compute.onnx_runtime import create_onnx_session

INPUT_NAME = "crop"  # (1, size, size, 3) uint8 RGB


class OnnxNetwork:
    """A result of `export_onnx`, as bytes or a uint8 array. It is picklable, and opens its session on first use."""

    def __init__(self, graph: bytes | np.ndarray) -> None:
        self.graph = np.frombuffer(graph, np.uint8)

    def embed(self, portraits: Iterable[np.ndarray]) -> np.ndarray:
        """Map the centers of square uint8 RGB `portraits` to (n, dimensions) float32 vectors.

        Each runs alone, so that its activations fit the CPU's cache and its vector is independent of the batch.
        """
        return np.concatenate([self.compute_outputs(portrait)[0] for portrait in portraits])

    def compute_outputs(self, portrait: np.ndarray) -> list[np.ndarray]:
        """Return all outputs of the graph for the center of one `portrait`."""
        size = self._session.get_inputs()[0].shape[1]
        center = slice(margin := (len(portrait) - size) // 2, margin + size)
        return self._session.run(None, {INPUT_NAME: portrait[None, center, center]})

    @cached_property
    def _session(self) -> Any:
        return create_onnx_session(self.graph.tobytes())

    def __reduce__(self) -> Any:
        return type(self), (self.graph,)  # omits the cached session

"""Rewriting an ONNX graph node by node."""

from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

RUNTIME_DOMAIN = "com.microsoft"  # of ONNX Runtime's own operators


class GraphRewriter:
    """Builds a new graph with the inputs and outputs of `model`. Subclasses override `rewrite_node`."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.nodes: list[NodeProto] = []

    def rewrite_node(self, node: NodeProto) -> None:
        self.nodes.append(node)

    def add_node(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Append a node and return the name of its output. Each of `inputs` is a tensor's name or a constant."""
        name = f"rewritten{len(self.nodes)}"
        names = [value if isinstance(value, str) else f"{name}.{index}" for index, value in enumerate(inputs)]
        self.constants |= {key: np.asarray(value) for key, value in zip(names, inputs, strict=True) if key is not value}
        self.nodes.append(helper.make_node(operator, names, [output or name], **attributes))
        return output or name

    def build_model(self) -> ModelProto:
        """Rewrite every node, and return the new model without the constants that it no longer uses."""
        source = self.model.graph
        for node in source.node:
            if node.op_type == "Identity" and node.input[0] in self.constants:  # the exporter's alias of equal weights
                self.constants[node.output[0]] = self.constants[node.input[0]]
            else:
                self.rewrite_node(node)
        self.finish_graph()
        used = {name for node in self.nodes for name in node.input}
        initializers = [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in used]
        graph = helper.make_graph(self.nodes, "network", source.input, source.output, initializers)
        opsets = [*self.model.opset_import, helper.make_opsetid(RUNTIME_DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=self.model.ir_version)

    def finish_graph(self) -> None:
        """Append the nodes that must follow all others."""


class PreluRewriter(GraphRewriter):
    """Computes a convolution's PReLU as slope * x + (1 - slope) * relu(x), with depthwise convolutions as products.

    ONNX Runtime's PRelu is not vectorized, and leaves the blocked memory layout of its convolutions.
    """

    def rewrite_node(self, node: NodeProto) -> None:
        if (slopes := get_channel_slopes(node, self.constants)) is None:
            return super().rewrite_node(node)
        x, weights = node.input[0], slopes.reshape(-1, 1, 1, 1)
        positive = self.add_node("Conv", self.add_node("Relu", x), 1 - weights, group=len(slopes))
        self.add_node("Add", self.add_node("Conv", x, weights, group=len(slopes)), positive, output=node.output[0])
        return None


def get_channel_slopes(node: NodeProto, constants: dict[str, np.ndarray]) -> np.ndarray | None:
    """Return the slopes of `node` if it is a PRelu with one slope per channel of an image."""
    slopes = constants.get(node.input[1]) if node.op_type == "PRelu" else None
    return slopes.ravel() if slopes is not None and slopes.ndim == 3 and slopes.size > 1 else None


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}

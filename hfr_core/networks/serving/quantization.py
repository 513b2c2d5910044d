"""Static int8 quantization of an exported network.

ONNX Runtime's own quantizer has one scale per activation tensor and leaves PReLU in float, which costs SFace both its
accuracy and its speed. Here an activation has one scale per channel, which is folded into the adjacent weights.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, helper

from hfr_core.networks.serving.rewriting import RUNTIME_DOMAIN, GraphRewriter, get_attributes, get_channel_slopes
from hfr_core.networks.serving.runtime import OnnxNetwork

# Without VNNI, x86 adds two uint8 x int8 products in a saturating int16. 2 * 255 * 64 fits; 2 * 255 * 127 does not.
MAX_WEIGHT, MAX_DEPTHWISE_WEIGHT = 64, 127  # depthwise kernels multiply in 16 bits
MIN_RELATIVE_RANGE = 0.25  # of the median channel's range, for a channel that calibration barely activates
RANGE_HEADROOM = 1.1  # for activations beyond those of the calibration; clipping costs more than rounding
TINY, ONE = 1e-12, np.float32(1)


class QuantizedTensor(NamedTuple):
    """The uint8 tensor `name`, whose real values are (value - zero_point) * scales, with one scale or one a channel."""

    name: str
    scales: np.ndarray
    zero_point: np.uint8


class Int8Rewriter(GraphRewriter):
    """Quantizes convolutions, the activations and sums between them, and the linear layers after them.

    `portraits` calibrate the ranges of the activations. All other operators stay in float.
    """

    def __init__(self, model: ModelProto, portraits: Iterable[np.ndarray]) -> None:
        super().__init__(model)
        self.ranges, self.widths = _measure_ranges(model, portraits)
        self.quantized: dict[str, QuantizedTensor] = {}
        self.consumers = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self.consumers[name].append(node)

    def rewrite_node(self, node: NodeProto) -> None:
        inputs, output = [self.quantized.get(name) for name in node.input], node.output[0]
        weight = self.constants.get(node.input[1]) if len(node.input) > 1 else None
        slopes = get_channel_slopes(node, self.constants)
        match node.op_type, inputs:
            case "Conv", _ if weight is not None and weight.ndim == 4:
                self.quantized[output] = self._add_convolution(node, weight)
            case "Relu", [QuantizedTensor() as x]:
                name = self.add_node("Max", x.name, x.zero_point) if x.zero_point else x.name
                self.quantized[output] = x._replace(name=name)
            case "PRelu", [QuantizedTensor() as x, _] if slopes is not None and x.scales.size > 1:
                self.quantized[output] = self._add_prelu(x, slopes, self.widths[output])
            case "MaxPool", [QuantizedTensor() as x] if (x.scales > 0).all():
                self.quantized[output] = x._replace(name=self.add_node("MaxPool", x.name, **get_attributes(node)))
            case "Add", [QuantizedTensor(), QuantizedTensor()]:
                self.quantized[output] = self._add_sum(node)
            # A MatMul before the first convolution resizes the image.
            case "Gemm" | "MatMul", _ if self.quantized and weight is not None and weight.ndim == 2:
                self._add_linear(node, weight)
            case _:
                for name in node.input:
                    self._dequantize_tensor(name)
                super().rewrite_node(node)

    def finish_graph(self) -> None:
        for output in self.model.graph.output:
            self._dequantize_tensor(output.name)

    def _add_convolution(self, node: NodeProto, weight: np.ndarray) -> QuantizedTensor:
        x = self.quantized.get(node.input[0]) or self._quantize_tensor(node.input[0])
        scales, zero_point = self._select_output_scales(node.output[0], per_channel=True)
        attributes, (out_channels, group_size) = get_attributes(node), weight.shape[:2]
        groups = attributes.get("group", 1)
        input_scales = (
            np.broadcast_to(x.scales, groups * group_size).reshape(groups, -1).repeat(out_channels // groups, 0)
        )
        weight = weight * (input_scales / scales[:, None])[..., None, None]
        bias = (self.constants[node.input[2]] if len(node.input) > 2 else np.zeros(out_channels)) / scales
        limit = MAX_DEPTHWISE_WEIGHT if 1 < groups == out_channels and group_size == 1 else MAX_WEIGHT
        # The lower bound on the scale keeps the bias within int32.
        integers, weight_scales = _quantize_rows(weight, limit, np.abs(bias) / 2**30)
        weights = integers, weight_scales, np.zeros(out_channels, np.int8)
        arguments = x.name, ONE, x.zero_point, *weights, ONE, zero_point, np.rint(bias / weight_scales).astype(np.int32)
        return QuantizedTensor(self.add_node("QLinearConv", *arguments, **attributes), scales, zero_point)

    def _add_prelu(self, x: QuantizedTensor, slopes: np.ndarray, width: int) -> QuantizedTensor:
        """PReLU is max(x, a * x) for a slope a <= 1. For a > 1, x has a negative scale: -a * max(-x, -x / a)."""
        factors = np.where(x.scales < 0, slopes, 1)
        slopes = np.clip(slopes / factors**2, -2, 1)
        step = np.float32(max(np.abs(slopes).max(), TINY) / 127)
        # The kernel is called once per contiguous run of the slopes, so they are repeated along a whole row.
        integers = (np.rint(slopes / step) + 128).astype(np.uint8)[None, :, None, None].repeat(width, 3)
        arguments = x.name, ONE, x.zero_point, integers, step, np.uint8(128), ONE, x.zero_point
        product = self.add_node("QLinearMul", *arguments, domain=RUNTIME_DOMAIN)
        return QuantizedTensor(self.add_node("Max", x.name, product), x.scales * factors, x.zero_point)

    def _add_sum(self, node: NodeProto) -> QuantizedTensor:
        terms = [
            x if (x := self.quantized[name]).scales.size == 1 else self._quantize_tensor(name) for name in node.input
        ]
        scales, zero_point = self._select_output_scales(node.output[0], per_channel=False)
        arguments = [value for x in terms for value in (x.name, x.scales[0], x.zero_point)]
        name = self.add_node("QLinearAdd", *arguments, scales[0], zero_point, domain=RUNTIME_DOMAIN)
        return QuantizedTensor(name, scales, zero_point)

    def _add_linear(self, node: NodeProto, weight: np.ndarray) -> None:
        """Its input is quantized by its own range: the tokens of a transformer have outliers that vary by image."""
        self._dequantize_tensor(node.input[0])
        integers, scales = _quantize_rows(weight if get_attributes(node).get("transB") else weight.T, MAX_WEIGHT)
        arguments = node.input[0], integers.T, scales, np.zeros(len(scales), np.int8), *node.input[2:]
        self.add_node("DynamicQuantizeMatMul", *arguments, output=node.output[0], domain=RUNTIME_DOMAIN)

    def _select_output_scales(self, name: str, per_channel: bool) -> tuple[np.ndarray, np.uint8]:
        """Return the scales and the zero point of the tensor `name`, given the activation that follows it."""
        (low, high), (consumer, *others) = self.ranges[name], self.consumers[name] or [NodeProto()]
        slopes = get_channel_slopes(consumer, self.constants)
        if per_channel and not others and slopes is not None:
            scales = _apply_range_floor(np.maximum(-low, high)) * RANGE_HEADROOM / 127
            return np.where(slopes > 1, -scales, scales), np.uint8(128)
        if not others and consumer.op_type == "Relu":
            scales = _apply_range_floor(high if per_channel else high.max(keepdims=True)) * RANGE_HEADROOM / 255
            return scales, np.uint8(0)
        return _select_tensor_scale(low, high)

    def _quantize_tensor(self, name: str) -> QuantizedTensor:
        self._dequantize_tensor(name)
        scales, zero_point = _select_tensor_scale(*self.ranges[name])
        return QuantizedTensor(self.add_node("QuantizeLinear", name, scales[0], zero_point), scales, zero_point)

    def _dequantize_tensor(self, name: str) -> None:
        """Make the float tensor `name` exist, if so far only its quantized form does."""
        if (x := self.quantized.get(name)) and not any(name in node.output for node in self.nodes):
            values = self.add_node("DequantizeLinear", x.name, ONE, x.zero_point)
            self.add_node("Mul", values, x.scales.astype(np.float32)[:, None, None], output=name)


def _measure_ranges(
    model: ModelProto, portraits: Iterable[np.ndarray]
) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], dict[str, int]]:
    """Return each channel's minimum and maximum, including 0, and the width of the tensors that may be quantized."""
    nodes = [node for node in model.graph.node if node.op_type in ("Conv", "Add", "Relu", "PRelu", "MaxPool")]
    tensors = [node.output[0] for node in nodes] + [node.input[0] for node in nodes if node.op_type == "Conv"]
    names = list(dict.fromkeys(tensors))
    probe = ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    network, widths = OnnxNetwork(probe.SerializeToString()), {}
    ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for portrait in portraits:
        for name, values in zip(names, network.compute_outputs(portrait), strict=True):
            if values.ndim == 4:
                low, high = ranges.get(name, (np.float32(0), np.float32(0)))
                ranges[name] = np.minimum(low, values.min((0, 2, 3))), np.maximum(high, values.max((0, 2, 3)))
                widths[name] = values.shape[3]
    return ranges, widths


def _apply_range_floor(ranges: np.ndarray) -> np.ndarray:
    return np.maximum(ranges, max(MIN_RELATIVE_RANGE * np.median(ranges), ranges.max() / 100, TINY))


def _select_tensor_scale(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.uint8]:
    scale = max(high.max() - low.min(), TINY) / 255
    return np.array([scale], np.float32), np.uint8(round(-low.min() / scale))


def _quantize_rows(weight: np.ndarray, limit: int, min_scale: np.ndarray | float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 weights from -`limit` to `limit`, and the float32 scale of each output channel."""
    rows = weight.reshape(len(weight), -1)
    scales = np.maximum(np.abs(rows).max(1) / limit, min_scale + TINY).astype(np.float32)
    return np.rint(rows / scales[:, None]).astype(np.int8).reshape(weight.shape), scales

"""SFace (Zhong et al., 2021) as OpenCV publishes it: a MobileNet, read from ONNX with batch norm folded in."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import prelu

from hfr_core.errors import HfrError
from hfr_core.networks.backbones.base import Head, PixelNormalization, StagedBackbone

STEM_CHANNELS = 32
STAGES = ((64, 1), (128, 2), (256, 2), (512, 6), (1024, 2))  # channels, separable convolutions


class FixedSlopePrelu(torch.autograd.Function):
    """PReLU without a gradient for the slopes. Its backward pass is vectorized, unlike torch's."""

    @staticmethod
    def forward(context: Any, x: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(x, slopes)
        return prelu(x, slopes)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        x, slopes = context.saved_tensors
        return torch.ops.aten.threshold_backward(grad_output, x, 0).lerp_(grad_output, slopes[:, None, None]), None


class ConvolutionPrelu(nn.Conv2d):
    slopes: Tensor

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups)
        self.register_buffer("slopes", torch.full((out_channels,), 0.25))

    def reset_parameters(self) -> None:
        """Preserve the variance: without batch norm, torch's default would shrink the signal to zero."""
        nn.init.kaiming_normal_(self.weight, 0.25)
        nn.init.zeros_(self.bias)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        return (FixedSlopePrelu.apply if x.requires_grad else prelu)(x, self.slopes.to(x.dtype))


class SFace(StagedBackbone):
    """The stages' outputs have 112, 56, 28, 14 and 7 pixels; the sixth stage is the embedding layer."""

    dimensions, map_pooling = 128, {2: 4, 3: 2}

    def __init__(self) -> None:
        super().__init__()
        stages = [nn.Sequential(PixelNormalization(127.5 / 255, 128 / 255), ConvolutionPrelu(3, STEM_CHANNELS, 3))]
        stages += [nn.Sequential() for _ in STAGES[1:]]
        in_channels = STEM_CHANNELS
        for stage, (channels, block_count) in zip(stages, STAGES, strict=True):
            for index in range(block_count):
                stride = 2 if index == 0 and stage is not stages[0] else 1
                stage.append(ConvolutionPrelu(in_channels, in_channels, 3, stride, groups=in_channels))
                stage.append(ConvolutionPrelu(in_channels, channels, 1))
                in_channels = channels
        self.stages = nn.Sequential(*stages, Head(nn.Flatten(), nn.Linear(in_channels * 7 * 7, self.dimensions)))

    def read_weights(self, file: Path) -> dict[str, Tensor]:
        names = [name for name, layer in self.named_modules() if isinstance(layer, ConvolutionPrelu)]
        state: dict[str, Tensor] = {}
        try:
            layers = _read_onnx_layers(file)
            *norms, (input_scale, input_shift), (output_scale, output_shift) = layers["BatchNormalization"]
            for name, (weight,), (scale, shift), (slopes,) in zip(
                names, layers["Conv"], norms, layers["PRelu"], strict=True
            ):
                folded = {"weight": weight * scale[:, None, None, None], "bias": shift, "slopes": slopes.flatten()}
                state |= {f"{name}.{key}": tensor for key, tensor in folded.items()}
            ((weight, bias),) = layers["Gemm"]
            weight = weight.unflatten(1, (len(input_scale), -1))
            return state | {
                "stages.5.1.weight": (weight * input_scale[:, None]).flatten(1) * output_scale[:, None],
                "stages.5.1.bias": (bias + weight.sum(2) @ input_shift) * output_scale + output_shift,
            }
        except Exception:  # protobuf, onnx and torch raise unrelated types
            raise HfrError(f"{file} is damaged, or not OpenCV's SFace model.") from None


def _read_onnx_layers(file: Path) -> dict[str, list[list[Tensor]]]:
    """Return the parameters of each node by operator type. Those of a batch norm are its scale and its shift."""
    import onnx

    graph = onnx.load_from_string(file.read_bytes()).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    layers: dict[str, list[list[Tensor]]] = {}
    for node in graph.node:
        tensors = [torch.tensor(arrays[name]) for name in node.input[1:]]
        if node.op_type == "BatchNormalization":
            gamma, beta, mean, variance = tensors
            scale = gamma * (variance + onnx.helper.get_node_attr_value(node, "epsilon")).rsqrt()
            tensors = [scale, beta - mean * scale]
        layers.setdefault(node.op_type, []).append(tensors)
    return layers

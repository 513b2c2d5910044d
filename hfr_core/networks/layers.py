"""Layers shared by the DVG networks and LightCNN, with Triton implementations on a GPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import (
    avg_pool2d,
    conv2d,
    conv_transpose2d,
    interpolate,
    leaky_relu,
    leaky_relu_,
    max_pool2d,
    pad,
)

NORM_EPSILON, NEGATIVE_SLOPE = 1e-3, 0.2


def apply_norm_activation(x: Tensor, shortcut: Tensor | None = None) -> Tensor:
    """Add `shortcut`, upsampled if it is half the size of `x`, then apply instance norm and LeakyReLU."""
    return NormActivation.apply(x, shortcut)


def convolve_image(image: Tensor, weight: Tensor) -> Tensor:
    """Convolve with "same" padding. Tensor cores need channels-last data with a multiple of 8 channels."""
    if image.is_cuda and (channel_padding := -image.shape[1] % 8):
        image, weight = (pad(t.permute(0, 2, 3, 1), (0, channel_padding)).permute(0, 3, 1, 2) for t in (image, weight))
    return conv2d(image.contiguous(memory_format=torch.channels_last), weight, padding=weight.shape[2] // 2)


def pool_2x2(x: Tensor, sum_weight: float = 0.25, add_max: bool = False) -> Tensor:
    """Return `sum_weight` times the sum of each 2x2 window, plus its maximum if `add_max`. The size must be even."""
    if x.is_cuda and (torch.is_grad_enabled() or x.dtype == torch.bfloat16):  # a search must work without Triton
        from hfr_core.networks.kernels import FusedPool2x2

        return FusedPool2x2.apply(x, sum_weight, add_max)
    terms = [avg_pool2d(x, 2, divisor_override=round(1 / sum_weight))] if sum_weight else []
    return sum(terms, max_pool2d(x, 2)) if add_max else terms[0]


class NormActivation(torch.autograd.Function):
    """Fused instance norm and LeakyReLU, several times as fast as torch's norm layers on channels-last data.

    Forward:   n = (x - mean(x)) * scale,  y = n if n > 0 else slope * n.
    Backward:  (g - mean(g) - n * mean(g * n)) * scale,  where g is the gradient with respect to n.
    Neither x nor n is saved, since n can be recovered from y.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, shortcut: Tensor | None) -> Tensor:
        context.upsamples_shortcut = shortcut is not None and shortcut.shape != x.shape
        if x.is_cuda:
            from hfr_core.networks.kernels import compute_norm_activation

            y, scales = compute_norm_activation(x, shortcut, NORM_EPSILON, NEGATIVE_SLOPE)
        else:
            if shortcut is not None:
                x = x + (interpolate(shortcut, scale_factor=2) if context.upsamples_shortcut else shortcut)
            y = x - _compute_spatial_mean(x)
            scales = (_compute_spatial_mean(y * y) + NORM_EPSILON).rsqrt()
            leaky_relu_(y.mul_(scales), NEGATIVE_SLOPE)
        context.save_for_backward(y, scales)
        return y

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None]:
        y, scales = context.saved_tensors
        if y.is_cuda:
            from hfr_core.networks.kernels import compute_norm_activation_gradient

            grad_x = compute_norm_activation_gradient(y, grad_output, scales, NEGATIVE_SLOPE)
        else:
            g = torch.ops.aten.leaky_relu_backward(grad_output, y, NEGATIVE_SLOPE, True)
            n = leaky_relu(y, 1 / NEGATIVE_SLOPE)
            grad_x = (g - _compute_spatial_mean(g)).addcmul_(n, _compute_spatial_mean(g * n), value=-1).mul_(scales)
        if not context.needs_input_grad[1]:
            return grad_x, None
        return grad_x, pool_2x2(grad_x, 1.0) if context.upsamples_shortcut else grad_x


def _compute_spatial_mean(x: Tensor) -> Tensor:
    """Return each channel's mean as (batch, channels, 1, width): torch vectorizes only over long contiguous runs."""
    column_means = x.permute(0, 2, 3, 1).mean(1, keepdim=True)
    return column_means.copy_(column_means.mean(2, keepdim=True)).permute(0, 3, 1, 2)


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions and a shortcut. With `upsample`, the input is first enlarged 2x by nearest neighbor."""

    def __init__(self, in_channels: int, out_channels: int, upsample: bool = False) -> None:
        super().__init__()
        self.upsample = upsample
        self.first = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.second = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.shortcut = (
            nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        hidden = _convolve_upsampled(x, self.first.weight) if self.upsample else self.first(x)
        return apply_norm_activation(self.second(apply_norm_activation(hidden)), self.shortcut(x))


def _convolve_upsampled(x: Tensor, weight: Tensor) -> Tensor:
    """Return the 3x3 convolution of `x` upsampled 2x by nearest neighbor, using 4/9 of the multiplications.

    The four copies of a pixel contribute to 4x4 outputs, each weighted by the sum of the taps that cover a copy.
    """
    taps = pad(weight, (1, 1, 1, 1))
    taps = taps[:, :, 1:] + taps[:, :, :-1]
    taps = taps[..., 1:] + taps[..., :-1]
    taps = taps.flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
    return conv_transpose2d(x, taps, stride=2, padding=1)

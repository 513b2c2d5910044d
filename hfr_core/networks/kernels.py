"""Triton kernels for the memory-bound layers. All tensors use the channels-last memory format."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_SIZE, MAX_TILE_CHANNELS, MAX_SPLITS = 4096, 64, 16
ELEMENTWISE_BLOCK_SIZE = 1024
# The modes of `instance_norm_kernel`, which determine the meaning of its second input.
NO_SHORTCUT, SHORTCUT, UPSAMPLED_SHORTCUT, GRADIENT = (tl.constexpr(mode) for mode in range(4))


def compute_norm_activation(x: Tensor, shortcut: Tensor | None, epsilon: float, slope: float) -> tuple[Tensor, Tensor]:
    """Return the output of `layers.NormActivation` and its (batch, channels, 1, 1) inverse standard deviations."""
    mode = NO_SHORTCUT if shortcut is None else SHORTCUT if shortcut.shape == x.shape else UPSAMPLED_SHORTCUT
    scales = x.new_empty((*x.shape[:2], 1, 1), dtype=torch.float32)
    return _launch_instance_norm(x, x if shortcut is None else shortcut, scales, mode, epsilon, slope), scales


def compute_norm_activation_gradient(y: Tensor, grad_output: Tensor, scales: Tensor, slope: float) -> Tensor:
    """Return the gradient with respect to `x`, from the results `y` and `scales` of `compute_norm_activation`."""
    return _launch_instance_norm(y, grad_output, scales, GRADIENT, 0.0, slope)


def _launch_instance_norm(
    first: Tensor, second: Tensor, scales: Tensor, mode: tl.constexpr, epsilon: float, slope: float
) -> Tensor:
    """Run two passes over memory: the first accumulates partial sums, and the second writes the output."""
    first, second = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (first, second))
    batch_size, channels, height, width = first.shape
    tile_channels = min(triton.next_power_of_2(channels), MAX_TILE_CHANNELS)
    tile_pixels = TILE_SIZE // tile_channels
    split_count = min(triton.cdiv(height * width, 2 * tile_pixels), MAX_SPLITS)
    partial_sums, output = scales.new_empty((batch_size, split_count, 2, channels)), torch.empty_like(first)
    grid = (batch_size, split_count, triton.cdiv(channels, tile_channels))
    for write_output in (False, True):
        instance_norm_kernel[grid](
            first, second, partial_sums, scales, output, height * width, width, channels, epsilon, slope,
            mode, write_output, MAX_SPLITS, tile_pixels, tile_channels,
        )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["pixel_count", "width"])
def instance_norm_kernel(
    first: tl.tensor,
    second: tl.tensor,
    partial_sums: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    pixel_count: int,
    width: int,
    channels: int,
    epsilon: float,
    slope: float,
    MODE: tl.constexpr,
    WRITE_OUTPUT: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Process TILE_CHANNELS channels of one split of one image's pixels: sum a and a * b, or write the output.

    In the forward pass, a = b = x + shortcut. In the backward pass, a = g and b = n of `layers.NormActivation`.
    """
    image, split, split_count = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    channel = tl.program_id(2) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    channel_mask = channel < channels
    partial_sums += image * split_count * 2 * channels + channel
    image_offset = image * pixel_count * channels
    if WRITE_OUTPUT:
        splits = tl.arange(0, MAX_SPLITS)[:, None]
        sum_pointers = partial_sums[None, :] + splits * 2 * channels
        sum_mask = (splits < split_count) & channel_mask[None, :]
        mean_a = tl.sum(tl.load(sum_pointers, mask=sum_mask, other=0), 0) / pixel_count
        mean_ab = tl.sum(tl.load(sum_pointers + channels, mask=sum_mask, other=0), 0) / pixel_count
        if MODE == GRADIENT:
            scale = tl.load(scales + image * channels + channel, mask=channel_mask, other=0)
        else:
            scale = tl.rsqrt(tl.maximum(mean_ab - mean_a * mean_a, 0) + epsilon)
            if split == 0:
                tl.store(scales + image * channels + channel, scale, mask=channel_mask)
    sum_a = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    sum_ab = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    for first_pixel in range(split * TILE_PIXELS, pixel_count, split_count * TILE_PIXELS):
        pixel = first_pixel + tl.arange(0, TILE_PIXELS)[:, None]
        offsets, mask = pixel * channels + channel[None, :], (pixel < pixel_count) & channel_mask[None, :]
        a = tl.load(first + image_offset + offsets, mask=mask, other=0).to(tl.float32)
        if MODE == SHORTCUT:
            a += tl.load(second + image_offset + offsets, mask=mask, other=0).to(tl.float32)
        if MODE == UPSAMPLED_SHORTCUT:
            shortcut = second + image * (pixel_count // 4) * channels
            shortcut_offsets = (pixel // width // 2 * (width // 2) + pixel % width // 2) * channels + channel[None, :]
            a += tl.load(shortcut + shortcut_offsets, mask=mask, other=0).to(tl.float32)
        b = a
        if MODE == GRADIENT:
            b = tl.where(a > 0, a, a * (1 / slope))
            a = tl.load(second + image_offset + offsets, mask=mask, other=0).to(tl.float32) * tl.where(a > 0, 1, slope)
        if not WRITE_OUTPUT:
            sum_a += a
            sum_ab += a * b
        elif MODE == GRADIENT:
            tl.store(output + image_offset + offsets, (a - mean_a - b * mean_ab) * scale, mask=mask)
        else:
            n = (a - mean_a) * scale
            tl.store(output + image_offset + offsets, tl.where(n > 0, n, n * slope), mask=mask)
    if not WRITE_OUTPUT:
        tl.store(partial_sums + split * 2 * channels, tl.sum(sum_a, 0), mask=channel_mask)
        tl.store(partial_sums + (split * 2 + 1) * channels, tl.sum(sum_ab, 0), mask=channel_mask)


class FusedMaxFeatureMap(torch.autograd.Function):
    """Adds `bias`, and takes the elementwise maximum of the first and second halves of the channels."""

    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        y = torch.empty_like(x[:, : len(bias) // 2])
        first_is_max = torch.empty_like(y, dtype=torch.int8)
        _launch_max_feature_map(x, bias, y, first_is_max, backward=False)
        context.save_for_backward(first_is_max)
        return y

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None]:
        (first_is_max,) = context.saved_tensors
        grad_output = grad_output.contiguous(memory_format=torch.channels_last)
        batch_size, channels, height, width = grad_output.shape
        grad_x = grad_output.new_empty((batch_size, height, width, 2 * channels)).permute(0, 3, 1, 2)
        _launch_max_feature_map(grad_x, grad_x, grad_output, first_is_max, backward=True)  # the bias is not read
        return grad_x, grad_x.sum((0, 2, 3), dtype=torch.float32) if context.needs_input_grad[1] else None


def _launch_max_feature_map(x: Tensor, bias: Tensor, y: Tensor, first_is_max: Tensor, backward: bool) -> None:
    grid = (triton.cdiv(y.numel(), ELEMENTWISE_BLOCK_SIZE),)
    max_feature_map_kernel[grid](x, bias, y, first_is_max, y.numel(), y.shape[1], backward, ELEMENTWISE_BLOCK_SIZE)


@triton.jit
def max_feature_map_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    first_is_max: tl.tensor,
    element_count: int,
    CHANNELS: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute `y` from `x` or, if BACKWARD, the gradient in `x` from that in `y`. The sizes are those of `y`."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask, channel = offsets < element_count, offsets % CHANNELS
    x += offsets // CHANNELS * (2 * CHANNELS) + channel
    if BACKWARD:
        gradient, is_first = tl.load(y + offsets, mask=mask), tl.load(first_is_max + offsets, mask=mask)
        tl.store(x, tl.where(is_first != 0, gradient, 0), mask=mask)
        tl.store(x + CHANNELS, tl.where(is_first != 0, 0, gradient), mask=mask)
    else:
        a = tl.load(x, mask=mask).to(tl.float32) + tl.load(bias + channel)
        b = tl.load(x + CHANNELS, mask=mask).to(tl.float32) + tl.load(bias + CHANNELS + channel)
        tl.store(y + offsets, tl.maximum(a, b, tl.PropagateNan.ALL), mask=mask)
        tl.store(first_is_max + offsets, (a >= b).to(tl.int8), mask=mask)


class FusedPool2x2(torch.autograd.Function):
    """The GPU implementation of `layers.pool_2x2`."""

    @staticmethod
    def forward(context: Any, x: Tensor, sum_weight: float, add_max: bool) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        y = torch.empty_like(x[..., ::2, ::2], memory_format=torch.channels_last)
        max_indices = torch.empty_like(y, dtype=torch.int8)
        context.save_for_backward(max_indices)
        context.constants = sum_weight, add_max
        _launch_pool(x, y, max_indices, sum_weight, add_max, backward=False)
        return y

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        (max_indices,), (sum_weight, add_max) = context.saved_tensors, context.constants
        grad_output = grad_output.contiguous(memory_format=torch.channels_last)
        batch_size, channels, height, width = grad_output.shape
        grad_x = grad_output.new_empty((batch_size, 2 * height, 2 * width, channels)).permute(0, 3, 1, 2)
        _launch_pool(grad_x, grad_output, max_indices, sum_weight, add_max, backward=True)
        return grad_x, None, None


def _launch_pool(x: Tensor, y: Tensor, max_indices: Tensor, sum_weight: float, add_max: bool, backward: bool) -> None:
    _, channels, _, width = y.shape
    pool_kernel[(triton.cdiv(y.numel(), ELEMENTWISE_BLOCK_SIZE),)](
        x, y, max_indices, y.numel(), width, sum_weight, channels, add_max, backward, ELEMENTWISE_BLOCK_SIZE
    )


@triton.jit
def pool_kernel(
    x: tl.tensor,
    y: tl.tensor,
    max_indices: tl.tensor,
    element_count: int,
    width: int,
    sum_weight: float,
    CHANNELS: tl.constexpr,
    ADD_MAX: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute `y` from `x` or, if BACKWARD, the gradient in `x` from that in `y`. The sizes are those of `y`.

    `max_indices` holds the position, 0 to 3, of the maximum within each 2x2 window.
    """
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask, pixel = offsets < element_count, offsets // CHANNELS
    x += (pixel // width * 4 * width + pixel % width * 2) * CHANNELS + offsets % CHANNELS
    total, max_index = tl.zeros((BLOCK_SIZE,), tl.float32), tl.zeros((BLOCK_SIZE,), tl.int8)
    maximum = tl.full((BLOCK_SIZE,), -float("inf"), tl.float32)
    if BACKWARD:
        total = tl.load(y + offsets, mask=mask).to(tl.float32)
        if ADD_MAX:
            max_index = tl.load(max_indices + offsets, mask=mask)
    for index in tl.static_range(4):
        pointers = x + (index // 2 * 2 * width + index % 2) * CHANNELS
        if BACKWARD:
            tl.store(pointers, total * (sum_weight + tl.where(max_index == index, ADD_MAX * 1.0, 0.0)), mask=mask)
        else:
            value = tl.load(pointers, mask=mask).to(tl.float32)
            max_index = tl.where(value > maximum, index, max_index).to(tl.int8)
            total, maximum = total + value, tl.maximum(maximum, value)
    if not BACKWARD:
        tl.store(y + offsets, total * sum_weight + maximum if ADD_MAX else total * sum_weight, mask=mask)
        if ADD_MAX:
            tl.store(max_indices + offsets, max_index, mask=mask)

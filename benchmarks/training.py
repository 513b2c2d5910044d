"""Benchmark the generator's training step against the authors' recipe: the same networks and losses in eager float32.

python -m benchmarks.training [KEY=VALUE]...
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, instance_norm, interpolate, leaky_relu, max_pool2d

from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import Settings
from hfr_core.networks import dvg, layers
from hfr_core.networks.backbones import lightcnn, load_backbone
from hfr_core.training.generator_task import GeneratorTask
from hfr_core.training.jobs import PortraitDataset
from hfr_core.training.loop import StepRunner

AUTHORS_BATCH_SIZE, ROUND_COUNT = 8, 3
HAS_GPU = torch.cuda.is_available()
STEPS_PER_ROUND = 10 if HAS_GPU else 3


def apply_baseline_activation(x: Tensor) -> Tensor:
    return leaky_relu(instance_norm(x, eps=layers.NORM_EPSILON), layers.NEGATIVE_SLOPE, inplace=True)


def apply_baseline_residual(block: layers.ResidualBlock, x: Tensor) -> Tensor:
    x = interpolate(x, scale_factor=2) if block.upsample else x
    return apply_baseline_activation(block.second(apply_baseline_activation(block.first(x))) + block.shortcut(x))


def apply_baseline_pooling(x: Tensor, sum_weight: float, add_max: bool) -> Tensor:
    return max_pool2d(x, 2) + avg_pool2d(x, 2) if sum_weight else max_pool2d(x, 2)


@contextmanager
def use_baseline_layers() -> Iterator[None]:
    """Patch in torch's standard layers and memory format, and let cuDNN select its fastest kernels."""
    with ExitStack() as patches:
        for target, name, replacement in (
            (dvg, "apply_norm_activation", apply_baseline_activation),
            (dvg, "convolve_image", lambda image, weight: conv2d(image, weight, padding=2)),
            (dvg, "pool_2x2", lambda x: avg_pool2d(x, 2)),
            (lightcnn, "pool_2x2", apply_baseline_pooling),
            (layers.ResidualBlock, "forward", apply_baseline_residual),
            (lightcnn.MaxFeatureMap, "forward", lambda self, x: torch.maximum(*self.filter(x).chunk(2, dim=1))),
            (torch, "channels_last", torch.contiguous_format),
        ):
            patches.enter_context(patch.object(target, name, replacement))
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            yield


def build_step_function(settings: Settings, is_baseline: bool) -> Callable[[int], object]:
    """Return a function that runs one training step. Weights and images are random, which does not affect timing."""
    images = np.random.default_rng(0).integers(256, size=(512, 144, 144, 3), dtype=np.uint8)
    portraits = PortraitDataset(images, np.arange(512) // 2, np.arange(512) % 2 == 1)
    build_backbone = partial(load_backbone, settings.networks[0].backbone, None)
    with use_baseline_layers() if is_baseline else nullcontext():
        runner = StepRunner(
            partial(GeneratorTask, settings.generator, lambda: portraits, build_backbone), 0, settings.compute
        )
    if not is_baseline:
        return runner.run_step
    optimizer = torch.optim.Adam(runner.task.parameters(), settings.generator.learning_rate)

    def run_baseline_step(step_index: int) -> None:
        with use_baseline_layers():
            runner.task(runner.load_inputs(step_index))["total"].backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_baseline_step


def measure_step_seconds(run_step: Callable[[int], object], step_count: int) -> float:
    start = time.perf_counter()
    for step_index in range(step_count):
        run_step(step_index)
    if HAS_GPU:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / step_count


def main(*assignments: str) -> None:
    preset = "dvg" if HAS_GPU else "dvg-small"
    settings = load_settings(preset, (), assignments)
    batch_sizes = (AUTHORS_BATCH_SIZE, settings.generator.batch)
    steps = {
        (n, is_baseline): build_step_function(settings.apply_overrides({"batch": n}), is_baseline)
        for n in batch_sizes
        for is_baseline in (True, False)
    }
    # Runs are interleaved. The first round is a warm-up and is discarded.
    rounds = [
        {key: measure_step_seconds(step, STEPS_PER_ROUND) for key, step in steps.items()}
        for _ in range(ROUND_COUNT + 1)
    ][1:]
    rates = {key: key[0] / np.median([timings[key] for timings in rounds]) for key in steps}
    hardware = torch.cuda.get_device_name() if HAS_GPU else f"{torch.get_num_threads()} CPU cores"
    print(f"{hardware}, {' '.join([preset, *assignments])}; pairs per second:")
    for batch_size in batch_sizes:
        hfr_rate, baseline_rate = rates[batch_size, False], rates[batch_size, True]
        print(
            f"  batch {batch_size}: hfr {hfr_rate:,.0f}; baseline {baseline_rate:,.0f}; "
            f"{hfr_rate / baseline_rate:.1f}x at equal batch, "
            f"{hfr_rate / rates[AUTHORS_BATCH_SIZE, True]:.1f}x the authors' batch of {AUTHORS_BATCH_SIZE}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

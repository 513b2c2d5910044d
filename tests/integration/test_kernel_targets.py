"""Numba and Triton kernels on other targets: older CPUs, Triton's interpreter, and compilation for an H100."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from hfr_core import phow
from hfr_core.config.schema import PhowSettings
from hfr_core.features.bovw.quantization import find_nearest_words
from tests.support.kernels import (
    SHAPES,
    apply_reference_activation,
    assert_values_and_gradients_close,
    create_random_input,
    generate_search_cases,
)
from tests.support.paths import ROOT


def run_in_subprocess(function_name, **variables):
    """Call a function of this module in a new process, since Numba and Triton select their target on import."""
    command = [sys.executable, "-c", f"from {__name__} import {function_name}; {function_name}()"]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)


def assert_numba_kernels_are_correct():
    from hfr_core.features.bovw.phow.torch_backend import compute_descriptor_tensor
    from tests.support.index import check_bounds

    for descriptors, words, expected in generate_search_cases():
        np.testing.assert_array_equal(find_nearest_words(descriptors, words), expected)
    check_bounds()
    image = np.random.default_rng(0).random((70, 91), np.float32)
    expected = compute_descriptor_tensor(torch.tensor(image)[None], PhowSettings())[0].int().numpy()
    assert np.abs(phow(image) - expected).max() <= 1


@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"] if platform.machine() == "x86_64" else [""])
def test_numba_kernels_are_correct_without_avx512(features):
    run_in_subprocess("assert_numba_kernels_are_correct", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)


def assert_triton_search_is_exact():
    from hfr_core.features.bovw import quantization_triton

    device = "cpu" if "TRITON_INTERPRET" in os.environ else "cuda"
    for descriptors, words, expected in generate_search_cases():
        tensors = torch.tensor(descriptors, device=device), torch.tensor(words, device=device)
        np.testing.assert_array_equal(quantization_triton.find_nearest_words(*tensors).cpu(), expected)


def test_triton_search_is_exact(device):
    pytest.importorskip("triton", reason="needs Triton, which is available only on Linux")
    run_in_subprocess("assert_triton_search_is_exact", **({"TRITON_INTERPRET": "1"} if device == "cpu" else {}))


def test_triton_search_compiles_for_h100(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton", reason="needs Triton, which is available only on Linux")
    from triton.backends.compiler import GPUTarget

    from hfr_core.features.bovw.quantization_triton import TILE_ROWS, TILE_WORDS, nearest_word_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"WORD_COUNT": 640, "TILE_ROWS": TILE_ROWS, "TILE_WORDS": TILE_WORDS, "LENGTH": 128}
    signature = {"descriptors": "*u8", "words": "*i8", "squared_norms": "*i32", "nearest": "*i32", "row_count": "i32"}
    source = triton.compiler.ASTSource(
        nearest_word_kernel, signature | dict.fromkeys(constants, "constexpr"), constants
    )
    assert "s32.s8.s8" in triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]


def assert_triton_kernels_match_torch():
    from hfr_core.networks import kernels

    torch.manual_seed(0)
    device = "cpu" if "TRITON_INTERPRET" in os.environ else "cuda"
    for shape in SHAPES:
        x, bias = create_random_input(*shape, device=device), create_random_input(shape[1], device=device)
        expected = torch.maximum(*(x + bias[:, None, None]).chunk(2, dim=1))
        assert_values_and_gradients_close(kernels.FusedMaxFeatureMap.apply(x, bias), expected, [x, bias])
        for sum_weight, add_max in ((0.25, False), (0.25, True), (0.0, True)):
            expected = 4 * sum_weight * avg_pool2d(x, 2) + add_max * max_pool2d(x, 2)
            assert_values_and_gradients_close(kernels.FusedPool2x2.apply(x, sum_weight, add_max), expected, [x])
        for shortcut in (None, torch.randn_like(x), torch.randn_like(x[..., ::2, ::2])):
            expected = apply_reference_activation(x if shortcut is None else x + interpolate(shortcut, shape[2:]))
            y, scales = kernels.compute_norm_activation(x.detach(), shortcut, 1e-3, 0.2)
            grad_output = torch.randn_like(y)
            actual = y, kernels.compute_norm_activation_gradient(y, grad_output, scales, 0.2)
            torch.testing.assert_close(
                actual, (expected, *torch.autograd.grad(expected, x, grad_output)), atol=1e-4, rtol=1e-4
            )


def test_triton_kernels_match_torch(device):
    pytest.importorskip("triton")
    run_in_subprocess("assert_triton_kernels_match_torch", **({"TRITON_INTERPRET": "1"} if device == "cpu" else {}))


def test_triton_kernels_compile_for_h100_in_bfloat16(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from hfr_core.networks.kernels import instance_norm_kernel, max_feature_map_kernel, pool_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = dict.fromkeys(("first", "second", "output", "x", "y"), "*bf16")
    types |= dict.fromkeys(("first_is_max", "max_indices"), "*i8")
    types |= dict.fromkeys(("partial_sums", "scales", "bias"), "*fp32")
    types |= dict.fromkeys(("epsilon", "slope", "sum_weight"), "fp32")
    tile = {"MAX_SPLITS": 16, "TILE_PIXELS": 8, "TILE_CHANNELS": 16}
    variants = [
        (instance_norm_kernel, {"MODE": mode, "WRITE_OUTPUT": write_output} | tile)
        for mode in range(4)
        for write_output in (False, True)
    ]
    for backward in (False, True):
        block = {"CHANNELS": 48, "BACKWARD": backward, "BLOCK_SIZE": 1024}
        variants += [(max_feature_map_kernel, block), (pool_kernel, block | {"ADD_MAX": True})]
    for kernel, constants in variants:
        signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert "st.global" in triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]

"""Backbones, the DVG generator and its baselines, layers and GPU kernels."""

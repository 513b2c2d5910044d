"""Quantizes templates to one byte per coordinate, and scans them for upper bounds on their scores.

After standardization, a template is v = s (c - u) + e, with a step s, codes c from 0 to 15, a fixed random dither u,
and an error e. The dither makes the errors independent and uniform over one step, for any template. A probe is
stochastically rounded to bytes, q = t d + f, with a step t, codes d and an error f. With m = c - 8, the score is

    q.v = s (t d.m + q.(8 - u)) + q.e + s f.m,

and its last two terms are sub-Gaussian, with a variance of at most s^2 (|q|^2 / 12 + t^2 |m|^2 / 4). The scan computes
the first term in integers, and adds the scorers' offsets and BOUND_DEVIATIONS standard deviations of the other terms.
A score exceeds that bound with a probability below exp(-BOUND_DEVIATIONS^2 / 2).

The scan is limited by memory bandwidth, so it reads only these four coarse bits per coordinate. Four fine bits give e
to a sixteenth of a step, and tighten the highest bounds. Only the few rows that then remain need an exact score.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np

from hfr_core.compute.cpus import get_cpu_count
from hfr_core.compute.simd import ELEMENT_DTYPE, ELEMENTS_PER_LANE, TILE_COLUMNS, TILE_ROWS
from hfr_core.gallery.index.kernels import CODE_MIDPOINT, compute_error_products, quantize_rows, scan_blocks

BOUND_DEVIATIONS = 4.5
ROUNDING_MARGIN = 1e-5  # a fraction of the unquantized terms, added to cover float32 rounding errors
MIN_WORK_PER_THREAD = 2**20  # bytes scanned times probes
PACKED_DTYPE = np.dtype(f"u{ELEMENTS_PER_LANE}")


class Shortlist(NamedTuple):
    rows: np.ndarray
    bounds: np.ndarray  # in descending order
    remainder_bound: float | None  # an upper bound for all other rows; None if there are none


class QuantizedTemplates:
    """One row per photo, indexed by photo number, in blocks whose layout matches the SIMD tile of `scan_blocks`.

    The low nibbles of a row's bytes hold the first half of its codes, and the high nibbles the second half.
    `offset_mask` marks the coordinates that are a scorer's additive offsets, which are stored unquantized.
    """

    def __init__(self, offset_mask: np.ndarray) -> None:
        self._offset_mask, self._offset_indices = offset_mask, np.flatnonzero(offset_mask)
        length, rng = len(offset_mask), np.random.default_rng(0)
        self._dither, self._probe_dither = rng.random((2, length), np.float32)
        self._dither += 7  # so that a rounded code lies in [0, 15]
        self._center, self._scale = np.zeros(length, np.float32), np.ones(length, np.float32)
        self._max_code_norm = 0.0  # the largest |m|
        self._max_offsets = np.zeros(len(self._offset_indices), np.float32)  # the largest magnitude of each offset
        self._block_count = 0  # blocks in use
        self.scaling_sample_size = 0  # the number of rows from which the center and the scale were estimated
        self._coarse = np.zeros((0, -(-length // (2 * ELEMENTS_PER_LANE)), TILE_COLUMNS), PACKED_DTYPE)
        self._fine = np.zeros((0, self._coarse.shape[1] * ELEMENTS_PER_LANE), np.uint8)
        self._terms = np.zeros((0, 1 + len(self._offset_indices), TILE_COLUMNS), np.float32)  # s, and the offsets
        self.subject_numbers = np.zeros(0, np.int32)  # by row; 0 for an unused row

    def reserve_capacity(self, last_row: int) -> None:
        """Grow the arrays to include `last_row`. Doubling is cheap, since untouched zero pages use no memory."""
        self._block_count = max(self._block_count, last_row // TILE_COLUMNS + 1)
        if self._block_count > len(self._coarse):
            self._coarse, self._terms = (
                grow_array(array, 2 * self._block_count) for array in (self._coarse, self._terms)
            )
            self._fine, self.subject_numbers = (
                grow_array(array, 2 * self._block_count * TILE_COLUMNS) for array in (self._fine, self.subject_numbers)
            )

    def store_rows(self, rows: np.ndarray, subject_numbers: np.ndarray, templates: np.ndarray) -> None:
        if not self.scaling_sample_size:  # any center and scale give valid bounds; estimates make them tighter
            points, self.scaling_sample_size = templates * ~self._offset_mask, len(rows)
            self._center, variances = points.mean(axis=0), points.var(axis=0)
            if variances.any():
                self._scale = np.sqrt(variances + variances.mean() * 8 / len(points))
        coarse, fine = planes = np.empty((2, len(rows), self._fine.shape[1]), np.uint8)
        terms = templates.take([0, *self._offset_indices], axis=1)
        code_norm = quantize_rows(
            templates, self._center, ~self._offset_mask / self._scale, self._dither, planes, terms
        )
        blocks, lanes = np.divmod(rows, TILE_COLUMNS)
        self._coarse[blocks, :, lanes], self._terms[blocks, :, lanes] = coarse.view(PACKED_DTYPE), terms
        self._fine[rows], self.subject_numbers[rows] = fine, subject_numbers
        self._max_code_norm = max(self._max_code_norm, code_norm)
        self._max_offsets = np.maximum(self._max_offsets, np.abs(terms[:, 1:]).max(axis=0))

    def clear_rows(self, rows: np.ndarray) -> None:
        blocks, lanes = np.divmod(rows, TILE_COLUMNS)
        self._coarse[blocks, :, lanes] = self._terms[blocks, :, lanes] = self._fine[rows] = self.subject_numbers[
            rows
        ] = 0

    def find_shortlists(self, probes: np.ndarray, count: int, is_excluded: np.ndarray) -> list[Shortlist]:
        """Return, for each probe, the `count` rows with the highest bounds.

        `is_excluded` is indexed by subject number, and is true at index 0 and for the subjects to skip.
        """
        scaled_probes, codes, weights, tightening = self._quantize_probes(probes)
        thread_count = min(
            get_cpu_count(), self._coarse[: self._block_count].nbytes * len(probes) // MIN_WORK_PER_THREAD + 1
        )
        edges = np.linspace(0, self._block_count, thread_count + 1).astype(int)
        bounds = np.full((thread_count, len(probes), count), -np.inf, np.float32)
        rows = np.zeros(bounds.shape, np.int32)

        def scan_partition(partition: int) -> None:
            gallery = self._coarse, self._terms, self.subject_numbers, is_excluded
            scan_blocks(
                *gallery, edges[partition], edges[partition + 1], codes, weights, bounds[partition], rows[partition]
            )

        pending_scans = _get_scan_executor().map(scan_partition, range(1, thread_count))
        scan_partition(0)
        list(pending_scans)
        shortlists = []
        for index, (probe_rows, coarse) in enumerate(zip(np.hstack(list(rows)), np.hstack(list(bounds)), strict=True)):
            indices = np.argsort(-coarse)[: min(count, np.isfinite(coarse).sum())]
            probe_rows, coarse = probe_rows[indices], coarse[indices]
            refined_bounds = coarse + self._terms[probe_rows // TILE_COLUMNS, 0, probe_rows % TILE_COLUMNS] * (
                compute_error_products(self._fine, probe_rows, scaled_probes[index]) - tightening[index]
            )
            order = np.argsort(-refined_bounds)
            shortlists.append(
                Shortlist(probe_rows[order], refined_bounds[order], coarse[-1] if len(probe_rows) == count else None)
            )
        return shortlists

    def _quantize_probes(self, probes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return four arrays with one row per probe.

        These are q and d, both padded to whole tiles; the weights of s d.c, s, 1 and the offsets in the bound; and
        the amount, in steps s, by which the fine codes tighten the bound.
        """
        points, offsets = probes.astype(float) * ~self._offset_mask, probes[:, self._offset_indices]
        scaled_probes = np.zeros((-(-len(probes) // TILE_ROWS) * TILE_ROWS, 2 * self._fine.shape[1]), np.float32)
        q = scaled_probes[: len(probes), : probes.shape[1]] = points * self._scale
        step = np.abs(q).max(axis=1).clip(min=1e-30) / 126
        codes = np.zeros(scaled_probes.shape, ELEMENT_DTYPE)
        d = codes[: len(probes), : probes.shape[1]] = np.floor(q / step[:, None] + self._probe_dither)
        error_variance, rounding_variance = (q**2).sum(axis=1) / 12, (step * self._max_code_norm) ** 2 / 4
        coarse_margin, fine_margin = (
            BOUND_DEVIATIONS * np.sqrt(error_variance / levels**2 + rounding_variance) for levels in (1, 16)
        )
        step_weight = q @ (CODE_MIDPOINT - self._dither) - step * CODE_MIDPOINT * d.sum(axis=1) + coarse_margin
        rounding = ROUNDING_MARGIN * (np.abs(points) @ np.abs(self._center) + np.abs(offsets) @ self._max_offsets)
        weights = np.column_stack([step, step_weight, points @ self._center + rounding, offsets])
        return scaled_probes, codes, np.ascontiguousarray(weights, np.float32), coarse_margin - fine_margin


def grow_array(array: np.ndarray, length: int) -> np.ndarray:
    """Return a copy of `array` that is zero-padded to `length` rows and aligned to a 64-byte cache line."""
    memory = np.zeros(length * array.itemsize * int(np.prod(array.shape[1:])) + 64, np.uint8)
    grown = memory[-memory.ctypes.data % 64 :][: len(memory) - 64].view(array.dtype).reshape(length, *array.shape[1:])
    grown[: len(array)] = array
    return grown


@cache
def _get_scan_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_cpu_count(), thread_name_prefix="Scan")

"""Synthetic templates for the index's tests, and the check of its score bounds."""

import numpy as np

from hfr_core.gallery.index.quantization import QuantizedTemplates
from hfr_core.scorers.cosine import normalize_rows


def build_lda_templates(points):
    """Return the probe and gallery templates whose inner product is the negative squared distance."""
    offsets, ones = -(points**2).sum(axis=1), np.ones(len(points))
    return np.column_stack([2 * points, offsets, ones]), np.column_stack([points, ones, offsets])


def generate_cases(rng, count):
    """Yield (probes, gallery, offset_count), where the last `offset_count` coordinates are offsets."""

    def sample_normal(length):
        return rng.normal(size=(count, length))

    probes, gallery = build_lda_templates(sample_normal(21) * np.geomspace(9, 1, 21))
    yield probes[:9], gallery[::-1], 2
    # A network's vectors have a large common mean.
    yield normalize_rows(sample_normal(128) + 3)[:1], normalize_rows(sample_normal(128) + 3), 0
    scales = np.repeat([1000, 1], [3, 200])  # so uneven that most quantized are zero
    yield sample_normal(203)[:17] / scales, sample_normal(203) * scales, 0
    yield sample_normal(2)[:2], np.repeat(sample_normal(2)[:3], count // 3, axis=0), 1  # hundreds of ties


def check_bounds():
    rng = np.random.default_rng(0)
    for probes, gallery, offset_count in generate_cases(rng, 3000):
        probes, gallery, length = probes.astype(np.float32), gallery.astype(np.float32), gallery.shape[1]
        quantized, rows = QuantizedTemplates(np.arange(length) >= length - offset_count), np.arange(1, len(gallery) + 1)
        for batch in np.array_split(rows, [1, 40, 700]):
            quantized.reserve_capacity(batch[-1])
            quantized.store_rows(batch, batch, gallery[batch - 1])
        is_excluded = np.arange(len(rows) + 1) == 0
        full_shortlists, short_shortlists = (
            quantized.find_shortlists(probes, count, is_excluded) for count in (len(rows) + 5, 20)
        )
        for probe, full, short in zip(probes, full_shortlists, short_shortlists, strict=True):
            exact = np.append(0, gallery.astype(float) @ probe)
            assert (sorted(full.rows), full.remainder_bound, len(short.rows)) == (list(rows), None, 20)
            assert (full.bounds < exact[full.rows]).sum() <= 1  # of 3,000, each with a probability below 1 in 20,000
            assert short.remainder_bound >= exact[np.setdiff1d(rows, short.rows)].max()
            if length == 128:
                assert (full.bounds - exact[full.rows]).mean() < 0.2 * exact[1:].std()

"""Benchmarks of hfr, most of them against a third-party baseline. docs/speed.md has the results."""

"""Mappers, CPU counts, SIMD helpers and devices."""

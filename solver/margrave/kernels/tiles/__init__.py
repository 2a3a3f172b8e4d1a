"""Tiled SIMD kernel sums, shared by fitting and scoring."""

"""Kernel evaluation: `tiles` has the SIMD code, `gram` uses it for fitting, and `expansion` for scoring."""

"""Fit and prediction benchmarks against other libraries, with solutions verified in numpy."""
